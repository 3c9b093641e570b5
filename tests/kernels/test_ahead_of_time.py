"""Every kernel compiles for each supported kind of GPU, and fits its shared and tensor memory."""

import pytest

from tests.support.ahead_of_time import GPUS, compile_workload

TENSOR_MEMORY_COLUMNS = 512
EACH_KERNEL = ",".join(
    [
        "tests.kernels.workload_recurrence:run",
        "tests.kernels.workload_nn:run",
        "tests.modules.test_moe:workload",
        "tests.ops.nn.test_sampling:workload",
        "tests.kernels.workload_scan:run",
        "tests.kernels.workload_slots:steps",
        "tests.kernels.workload_around_passes:run",
        "tests.kernels.workload_families:run",
        "tests.kernels.workload_attention:run",
    ]
)
EACH_VARIANT = {
    "each kernel": EACH_KERNEL,
    "small families": "tests.kernels.workload_cells:run",
    "online learners": "tests.kernels.workload_online:run",
    "update rules": "tests.kernels.workload_recurrence:run_grid",
    "sizes and dtypes": "tests.kernels.workload_recurrence:run_rest",
    "attention variants": "tests.kernels.workload_attention_variants:run",
    "wide attention variants": "tests.kernels.workload_attention_variants:run_rest",
    "attention": "tests.kernels.workload_attention:run_rest",
    "sparse attention": "tests.kernels.workload_attention:run_sparse",
}
MAIN_TARGETS = ["sm_80", "sm_86", "sm_90", "sm_100", "gfx942"]


def assert_all_fit(target, workload, *flags):
    pytest.importorskip("triton")
    kernels = compile_workload(target, workload, *flags)
    assert kernels
    assert [kernel for kernel in kernels if kernel["shared"] > GPUS[target].shared_bytes] == []
    assert [kernel for kernel in kernels if kernel["tensor_memory"] > TENSOR_MEMORY_COLUMNS] == []
    assert [kernel for kernel in kernels if kernel.get("clobbered")] == []
    return kernels


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.gluon] if name == "sm_90" else []) for name in MAIN_TARGETS]
)
def test_each_kernel(target):
    assert_all_fit(target, EACH_KERNEL, "--quick")


@pytest.mark.slow
@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("workload", EACH_VARIANT)
def test_each_variant(workload, target):
    assert_all_fit(target, EACH_VARIANT[workload])


@pytest.mark.slow
def test_the_online_learners_before_ampere():
    assert_all_fit("sm_75", "tests.kernels.workload_online:run_float16")


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_every_model_type_at_its_default_heads(target):
    assert_all_fit(target, "tests.kernels.workload_models:run")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90", "sm_100"])
def test_the_fused_decode_step(target):
    assert_all_fit(target, "tests.kernels.workload_decoding:run")


def test_the_widest_heads_fit_tensor_memory():
    kernels = assert_all_fit("sm_100", "tests.kernels.workload_models:run_widest")
    assert any(kernel["tensor_memory"] for kernel in kernels)


@pytest.mark.gluon
@pytest.mark.parametrize(
    ("workload", "names"),
    [
        ("run_hopper", {"fused_forward", "fused_backward", "prepare_pairs", "scan_slices"}),
        pytest.param(
            "run_hopper_by_channel",
            {"prepare_by_channel", "scan_by_channel", "gradients_by_channel"},
            marks=pytest.mark.slow,
        ),
        pytest.param("run_hopper_sizes", {"prepare_pairs", "scan_slices", "chunk_gradients"}, marks=pytest.mark.slow),
    ],
    ids=["heads of 128", "a decay by channel", "other heads"],
)
def test_the_hopper_kernels(workload, names):
    kernels = assert_all_fit("sm_90", f"tests.kernels.workload_recurrence:{workload}", "--gluon")
    assert names == {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["barriers_left"]] == []  # see `retire`
    # Short of registers, ptxas waits after every matmul instruction, which costs a fifth of their time.
    assert [kernel for kernel in kernels if kernel.get("serialized")] == []
    # Spills that miss the small L1 cache cost a tenth of these kernels' time.
    assert [kernel for kernel in kernels if kernel["stack"] > 200] == []


@pytest.mark.gluon
def test_the_gated_matmuls():
    kernels = assert_all_fit("sm_90", "tests.kernels.workload_nn:run_gated_mlp", "--gluon")
    assert [kernel["name"] for kernel in kernels] == ["gated_matmul_forward", "gated_matmul_backward"]
    assert [kernel for kernel in kernels if kernel["barriers_left"] or kernel["serialized"] or kernel["stack"]] == []
