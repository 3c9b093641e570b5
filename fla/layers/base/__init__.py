"""The base classes and shared parts of the token mixers."""
