"""Transformers are RNNs (Katharopoulos et al., 2020)."""

from typing import Any

from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, repeat_heads
from fla.layers.base.linear import MultiHeadMixer, check_choice
from fla.modules.feature_map import named_feature_map
from fla.modules.norm import RMSNorm
from fla.ops.linear_attn import LINEAR_ATTN
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["LinearAttention"]

_FEATURE_MAPS = ("elementwise_product", "hedgehog", "t2r", "dpfp", "elu", "relu", "identity")


class LinearAttention(MultiHeadMixer):
    """Linear attention with no decay, on features of q and k: S <- S + k v^T, and o is proportional to S^T q.

    The state is [N, H, features, V], or (S, z) with `do_feature_map_norm`. `LinearMixer` describes the shared
    arguments.

    Args:
        feature_map: "elementwise_product", "hedgehog", "t2r", "dpfp", "elu", "relu" or "identity".
        tie_feature_map_qk: Whether q and k share one feature map.
        output_norm: "rmsnorm" or "identity".
        norm_q: Whether the features of q are divided by their sum.
        norm_k: Whether the features of k are divided by their sum.
        do_feature_map_norm: Whether the output is divided by the sum of its attention weights.
    """

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        num_heads: int = 8,
        num_kv_heads: int | None = None,
        feature_map: str = "elementwise_product",
        tie_feature_map_qk: bool = False,
        output_norm: str = "rmsnorm",
        norm_q: bool = False,
        norm_k: bool = False,
        do_feature_map_norm: bool = False,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v, num_kv_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.expand_k, self.expand_v, self.num_kv_heads = expand_k, expand_v, heads.num_kv_heads
        self.tie_feature_map_qk, self.do_feature_map_norm = tie_feature_map_qk, do_feature_map_norm
        self.norm_q, self.norm_k, self.elementwise_affine, self.norm_eps = norm_q, norm_k, elementwise_affine, norm_eps
        self.feature_map = check_choice("feature_map", feature_map, _FEATURE_MAPS)
        self.output_norm = check_choice("output_norm", output_norm, ("rmsnorm", "identity"))

        self.feature_map_q = named_feature_map(feature_map, self.head_k_dim)
        if not tie_feature_map_qk:
            self.feature_map_k = named_feature_map(feature_map, self.head_k_dim)
        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.num_kv_heads * self.head_k_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.num_kv_heads * self.head_v_dim, bias=False)
        if output_norm == "rmsnorm":
            self.norm = RMSNorm(self.head_v_dim, elementwise_affine, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        q, k = self.feature_map_q(q), (self.feature_map_q if self.tie_feature_map_qk else self.feature_map_k)(k)
        q, k = _over_sum(q) if self.norm_q else q, _over_sum(k) if self.norm_k else k
        o = state.recur(LINEAR_ATTN, q, *repeat_heads(self.num_heads, k, v), normalize=self.do_feature_map_norm)
        return self.output(o, x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return self.o_proj((self.norm(o) if self.output_norm == "rmsnorm" else o).flatten(2))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A checkpoint may hold a tied feature map under either name, or under both."""
        old = f"{prefix}feature_map_k."
        for key in [key for key in state_dict if self.tie_feature_map_qk and key.startswith(old)]:
            state_dict[f"{prefix}feature_map_q.{key.removeprefix(old)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _over_sum(x: Tensor) -> Tensor:
    return (x / (widen(x).sum(-1, keepdim=True) + 1e-4)).to(x.dtype)
