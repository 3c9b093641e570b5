"""The peak memory of `fla.from_transformers` on files: the result, and one shard."""

import subprocess
import sys

import pytest
import torch

from tests.interop.convert_cases import original
from tests.support.processes import ROOT

# The first conversion imports what the second needs. A thread samples the memory, which includes mapped files.
MEASURE = """
import sys, threading, time
import psutil, torch, fla

fla.from_transformers(sys.argv[1])
memory, done = psutil.Process().memory_info, threading.Event()
samples = [memory().rss]

def sample():
    while not done.is_set():
        samples.append(memory().rss)
        time.sleep(1e-4)

threading.Thread(target=sample, daemon=True).start()
model = fla.from_transformers(sys.argv[2], dtype=torch.bfloat16)
done.set()
print(max(*samples, memory().rss) - samples[0], sum(x.nbytes for x in model.parameters()))
"""


@pytest.mark.slow
def test_loading_holds_the_result_and_one_shard(tmp_path):
    pytest.importorskip("psutil")
    original("qwen3_5_moe_text").save_pretrained(tmp_path / "small")
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 32}
    with torch.no_grad():
        original("qwen3_5_moe_text", **sizes).save_pretrained(tmp_path / "large", max_shard_size="40MB")
    shards = [file.stat().st_size for file in (tmp_path / "large").glob("*.safetensors")]
    command = [sys.executable, "-c", MEASURE, tmp_path / "small", tmp_path / "large"]
    peak, result = map(int, subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.split())
    print(f"peak {peak >> 20} MiB; result {result >> 20}; {len(shards)} shards of at most {max(shards) >> 20}")
    assert len(shards) >= 5 and 0.9 * result < peak < 1.05 * (result + max(shards))
