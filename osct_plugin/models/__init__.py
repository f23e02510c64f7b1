"""Architectures and their shared layers."""
