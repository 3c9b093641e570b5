"""Runs the tests of our models, and of transformers' models that use our ops, on several releases of transformers.

    python tests/releases.py            # all eight
    python tests/releases.py quick      # the three that CI runs, beside the newest in `make test`
    python tests/releases.py first      # each of transformers' hybrids on the first release that has it
    python tests/releases.py 5.3.0 -- -k beams

Each release is installed once, under `.releases/`, and put ahead of the environment's own on the import path.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each stands for a range of releases that treat caches alike. The pins are companions known to work with it.
RELEASES = {
    "4.53.0": "tokenizers==0.21.4 huggingface_hub==0.36.2",
    "4.55.4": "tokenizers==0.21.4 huggingface_hub==0.36.2",
    "4.57.6": "tokenizers==0.22.2 huggingface_hub==0.36.2",
    "5.0.0": "tokenizers==0.22.2 huggingface_hub==1.33.0",
    "5.3.0": "tokenizers==0.22.2 huggingface_hub==1.33.0",
    "5.6.2": "tokenizers==0.22.2 huggingface_hub==1.33.0",
    "5.17.0": "tokenizers==0.23.3 huggingface_hub==1.33.0",
    "5.27.1": "tokenizers==0.23.3 huggingface_hub==2.8.0",
}
# The types that each release is the first to have, from our oldest on. 4.57.0 was withdrawn.
FIRST_WITH = {
    "4.53.0": "qwen2 mamba granitemoehybrid falcon_h1",
    "4.54.0": "lfm2",
    "4.57.1": "qwen3_next",
    "5.2.0": "qwen3_5",
    "5.3.0": "olmo_hybrid nemotron_h",
    "5.17.0": "kimi_linear",
    "5.26.0": "qwen4",
}
LIKE = {"4.54.0": "4.55.4", "4.57.1": "4.57.6", "5.2.0": "5.3.0", "5.26.0": "5.27.1"}  # whose companions they take
TIERS = {"all": list(RELEASES), "quick": ["4.53.0", "4.57.6", "5.17.0"], "first": list(FIRST_WITH)}
HYBRIDS = [f"tests/interop/test_{name}.py" for name in ("convert", "patch_hybrids", "patch_packing")]
# Compiling and sharding are slow, and the PEFT of the environment need not support an old release.
SELECTION = ["-k", "not (test_compile or test_sharding or adapter)"]
ZOO = [
    f"tests/models/test_contract.py::test_{name}"
    for name in ("save_load_and_pickle", "meta_device", "beams_and_prompt_lookup")
]
MODELS = [f"tests/models/test_{name}.py" for name in ("generate", "loading", "old_forms", "outputs", "padding")]
CACHES = [
    "tests/state",
    "tests/runtime",
    "tests/docs/test_samples.py",
    "tests/interop/test_convert.py",
    "tests/interop/test_convert_files.py",
]
RELEASED = ["tests/compat/test_released_files.py::test_a_checkpoint_opens_whole_and_gives_its_logits"]
TESTS = [*RELEASED, *MODELS, *CACHES, *ZOO, "tests/interop/test_transformers_models.py", *SELECTION]
RUNNER = """
import os, sys
if not os.path.isdir(os.path.join(os.environ["PYTHONPATH"], "kernels")):
    sys.modules["kernels"] = None  # optional for this release, and the environment's needs a newer hub
import pytest, transformers
assert transformers.__version__ == sys.argv[1], transformers.__file__
sys.exit(pytest.main(sys.argv[2:]))
"""


def install(release):
    folder = ROOT / ".releases" / release
    if not folder.exists():
        draft = folder.with_name(f"{release}.partial")  # an interrupted install must not look finished
        shutil.rmtree(draft, ignore_errors=True)
        packages = [f"transformers=={release}", *RELEASES[LIKE.get(release, release)].split()]
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-warn-conflicts"]
        subprocess.run([*pip, "--target", draft, *packages], check=True)
        draft.rename(folder)
    return folder


def tests_of_new_types(release):
    return [*HYBRIDS, "-k", f"({' or '.join(FIRST_WITH[release].split())}) and (gradients or greedy or flattening)"]


def passes(release, pytest_arguments):
    # The environment's pytest plugins belong to packages that this release may replace.
    environment = {**os.environ, "PYTHONPATH": str(install(release)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment["OMP_NUM_THREADS"] = "1"  # two releases run at a time
    command = [sys.executable, "-c", RUNNER, release, "-q", *pytest_arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, check=False, capture_output=True, text=True)
    print(f"== transformers {release}\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode == 0


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    names, extra = arguments[:split] or ["all"], arguments[split + 1 :]
    if unknown := set(names) - {*TIERS, *RELEASES}:
        sys.exit(f"unknown release {', '.join(unknown)}: choose from {', '.join([*TIERS, *RELEASES])}")
    releases = [release for name in names for release in TIERS.get(name, [name])]
    selections = [
        [*(tests_of_new_types(release) if name == "first" else TESTS), *extra]
        for name in names
        for release in TIERS.get(name, [name])
    ]
    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(passes, releases, selections))
    failed = [release for release, good in zip(releases, passed, strict=True) if not good]
    if failed:
        sys.exit(f"failed on transformers {', '.join(failed)}")
    print(f"passed on transformers {', '.join(releases)}")


if __name__ == "__main__":
    main(sys.argv[1:])
