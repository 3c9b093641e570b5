"""Linear Transformers with Learnable Kernel Functions are Better In-Context Models (Aksenov et al., 2024)."""

from typing import Any

from torch import Tensor, nn

from fla.layers.based import PolynomialAttention, polynomial_heads
from fla.modules.feature_map import RebasedFeatureMap
from fla.ops.rebased import parallel_rebased
from fla.state.protocol import MixerState

__all__ = ["ReBasedLinearAttention"]


class ReBasedLinearAttention(PolynomialAttention):
    """Attention whose weights are (q^T k)^2, after a learned layer norm of q and k.

    `PolynomialAttention` and `LinearMixer` describe the shared arguments.

    Args:
        l_max: Has no effect: the length is not limited.
        use_gamma: Whether the layer norm has a weight.
        use_beta: Whether it has a bias.
        normalize: Whether q and k are normalised before that weight and bias.
        eps: Added to the sum of the weights in the mode "parallel". Other modes add 1e-10.
    """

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
        heads = polynomial_heads(hidden_size, feature_dim, num_heads, num_key_value_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.feature_dim, self.head_dim = self.head_k_dim, self.head_v_dim
        self.num_key_value_heads, self.eps, self.causal, self.l_max = num_key_value_heads, eps, causal, l_max
        self.use_gamma, self.use_beta, self.normalize = use_gamma, use_beta, normalize

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)
        self.feature_map = RebasedFeatureMap(self.feature_dim, use_gamma, use_beta, normalize)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        (q, k, v), eps = self.project(x, state), self.eps if self.mode == "parallel" else 1e-10
        if not self.causal:
            return self.output(self.attend_both_ways(q, k, v, state, eps), x)
        q, k = self.feature_map(q, flatten=False), self.feature_map(k, flatten=False)
        o: Any = parallel_rebased(q, k, v, eps, cu_seqlens=state.batch.cu_seqlens)
        return self.output(o, x)
