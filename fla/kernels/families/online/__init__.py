"""Kernels of `momentum_delta_rule`, `titans` and `ttt`, which train their state S on each token's error E.

The first two keep a momentum U beside S, and `ttt` keeps a bias. Within a chunk, each state is linear in the entering
states and the errors, so all three share the kernels that work on one chunk. They differ in how a scan finds E.
"""
