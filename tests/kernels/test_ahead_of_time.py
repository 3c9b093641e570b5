"""Every kernel compiles for each supported kind of card, and fits its shared memory."""

import pytest

from fla.utils import hardware
from tests.support.ahead_of_time import CARDS, compile_workload

EACH_KERNEL = [
    "tests.kernels.workload_recurrence:run",
    "tests.kernels.workload_nn:run",
    "tests.modules.test_moe:workload",
    "tests.kernels.workload_scan:run",
    "tests.kernels.workload_slots:steps",
    "tests.kernels.workload_around_passes:run",
    "tests.kernels.workload_families:run",
    "tests.kernels.workload_attention:run",
]
WORKLOADS = [
    pytest.param([",".join(EACH_KERNEL), "--quick"], id="each kernel"),
    pytest.param([",".join(EACH_KERNEL)], id="each variant", marks=pytest.mark.slow),
    *(
        pytest.param([f"tests.kernels.workload_recurrence:{n}"], id=n, marks=pytest.mark.slow)
        for n in ("run_grid", "run_rest")
    ),
    pytest.param(["tests.kernels.workload_attention:run_rest"], id="attention", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("target", CARDS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_compiles_and_fits(workload, target):
    pytest.importorskip("triton")
    kernels = compile_workload(target, *workload)
    assert kernels
    assert [kernel for kernel in kernels if kernel["shared"] > CARDS[target].shared_bytes] == []


@pytest.mark.gluon
def test_the_hopper_kernels_compile_and_fit():
    pytest.importorskip("triton")
    if not hardware.runs_gluon(90):
        pytest.skip("`make test-gluon` runs this on a release of Triton that takes them")
    kernels = compile_workload("sm_90", "tests.kernels.workload_recurrence:run_hopper")
    assert {"fused_forward", "fused_backward", "prepare_pairs"} <= {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["shared"] > CARDS["sm_90"].shared_bytes] == []
