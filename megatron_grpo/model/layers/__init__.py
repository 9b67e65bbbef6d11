"""Layers and kernels that all families share."""
