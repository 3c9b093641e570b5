"""MoBA: Mixture of Block Attention for Long-Context LLMs (Lu et al., 2025)."""

from functools import partial

from torch import Tensor, nn

from fla.layers.attn import SoftmaxMixer
from fla.layers.base.mixer import whole_size
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.moba import moba_rows
from fla.state.protocol import MixerState

__all__ = ["MoBA"]


class MoBA(SoftmaxMixer):
    """Each head reads its own block and the best `moba_topk` - 1 others. No result depends on `use_flash_moba`."""

    replayable = False

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
        moba_chunk_size: int = 256,
        moba_topk: int = 4,
        use_output_gate: bool = False,
        use_flash_moba: bool = False,
    ) -> None:
        super().__init__(layer_idx)
        if window_size is not None:
            raise ValueError(f"`window_size` must be None, as MoBA chooses among all blocks, got {window_size}")
        sizes = (hidden_size, num_heads, num_kv_heads, qkv_bias)
        self.build_heads(*sizes, rope_theta=rope_theta, norm="head" if qk_norm else None)
        self.moba_chunk_size = whole_size("`moba_chunk_size`", moba_chunk_size)
        self.moba_topk, self.use_output_gate = whole_size("`moba_topk`", moba_topk), use_output_gate
        self.o_norm: nn.Module = RMSNorm(self.head_dim, eps=1e-6)
        if use_output_gate:
            down, up = nn.Linear(hidden_size, self.head_dim, False), nn.Linear(self.head_dim, hidden_size, False)
            self.g_proj = nn.Sequential(down, up)
            self.o_norm = FusedRMSNormGated(self.head_dim, eps=1e-6, activation="sigmoid")

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        o = state.attend_with(partial(moba_rows, size=self.moba_chunk_size, topk=self.moba_topk), (q,), (k, v))
        o = self.o_norm(o, self.split_heads(self.g_proj(x))) if self.use_output_gate else self.o_norm(o)
        return self.o_proj(o.flatten(-2))
