"""A user's mixer, or a subclass of ours, is split by what it declares."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fla.distributed import context, tensor
from fla.layers import Attention, GatedDeltaNet, Mixer, TensorParallelPlan
from fla.modules import RMSNorm, ShortConvolution
from fla.modules.fused_bitlinear import FusedBitLinear
from fla.ops.gated_oja_rule import GATED_OJA_RULE
from fla.ops.generalized_delta_rule import DPLR_DELTA_RULE, IPLR_DELTA_RULE
from fla.ops.lightning_attn import LIGHTNING_ATTN
from fla.ops.simple_gla import SIMPLE_GLA
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import Mask
from tests.distributed.compare import compare_model, seeded_model
from tests.distributed.ranks import on_ranks

WIDTH = 64  # of the tiny `gated_deltanet`


class Fade(Mixer):
    context_parallel = True

    def __init__(self, num_heads=4):
        super().__init__(layer_idx=0)
        self.num_heads = num_heads
        self.qkv_proj = nn.Linear(WIDTH, 3 * WIDTH)
        self.conv = ShortConvolution(3 * WIDTH, 4)
        self.f_proj = nn.Linear(WIDTH, num_heads, bias=False)
        self.memory = nn.Parameter(torch.linspace(2, 5, num_heads))
        self.gain = nn.Parameter(torch.rand(WIDTH // num_heads) + 1)
        self.out = nn.Linear(WIDTH, WIDTH)

    def mix(self, x, state):
        q, k, v = state.conv(self.conv, self.qkv_proj(x)).unflatten(-1, (3, self.num_heads, -1)).unbind(-3)
        o = self.recur(state, q, k, v, F.logsigmoid(self.f_proj(x) + self.memory))
        return self.out((o * self.gain).flatten(-2))

    def recur(self, state, q, k, v, g):
        return state.recur(SIMPLE_GLA, q, k, v, g=g)

    def tp_plan(self):
        thirds = [WIDTH] * 3
        return TensorParallelPlan(
            counts=["num_heads"],
            by_head=["f_proj", "memory"],
            output="out",
            replicated=["gain"],
            packed={"qkv_proj": thirds, "conv": thirds},
        )


class ThreeRecurrences(Fade):
    context_parallel = True

    def recur(self, state, q, k, v, g):
        a = F.normalize(k, dim=-1)
        o = state.recur(DPLR_DELTA_RULE, q, k, v, a, -a / 2, g[..., None].expand_as(k))
        o = o + state.recur(IPLR_DELTA_RULE, q, k, v, a, -a / 2)
        return o + state.recur(LIGHTNING_ATTN, q, k, v, layer_idx=3, num_layers=4)


class OnKVView(Fade):
    context_parallel = True

    def recur(self, state, q, k, v, g):
        view = state.kv_view((k, v))
        return g[..., None] * attention(q, view.kv, Mask(), cu_seqlens=view.cu_seqlens)


class ZeroCentered(Attention):
    tp_plan = Attention.tp_plan

    def __init__(self):
        super().__init__(WIDTH, 2, layer_idx=0, qk_norm=True, qk_norm_kind="all_heads")
        self.q_norm = RMSNorm(WIDTH, zero_centered_weight=True)


class Preset(GatedDeltaNet):
    def __init__(self):
        super().__init__(WIDTH, head_dim=16, num_heads=2, layer_idx=0)


class WithGain(Preset):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(self.num_heads, 1) + 1)


class Undeclared(WithGain):
    def output(self, o, x, gate=None):
        return super().output(o + self.gain, x, gate)


class Declared(Undeclared):
    context_parallel = True

    def tp_plan(self):
        return super().tp_plan().extended(by_head=["gain"])


class Restated(Preset):
    tp_plan = GatedDeltaNet.tp_plan

    def mix(self, x, state):
        return 2 * super().mix(x, state)


def model_with(mixer):
    model = seeded_model("gated_deltanet", num_hidden_layers=1)
    model.model.layers[0].attn = mixer()
    return model


def compare_mixers(sizes, mixers):
    for mixer in mixers:
        compare_model(sizes, model_with(mixer))


@pytest.mark.parametrize(
    ("ranks", "sizes", "mixers"),
    [
        pytest.param(2, {"tp": 2}, [Fade, Preset, Declared, Restated, ZeroCentered], id="tp"),
        pytest.param(2, {"cp": 2}, [Fade, Preset, Declared, ThreeRecurrences, OnKVView], id="cp"),
        pytest.param(4, {"cp": 2, "tp": 2}, [Fade, Declared], id="both", marks=pytest.mark.slow),
        pytest.param(4, {"cp": 4}, [ThreeRecurrences], id="cp4", marks=pytest.mark.slow),
    ],
)
def test_loss_and_gradients_equal_those_of_one_process(ranks, sizes, mixers):
    on_ranks(ranks, compare_mixers, sizes, mixers)


class Unplanned(Mixer):
    pass


class WrongWidths(Fade):
    def tp_plan(self):
        return super().tp_plan().extended(packed={"conv": [WIDTH, WIDTH]})


class WithMoreOutputs(Fade):
    extra_outputs = ("gates",)


def quantised():
    layer = Attention(WIDTH, 2)
    layer.q_proj = FusedBitLinear(WIDTH, WIDTH)
    return layer


def adapted():
    layer = Preset()
    layer.k_proj = nn.Sequential(layer.k_proj)
    return layer


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        (Unplanned, "Unplanned: it has no `tp_plan`"),
        (WithGain, "does not cover the parameter `gain`"),
        (Undeclared, "overrides `output`, so it must declare `tp_plan`"),
        (lambda: Fade(num_heads=1), "do not divide Fade's num_heads=1"),
        (WrongWidths, r"widths \[64, 64\] of `conv.weight` must add up to 192"),
        (WithMoreOutputs, "`extra_outputs`"),
        (quantised, "BitLinear: it is no plain nn.Linear"),
        (adapted, "does not cover the parameter `k_proj.0.weight`"),
    ],
)
def test_tensor_parallelism_refuses_what_the_plan_does_not_cover(mixer, message):
    model = model_with(mixer)
    with pytest.raises(ValueError, match=message):
        tensor.check(model, model.model.layers, 2)


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        (Unplanned, "does not declare `context_parallel`"),
        (Restated, "overrides `mix`, so it must declare `context_parallel`"),
    ],
)
def test_context_parallelism_refuses_an_undeclared_mixer(mixer, message):
    with pytest.raises(ValueError, match=message):
        context.check(mixer())


class OnOja(Fade):
    context_parallel = True

    def recur(self, state, q, k, v, g):
        return state.recur(GATED_OJA_RULE, q, k, v, None, None)


class OwnAttention(Fade):
    context_parallel = True

    def recur(self, state, q, k, v, g):
        return state.attend_with(lambda q, k, first: q, (q,), (k,), append=False)


def refuse_false_declarations():
    for mixer, message in ((OnOja, "no `context_parallel` form"), (OwnAttention, "`append=False`")):
        with pytest.raises(ValueError, match=message):
            compare_model({"cp": 2}, model_with(mixer))


def test_a_state_method_that_cannot_cross_ranks_raises():
    on_ranks(2, refuse_false_declarations)
