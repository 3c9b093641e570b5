import json
import re
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fla.evals import inputs, needle, perplexity, results
from fla.evals.user_input import byte_tokenizer, load_checkpoint
from fla.models import MambaConfig, MambaForCausalLM
from fla.utils.tree import tensors_in

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Füße und naïve λ\u2028 on one line.", "A second document,\nwhich is rather longer than the first one is."]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
QUESTIONS = [("Paris is the capital of", " France"), ("Two and two make", " four"), ("Snow is", " white")]


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, path, **_: path.touch())


def plain_losses(ids):
    model, ids = load_checkpoint(Path("gated_deltanet"))[0], torch.tensor(ids)
    return F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none").detach()


def test_streamed_perplexity_equals_one_call(command):
    Path("book.txt").write_text(TEXTS[1], "utf-8")
    result = command("perplexity gated_deltanet --text book.txt --chunk 13")
    losses = plain_losses(inputs.encode(byte_tokenizer(), TEXTS[1]))
    assert result["perplexity"] == pytest.approx(losses.mean().exp().item(), rel=1e-5)
    assert [part["up_to"] for part in result["by_position"]] == [16, 32, len(losses)]
    expected = [part.mean().item() for part in losses.tensor_split([16, 32])]
    assert [part["loss"] for part in result["by_position"]] == pytest.approx(expected, rel=1e-5)
    assert Path("runs/perplexity.png").read_bytes().startswith(b"\x89PNG")


def test_joined_and_cut_documents_score_each_token_once(command, without_plots):
    Path("a.jsonl").write_text(LINES, "utf-8")
    first, second = (inputs.encode(byte_tokenizer(), text) for text in TEXTS)
    for options, documents in (("", [first, second]), ("--join", [[*first, 256, *second]])):
        losses = torch.cat([plain_losses(ids[i : i + 26]) for ids in documents for i in range(0, len(ids) - 1, 25)])
        for limit in (1000, 60):
            result = command(f"perplexity gated_deltanet --text a.jsonl --length 25 --max-tokens {limit} {options}")
            assert result["tokens"] == len(losses[:limit])
            assert result["loss"] == pytest.approx(losses[:limit].mean().item(), rel=1e-5)


def test_a_recurrent_model_streams_in_constant_memory():
    model, sizes = MambaForCausalLM(MambaConfig(hidden_size=16, num_hidden_layers=1, vocab_size=9)).eval(), []

    def note(module, arguments, output):
        cache = output.get("cache", output.get("past_key_values"))
        sizes.append(sum(x.untyped_storage().nbytes() for x in tensors_in((output.logits, list(cache)))))

    model.register_forward_hook(note)
    assert perplexity.measure(model, [torch.randint(9, (321,))], 64, None)["tokens"] == 320
    assert len(sizes) == 5 and max(sizes) == sizes[1]


