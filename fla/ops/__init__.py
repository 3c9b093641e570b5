"""Recurrences and attention as functions of tensors, one file for each family.

In shapes, B is the batch, T tokens, H query and key heads, HV value heads (a multiple of H), K and V their widths, and
N the number of sequences: B, or `len(cu_seqlens) - 1`. Outputs have the dtype of v, and states are float32.

The recurrences share these arguments. Each op's docstring describes only its own.

Args:
    scale: Multiplies q, after any normalisation. None means K^-1/2.
    initial_state: [N, HV, K, V], never modified. None means zero.
    output_final_state: Whether to return the state after the last token.
    state_v_first: States are [N, HV, V, K]. `transpose_state_layout` is its deprecated name.
    cu_seqlens: [N + 1] boundaries that cut a batch of one into sequences, each with its own state.
    cu_seqlens_cpu: [N + 1], a copy of `cu_seqlens` on the host, whose values are checked.
    cp_context: From `fla.ops.cp.build_cp_context`: the tokens are split across ranks.
    reverse: Runs each sequence from its last token.
    use_qk_l2norm_in_kernel: Scales q and k to unit length.
    use_gate_in_kernel: g is raw, and the log decay is -exp(A_log) softplus(g + dt_bias).
    A_log: [HV], for `use_gate_in_kernel`.
    dt_bias: [HV], or [HV * K] for a decay per channel, for `use_gate_in_kernel`. Optional.
    lower_bound: With `use_gate_in_kernel`, the log decay is lower_bound * sigmoid(exp(A_log) (g + dt_bias)).
    safe_gate: Changes no result. With `use_gate_in_kernel` it needs -5 <= `lower_bound` < 0.
    use_beta_sigmoid_in_kernel: beta is raw, and goes through a sigmoid.
    allow_neg_eigval: Doubles that sigmoid.
    return_intermediate_states: Appends the states that enter each `chunk_size` tokens, [B, chunks, HV, K, V].
    out: A contiguous [B, T, HV, V] tensor that receives o. It has no gradient.
    head_first: Must be False.

`chunk_indices`, `checkpoint_level`, `disable_recompute`, `use_graph`, `max_num_seqs` and `solve_tril_precision` tune
other implementations. They are accepted, and change nothing.
"""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.ops.abc import *  # noqa: F403
    from fla.ops.atk import *  # noqa: F403
    from fla.ops.attn import *  # noqa: F403
    from fla.ops.attnres import *  # noqa: F403
    from fla.ops.based import *  # noqa: F403
    from fla.ops.comba import *  # noqa: F403
    from fla.ops.cyfa import *  # noqa: F403
    from fla.ops.deepseek_v4 import *  # noqa: F403
    from fla.ops.delta_rule import *  # noqa: F403
    from fla.ops.deltaformer import *  # noqa: F403
    from fla.ops.dsa import *  # noqa: F403
    from fla.ops.forgetting_attn import *  # noqa: F403
    from fla.ops.gated_delta_product import *  # noqa: F403
    from fla.ops.gated_delta_rule import *  # noqa: F403
    from fla.ops.gated_oja_rule import *  # noqa: F403
    from fla.ops.gated_oja_rule2 import *  # noqa: F403
    from fla.ops.gdn2 import *  # noqa: F403
    from fla.ops.generalized_delta_rule import *  # noqa: F403
    from fla.ops.gka import *  # noqa: F403
    from fla.ops.gla import *  # noqa: F403
    from fla.ops.gsa import *  # noqa: F403
    from fla.ops.hc import *  # noqa: F403
    from fla.ops.hgrn import *  # noqa: F403
    from fla.ops.iso_kdn import *  # noqa: F403
    from fla.ops.kda import *  # noqa: F403
    from fla.ops.lightnet import *  # noqa: F403
    from fla.ops.lightning_attn import *  # noqa: F403
    from fla.ops.linear_attn import *  # noqa: F403
    from fla.ops.log_linear_attn import *  # noqa: F403
    from fla.ops.mamba import *  # noqa: F403
    from fla.ops.mesa_net import *  # noqa: F403
    from fla.ops.moba import *  # noqa: F403
    from fla.ops.momentum_delta_rule import *  # noqa: F403
    from fla.ops.nsa import *  # noqa: F403
    from fla.ops.parallax import *  # noqa: F403
    from fla.ops.path_attn import *  # noqa: F403
    from fla.ops.precond_gated_delta_rule import *  # noqa: F403
    from fla.ops.precond_kda import *  # noqa: F403
    from fla.ops.rebased import *  # noqa: F403
    from fla.ops.retention import *  # noqa: F403
    from fla.ops.rwkv4 import *  # noqa: F403
    from fla.ops.rwkv6 import *  # noqa: F403
    from fla.ops.rwkv7 import *  # noqa: F403
    from fla.ops.simple_gla import *  # noqa: F403
    from fla.ops.slstm import *  # noqa: F403
    from fla.ops.stickbreaking_attn import *  # noqa: F403
    from fla.ops.titans import *  # noqa: F403
    from fla.ops.triadic_gdn import *  # noqa: F403
    from fla.ops.triadic_kda import *  # noqa: F403
    from fla.ops.ttt import *  # noqa: F403
    from fla.ops.wall_attn import *  # noqa: F403

make_lazy(__name__, _catalog.OPS)
