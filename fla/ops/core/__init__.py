"""The machinery behind the recurrence ops: argument checks, dispatch and the PyTorch back end."""
