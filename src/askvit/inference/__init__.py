"""Prediction and model export."""
