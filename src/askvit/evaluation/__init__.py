"""Evaluates a model under attack, and generates sets of adversarial examples."""
