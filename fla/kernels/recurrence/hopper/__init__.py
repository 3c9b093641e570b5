"""The chunked kernels again in Gluon, fused, for Hopper GPUs and heads of 128. They keep the same workspaces."""
