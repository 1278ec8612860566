"""Runs a model: access protocols, batching, pass counting, EOT and optimized copies."""
