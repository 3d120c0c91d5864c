"""Checkpoints and elastic state for PyTorch."""
