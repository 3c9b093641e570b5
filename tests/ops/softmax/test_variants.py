"""The kernels of the attention variants against float64, on each layout of keys."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.meters import peak_mib
from fla import ops
from fla.ops.softmax.kv import DenseKV, PackedKV, PagedKV
from tests.ops.softmax import variants
from tests.ops.softmax.variants import VARIANTS, dense_errors, draw, packed_errors, padded_errors, paged_errors
from tests.support.compare import HALF
from tests.support.tolerances import ATTENTION_TOLERANCE

HAS_GPU = torch.cuda.is_available()
SLOW_WITHOUT_GPU = [] if HAS_GPU else [pytest.mark.slow]
WITH_ALL_OPTIONS = ["forgetting-window", "parallax-window", "stick-own", "wall-all", "path-gate", "deltaformer"]
PLAIN = ["forgetting", "parallax", "stick", "wall", "path"]


def each(fast=(), slow=()):
    return pytest.mark.parametrize("name", [*fast, *(pytest.param(name, marks=SLOW_WITHOUT_GPU) for name in slow)])


def assert_small(errors, dtype, slack=1):
    assert {key: error for key, error in errors.items() if not error <= slack * ATTENTION_TOLERANCE[dtype]} == {}


@each([*PLAIN, "deltaformer"])
def test_dense(name, kernel_device):
    """Six blocks, so that the tree has a node that is merged from two."""
    shape = (3, 1100) if HAS_GPU else (1, 330)
    given = draw(name, shape, HALF, heads=(12, 4) if HAS_GPU else (1, 1))
    assert_small(dense_errors(name, given, kernel_device, HALF), HALF)


@each(WITH_ALL_OPTIONS)
def test_packed_with_empty_and_one_token_documents(name, kernel_device):
    documents = [1, 0, 140, 20, *([64, 700, 0] if HAS_GPU else [])]
    assert_small(packed_errors(name, kernel_device, torch.float16, documents), torch.float16)


@each(slow=WITH_ALL_OPTIONS)
def test_packed_after_a_history(name, kernel_device):
    assert_small(packed_errors(name, kernel_device, torch.float16, [1, 0, 400, 20], [1, 0, 140, 0]), torch.float16)


@pytest.mark.slow
@each(WITH_ALL_OPTIONS)
def test_a_padded_cache_with_queries_that_see_no_key(name, kernel_device):
    assert_small(padded_errors(name, kernel_device, torch.bfloat16, [330, 0, 7], 20), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "dtype", "width"),
    [("wall", HALF, 24), pytest.param("wall-all", torch.float16, 128, marks=SLOW_WITHOUT_GPU)],
)
def test_wall_without_gradients(name, dtype, width, kernel_device):
    """A padded cache, with queries that see no key and gates that erase a channel."""
    lengths = [1500 if HAS_GPU else 200, 0, 1, 70]
    given = draw(name, (4, lengths[0]), dtype, widths=(width, width))
    given["g"][:, 5::37, ..., ::5] = -torch.inf
    given = variants.with_queries(given, (slice(None), slice(-90, None)))

    def padded(k, v, to):
        return DenseKV(k, v, to(torch.tensor(lengths))), None

    assert_small(variants.errors(name, given, kernel_device, dtype, padded, False), dtype)


@pytest.mark.gpu
def test_wall_without_gradients_takes_little_more_memory_than_its_output():
    q, k, v, g = (x.to("cuda", HALF) for x in draw("wall", (1, 8192), HALF, widths=(64, 64)).values())
    assert peak_mib(lambda: ops.parallel_wall_attn(q, k, v, g)) < 2.5 * q.nbytes / 2**20


@pytest.mark.slow
@each([*PLAIN, "deltaformer"])
def test_the_widest_heads(name, kernel_device):
    widths = (256, 256) if name == "deltaformer" else (128, 128)
    assert_small(packed_errors(name, kernel_device, HALF, [330, 3], widths=widths), HALF)


@each(WITH_ALL_OPTIONS, PLAIN)
@pytest.mark.parametrize("queries", [1, pytest.param(3, marks=SLOW_WITHOUT_GPU)])
def test_pages_with_nan_where_unused(name, queries, kernel_device):
    dtype, page_size = (torch.bfloat16, 72) if name in WITH_ALL_OPTIONS else (torch.float16, 12)
    lengths = [1500, 0, queries, 77] if HAS_GPU else [80, 0]
    assert_small(paged_errors(name, kernel_device, dtype, lengths, queries, page_size), dtype)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(HALF, 24), *(pytest.param(*x, marks=SLOW_WITHOUT_GPU) for x in [(torch.float16, 128), (torch.float32, 24)])],
)
def test_path_decodes_a_split_history(dtype, width, kernel_device):
    lengths = [9000, 0, 70] if HAS_GPU else [270, 70]
    assert_small(paged_errors("path-gate", kernel_device, dtype, lengths, 1, 16, widths=(width, 40)), dtype)


@pytest.mark.slow
def test_path_decodes_nearly_equal_reflections(kernel_device):
    given = draw("path", (1, 9000 if HAS_GPU else 270), torch.float16)
    given["w"], given["beta"] = F.normalize(1 + given["w"], dim=-1).float().double(), (2 - given["beta"] / 64)
    given = variants.with_queries(given, (slice(None), slice(-1, None)))
    errors = variants.errors("path", given, kernel_device, torch.float16, lambda k, v, _: (DenseKV(k, v), None), False)
    assert_small(errors, torch.float16)


@each(slow=WITH_ALL_OPTIONS)
def test_decoding_from_a_dense_cache_in_float32(name, kernel_device):
    assert_small(padded_errors(name, kernel_device, torch.float32, [150, 0, 1], 1, False), torch.float32)


@pytest.mark.parametrize("fault", ["no such page", "too few columns"])
def test_a_table_that_does_not_fit_gives_nan_to_its_sequence(fault, kernel_device):
    given, table = variants.in_pages("forgetting", HALF, [40, 30], 1, 16)
    lengths = torch.tensor([40 if fault == "no such page" else 49, 30], dtype=torch.int32)
    if fault == "no such page":
        table[0, 1] = len(given["k"])
    given = {name: x.nan_to_num() for name, x in given.items()}
    found = variants.results(
        "forgetting", given, kernel_device, HALF, lambda k, v, to: (PagedKV(k, v, to(table), to(lengths)), None), False
    )["output 0"]
    assert found[0].isnan().all() and found[1].isfinite().all()


@pytest.mark.parametrize("shift", [0, 1], ids=["spent early", "never spent"])
def test_stickbreaking_over_several_waves(shift, kernel_device, monkeypatch):
    """Without the shift a block stops after a few hundred keys. With it, every key counts."""
    from fla.kernels.attention_variants import stickbreaking

    monkeypatch.setattr(stickbreaking, "WAVE_BLOCKS", 3)
    given = draw("stick", (1, 450), HALF, heads=(1, 1))
    given |= {"q": (given["q"] + shift).to(HALF).double(), "k": (given["k"] - shift).to(HALF).double()}
    assert_small(dense_errors("stick", given, kernel_device, HALF), HALF)


@pytest.mark.parametrize(("name", "gate"), [("wall", "g"), ("forgetting", "gate")])
def test_gates_that_erase_everything(name, gate, kernel_device):
    given = draw(name, (1, 1100 if HAS_GPU else 200), HALF, heads=(12, 4) if HAS_GPU else (1, 1))
    given[gate] *= 8
    given[gate][:, 5::37, ..., ::2] = -torch.inf
    assert_small(dense_errors(name, given, kernel_device, HALF), HALF)


def test_path_with_nearly_equal_reflections(kernel_device):
    given = draw("path", (1, 1100 if HAS_GPU else 200), torch.bfloat16, heads=(12, 4) if HAS_GPU else (1, 1))
    given["w"], given["beta"] = F.normalize(1 + given["w"], dim=-1).float().double(), (2 - given["beta"] / 64)
    assert_small(dense_errors("path", given, kernel_device, torch.bfloat16), torch.bfloat16)


@pytest.mark.gpu
@each(WITH_ALL_OPTIONS)
def test_every_run_gives_the_same_bits(name):
    given, cu_seqlens = draw(name, (1, 6000), torch.float16), variants.offsets([5000, 1000])
    first, second = (
        variants.results(
            name, given, "cuda", torch.float16, lambda k, v, to: (PackedKV(k, v, to(cu_seqlens)), None), True
        )
        for _ in range(2)
    )
    assert all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.gpu
def test_deltaformer_ends_on_offsets_that_fall():
    """A GPU's offsets are not checked, and its programs wait for each other."""
    q, k, v = (draw("deltaformer", (1, 900), torch.float16)[name].to("cuda", torch.float16) for name in "qkk")
    o = ops.deltaformer_attn(q, k, v, cu_seqlens=torch.tensor([0, 500, 130, 900], device="cuda"))
    assert o[:, :130].isfinite().all()


@pytest.mark.slow
@each(["forgetting", "parallax", "stick", "wall-all", "path", "deltaformer"])
def test_compiled_with_the_backward_pass(name, kernel_device, monkeypatch):
    torch.compiler.reset()
    given, dtype = draw(name, (1, 70), torch.float16), torch.float16
    arguments = (name, given, kernel_device, dtype, lambda k, v, to: (PackedKV(k, v, to(variants.offsets([70]))), None))
    wanted = variants.results(*arguments, True)
    call = torch.compile(VARIANTS[name].call, fullgraph=True, backend="aot_eager")
    monkeypatch.setitem(VARIANTS, name, VARIANTS[name]._replace(call=call))
    torch.testing.assert_close(variants.results(*arguments, True), wanted, rtol=0, atol=0)
