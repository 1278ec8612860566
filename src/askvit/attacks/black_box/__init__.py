"""Attacks that use only the model's outputs."""
