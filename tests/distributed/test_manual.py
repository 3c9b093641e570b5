"""The samples of docs/distributed.md are one script, which runs on two ranks."""

import os

import pytest
from transformers import AutoModelForCausalLM

from tests.distributed.ranks import on_ranks
from tests.support.manual import samples
from tests.support.stand_ins import QWEN, write_stand_ins


def run_script(folder):
    os.chdir(folder)
    page = {"__name__": __name__}
    exec("\n".join(samples("distributed")), page)
    assert page["loss"].isfinite() and page["hybrid_loss"].isfinite() and page["o"].shape == (1, 16, 2, 16)


def test_the_page_runs(tmp_path):
    pytest.importorskip("transformers.models.qwen3_5", reason="this release of transformers lacks the type")
    write_stand_ins(tmp_path, [QWEN])
    on_ranks(2, run_script, tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "runs/exported").config.model_type == "gated_deltanet"
