"""Each subcommand does a small real job, and bad input gives one line."""

import gc
import io
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fla.cli import doctor
from fla.cli.arguments import build_parser
from fla.cli.main import main
from fla.serving.http import Limits
from fla.utils import hardware
from tests.interop.convert_cases import original
from tests.serving.http_support import chat, transformers_reply
from tests.serving.support import chat_tokenizer
from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on /v1/completions
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HI = {"role": "user", "content": "Hi"}
FEW = ["--max-new-tokens", "6", "--device", "cpu"]


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    return original("llama", vocab_size=260, num_hidden_layers=1, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return str(folder)


def test_help_loads_no_torch():
    text = run_python("""
        import sys
        from fla.cli.main import main
        evals = [f"eval {name}" for name in ("harness", "perplexity", "needle", "compare", "synthetic")]
        for command in ("", "serve", "chat", "generate", "train", "linearize", "convert", "eval", "doctor", *evals):
            try:
                main([*command.split(), "--help"])
            except SystemExit as end:
                assert end.code == 0
        assert not {"torch", "transformers", "fastapi"} & set(sys.modules)
    """)
    assert "--api-key" in text and "--depths" in text


def test_the_servers_defaults_are_the_librarys():
    given = build_parser().parse_args(["serve", "model"])
    assert Limits(given.max_length, given.max_body_bytes, given.max_choices, given.max_pending) == Limits()
    assert given.host == "127.0.0.1"


def test_convert_there_and_back_and_generate_from_each(llama, folder, tmp_path, capsys):
    ours, back = tmp_path / "ours", tmp_path / "back"
    main(["convert", folder, str(ours)])
    main(["convert", str(ours), str(back)])
    assert [json.loads((x / "config.json").read_text())["model_type"] for x in (ours, back)] == ["transformer", "llama"]
    torch.testing.assert_close(load_file(back / "model.safetensors"), llama.state_dict(), rtol=0, atol=0)
    for model, flags, prompt in ((ours, [], "Hi"), (back, ["--chat"], [HI])):
        capsys.readouterr()
        main(["generate", str(model), "--prompt", "Hi", *flags, *FEW])
        assert capsys.readouterr().out == transformers_reply(llama, chat_tokenizer(), prompt, 6) + "\n"


def test_a_long_conversion_shows_progress(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fla.interop.convert.loader.PROGRESS_DELAY", 0)
    main(["convert", folder, str(tmp_path / "ours")])
    assert "Converting: 100%" in capsys.readouterr().err


def test_chat_remembers_until_it_is_cleared(llama, folder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nHi\n/clear\nHi\n"))
    main(["chat", folder, "--system", "Be", *FEW])
    start = [{"role": "system", "content": "Be"}, HI]
    first = transformers_reply(llama, chat_tokenizer(), start, 6)
    second = transformers_reply(llama, chat_tokenizer(), [*start, {"role": "assistant", "content": first}, HI], 6)
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n" and first != second


def test_eval_hands_on_its_options(folder, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "text.txt").write_text("The quick brown fox. " * 8)
    output = tmp_path / "result.json"
    main(
        ["eval", "perplexity", folder, "--text", str(tmp_path / "text.txt"), "--length", "32", "--output", str(output)]
    )
    assert json.loads(output.read_text())["settings"]["length"] == 32


def test_a_config_with_a_byte_order_mark_gives_the_same_text(folder, tmp_path, capsys):
    file = shutil.copytree(folder, tmp_path / "marked") / "config.json"
    file.write_text(file.read_text(), "utf-8-sig")
    printed = []
    for model in (folder, str(file.parent)):
        main(["generate", model, "--prompt", "Hi", *FEW])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != ""


def test_train_then_generate(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n\n" for n in range(100)))
    main(["train", "--output", str(tmp_path), "--text", str(text), "--steps", "2", "--length", "32"])
    assert "Held-out loss" in capsys.readouterr().out
    main(["generate", str(tmp_path), "--prompt", "Hi", *FEW])
    assert len(capsys.readouterr().out) > 1


def test_doctor_passes_and_catches_a_wrong_op(capsys, monkeypatch):
    main(["doctor", "--device", "cpu"])
    text = capsys.readouterr().out
    assert (
        f"torch {torch.__version__.partition('+')[0]}" in text and "plain PyTorch" in text and text.count(": ok") == 3
    )
    good = doctor.RECURRENCES[0]
    wrong = good._replace(recurrent=lambda *inputs, **gates: [1.01 * good.recurrent(*inputs, **gates)[0]])
    monkeypatch.setattr(doctor, "RECURRENCES", [wrong])
    with pytest.raises(SystemExit, match="FAILED"):
        main(["doctor", "--device", "cpu"])


def test_doctor_names_a_mixed_install(tmp_path, monkeypatch, capsys):
    (tmp_path / "fla_core-0.6.2.dist-info").mkdir()
    (tmp_path / "fla_core-0.6.2.dist-info" / "METADATA").write_text("Name: fla-core\nVersion: 0.6.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "RECURRENCES", [])
    main(["doctor", "--device", "cpu"])
    assert "fla-core is installed too" in capsys.readouterr().out


@pytest.mark.slow
def test_doctor_tests_the_kernels(kernel_device, capsys):
    main(["doctor", "--device", str(kernel_device)])
    assert capsys.readouterr().out.count(" backward)") == 6


def test_doctor_says_why_the_hopper_kernels_do_not_run(monkeypatch):
    internals, device = pytest.importorskip("fla.kernels.common.triton_internals"), torch.device("cpu")
    monkeypatch.setattr(hardware, "KERNEL_DEVICES", {"cpu"})
    assert "need an sm_90 GPU" in doctor.kernel_choice(device)
    monkeypatch.setattr(hardware, "gpu", lambda _: hardware.GPU(132, 227 * 1024, 90, gluon=True))
    monkeypatch.setattr(internals, "RELEASE", "9.9")
    assert "checked only on Triton 3.6" in doctor.kernel_choice(device)
    monkeypatch.setenv("FLA_PORTABLE", "1")
    assert "FLA_PORTABLE=1" in doctor.kernel_choice(device)


def test_bad_input_gives_one_line(folder, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            (["prune"], "invalid choice"),
            (["linearize", folder], "--output"),
            (["train", "--output", str(tmp_path), "--steps", "0"], "--steps"),
            (["train", "--output", str(tmp_path), "--text", str(tmp_path / "absent")], "absent"),
            (["eval", "needle", folder, "--trials", "0"], "--trials"),
            (["eval", "synthetic", "sorting", "--models", "gla"], "invalid choice"),
            (["doctor", "--device", "nothing"], "--device"),
            (["generate", folder], "--prompt"),
            (["generate", folder, "--prompt", "a", "--top-p", "2"], "`top_p`"),
            (["generate", folder, "--prompt", "a", "--device", "nothing"], "--device"),
            (["generate", folder, "--text", str(tmp_path / "absent")], "absent"),
            (["chat", str(tmp_path)], "config.json"),
            (["convert", folder, folder], "not an empty folder"),
            (["serve", folder, "--port", "99999"], "--port"),
            (["serve", folder, "--port", str(taken.getsockname()[1])], "in use"),
            (["serve", folder, "--port", "0", "--api-key", ""], "`api_key` is empty"),
            (["serve", folder, "--adapter", "nameless"], "NAME=FOLDER"),
        ):
            capsys.readouterr()
            with pytest.raises(SystemExit) as end:
                main(arguments)
            message = capsys.readouterr().err.strip() if end.value.code == 2 else end.value.code
            assert cause in message and "\n" not in message


def test_a_damaged_checkpoint_gives_one_line(folder, tmp_path, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        assert "\n" not in end.value.code
        return end.value.code

    ours, output = tmp_path / "ours", tmp_path / "output"
    main(["convert", folder, str(ours)])
    weights = load_file(ours / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, ours / "model.safetensors", {"format": "pt"})
    assert "lm_head.weight is missing" in refusal("convert", ours, output)
    (ours / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load" in refusal("convert", ours, output)

    theirs = shutil.copytree(folder, tmp_path / "theirs")
    assert "not a checkpoint folder" in refusal("chat", theirs / "config.json")
    original("llama", vocab_size=50, num_hidden_layers=1).save_pretrained(theirs)
    assert "vocabulary of 50" in refusal("train", "--checkpoint", theirs, "--output", output)
    (theirs / "tokenizer.json").write_text("{}")
    assert "Cannot load" in refusal("chat", theirs)
    capsys.readouterr()
    assert "Cannot load" in refusal("convert", theirs, output, "--traceback")
    assert "Traceback" in capsys.readouterr().err
    (theirs / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": "wide"}))
    assert "config.json" in refusal("chat", theirs)
    assert not output.exists()


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.delitem(sys.modules, "fla.cli.serve", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SystemExit, match=r"needs uvicorn: pip install 'fla-zoo\[serve\]'"):
        main(["serve", folder, "--port", "0"])


@pytest.mark.parametrize("line", ["eval synthetic parity --models gla", "linearize teacher --output out"])
def test_a_missing_extra_is_named_before_the_work(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match=r"needs matplotlib: pip install 'fla-zoo\[evals\]'"):
        main(line.split())
    assert not list(tmp_path.iterdir())


@contextmanager
def server_process(model, *options):
    command = [sys.executable, "-m", "fla", "serve", model, "--port", "0", "--device", "cpu", "--api-key", "key"]
    with subprocess.Popen([*command, *options], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            (url,) = re.findall(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())
            with openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=300) as client:
                yield process, client
        finally:
            process.kill()


@pytest.mark.parametrize("flags", [["--speculate", "lookup"], ["--speculate", "FOLDER"], ["--deterministic"]], ids=str)
def test_the_servers_modes_reach_its_engine(folder, flags):
    from fla.cli.serve import _load_engine

    flags = [flag.replace("FOLDER", folder) for flag in flags]
    engine = _load_engine(build_parser().parse_args(["serve", folder, "--device", "cpu", *flags]))
    engine.generate(["Hi"], max_new_tokens=3, ignore_eos=True)
    assert (engine.stats.drafted_tokens == 0) == (engine._runner.determinism is not None) == (len(flags) == 1)


def test_the_garbage_collector_skips_what_the_server_has_loaded(folder, monkeypatch):
    tracked = [len(gc.get_objects())]
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: tracked.append(len(gc.get_objects())))
    try:
        main(["serve", folder, "--port", "0", "--device", "cpu"])
    finally:
        gc.unfreeze()
    assert tracked[1] < tracked[0] / 100


def test_sigterm_lets_a_running_request_end(folder):
    with server_process(folder, "--max-length", "300") as (process, client):
        options = {"max_tokens": 200, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(model=folder, prompt="Hi", stream=True, **options)
        assert next(stream).choices[0].finish_reason is None
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 200
        assert process.wait(60) in (0, -signal.SIGTERM)


@pytest.mark.slow
def test_a_pretrained_model_is_served_by_name_with_the_greedy_text_of_transformers():
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL).float(), AutoTokenizer.from_pretrained(SMOL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object", **schema}}}
    with server_process(SMOL) as (_, client):
        (choice,) = chat(client, messages, model=SMOL, max_tokens=24).choices
        text = client.completions.create(model=SMOL, prompt="日本の首都は", temperature=0).choices[0].text
        record = chat(client, messages, model=SMOL, max_tokens=24, response_format=form).choices[0].message.content
    assert (
        choice.message.content == transformers_reply(model, tokenizer, messages, 24) and choice.finish_reason == "stop"
    )
    assert text == transformers_reply(model, tokenizer, "日本の首都は", 16)
    assert json.loads(record) == {"city": "Paris"}
