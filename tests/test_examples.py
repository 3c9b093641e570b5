import codecs
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from fla.evals.user_input import read_text, split_text

EXAMPLES = Path(__file__).parents[1] / "examples"
TINY = {"model_type": "gated_deltanet", "hidden_size": 64, "num_hidden_layers": 1, "num_heads": 1, "head_dim": 64}


def losses(output):
    return [float(number) for number in re.search(r"loss: ([\d.]+) nats.*model: ([\d.]+)\)", output).groups()]


def test_train_continue_and_generate(script):
    Path("config.json").write_text(json.dumps(TINY | {"expand_v": 1}, indent=2), "utf-16", newline="\r\n")
    Path("book.txt").write_text(topics["specialnames"], "utf-8-sig", newline="\r\n")
    common = "train.py --text book.txt --length 64"
    loss, unigram = losses(script(f"{common} --config config.json --steps 60 --learning-rate 0.01 --output first"))
    assert loss < unigram - 0.5
    continued, _ = losses(script(f"{common} --checkpoint first --steps 1 --learning-rate 1e-9 --output second"))
    assert continued == pytest.approx(loss, abs=0.002)

    greedy = "--prompt Füße --temperature 0 --max-new-tokens 20"
    text = script(f"generate.py first {greedy}")
    assert text.startswith("Füße") and len(text) > 20
    assert script(f"generate.py second {greedy}") == text
    samples = [script(f"generate.py first --max-new-tokens 20 --seed {seed}") for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]

    weights = Path("second/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(SystemExit, match="Cannot load the checkpoint in second"):
        script("generate.py second")


def test_held_out_help_topics_are_not_in_the_training_text():
    training, held_out = split_text("\n".join(topics.values()))
    seen = " ".join(training.split())
    lines = [" ".join(line.split()) for line in held_out.splitlines() if len(line.strip()) >= 40]
    assert len(lines) > 100
    assert not [line for line in lines if line in seen]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_as_people_save_it(script, encoding, newline):
    Path("text").write_bytes(f"\ufeffnaïve{newline}λ{newline}".encode(encoding))
    assert read_text(Path("text")) == "naïve\nλ\n"


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("--text absent", b"", "Cannot read absent: No such file"),
        ("--text file", "one\nnaïve text".encode("cp1252"), "file: the text is not UTF-8 at byte 6"),
        ("--text file", codecs.BOM_UTF8, "has 0 tokens"),
        ("--text file", b"The same again.\n\n" * 500, "held-out .* has 0 tokens"),
        ("--config file", b'{"model_type": "gated_deltanet",\n}', "not valid JSON.*line"),
        ("--config file", b'{"hidden_size": 64}', 'with a "model_type"'),
        ("--config file", b'{"model_type": "gated_deltanut"}', "not a known"),
        ("--config file", json.dumps(TINY | {"hidden_act": "relu"}).encode(), "hidden_act"),
        ("--config file", b'{"model_type": "gated_deltanet", "norm_eps": NaN}', '"norm_eps" must be a finite'),
        ("--checkpoint absent", b"", "absent is not a checkpoint folder"),
        ("--output file", b"", "Cannot make the folder file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_with_its_cause(script, arguments, content, message):
    Path("file").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        script(f"train.py --output out {arguments}")
    assert not Path("out").exists()
