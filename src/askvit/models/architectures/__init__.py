"""The network architectures and their shared layers."""
