"""Transformers are RNNs (Katharopoulos et al., 2020)."""

from typing import Any

from torch import Tensor

from fla.layers.base.linear import LinearMixer, repeat_heads
from fla.modules.feature_map import named_feature_map
from fla.ops.linear_attn import LINEAR_ATTN
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["LinearAttention"]


class LinearAttention(LinearMixer):
    """Linear attention on features of q and k. The state is [N, H, features, V], or (S, z) if it is normalised."""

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
        super().__init__(locals())
        self.check_choice("feature_map", ("elementwise_product", "hedgehog", "t2r", "dpfp", "elu", "relu", "identity"))
        self.check_choice("output_norm", ("rmsnorm", "identity"))
        self.size_by_ratio()
        self.feature_map_q = named_feature_map(feature_map, self.head_k_dim)
        if not tie_feature_map_qk:
            self.feature_map_k = named_feature_map(feature_map, self.head_k_dim)
        self.add_inputs("never")
        self.add_output("norm" if output_norm == "rmsnorm" else None)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        q, k = self.feature_map_q(q), (self.feature_map_q if self.tie_feature_map_qk else self.feature_map_k)(k)
        q, k = _over_sum(q) if self.norm_q else q, _over_sum(k) if self.norm_k else k
        o = state.recur(LINEAR_ATTN, q, *repeat_heads(self.num_heads, k, v), normalize=self.do_feature_map_norm)
        return self.output(o, x)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A checkpoint may hold a tied feature map under either name, or under both."""
        old = f"{prefix}feature_map_k."
        for key in [key for key in state_dict if self.tie_feature_map_qk and key.startswith(old)]:
            state_dict[f"{prefix}feature_map_q.{key.removeprefix(old)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _over_sum(x: Tensor) -> Tensor:
    return (x / (widen(x).sum(-1, keepdim=True) + 1e-4)).to(x.dtype)
