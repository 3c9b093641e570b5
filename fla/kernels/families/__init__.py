"""Kernels that serve one family of ops, or a few."""
