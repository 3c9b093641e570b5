import json
import os
import re
import time
from contextlib import closing

import pytest
import torch

from benchmarks import cpu
from benchmarks.pool import ROOT, Job, Library, Worker, warm
from benchmarks.tables import MEANS, Figures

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
