"""Attacks that use the model's input gradients."""
