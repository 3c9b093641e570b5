"""One file for each architecture of transformers. Its `describe` maps a config to a `Conversion`."""
