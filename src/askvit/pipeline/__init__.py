"""Prepares a model and its data for each other. `setup` has the steps that every command shares."""
