"""Linear Transformers with Learnable Kernel Functions are Better In-Context Models (Aksenov et al., 2024)."""

from typing import Any

from torch import Tensor

from fla.layers.based import PolynomialAttention
from fla.modules.feature_map import RebasedFeatureMap
from fla.ops.rebased import parallel_rebased
from fla.state.protocol import MixerState

__all__ = ["ReBasedLinearAttention"]


class ReBasedLinearAttention(PolynomialAttention):
    """The weights are squares, after a layer norm. `eps` counts only in the mode "parallel"; `l_max` limits nothing."""

    def __init__(
        self,
        hidden_size: int,
        l_max: int = 2048,
        feature_dim: int = 16,
        num_key_value_heads: int = 16,
        num_heads: int = 16,
        use_gamma: bool = True,
        use_beta: bool = True,
        normalize: bool = True,
        causal: bool = True,
        eps: float = 1e-5,
        mode: str = "parallel",
        layer_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.feature_map = RebasedFeatureMap(self.feature_dim, use_gamma, use_beta, normalize)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        (q, k, v), eps = self.project(x, state), self.eps if self.mode == "parallel" else 1e-10
        if not self.causal:
            return self.output(self.attend_both_ways(q, k, v, state, eps), x)
        q, k = self.feature_map(q, flatten=False), self.feature_map(k, flatten=False)
        o: Any = parallel_rebased(q, k, v, eps, cu_seqlens=state.batch.cu_seqlens)
        return self.output(o, x)
