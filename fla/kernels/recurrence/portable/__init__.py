"""The chunked recurrence in Triton, for any GPU. docs/kernels.md derives it and names its symbols."""
