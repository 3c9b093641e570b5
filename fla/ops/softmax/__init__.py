"""The machinery behind the softmax attention ops."""
