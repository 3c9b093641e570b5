"""Kernels of forgetting, wall, parallax, stick-breaking, PaTH and DeltaFormer attention."""
