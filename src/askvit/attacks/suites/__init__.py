"""Suites that run several attacks in stages."""
