"""The base classes that every model type is built from."""
