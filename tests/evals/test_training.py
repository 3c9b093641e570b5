from argparse import Namespace
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from fla._catalog import MODEL_TYPES
from fla.evals import synthetic, tasks, training
from fla.evals.additive import Additive
from fla.evals.arguments import TASK_NAMES
from fla.layers import DeltaNet

TINY = "--hidden-size 32 --layers 1 --heads 1"


def settings(**changes):
    defaults = {"hidden_size": 64, "layers": 2, "heads": 2, "tied": False, "device": "cpu", "learning_rate": 3e-3}
    return Namespace(**defaults | {"cuda_graph": False} | changes)


@pytest.mark.parametrize("testing", [False, True])
def test_each_query_asks_for_the_value_that_followed_its_key(testing):
    tokens, targets = synthetic.recall(50, 6, torch.Generator().manual_seed(0), testing)
    counts = set()
    for row, answers in zip(tokens.tolist(), targets.tolist(), strict=True):
        end = answers.count(training.IGNORED)
        pairs = dict(zip(row[:end:2], row[1:end:2], strict=True))
        assert len(pairs) == end / 2 and max(pairs) < synthetic.KEYS <= min(pairs.values())
        assert answers[end:] == [pairs[key] for key in row[end:]]
        counts.add(len(pairs))
    assert counts == ({6} if testing else {1, 2, 3, 4, 5, 6})


@pytest.mark.parametrize("size", [1, 10, 24])
def test_overwrite_asks_for_the_latest_of_a_keys_values(size):
    tokens, targets = tasks.overwrite(50, size, torch.Generator().manual_seed(0))
    for row, answers in zip(tokens.tolist(), targets.tolist(), strict=True):
        latest = dict(zip(row[: 2 * size : 2], row[1 : 2 * size : 2], strict=True))
        assert len(latest) == -(-size // 4) and max(latest) < tasks.KEYS <= min(latest.values())
        assert answers == [training.IGNORED] * 2 * size + [latest[key] for key in row[2 * size :]]


@pytest.mark.parametrize(("size", "length"), [(4, 64), (8, 128), (16, 256), (64, 512), (128, 512)])
def test_mqar_has_the_papers_lengths_and_asks_for_each_key_once(size, length):
    tokens, targets = tasks.mqar(40, size, torch.Generator().manual_seed(0))
    assert tokens.shape == (40, length)
    for row, answers in zip(tokens.tolist(), targets.tolist(), strict=True):
        pairs = dict(zip(row[: 2 * size : 2], row[1 : 2 * size : 2], strict=True))
        assert len(set(pairs.values())) == size and 0 < min(pairs) <= max(pairs) < 4096 <= min(pairs.values())
        assert sorted(filter(None, row[2 * size :])) == sorted(pairs)
        assert answers == [training.IGNORED] * 2 * size + [pairs.get(key, training.IGNORED) for key in row[2 * size :]]
    near, far = (tokens[:, 2 * size :] != 0).chunk(2, 1)
    assert size == 128 or near.sum() > 1.5 * far.sum()


def test_the_command_offers_every_task():
    assert tuple(tasks.TASKS) == TASK_NAMES


def test_a_fixed_training_set_repeats():
    task = tasks.TASKS["mqar"]._replace(examples=6)
    first, second, third = (tokens for tokens, _ in tasks.batches(task, 3, 4, 3, torch.Generator()))
    assert torch.equal(first, third) and not torch.equal(first, second)


def test_the_loss_at_the_queries_is_the_models_own():
    model, batch = training.new_model("delta_net", settings(), 8192, 0), tasks.mqar(2, 4, torch.Generator())
    torch.testing.assert_close(synthetic.query_loss(model, *batch, queries=4), training.model_loss(model, *batch))


def test_training_batches_grow_in_one_shape():
    batches = list(synthetic.batches(synthetic.TASKS["recall"], 20, 32, 10, torch.Generator().manual_seed(0)))
    assert {x.shape for batch in batches for x in batch} == {(20, 96)}
    ends = [int((targets != training.IGNORED).nonzero()[:, 1].max()) + 1 for _, targets in batches]
    assert ends == [24, 24, 24, 24, 48, 96, 96, 96, 96, 96]


def test_the_additive_control_only_lacks_the_erasing():
    delta, additive, x = DeltaNet(hidden_size=32), Additive(hidden_size=32), torch.randn(2, 5, 32)
    additive.load_state_dict(delta.state_dict())
    first, second = delta(x)[0], additive(x)[0]
    torch.testing.assert_close(first[:, 0], second[:, 0])  # an empty state has nothing to erase
    assert not torch.allclose(first[:, 1:], second[:, 1:], atol=1e-3)


def test_synthetic_learns_short_parity_and_repeats_with_its_seed(command):
    sizes = "--train-size 3 --test-sizes 3 30 --test-rows 200"
    result = command(f"synthetic parity --models delta_net {TINY} {sizes} --steps 60 --seeds 0 0 --learning-rate 0.01")
    first, second = result["runs"]
    assert first == second and first["accuracy"][0] == 1 and first["accuracy"][1] < 0.7
    assert Path("runs/synthetic.png").exists()


def test_compare_gives_each_model_the_same_batches(command):
    Path("book.txt").write_text(topics["specialnames"], "utf-16", newline="\r\n")
    models = "gla gla:hidden_size=32 gated_deltanet/config.json"
    result = command(f"compare --text book.txt --models {models} {TINY} --tokens 1500 --length 16 --batch-size 16")
    first, same, other = ([point["held_out_loss"] for point in run["curve"]] for run in result["runs"])
    assert first == same != other and first[-1] < first[0] - 0.2
    for run in result["runs"]:
        assert [point["tokens"] for point in run["curve"]] == [256, 512, 768, 1024, 1280, 1536]
        assert run["curve"][-1]["seconds"] > run["curve"][-2]["seconds"] > 0
    assert Path("runs/compare.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gla delta_nut", "'delta_nut' is neither a model type nor a file"),
        ("gla:num_head=2", "a field of gla, got 'num_head'"),
        ("gla:num_heads=many", "`num_heads` must be int"),
        ("./llama", "llama is not a model type of fla"),
        ("gla --test-sizes 257", "at most 256 pairs"),
        ("gla --cuda-graph", "needs a GPU"),
    ],
)
def test_bad_models_end_before_any_training(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(f"synthetic recall --models {arguments}")
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_every_type_trains_from_its_name(kind):
    model, batch = training.new_model(kind, settings(), 2, 0), synthetic.parity(2, 8, torch.Generator())
    first, *_, last = training.train(model, lambda: batch, 10, settings(learning_rate=3e-4), kind)
    assert last < first and model.num_parameters() < 1e6


@pytest.mark.gpu
def test_a_replayed_step_trains_as_the_eager_one():
    def losses(graphed):
        arguments, random = settings(device="cuda", cuda_graph=graphed), torch.Generator("cuda").manual_seed(0)
        model = training.new_model("delta_net", arguments, 2, 0)
        return torch.stack(list(training.train(model, lambda: synthetic.parity(64, 8, random), 12, arguments, "")))

    torch.testing.assert_close(losses(True), losses(False), rtol=0.01, atol=0)
