"""`fla linearize`, from a teacher's folder to a chat with the hybrid."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from fla.cli import linearize
from fla.cli.main import main
from tests.serving.support import CHAT_TEMPLATE
from tests.support.processes import ROOT

pytest.importorskip("matplotlib")
SMALL = "linearize teacher --output out --device cpu --length 32 --batch-size 4 --tokens 1280 --requests 20"


@pytest.fixture(autouse=True)
def folder(teacher_folder, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("teacher").symlink_to(teacher_folder)
    Path("book.txt").write_text(text, "utf-16")


def test_it_resumes_reports_and_chats(capsys, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    line = f"{SMALL} --text book.txt --write 64 --layers 2"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(linearize, "measure", interrupt)
        main(line.split())
    trained = Path("out/model.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="whose mixer was gated_deltanet, not kda"):
        main(f"{line} --mixer kda".split())
    capsys.readouterr()
    main(line.split())
    printed, report = capsys.readouterr().out, json.loads(Path("out/report.json").read_text())
    assert "train_loss" not in printed and Path("out/model.safetensors").read_bytes() == trained
    assert Path("out/report.png").stat().st_size and not Path("out/checkpoints").exists()
    teacher, hybrid = report["teacher"], report["hybrid"]
    assert teacher["kl"] == pytest.approx(0, abs=1e-6) and hybrid["kl"] > 1e-3 and hybrid["softmax_layers"] == [2]
    kv_cache, state = 128 * 2 * 16, 2 * 16 * 16 + 3 * 32 * 4
    assert (teacher["cache_bytes"], hybrid["cache_bytes"]) == (4 * 4 * kv_cache, 4 * (kv_cache + 3 * state))
    assert hybrid["recall"] == {"128": 0} and hybrid["tokens_per_second"] > 0
    assert f"{hybrid['perplexity']:.2f}" in printed and "Needles found in 128 tokens" in printed

    assert AutoTokenizer.from_pretrained("out").chat_template == CHAT_TEMPLATE
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    main(["chat", "out", "--max-new-tokens", "6", "--device", "cpu"])
    assert capsys.readouterr().out.strip()
    with pytest.raises(SystemExit, match="not an empty folder"):
        main(line.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text short.txt", "too little text: it does not fill two rows"),
        ("--text book.txt --tokens 100000000", "too little text"),
        ("--write 64", "too little text"),
        ("--text book.txt --tokens 500", "one step takes 128"),
        ("--layers 4", "must name layers"),
        ("--layers 1 --even", "cannot go with --layers"),
        ("--keep 1.5", "a share from 0 to 1"),
        ("--context 20", "at least 128"),
        ("--text absent.txt", "Cannot read absent.txt"),
        ("--mixer lstm", "^2$"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message):
    Path("short.txt").write_text("Hello.")
    with pytest.raises(SystemExit, match=message):
        main(f"{SMALL} {options}".split())
    assert not Path("out").exists()


def test_a_folder_that_cannot_be_made_is_refused_before_the_teacher_writes(monkeypatch):
    monkeypatch.setattr(linearize, "written_rows", lambda *args: pytest.fail("the teacher wrote"))
    with pytest.raises(SystemExit, match="Not a directory"):
        main(f"{SMALL} --output book.txt/out".split())


def test_a_run_that_was_stopped_while_it_saved_its_text_starts_again(monkeypatch):
    def interrupt(text, file):
        Path(file).write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(linearize, "save_file", interrupt)
    for _ in range(2):
        with pytest.raises(SystemExit, match="130"):
            main(f"{SMALL} --text book.txt".split())


@pytest.mark.slow
def test_two_processes_share_the_budget_and_the_teachers_writing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "fla"]
    printed = subprocess.run(
        [*command, *SMALL.split(), "--tokens", "2560"], capture_output=True, text=True, timeout=600
    )
    assert printed.returncode == 0, printed.stderr
    assert "with 576 of text and 64 held out" in printed.stdout and "8/8" in printed.stderr
    assert len(json.loads(Path("out/report.json").read_text())["hybrid"]["softmax_layers"]) == 1
