"""Devices, precision, random number generators, distributed execution and pixel formats."""
