"""Puts our kernels into a model of transformers, in place."""
