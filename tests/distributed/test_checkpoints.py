"""From the meta device, through a checkpoint, to another mesh."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from fla.distributed import parallelize
from fla.models import GatedDeltaNetForCausalLM
from tests.distributed.compare import MOE, seeded_model
from tests.distributed.ranks import mesh_of, on_ranks
from tests.support.compare import assert_near
from tests.support.tiny_models import assert_fresh, wide_config


def whole_weights(model):
    return {name: parameter.full_tensor().detach() for name, parameter in model.named_parameters()}


def start():
    for sizes in ({"dp": 2}, {"tp": 2}, {"pp": 2}):
        torch.manual_seed(dist.get_rank())
        config = wide_config()
        config.attnres_block_size, config.num_hidden_layers = None, 4
        with torch.device("meta"):
            model = GatedDeltaNetForCausalLM(config)
        weights = whole_weights(parallelize(model, mesh_of(**sizes)).model)
        if "dp" in sizes:
            assert_fresh(model)
            first = weights
        assert all(torch.equal(weight, first[name]) for name, weight in weights.items())
    assert not torch.equal(*(first[f"model.layers.{n}.mlp.up_proj.weight"] for n in range(2)))

    model, original = seeded_model("gated_deltanet"), seeded_model("gated_deltanet")
    model.lm_head.weight.data += dist.get_rank()
    assert torch.equal(
        whole_weights(parallelize(model, mesh_of(dp=2)).model)["lm_head.weight"], original.lm_head.weight
    )


def test_a_model_starts_the_same_on_every_mesh():
    on_ranks(2, start)


def train(sizes, folder, last, result=None, killed=False):
    with torch.device("meta"):
        model = seeded_model("gated_deltanet", moe=MOE | {"correction_bias": True})
    parallel = parallelize(model, mesh_of(**sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    for step in range(parallel.load(folder, optimizer) or 0, last):
        ids = torch.randint(64, (4, 8), generator=torch.manual_seed(step)).chunk(parallel.data_ranks)[
            parallel.data_rank
        ]
        parallel.step({"input_ids": ids, "labels": ids}, bias_rate=0.01)
        optimizer.step()
        optimizer.zero_grad()
    if killed:  # after the tensors are written
        dcp.HuggingFaceStorageWriter.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    parallel.save(folder, last, optimizer)
    with pytest.raises(FileExistsError):
        parallel.save(folder, last, optimizer)
    if result:
        weights = whole_weights(model) | dict(model.named_buffers())
        if dist.get_rank() == 0:
            save_file(weights, result)


@pytest.mark.parametrize(
    "meshes",
    [
        [{"dp": 2, "tp": 2}, {"ep": 2}],
        pytest.param([{"pp": 2, "dp": 2}, {"cp": 3}], marks=pytest.mark.slow),
        pytest.param([{"dp": 2, "ep": 2}, {"pp": 2}, {"dp": 2, "cp": 2, "tp": 2}], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_resuming_on_another_mesh_after_a_kill_during_a_save(meshes, tmp_path):
    def run(sizes, *arguments):
        on_ranks(torch.Size(sizes.values()).numel(), train, sizes, *arguments)

    last, folder = len(meshes) + 1, tmp_path / "run"
    run({"dp": 1}, tmp_path / "straight", last, tmp_path / "expected")
    for step, sizes in enumerate(meshes[:-1], 1):
        run(sizes, folder, step)
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="SIGKILL"):
        run({"dp": 1}, folder, last - 1, None, True)
    assert any((folder / "unfinished").iterdir()) and not (folder / f"step-{last - 1}").exists()
    run(meshes[-1], folder, last, tmp_path / "actual")
    actual, expected = load_file(tmp_path / "actual"), load_file(tmp_path / "expected")
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        assert_near(actual[name], weight, 1e-4, name)

    plain = seeded_model("gated_deltanet", moe=MOE | {"correction_bias": True})
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(plain.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder / f"step-{last}")))
    assert all(torch.equal(weight, actual[name]) for name, weight in plain.state_dict().items())


def load_into_other_models(folder):
    def sharded(**changes):
        return parallelize(seeded_model("gated_deltanet", **changes), mesh_of(dp=2))

    assert sharded().load(folder) is None
    sharded().save(folder, 0)
    with pytest.raises(ValueError, match=r"the model has no `model\.layers\.1\."):
        sharded(num_hidden_layers=1).load(folder)
    for changes, message in (({"num_hidden_layers": 3}, "Missing key"), ({"vocab_size": 32}, "Size mismatch")):
        with pytest.raises(dcp.CheckpointException, match=message):
            sharded(**changes).load(folder)
    parallel = sharded()
    with pytest.raises(ValueError, match="no state for the `optimizer`"):
        parallel.load(folder, torch.optim.AdamW(parallel.model.parameters()))


def test_another_models_checkpoint_is_refused(tmp_path):
    on_ranks(2, load_into_other_models, tmp_path)


@pytest.mark.slow
def test_the_example_resumes_on_another_number_of_ranks(tmp_path):
    root = Path(__file__).parents[2]

    def losses(ranks, options):
        launch = f"-m torch.distributed.run --nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        command = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", root / "examples/train_distributed.py"]
        command += f"--device cpu --length 32 {options}".split()
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(root)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]

    straight = losses(2, "--output run --steps 6 --save-every 3 --pp 2 --micro-batches 2")
    (tmp_path / "run/step-6").rename(tmp_path / "aside")
    assert straight[-1] < straight[0] - 1
    assert losses(3, "--output run --steps 6 --cp 3") == pytest.approx(straight[3:], abs=2e-3)
