"""The ops of `fla.kernels.attention_variants`, with their gradients. A family's file chooses them or PyTorch."""
