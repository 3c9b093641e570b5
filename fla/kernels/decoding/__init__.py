"""The kernels of the fused decode step. Their activations are matrices [tokens, channels] with a row stride."""
