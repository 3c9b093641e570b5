"""HGRN2: Gated Linear RNNs with State Expansion (Qin et al., 2024)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import MultiHeadMixer, output_norm_epsilon, short_conv
from fla.layers.hgrn import forget_gate
from fla.modules.fused_blocks import linears
from fla.modules.norm import RMSNorm
from fla.ops.gla import GLA
from fla.state.protocol import MixerState

__all__ = ["HGRN2Attention"]


class HGRN2Attention(MultiHeadMixer):
    """GLA whose key is 1 - f, the share that its forget gate f = sigmoid(f_proj(x)) lets go.

    A call may pass `lower_bound` [H * K], above which f stays in every layer but layer 0. The state is [N, H, V, K].
    `LinearMixer` describes the shared arguments.

    Args:
        num_heads: Used only if `expand_ratio` is None.
        expand_ratio: K. The layer then has `hidden_size // expand_ratio` heads.
        norm_eps: Has no effect: see `output_norm_eps`.
        output_norm_eps: Epsilon of the output norm. None means 1e-5. Upstream FLA 0.6.2 uses `norm_eps` there.
    """

    extra_inputs = ("lower_bound",)
    forward_order = "hidden_states attention_mask past_key_values use_cache output_attentions lower_bound"
    context_parallel = True

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        num_heads: int | None = None,
        expand_ratio: int | None = 128,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
        *,
        output_norm_eps: float | None = None,
    ) -> None:
        heads = HeadShape.from_expand_ratio(hidden_size, num_heads if expand_ratio is None else None, expand_ratio)
        super().__init__(hidden_size, heads, layer_idx, mode)
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.expand_ratio, self.elementwise_affine, self.norm_eps = expand_ratio, elementwise_affine, norm_eps

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.f_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.i_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.f_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=None)
            self.i_conv1d = short_conv(self.value_dim, conv_size, conv_bias, activation=None)
        self.g_norm = RMSNorm(self.value_dim, elementwise_affine, eps=output_norm_epsilon(self, output_norm_eps))
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns q and the forget gate's logits [B, T, H, K], and the input [B, T, H, V]."""
        convolutions = (self.q_conv1d, self.f_conv1d, self.i_conv1d) if self.use_short_conv else ()
        q, f, i = linears(x, (self.q_proj, self.f_proj, self.i_proj), convolutions, state)
        q = q if convolutions else F.silu(q)
        return [split_heads(q, self.head_k_dim), split_heads(f, self.head_k_dim), split_heads(i, self.head_v_dim)]

    def mix(self, x: Tensor, state: MixerState, lower_bound: Tensor | None = None) -> Tensor:
        q, f, i = self.project(x, state)
        g, k = forget_gate(f, None if self.layer_idx == 0 else lower_bound)
        return self.output(state.recur(GLA, q, k, i, g, state_v_first=True), x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return self.o_proj(self.g_norm(o.flatten(2)))
