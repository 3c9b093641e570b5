"""Every recurrent op's file exports a `Recurrence`. Those that none of our layers runs are tested here."""

import pkgutil
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

import fla.ops
from fla.layers import Mixer
from fla.models.utils import Cache
from fla.ops import (
    atk,
    based,
    gated_oja_rule,
    gated_oja_rule2,
    lightning_attn,
    rebased,
    rwkv4,
    slstm,
    titans,
    triadic_gdn,
    triadic_kda,
    ttt,
)
from fla.ops import generalized_delta_rule as low_rank
from fla.ops.core.recurrence import Recurrence
from tests.support.compare import assert_near

SOFTMAX = ["attn", "deltaformer", "dsa", "forgetting_attn", "moba", "nsa", "parallax", "path_attn"]
SOFTMAX += ["stickbreaking_attn", "wall_attn"]
WITHOUT_A_FIXED_STATE = [*SOFTMAX, "attnres", "deepseek_v4", "hc", "utils"]
H, K = 2, 4
W, B = torch.linspace(0.5, 1.5, 2 * H * K, dtype=torch.float64).view(2, H, K)
EMPTY_RWKV4 = torch.tensor([0, 0, -1e30], dtype=torch.float64).view(1, 3, 1, 1).expand(1, 3, 1, H * K)


def test_every_recurrent_ops_file_exports_a_recurrence():
    files = [module.name for module in pkgutil.iter_modules(fla.ops.__path__) if not module.ispkg]
    modules = {name: import_module(f"fla.ops.{name}") for name in files}
    lacking = [
        name
        for name, module in modules.items()
        if not any(isinstance(getattr(module, public), Recurrence) for public in module.__all__)
    ]
    assert sorted(lacking) == sorted(WITHOUT_A_FIXED_STATE)


def titans_by_time(*tensors, w, b, chunk_size):
    q, k, v, *rates = (x.transpose(1, 2) for x in tensors)
    return titans.chunk_titans_linear(q, k, v, w, b, *rates, 1e-6, chunk_size, None, False)[0].transpose(1, 2)


def first(op):
    return lambda *inputs, **options: op(*inputs, **options)[0]


# name: the recurrence, its inputs' names, its options, and the public op on one sequence
CASES = {
    "oja": (gated_oja_rule.GATED_OJA_RULE, "q k v g beta", {}, first(gated_oja_rule.chunk_gated_oja_rule)),
    "oja2": (gated_oja_rule2.GATED_OJA_RULE2, "q k v g keep keep", {}, first(gated_oja_rule2.chunk_gated_oja_rule2)),
    "triadic_gdn": (triadic_gdn.TRIADIC_GDN, "q k v a b g beta", {}, first(triadic_gdn.chunk_triadic_gdn)),
    "triadic_kda": (triadic_kda.TRIADIC_KDA, "q k v a b g g beta", {}, first(triadic_kda.naive_chunk_triadic_kda)),
    "slstm": (
        slstm.SLSTM,
        "cell_gates",
        {"recurrent_weight": torch.arange(H * 4 * K * K).double().sin().view(-1, K)},
        lambda x, recurrent_weight: slstm.naive_recurrent_slstm(x, recurrent_weight.view(H, 4, K, K))[0],
    ),
    "dplr": (low_rank.DPLR_DELTA_RULE, "q k v a b g", {}, first(low_rank.chunk_dplr_delta_rule)),
    "iplr": (low_rank.IPLR_DELTA_RULE, "q k v a b", {}, first(low_rank.chunk_iplr_delta_rule)),
    "lightning": (
        lightning_attn.LIGHTNING_ATTN,
        "q k v",
        {"layer_idx": 3, "num_layers": 4},
        first(lightning_attn.chunk_lightning_attn),
    ),
    "rwkv4": (
        rwkv4.RWKV4,
        "flat_k flat_v",
        {"w": -W.flatten(), "u": B.flatten()},
        lambda k, v, w, u: rwkv4.fused_recurrent_rwkv4(w, u, k, v, EMPTY_RWKV4)[0],
    ),
    "atk": (atk.ATK, "k beta head_g", {"x": 2.0}, first(atk.chunk_atk_fwd)),
    "based": (based.BASED, "q k v", {"scale": 2.0}, based.parallel_based),
    "rebased": (rebased.REBASED, "q k v", {"eps": 0.01}, rebased.parallel_rebased),
    "ttt": (
        ttt.TTT_LINEAR,
        "q k v theta",
        {"w": W, "b": B, "chunk_size": 4, "eps": 0.1},
        lambda q, k, v, eta, **options: ttt.chunk_ttt_linear(q, k, v, eta=eta, **options)[0],
    ),
    "titans": (titans.TITANS_LINEAR, "q k v theta alpha eta", {"w": W, "b": B, "chunk_size": 4}, titans_by_time),
}


def inputs_from(x, names):
    q, k, v, a, gates = F.normalize(x.unflatten(-1, (5, H, K)), dim=-1).unbind(2)
    theta, alpha, eta, beta = gates.sigmoid().split(1, -1)
    tensors = {"q": q, "k": k, "v": v, "a": a, "b": -a / 2, "g": F.logsigmoid(gates + 2), "beta": beta[..., 0]}
    tensors |= {"theta": theta / 100, "alpha": alpha / 10, "eta": eta, "head_g": -alpha[..., 0]}
    tensors |= {"flat_k": k.flatten(2), "flat_v": v.flatten(2)}
    tensors |= {"keep": gates.sigmoid(), "cell_gates": torch.stack([q, k, v, a], 2)}
    return [tensors[name] for name in names.split()]


class Recurring(Mixer):
    def __init__(self, case):
        super().__init__(layer_idx=0)
        self.recurrence, self.names, self.options, _ = case

    def mix(self, x, state):
        return state.recur(self.recurrence, *inputs_from(x, self.names), **self.options).flatten(2)


@pytest.mark.parametrize("grad", [False, True], ids=["decoding", "training"])
@pytest.mark.parametrize("name", CASES)
def test_padded_pieces_equal_the_op_on_whole_sequences(name, grad):
    _, names, options, op = CASES[name]
    layer, cache, x = Recurring(CASES[name]), Cache(), torch.randn(2, 15, 5 * H * K).double().requires_grad_(grad)
    mask = torch.ones(2, 15, dtype=torch.bool)
    mask[0, :3] = mask[1, 6] = False  # the first piece leaves a sequence empty
    with torch.set_grad_enabled(grad):
        pieces = [layer(x[:, a:b], mask[:, :b], cache, True)[0] for a, b in ((0, 3), (3, 9), (9, 10), (10, 15))]
    actual = torch.cat(pieces, 1)[mask]
    whole = [op(*inputs_from(tokens[real][None], names), **options)[0] for tokens, real in zip(x, mask, strict=True)]
    expected = torch.cat(whole).flatten(1)
    assert_near(actual, expected, 1e-9)
    assert_near(layer(x, mask)[0][mask], expected, 1e-9, "without a cache")
    if grad:
        assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (actual, expected)), 1e-8, "gradient")
