"""The changes that importing `fla` makes to transformers."""

import pytest

from fla._compat.hf_auto import accept_byte_order_marks
from tests.support.processes import run_python


@pytest.mark.parametrize(
    "start", ["import fla; from transformers import Mamba2Config", "from transformers import Mamba2Config; import fla"]
)
def test_only_configs_that_share_a_type_with_ours_are_changed(start, tmp_path):
    run_python(f"""
        {start}
        import json
        from transformers import AutoConfig, LlamaConfig
        assert not hasattr(LlamaConfig.from_dict, "__wrapped__")

        def read(reader, **fields):
            with open({str(tmp_path / "config.json")!r}, "w") as file:
                json.dump(dict(model_type="mamba2", **fields), file)
            return type(reader.from_pretrained({str(tmp_path)!r}))

        assert read(AutoConfig) is read(Mamba2Config, fuse_norm=True) is Mamba2Config
        assert read(AutoConfig, fuse_norm=True) is fla.models.Mamba2Config
    """)


def test_a_release_without_the_private_config_reader_is_left_alone():
    class Config:
        pass

    accept_byte_order_marks(Config)
    assert not hasattr(Config, "_dict_from_json_file")
