"""The manual's shell commands. tests/package/test_install.py runs those of `fla`, from an installed package."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.__main__ import SUITES
from fla.cli.arguments import build_parser
from fla.evals.arguments import build_parser as build_eval_parser
from tests.support.manual import commands
from tests.support.processes import ROOT
from tests.support.shell import write_inputs


def starting_with(*start):
    return [words for words in commands() if words[: len(start)] == list(start)]


def test_each_program_is_one_that_a_test_covers():
    tested_elsewhere = {"curl", "printf", "uv"}  # in tests/package/test_install.py
    freezing_a_release = {"git", ".venv/bin/python"}
    here = {"fla", "make", "pip", "python", "torchrun"}
    assert {words[0] for words in commands()} <= here | tested_elsewhere | freezing_a_release


@pytest.mark.parametrize("words", starting_with("fla"), ids=" ".join)
def test_the_options_of_fla_exist(words):
    parser, arguments = (build_eval_parser(words[2]), words[3:]) if words[1] == "eval" else (build_parser(), words[1:])
    assert parser.parse_known_args(arguments)[1] == []


def test_the_targets_extras_and_suites_exist():
    makefile, project = ((ROOT / name).read_text(encoding="utf-8") for name in ("Makefile", "pyproject.toml"))
    workflow = (ROOT / ".github/workflows/ci.yml").read_text(encoding="utf-8")
    targets = [words[1] for words in starting_with("make")] + re.findall(r"run: make ([\w-]+)", workflow)
    assert targets and all(f"\n{target}:" in makefile for target in targets)
    extras = [word[2:-1].split(",") for words in starting_with("pip") for word in words if word.startswith(".[")]
    assert extras and all(f"\n{extra} = [" in project for names in extras for extra in names)
    lines = [" ".join(words[3:]) for words in starting_with("python", "-m", "benchmarks")]
    assert lines and {suite for line in lines for suite in line.partition("--")[0].split()} <= set(SUITES)


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    write_inputs(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    launchers = {"python": [], "torchrun": ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]}
    scripts = [words for words in commands() if any(word.startswith("examples/") for word in words)]
    for steps, (program, *words) in enumerate(scripts, 2):  # more steps each time, so that a run that resumes has work
        command = [sys.executable, *launchers[program], *words, "--steps", str(steps), "--length", "32"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and "loss" in done.stdout.lower(), done.stdout + done.stderr
    assert len(scripts) >= 3
