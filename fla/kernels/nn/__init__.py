"""Kernels of norms, convolutions, activations, losses and experts."""
