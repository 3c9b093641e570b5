"""One call of attention to chosen blocks: its sizes, and the route and tiles that follow from them.

`indices` [B, T, choosers, count] lists blocks of `size` keys, counted from the start of the sequence. A chooser is a
run of query heads with one list. A team is a run with one list and one KV head, whose heads can share a matmul.
"""

from typing import Literal

from torch import Tensor

from fla.kernels.attention import tiles
from fla.kernels.attention.problem import Problem
from fla.kernels.attention.tiles import Tile
from fla.kernels.common.launch import power_of_two
from fla.kernels.common.varlen import count_slots

# "query": a program takes one token's team, and gathers its blocks.
# "block": a program takes one block, and gathers some of the tokens that chose it. Their parts are merged afterwards.
# "bits": the dense kernels run under a table of bits. It suits blocks that are too small to fill a tile.
Route = Literal["query", "block", "bits"]

FEW_QUERIES = 8  # for each sequence
_SMALLEST_BLOCK = 64  # that fills a tile of keys
_SMALLEST_TEAM = 8  # that fills enough of a tile of queries
_MOST_PARTS = 16  # each is a copy of the output
_BITS_REACH = 32  # keys for each chosen one, up to which a bit for each is no larger than an int32 for each chosen

# By the wider of the padded key and value widths, for Hopper. The rows of the first two follow the team.
BY_QUERY = {64: Tile(16, 32, 1, 3), 128: Tile(16, 64, 4, 2), 256: Tile(16, 32, 4, 3)}
BY_QUERY_GRADIENTS = {64: Tile(16, 32, 1, 3), 128: Tile(16, 64, 4, 2), 256: Tile(16, 32, 4, 3)}
BY_BLOCK = {64: Tile(64, 64, 4, 2), 128: Tile(64, 64, 4, 2), 256: Tile(64, 64, 4, 2)}
BY_BLOCK_GRADIENTS = {64: Tile(64, 64, 4, 2), 128: Tile(64, 64, 4, 2), 256: Tile(64, 32, 4, 2)}
KEY_GRADIENTS = {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(32, 64, 4, 2)}


class SparseProblem(Problem):
    """The arguments of the op `sparse_attention_forward`: see `fla.ops.softmax.sparse`.

    Attributes:
        span: The keys of a bucket: whole blocks that fill a tile. `buckets.py` sorts the choices by these.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indices: Tensor,
        cu_queries: Tensor | None,
        cu_keys: Tensor | None,
        lengths: Tensor | None,
        page_table: Tensor | None,
        scale: float,
        size: int,
    ) -> None:
        super().__init__(q, k, v, None, cu_queries, cu_keys, lengths, page_table, scale, None, True)
        self.indices, self.size = indices.contiguous(), size
        self.choosers, self.count = indices.shape[2:]
        self.team = min(self.group, self.heads // self.choosers)
        self.teams_of_chooser = self.heads // self.choosers // self.team
        self.span = size * max(_SMALLEST_BLOCK // size, 1)
        self.key_slots = count_slots(self.sequences, self.key_tokens, cu_keys, self.span)
        self.widths = tiles.padded(self.key_width), tiles.padded(self.value_width)
        self.has_few_queries = self.all_queries <= FEW_QUERIES * self.sequences

    @property
    def route(self) -> Route:
        if self.has_few_queries:
            return "query"
        if self.size < _SMALLEST_BLOCK:
            is_near = self.choosers == 1 and self.key_tokens <= _BITS_REACH * self.count * self.size
            return "bits" if is_near and (self.size < 16 or self.team < _SMALLEST_TEAM) else "query"
        return "block" if self.team < _SMALLEST_TEAM and self.count <= _MOST_PARTS else "query"

    @property
    def list_constants(self) -> dict[str, int]:
        lists = {"CHOOSERS": self.choosers, "TEAM": self.team, "COUNT": self.count, "SIZE": self.size}
        return self.constants | lists | {"K_TILE": self.widths[0], "V_TILE": self.widths[1]}

    def list_sizes(self, slots: int) -> tuple[float, ...]:
        """The scale, and then the kernel arguments that `walk.SIZES` names."""
        tokens = self.q.shape[1], self.key_tokens
        return self.scale, self.sequences, slots, *tokens, self.key_slots, self.indices.numel()

    def query_tile(self, is_backward: bool) -> Tile:
        """The tile of the kernels that keep queries on chip."""
        if self.route == "block":
            tile = (BY_BLOCK_GRADIENTS if is_backward else BY_BLOCK)[max(self.widths)]
        else:
            tile = (BY_QUERY_GRADIENTS if is_backward else BY_QUERY)[max(self.widths)]
            if self.team > tile.rows:
                tile = tile._replace(rows=min(power_of_two(self.team), 64), warps=4)
        return tiles.fitted(self, tile, sum(self.widths) if is_backward else self.widths[0], sum(self.widths))

    def key_tile(self) -> Tile:
        """The tile of the kernel that keeps keys on chip."""
        rows, keys, warps, stages = KEY_GRADIENTS[max(self.widths)]
        width = sum(self.widths)
        keys, rows, warps, stages = tiles.fitted(self, Tile(keys, rows, warps, stages), width, width)
        return Tile(rows, keys, warps, stages)
