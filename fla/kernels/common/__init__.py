"""Shared by all kernels: launching, packed sequences, gates and row-wise helpers."""
