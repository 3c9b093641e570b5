"""Compatibility with other people's code: import paths, signatures and private torch names."""
