"""Working with transformers' own model classes."""
