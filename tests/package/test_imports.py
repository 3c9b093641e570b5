import ast
import importlib
import pickle
import pkgutil
from importlib import import_module

import pytest

import fla
from fla import _catalog
from tests.support.processes import ROOT, USE_A_MODEL, run_python

TABLES = {folder: getattr(_catalog, folder.upper()) for folder in ("utils", "ops", "modules", "layers", "models")}


def test_import_fla_loads_three_files_and_the_standard_library():
    loaded = run_python("""
        import sys
        before = set(sys.modules)
        import fla
        print(*sorted(name for name in set(sys.modules) - before if name.split(".")[0] not in sys.stdlib_module_names))
    """)
    hooks = [
        f"fla._compat.{name}"
        for name in ("aliases", "hf_auto", "lazy", "mixed_install", "peft_defaults", "upstream_names")
    ]
    assert loaded.split() == ["fla", "fla._catalog", "fla._compat", *hooks]


def test_ops_modules_and_layers_load_neither_transformers_nor_kernels():
    run_python("""
        import sys, fla
        assert callable(fla.ops.gated_delta_rule.chunk.chunk_gated_delta_rule)  # transformers walks attributes
        assert not any(name.startswith(("fla.modules", "fla.layers")) for name in sys.modules)
        from fla.modules import *
        from fla.layers import *
        assert not {"transformers", "fla.models"} & set(sys.modules)
        free_of_triton = {"fla.kernels.args", "fla.kernels.families", "fla.kernels.families.support"}
        free_of_triton |= {"fla.kernels.common", "fla.kernels.common.replay"}
        assert {name for name in sys.modules if name.startswith("fla.kernels.")} == free_of_triton
    """)


@pytest.mark.parametrize(
    "start",
    [
        "import fla, sys; from transformers import CONFIG_MAPPING",
        "from transformers import CONFIG_MAPPING; import fla, sys",
    ],
)
def test_auto_classes_find_a_model_that_was_never_imported(start):
    listed = "assert 'gated_deltanet' in CONFIG_MAPPING.keys() and 'fla.models' not in sys.modules"
    assert run_python(f"{start}\n{listed}\n{USE_A_MODEL}") == "GatedDeltaNetForCausalLM"


def test_everything_works_without_triton():
    blocked = "import sys; sys.modules['triton'] = None; import fla; assert not fla.utils.hardware.KERNEL_DEVICES"
    assert run_python(blocked + USE_A_MODEL) == "GatedDeltaNetForCausalLM"


def test_transformers_may_import_fla_midway_through_its_own_model():
    if not importlib.util.find_spec("transformers.models.qwen3_next"):
        pytest.skip("this release of transformers does not use fla")
    start = "import transformers.models.qwen3_next.modeling_qwen3_next, fla"
    assert run_python(start + USE_A_MODEL) == "GatedDeltaNetForCausalLM"


def test_a_model_type_that_is_taken_keeps_its_owner():
    run_python("""
        import fla
        from transformers import CONFIG_MAPPING, BitNetConfig
        assert fla.models.BitNetConfig is not BitNetConfig
        assert CONFIG_MAPPING["bitnet"] is BitNetConfig
        assert CONFIG_MAPPING.keys().count("bitnet") == 1
    """)


def test_other_registrations_survive_and_listing_gives_real_classes():
    run_python("""
        from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig
        from transformers.models.auto.configuration_auto import config_class_to_model_type
        early, late = (type(name, (PretrainedConfig,), {"model_type": name}) for name in ("early", "late"))
        AutoConfig.register("early", early)
        import fla
        AutoConfig.register("late", late)
        assert (CONFIG_MAPPING["early"], CONFIG_MAPPING["late"]) == (early, late)
        assert config_class_to_model_type("GatedDeltaNetConfig") == "gated_deltanet"
    """)


def test_registration_is_eager_if_transformers_drops_its_private_table():
    run_python("""
        import sys
        from transformers.models.auto import configuration_auto
        class Mapping(dict):
            def register(self, key, value, exist_ok=False):
                self[key] = value
        configuration_auto.CONFIG_MAPPING = mapping = Mapping()
        import fla
        assert mapping["gated_deltanet"].__name__ == "GatedDeltaNetConfig"
    """)


@pytest.mark.parametrize("path", ["fla.ops.nothing", "fla.ops.nothing.chunk", "fla.ops.gated_delta_rule.wy_fast"])
def test_an_unknown_path_is_an_ordinary_error(path):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(path)
    with pytest.raises(AttributeError):
        pkgutil.resolve_name(path)


def test_an_alias_serves_star_imports_and_old_pickles():
    names = {}
    exec("from fla.modules.layernorm import *", names)
    assert names["RMSNorm"] is fla.modules.RMSNorm
    assert pickle.loads(b"cfla.modules.layernorm\nRMSNorm\n.") is fla.modules.RMSNorm


@pytest.mark.parametrize("folder", TABLES)
def test_type_checkers_see_what_the_catalog_lists(folder):
    package = getattr(fla, folder)
    tree = ast.parse((ROOT / "fla" / folder / "__init__.py").read_text())
    mirrored = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    for file, names in TABLES[folder].items():
        module = import_module(f"fla.{folder}.{file}")
        assert module.__name__ in mirrored
        assert set(names) <= set(getattr(module, "__all__", vars(module))) & set(dir(package))
        assert all(getattr(package, name) is getattr(module, name) for name in names)
