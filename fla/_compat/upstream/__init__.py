"""Functions and classes that only code written for upstream FLA imports. Nothing in this library uses them.

`fla._compat.upstream_names` says under which paths they appear. Unlike the rest of `_compat`, these files build on
the ops, modules, layers and models, and each is imported only when one of its names is read.
"""
