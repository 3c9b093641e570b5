"""Attention whose score is q_t M_t ... M_{s+1} k_s: wall attention, where M is diagonal, and PaTH.

Each family prepares, for every block of 64 tokens, the `scores` within it, its `transition` (the product of its M), and
its `edges`: the queries carried back to its start, and the keys carried on to its end. The rest is shared.

Blocks are the leaves of a binary tree. At each level, the queries of a right node see the keys of its left sibling.
Once both are carried to the border between the two, that is plain attention. A block takes one role at each level, so
`carried` [levels, cells, 64, K] holds its queries or its keys there. No transition is ever inverted, and no operand is
carried more often than there are levels.
"""
