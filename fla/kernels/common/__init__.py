"""What all kernels share: launching, packed sequences, gates and row-wise helpers."""
