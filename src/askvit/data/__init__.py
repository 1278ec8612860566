"""Labelled images, one file per layout."""
