"""Visualizations of a model's attention and feature maps on clean and adversarial images."""
