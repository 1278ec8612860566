"""Reads ONNX and .pt2 files as models. docs/exported-models.md describes what is supported."""
