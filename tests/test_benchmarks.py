import json
import os
import re
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from benchmarks import cpu, prefill
from benchmarks.__main__ import flashinfer_if_installed
from benchmarks.pool import ROOT, Job, Library, Worker, warm
from benchmarks.tables import MEANS, Figures
from fla import ops

OURS, PEER, SUITE = Library("ours", ROOT), Library("peer", ROOT), "tests.test_benchmarks:suite"


def suite():
    return {
        "prints": lambda: print("noise") or {"ms": 1},
        "raises": lambda: 1 / 0,
        "dies": lambda: os._exit(1),
        "hangs": lambda: time.sleep(600),
    }


@pytest.mark.slow
def test_a_failing_case_loses_no_other():
    with closing(Worker(OURS)) as worker:
        assert worker.send(SUITE).receive() == {"cases": list(suite())}
        assert "ZeroDivisionError" in worker.send(SUITE, "raises").receive()["error"]
        assert worker.send(SUITE, "dies").receive() == {"error": "its process died"}
        assert worker.send(SUITE, "prints").receive()["ms"] == 1
        assert worker.send(SUITE, "hangs").receive(0.1) == {"error": "out of time"}


@pytest.mark.slow
def test_warming_keeps_to_its_deadline_and_memory():
    jobs = [Job(OURS, SUITE, "hangs"), Job(OURS, SUITE, "prints"), Job(PEER, SUITE, "prints", gib=8)]
    assert warm(jobs, 20, cores=3, gib=10) == {jobs[0], jobs[2]}  # one is cut off, and one never finds memory


def test_rows_are_kept_as_they_come_and_a_mean_needs_all_its_rows(tmp_path):
    figures = Figures(tmp_path / "rows.json")
    for case in (*MEANS["gated delta rule"], *MEANS["KDA"]):
        figures.add(Job(OURS, "speed", case), {"forward ms": 1, "both ms": 2})
        assert case in json.loads(figures.file.read_text())["speed"]["ours"]
        figures.add(Job(PEER, "speed", case), {"forward ms": 16 if case == "long" else 1, "both ms": 6})
    figures.add(Job(PEER, "speed", "kda: long"), {"forward ms": 1, "error": "refused"})
    text = re.sub(" +", " ", figures.tables("speed"))
    assert "| gated delta rule: geometric mean | 2.00× | 3.00× |" in text
    assert "| KDA: geometric mean | 1.00× | |" in text and "- peer, kda: long: refused" in text


def test_the_cpu_benchmark_refuses_models_that_disagree():
    ours, theirs = cpu.build("llama", "small")
    ids = torch.arange(12)[None]
    assert len(cpu.compare((ours, theirs), ids, tokens=2, repeats=1)) == 2
    ours.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
    with pytest.raises(RuntimeError, match="different tokens"):
        cpu.compare((ours, theirs), ids, tokens=2, repeats=1)


def test_flashinfer_is_skipped_where_it_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert flashinfer_if_installed() == []
    assert "pip install flashinfer-python" in capsys.readouterr().err


@pytest.mark.parametrize("sign", [1, -1])
def test_flashinfer_gets_packed_tokens_and_must_agree(monkeypatch, sign):
    def documented(q, k, v, alpha, beta, output_final_state, cu_seqlens, output_state):
        tokens = (x[None] for x in (q, k, v, alpha.log(), beta))
        o, state = ops.chunk_gated_delta_rule(*tokens, output_final_state=output_final_state, cu_seqlens=cu_seqlens)
        return sign * o[0], output_state.copy_(state.mT)

    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", SimpleNamespace(chunk_gated_delta_rule=documented))
    inputs = prefill.draw((2, 10, 1, 2), "cpu")
    both = prefill.with_flashinfer(inputs), prefill.with_fla(inputs)
    if sign == 1:
        assert prefill.check_agreement(*both) < 1e-3
    else:
        with pytest.raises(RuntimeError, match="differs from ours"):
            prefill.check_agreement(*both)
