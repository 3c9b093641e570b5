"""Runs a step function on a pool of states, as CUDA graphs. It knows no model class."""
