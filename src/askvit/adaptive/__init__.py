"""Finds the discrete steps of a model's forward pass, and builds the copies that attacks search through."""
