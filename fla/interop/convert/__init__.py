"""Converts transformers' models to ours."""
