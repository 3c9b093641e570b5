"""`fla.linearize` and `restore_layers`: the config, the copied weights and the computed start."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import fla
from fla.cli import arguments
from fla.layers import Attention, GatedDeltaNet, MultiheadLatentAttention
from fla.linearization import restore_layers, train_hybrid
from fla.linearization.attention import describe_heads
from fla.linearization.mixers import REPLACEMENTS
from fla.linearization.report import likelihood
from fla.linearization.student import STARTS, kept_layers
from fla.linearization.teacher import mixer_of, set_mixer, softmax_layers
from fla.serving import Engine
from tests.interop.convert_cases import CASES, original
from tests.linearization.support import mixer_error
from tests.support.compare import assert_near
from tests.support.tiny_models import in_pieces, uncached
from tests.support.tolerances import EXACT

WITHOUT_ATTENTION = [name for name in CASES if name.startswith("mamba")]
TYPES = [name for name in CASES if "-" not in name and name not in WITHOUT_ATTENTION]
QUICK = ("qwen3", "qwen3_5_text", "kimi_linear-low-rank", "olmo_hybrid", "granitemoehybrid", "falcon_h1")
TEACHERS = [
    pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
    for name in CASES
    if name not in WITHOUT_ATTENTION
]


def test_the_command_offers_what_the_library_has():
    assert (tuple(REPLACEMENTS), STARTS) == (arguments.MIXERS, arguments.STARTS)


@pytest.mark.parametrize("mixer", REPLACEMENTS)
def test_the_computed_start_is_closer_than_a_copy_and_than_silence(teacher, rows, held_out, mixer):
    computed, copied = (fla.linearize(teacher, mixer, 0, start=start, sample=rows) for start in STARTS)
    assert mixer_error(computed, teacher, held_out) < 0.8 * min(1, mixer_error(copied, teacher, held_out))


@pytest.mark.parametrize("mixer", REPLACEMENTS)
def test_a_student_reloads_and_generates(teacher, rows, mixer, tmp_path):
    student, ids = fla.linearize(teacher, mixer, [1], sample=rows), rows[:1, :9].long()
    assert softmax_layers(student) == [1] and student.lm_head.weight is student.get_input_embeddings().weight
    assert not {x.data_ptr() for x in student.parameters()} & {x.data_ptr() for x in teacher.parameters()}
    student.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(uncached(loaded, ids), uncached(student, ids))
    generated = loaded.generate(ids, max_new_tokens=4, do_sample=False)[0, 9:].tolist()
    assert Engine(loaded).generate(ids.tolist(), max_new_tokens=4)[0].token_ids == generated


def test_a_copy_repeats_grouped_keys_and_values_for_each_query_head(teacher):
    new, old = mixer_of(fla.linearize(teacher, start="copy"), 0), mixer_of(teacher, 0)  # it writes its own sample
    assert type(new) is GatedDeltaNet
    assert torch.equal(new.q_proj.weight, old.q_proj.weight) and torch.equal(new.o_proj.weight, old.o_proj.weight)
    assert torch.equal(new.k_proj.weight, old.k_proj.weight.repeat(2, 1))
    assert torch.equal(new.v_proj.weight, old.v_proj.weight.repeat(2, 1))


def test_the_decay_halves_over_the_distance_that_a_head_looks_back(teacher, rows):
    mixer_of(teacher, 0).q_proj.weight.data.zero_()  # token t now weighs each of its t + 1 keys alike
    later = torch.arange(1.0, 32)
    distance = (later * (later - 1) / 2 / (later + 1)).sum() / (later / (later + 1)).sum()  # without the first key
    new = mixer_of(fla.linearize(teacher, sample=rows), 0)
    assert_near(new.A_log.exp() * F.softplus(new.dt_bias), (math.log(2) / distance).expand(2), 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Attention(24, 4, 2, qk_norm=True, rotary_dim=0, head_dim=64, use_output_gate=True),
        lambda: MultiheadLatentAttention(24, 2, 64, 4, 64, 6, 8, 12, use_rope=False),
    ],
    ids=["norms and a gate", "latent"],
)
def test_plain_matrices_stand_for_the_layer(layer):
    layer, x = layer(), 3 * torch.randn(2, 16, 24)
    heads, wanted = describe_heads(layer, x), layer(x)[0]
    assert_near(heads.output.flatten(2) @ heads.o.T, wanted, 1e-5)
    q, k, v = (torch.einsum("btd,hcd->bhtc", x, weight) for weight in (heads.q, heads.k, heads.v))
    o = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    o = o if heads.gate is None else o * (x @ heads.gate.T).sigmoid()
    assert (o @ heads.o.T - wanted).norm() < 0.25 * wanted.norm()  # a norm has become a constant factor


@pytest.mark.parametrize("name", TEACHERS)
def test_each_teacher_loses_only_its_attention(name, tmp_path):
    source, ids = original(name), torch.randint(100, (2, 12))
    teacher, student = fla.from_transformers(source), fla.linearize(source, keep=0, sample=ids)
    assert softmax_layers(student) == []
    student.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(uncached(loaded, ids), uncached(student, ids))
    first, *others = softmax_layers(teacher)
    restored = restore_layers(loaded, teacher, others)
    assert softmax_layers(restored) == others
    set_mixer(restored, first, mixer_of(teacher, first))
    assert torch.equal(uncached(restored, ids), uncached(teacher, ids))


def assert_generates_as_uncached(model, ids):
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "do_sample": False}
    wanted = model.generate(ids, use_cache=False, **options)
    assert torch.equal(model.generate(ids, **options), wanted)
    replies = Engine(model, max_running=2, memory_bytes=2**24).generate(ids.tolist(), max_new_tokens=4)
    assert [reply.token_ids for reply in replies] == wanted[:, -4:].tolist()


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x == "falcon_h1" else pytest.mark.slow) for x in TYPES])
def test_each_type_of_teacher_is_distilled_and_its_student_generates(name, tmp_path):
    teacher, rows = fla.from_transformers(original(name)).eval(), torch.randint(100, (4, 12))
    student = train_hybrid(teacher, rows, 10 * rows.numel(), keep=0.4, batch_size=4)
    start = fla.linearize(teacher, keep=softmax_layers(student), sample=rows)
    assert likelihood(student, teacher, rows)["kl"] < 0.7 * likelihood(start, teacher, rows)["kl"]
    student.save_pretrained(tmp_path)
    assert_generates_as_uncached(AutoModelForCausalLM.from_pretrained(tmp_path), rows[:2])


@pytest.mark.parametrize("mixer", REPLACEMENTS)
def test_each_mixer_shares_a_cache_entry_with_falcons_mamba(mixer):
    ids = torch.randint(100, (2, 12))
    student = fla.linearize(original("falcon_h1"), mixer, keep=[1], sample=ids)
    assert_near(in_pieces(student, ids, [8, 3, 1]), uncached(student, ids), EXACT)
    assert_generates_as_uncached(student, ids)


def test_restored_layers_of_a_frozen_teacher_can_be_trained(teacher, rows):
    student = fla.linearize(teacher.requires_grad_(False), keep=0, sample=rows)
    assert all(x.requires_grad for x in restore_layers(student, teacher, [1]).parameters())
    with pytest.raises(TypeError, match="`layers` must be a list"):
        restore_layers(student, teacher, 0)


@pytest.mark.parametrize("name", WITHOUT_ATTENTION)
def test_a_teacher_without_attention_is_refused(name):
    with pytest.raises(ValueError, match="no softmax attention to replace"):
        fla.linearize(original(name))


@pytest.mark.parametrize(("keep", "layers"), [(0, []), (0.25, [3]), (0.4, [1, 3]), ([2, 0], [0, 2]), (range(1), [0])])
def test_kept_layers(teacher, keep, layers):
    assert kept_layers(teacher, keep) == layers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixer": "lstm"}, "`mixer` must be one of 'gated_deltanet'"),
        ({"start": "random"}, "`start` must be one of"),
        ({"keep": [4]}, r"among \[0, 1, 2, 3\], got \[4\]"),
        ({"keep": [-1]}, "`keep` must name layers"),
        ({"keep": [1, 1]}, "once each"),
        ({"keep": 2}, "a share from 0 to 1"),
        ({"keep": math.nan}, "a share from 0 to 1"),
        ({"keep": 1.0}, "none to replace"),
        ({"sample": torch.tensor([[1, 257]])}, "outside the teacher's vocabulary"),
        ({"sample": torch.tensor([[1]])}, "at least two tokens"),
    ],
)
def test_bad_arguments(teacher, options, message):
    with pytest.raises(ValueError, match=message):
        fla.linearize(teacher, **options)
