"""Versioned files, directory locks and configuration files."""
