"""The families that are one pass of the shared recurrence."""

import math

import torch
import torch.nn.functional as F

from tests.ops.families.case import Case, call_plainly
from tests.ops.families.loops import outer, read, recur, steps, zeros


def fixed_decay(rate):
    def reference(state, q, k, v, **options):
        rates = [rate(head, q.shape[2], **options) for head in range(q.shape[2])]
        return recur(state, q, k, v, q.new_tensor(rates).expand(q.shape[:3]))

    return reference


def normalized(state, q, k, v, normalize):
    matrix, z = (state[0], state[1][:, 0]) if state else (zeros(v, k.shape[3], v.shape[3]), zeros(k, k.shape[3]))
    outputs = []
    for q_t, k_t, v_t in steps(q * q.shape[3] ** -0.5, k, v):
        matrix, z = matrix + outer(k_t, v_t), z + k_t
        outputs.append(read(matrix, q_t) / ((q_t * z).sum(-1, keepdim=True) + 1e-10))
    return torch.stack(outputs, 1), [matrix, z[:, None]]


def kda_as_a_layer_calls(state, q, k, v, g, beta, A_log, dt_bias, lower_bound=None, **flags):
    q, k = ((x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(2, dim=2) for x in (q, k))
    x, rate = g + dt_bias.view(g.shape[2:]), A_log.exp()[:, None]
    g = -rate * F.softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()
    o, (matrix,) = recur([part.mT for part in state], q, k, v, g, beta.sigmoid())
    return o, [matrix.mT]


def kda_layer_case(variant, **options):
    flags = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "state_v_first")
    return Case(
        "kda",
        ("chunk_kda", "fused_recurrent_kda"),
        lambda d: (
            {"q": d.normal(1, d.K), "k": d.normal(1, d.K), "v": d.normal(2, d.V)}
            | {"g": d.normal(2, d.K), "beta": d.normal(2)}
        ),
        kda_as_a_layer_calls,
        state=lambda d: [d.state(2, d.V, d.K)],
        shared=lambda d: (
            {"A_log": torch.tensor([-3.0, -1.0]), "dt_bias": torch.randn(2 * d.K)}
            | dict.fromkeys(flags, True)
            | options
        ),
        variant=variant,
        lacks={"kernels": "the kernels' own tests cover the fused activations"},
    )


def product_tokens(d):
    rounds = [d.qkv() | {"beta": d.fraction()} for _ in range(3)]
    long = {name: torch.stack([x[name] for x in rounds], 2).flatten(1, 2) for name in ("k", "v", "beta")}
    return {"q": d.unit(), "g": d.decay()} | long


def product(state, q, k, v, g, beta, num_householder):
    matrix, outputs = state[0] if state else zeros(v, k.shape[3], v.shape[3]), []
    for q_t, g_t, *writes in steps(q, g, *(x.unflatten(1, (-1, num_householder)) for x in (k, v, beta))):
        matrix = g_t.exp()[..., None, None] * matrix
        for k_i, v_i, beta_i in steps(*writes):
            matrix = matrix + outer(k_i, beta_i[..., None] * (v_i - read(matrix, k_i)))
        outputs.append(read(matrix, q_t) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), [matrix]


def call_gla(function, arguments, state):
    name = "gk" if "recurrent" in function.__name__ else "g"
    return call_plainly(function, {name if key == "g" else key: x for key, x in arguments.items()}, state)


def three_forms(family):
    return f"chunk_{family}", f"fused_chunk_{family}", f"fused_recurrent_{family}"