def test_a_type_that_transformers_has_too_loads_as_ours(tmp_path):
    MambaForCausalLM(MambaConfig(hidden_size=16, num_hidden_layers=1, vocab_size=257)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert type(load_checkpoint(tmp_path)[0]) is MambaForCausalLM


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_json_lines_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "DATA.JSONL"
    path.write_text("\n" + LINES.replace("}\n", "}\n \n") + '{"text": ""}', encoding, newline=newline)
    assert list(inputs.documents(SimpleNamespace(text=path, field="text"))) == TEXTS


def test_a_data_set_and_a_hub_name(command, monkeypatch, without_plots):
    Path("data").mkdir()
    Path("data/test.jsonl").write_text(LINES, "utf-8")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(inputs, "snapshot_download", lambda name, **_: name.removeprefix("someone/"))
    expected = command("perplexity llama --text data/test.jsonl --unconverted")["loss"]
    assert command("perplexity someone/llama --dataset data")["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("", b'{"text": "a"}\n\n{"text":\n"b"}', "a.jsonl, line 3: not a whole JSON value"),
        ("", b'{"body": "a"}', r"line 1: .*--field.*\['body'\]"),
        ("", b'{"text": null}', "is a string, got {'text': None}"),
        ("", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("", '{"text": "naïve"}'.encode("cp1252"), "a.jsonl: the text is not UTF-8 at byte 12"),
        ("", b"\n", "no document of two tokens"),
        ("--text a.json", b"", "in a .jsonl file"),
        ("--output a.jsonl", b"", "ends in .json"),
        ("--output a.jsonl/b.json", b"", "Cannot make the folder a.jsonl"),
        ("--device abacus", b"", "Cannot use --device abacus"),
        ("--import absent", b"", "Cannot --import absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_with_its_cause(command, arguments, content, message):
    Path("a.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        command(f"perplexity gated_deltanet --text a.jsonl {arguments}")
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("fault", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "Full"), SystemExit)]
)
def test_a_failed_write_leaves_the_old_result(tmp_path, monkeypatch, fault, seen):
    def write_half(self, text, encoding):
        self.write_bytes(text[:5].encode())
        raise fault

    path = tmp_path / "result.json"
    results.write_json(path, {"loss": torch.tensor([1, torch.nan])})
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(seen):
        results.write_json(path, {"loss": 2})
    assert list(tmp_path.iterdir()) == [path] and json.loads(path.read_text()) == {"loss": [1, None]}


def test_needles_lie_at_their_depth_and_answers_reach_their_cell(command, monkeypatch):
    """The engine's answers are those of `generate`. Then a reader that forgets stands in for the random model."""
    line = "needle gated_deltanet --lengths 120 300 --depths 0 50 100 --trials 1"
    trial = command(line)["trials"][4]
    model, tokenizer = load_checkpoint(Path("gated_deltanet"))
    prompt = needle.hide(tokenizer, inputs.encode(tokenizer, needle.FILLER), 300, 50, trial["name"], trial["number"])
    output = model.generate(torch.tensor([prompt]), max_new_tokens=needle.ANSWER_TOKENS, do_sample=False)
    assert len(prompt) == 300 and trial["answer"] == tokenizer.decode(output[0, 300:], skip_special_tokens=True)

    def read_the_end(self, prompts, **options):
        return [SimpleNamespace(text=" ".join(re.findall(r"\d+", tokenizer.decode(ids[-250:])))) for ids in prompts]

    monkeypatch.setattr(needle.Engine, "generate", read_the_end)
    assert command(line)["accuracy"] == [[1, 1, 1], [0, 1, 1]]
    assert needle.is_found(1234567, " 1,234,567.") and not needle.is_found(1234567, " 12345678")
    with pytest.raises(SystemExit, match="but --lengths has 20"):
        command("needle gated_deltanet --lengths 20")


@pytest.fixture
def answers(command, monkeypatch):
    """Runs a local task of each kind. Returns the metrics, the log-likelihoods and the generated texts."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    choices = [answer for _, answer in QUESTIONS]
    rows = [{"question": question, "answer": answer, "label": i} for i, (question, answer) in enumerate(QUESTIONS)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = {
        "multiple_choice": {"doc_to_choice": choices, "doc_to_target": "label"},
        "loglikelihood_rolling": {"doc_to_target": "question"},
        "generate_until": {"doc_to_target": "answer", "generation_kwargs": {"until": ["."], "max_gen_toks": 4}},
    }
    for kind, fields in tasks.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
        task = {"task": kind, "output_type": kind, "doc_to_text": "question", "target_delimiter": ""}
        Path(f"{kind}.yaml").write_text(json.dumps(task | data | fields))

    def run(arguments):
        result = command(f"harness {arguments} --samples --tasks {' '.join(f'{kind}.yaml' for kind in tasks)}")
        chosen, rolled, texts = ([row["filtered_resps"] for row in result["samples"][kind]] for kind in tasks)
        metrics = [x for kind in tasks for x in result["results"][kind].values() if isinstance(x, float)]
        return [*metrics, *(pair[0] for row in chosen for pair in row), *(row[0] for row in rolled)], texts

    return run


def assert_same_answers(ours, expected):
    assert ours[0] == pytest.approx(expected[0], rel=1e-4) and ours[1] == expected[1]


def test_harness_scores_do_not_depend_on_the_batch_size(answers):
    alone = answers("gated_deltanet --batch-size 1")
    assert_same_answers(answers("gated_deltanet --batch-size 4"), alone)
    ids = inputs.encode(byte_tokenizer(), QUESTIONS[-1][0])
    assert alone[0][-1] == pytest.approx(-plain_losses([256, *ids]).sum().item(), rel=1e-5)


@pytest.mark.slow
def test_converted_smollm2_scores_as_the_original(command, answers):
    Path("book.txt").write_text(topics["specialnames"][:3000], "utf-8")
    ours = command(f"perplexity {SMOL} --text book.txt --chunk 200")
    original = command(f"perplexity {SMOL} --text book.txt --unconverted")
    assert ours["perplexity"] == pytest.approx(original["perplexity"], rel=1e-5) and ours["perplexity"] < 30
    scores = answers(f"{SMOL} --batch-size 4"), answers(f"{SMOL} --batch-size 1 --unconverted")
    print(ours["tokens"], ours["perplexity"], original["perplexity"], *scores)
    assert_same_answers(*scores)


@pytest.mark.slow
def test_smollm2_finds_a_needle(command):
    assert command(f"needle {SMOL} --lengths 128 --depths 0 100 --trials 1")["accuracy"] == [[1, 1]]
