"""Where the names of upstream FLA 0.6.2 appear, and what happens to those that are left out."""

import importlib.util
import subprocess
import sys
from importlib import import_module

import pytest

import fla
from fla._catalog import ALIASES
from fla._compat.upstream_names import ADDED_NAMES, added_homes
from tests.support.processes import ROOT, run_python

# Hosts whose added names upstream FLA has only in a submodule, which is an alias here.
ONLY_IN_ALIASES = """
    abc attn based delta_rule generalized_delta_rule gla gsa hgrn linear_attn log_linear_attn nsa rebased retention
    rwkv6 rwkv7 simple_gla titans ttt token_shift
""".split()  # noqa: SIM905


def test_the_top_level_has_the_layers_and_the_models_but_no_configs():
    for package in (fla.layers, fla.models):
        for name in package.__all__:
            assert getattr(fla, name, None) is (None if name.endswith("Config") else getattr(package, name))
    assert "GatedDeltaNet" in fla.__all__


def test_every_added_name_is_in_its_module_and_in_each_alias_of_that():
    for host in ADDED_NAMES:
        for path in (host, *(alias for alias, real in ALIASES.items() if real == host)):
            for name, home in added_homes(host).items():
                assert getattr(import_module(path), name) is vars(import_module(home))[name], (path, name)


def test_a_submodule_does_not_hide_the_function_of_its_name():
    for name in ("matmul", "sinkhorn", "softplus", "solve_tril"):
        assert getattr(import_module(f"fla.ops.utils.{name}"), name) is getattr(fla.ops.utils, name)


def test_nothing_here_loads_the_added_names_and_star_imports_need_no_triton():
    run_python("""
        import sys
        sys.modules["triton"] = None
        from fla import GatedDeltaNet, RWKV6Attention
        assert not {"fla._compat.upstream", "transformers"} & set(sys.modules)
        from fla.ops.utils import *
        from fla.utils import *
        assert (callable(solve_tril), IS_GATHER_SUPPORTED, autotune_cache_kwargs) == (True, False, {})
    """)


@pytest.mark.parametrize(
    ("line", "public"),
    [
        ("from fla.ops.common.chunk_h import chunk_fwd_h", "`fla.ops`: chunk_gated_delta_rule, chunk_kda"),
        ("from fla.ops.gated_delta_rule.wy_fast import recompute_w_u_fwd", "chunk_gated_delta_rule"),
        ("from fla.ops.gla.chunk import chunk_gla_fwd_o_gk", "`fla.ops.gla`: chunk_gla"),
        ("from fla.ops.kda import chunk_intra", "`fla.ops.kda`: chunk_kda"),
        ("import fla.ops.generalized_delta_rule.dplr.chunk_A_fwd", "chunk_dplr_delta_rule"),
        ("from fla.modules.layernorm import layer_norm_fwd", "`fla.modules.norm`: .*RMSNorm"),
        ("from fla.modules.convolution import causal_conv1d_fwd", "ShortConvolution"),
        ("from fla.modules.grpo import grpo_fwd_kernel", "`fla.modules.grpo`$"),
        *(
            (f"from fla.ops.{file}.fused_recurrent import fused_recurrent_{file}_fwd", f"fused_recurrent_{file}")
            for file in ("delta_rule", "gated_delta_rule", "precond_gated_delta_rule", "comba")
        ),
    ],
)
def test_a_kernel_stage_is_refused_with_the_name_of_the_public_op(line, public):
    with pytest.raises(ImportError, match=f"kernel stages are left out.*{public}"):
        exec(line, {})


@pytest.mark.parametrize(
    "line", ["from fla.backends import register", "from fla import backends", "import fla.ops.backends"]
)
def test_the_registry_of_backends_is_refused_by_name(line):
    with pytest.raises(ImportError, match="registry of backends is left out"):
        exec(line, {})


def test_asking_whether_a_stage_exists_raises_nothing():
    assert importlib.util.find_spec("fla.backends") is None and not hasattr(fla, "backends")
    assert importlib.util.find_spec("fla.ops.common") is importlib.util.find_spec("fla.ops.kda.wy_fast") is None
    assert not hasattr(fla.ops, "common") and not hasattr(fla.ops.gla.chunk, "chunk_gla_fwd")


@pytest.mark.slow
def test_a_type_checker_sees_the_public_names(tmp_path):
    hosts = [host for host in ADDED_NAMES if host.rpartition(".")[2] not in ONLY_IN_ALIASES]
    names = {host: added_homes(host) for host in hosts} | {"fla": fla.__all__}
    names |= {path: import_module(path).__all__ for path in ("fla.modules.grpo", "fla.models.configuration_utils")}
    lines = [f"from {path} import {name} as x{n}_{name}" for n, path in enumerate(names) for name in names[path]]
    (tmp_path / "user.py").write_text("\n".join([*lines, "from fla import Nothing"]))
    options = ["--follow-imports=silent", "--no-site-packages", "--no-error-summary", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "user.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    (error,) = (report.stdout + report.stderr).splitlines()
    assert '"Nothing"' in error