CASES = [
    Case(
        "gated_delta_rule",
        ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
        lambda d: d.qkv() | {"g": d.decay(), "beta": d.fraction()},
        recur,
        gates=("g",),
    ),
    Case("delta_rule", three_forms("delta_rule"), lambda d: d.qkv() | {"beta": d.fraction()}, recur),
    Case(
        "kda",
        ("chunk_kda", "fused_recurrent_kda"),
        lambda d: d.qkv() | {"g": d.decay(d.K), "beta": d.fraction()},
        recur,
        gates=("g",),
    ),
    kda_layer_case("softplus"),
    kda_layer_case("bounded", lower_bound=-5.0, safe_gate=True),
    Case(
        "gated_delta_product",
        ("chunk_gated_delta_product",),
        product_tokens,
        product,
        shared=lambda d: {"num_householder": 3},
        gates=("g",),
    ),
    Case("gla", three_forms("gla"), lambda d: d.qkv() | {"g": d.decay(d.K)}, recur, call=call_gla, gates=("g",)),
    Case(
        "simple_gla",
        three_forms("simple_gla"),
        lambda d: d.qkv() | {"g": d.decay()},
        lambda state, g, g_gamma, **rest: recur(state, g=g + g_gamma.detach(), **rest),
        shared=lambda d: {"g_gamma": -torch.rand(d.H) / 20, "scale": 0.5},
        gates=("g",),
    ),
    Case(
        "retention",
        three_forms("retention"),
        lambda d: d.qkv(),
        fixed_decay(lambda head, heads: math.log(1 - 2 ** (-5 - head))),
    ),
    Case(
        "lightning_attn",
        ("chunk_lightning_attn", "fused_recurrent_lightning_attn"),
        lambda d: d.qkv(),
        fixed_decay(lambda head, heads, layer_idx, num_layers: -8 / heads * (1 - layer_idx / num_layers) * head),
        shared=lambda d: {"layer_idx": 7, "num_layers": 8},
    ),
    Case(
        "linear_attn",
        three_forms("linear_attn"),
        lambda d: d.qkv(),
        lambda state, normalize, **rest: recur(state, **rest),
        shared=lambda d: {"normalize": False},
    ),
    Case(
        "linear_attn",
        three_forms("linear_attn"),
        lambda d: d.qkv() | {"q": d.unit().abs(), "k": d.unit().abs()},
        normalized,
        state=lambda d: [*d.matrix(), d.state(1, d.H, d.K).abs()],
        shared=lambda d: {"normalize": True},
        variant="normalized",
    ),
]
SIGNATURES = {
    "chunk_delta_rule": "q, k, v, beta, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None",
    "fused_recurrent_delta_rule": "q, k, v, beta=None, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, cu_seqlens=None",
    "chunk_gated_delta_product": "q, k, v, g, beta, num_householder, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None",
    "chunk_gated_delta_rule": "q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, "
    "cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, "
    "return_intermediate_states=False, disable_recompute=False, use_graph=False, max_num_seqs=None",
    "fused_recurrent_gated_delta_rule": "q, k, v, g=None, gk=None, gv=None, beta=None, scale=None, "
    "initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, "
    "A_log=None, dt_bias=None, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, "
    "cu_seqlens=None",
    "naive_chunk_gated_delta_rule": "q, k, v, g, beta, chunk_size=64, scale=None, initial_state=None, "
    "output_final_state=False",
    "naive_recurrent_gated_delta_rule": "q, k, v, beta, g, scale=None, initial_state=None, output_final_state=False",
    "chunk_gla": "q, k, v, g, scale=None, initial_state=None, output_final_state=False, state_v_first=False, "
    "cu_seqlens=None, cu_seqlens_cpu=None, return_intermediate_states=False",
    "fused_recurrent_gla": "q, k, v, gk=None, gv=None, scale=None, initial_state=None, output_final_state=False, "
    "reverse=False, state_v_first=False, cu_seqlens=None, out=None",
    "chunk_kda": "q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False, "
    "allow_neg_eigval=False, safe_gate=False, lower_bound=None, disable_recompute=False, "
    "return_intermediate_states=False, state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None, "
    "use_graph=False, max_num_seqs=None",
    "fused_recurrent_kda": "q, k, v, g, beta, A_log=None, dt_bias=None, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, "
    "use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, lower_bound=None, state_v_first=False, cu_seqlens=None",
    "chunk_lightning_attn": "q, k, v, layer_idx, num_layers, scale=None, initial_state=None, "
    "output_final_state=False, cu_seqlens=None",
    "fused_recurrent_lightning_attn": "q, k, v, layer_idx, num_layers, scale=None, initial_state=None, "
    "output_final_state=False, reverse=False, cu_seqlens=None, out=None",
    "chunk_linear_attn": "q, k, v, scale=None, initial_state=None, output_final_state=False, normalize=True, "
    "cu_seqlens=None",
    "fused_chunk_linear_attn": "q, k, v, scale=None, initial_state=None, output_final_state=False, normalize=True, "
    "cu_seqlens=None",
    "fused_recurrent_linear_attn": "q, k, v, scale=None, initial_state=None, output_final_state=False, reverse=False, "
    "normalize=False, cu_seqlens=None, out=None",
    "chunk_retention": "q, k, v, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None",
    "fused_chunk_retention": "q, k, v, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None",
    "fused_recurrent_retention": "q, k, v, scale=None, initial_state=None, output_final_state=False, reverse=False, "
    "state_v_first=False, cu_seqlens=None, out=None",
    "parallel_retention": "q, k, v, scale=None, output_attentions=False, cu_seqlens=None",
    "chunk_simple_gla": "q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False, "
    "state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None",
    "fused_chunk_simple_gla": "q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, "
    "output_final_state=False, cu_seqlens=None",
    "fused_recurrent_simple_gla": "q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, "
    "output_final_state=False, reverse=False, state_v_first=False, cu_seqlens=None, out=None",
    "parallel_simple_gla": "q, k, v, g=None, scale=None, output_attentions=False, cu_seqlens=None, cu_seqlens_cpu=None",
}
