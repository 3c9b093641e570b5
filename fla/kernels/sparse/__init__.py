"""Sparse softmax attention: choosing blocks of keys, and attending to them. NSA, MoBA and DSA share these kernels."""
