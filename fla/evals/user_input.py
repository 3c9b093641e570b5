"""Reads texts, configs and checkpoints for a command. Bad input ends it, with a message on the cause."""

import io
import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from fla.utils.options import positive as positive


def read_text(path: Path) -> str:
    """Reads a file of Unicode text, with any kind of line end."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path}: the text is not {error.encoding.upper()} at byte {error.start}. Save the file as UTF-8.")


def split_text(text: str) -> tuple[str, str]:
    """Holds out the last tenth of the paragraphs, less those that repeat the rest, as Python's help topics often do."""
    paragraphs = re.findall(r".{1,2000}?\n\n+|.{1,2000}", text, re.DOTALL)
    cut = len(paragraphs) - min(math.ceil(len(paragraphs) / 10), 400)
    training = "".join(paragraphs[:cut])
    seen = " ".join(training.split())  # repeats are often wrapped or indented anew

    def repeats(paragraph: str) -> bool:
        long_lines = [line for line in paragraph.splitlines() if len(line.strip()) >= 40]
        return any(" ".join(part.split()) in seen for part in (paragraph, *long_lines))

    return training, "".join(paragraph for paragraph in paragraphs[cut:] if not repeats(paragraph))


def byte_tokenizer() -> Any:
    """One token for each byte, so that it needs no download and can spell any text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|end|>",
        pad_token="<|end|>",
        model_input_names=["input_ids", "attention_mask"],
    )


def read_config(path: Path) -> Any:
    path = path / "config.json" if path.is_dir() else path
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        sys.exit(f"{path} is not valid JSON: {error}")
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        sys.exit(f'{path} must be a JSON object with a "model_type", such as "gated_deltanet".')
    if fields["model_type"] not in CONFIG_MAPPING:
        sys.exit(f'{path}: "{fields["model_type"]}" is not a known "model_type".')
    for name, value in fields.items():
        if isinstance(value, float) and not math.isfinite(value):
            sys.exit(f'{path}: "{name}" must be a finite number, got {value}.')
    try:  # as `AutoConfig.from_pretrained` does, which tells our mamba from the one in transformers
        return CONFIG_MAPPING[fields["model_type"]].from_dict(fields, name_or_path=str(path.parent))
    except Exception as error:  # transformers' errors for a field of the wrong type have no narrower class
        sys.exit(f"{path}: {error}")


def check_is_checkpoint(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        sys.exit(f"{folder} is not a checkpoint folder: it has no config.json.")


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def load_checkpoint(folder: Path, dtype: Any = None) -> tuple[Any, Any]:
    """The model and the tokenizer in `folder`."""
    check_is_checkpoint(folder)
    tokenizer = load_tokenizer(folder)
    return load_weights(folder, dtype), tokenizer


def load_tokenizer(folder: Path) -> Any:
    if not has_tokenizer(folder):
        sys.exit(f"{folder} has no tokenizer. Add the model's with `tokenizer.save_pretrained`.")
    with _loading(folder):
        return AutoTokenizer.from_pretrained(folder, config=read_config(folder))


def load_weights(folder: Path, dtype: Any = None) -> Any:
    """The model in `folder`. Weights must be safetensors, as the older format is a pickle."""
    with _loading(folder):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, config=read_config(folder), torch_dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    model, report = loaded
    if report["missing_keys"]:
        sys.exit(f"The weights in {folder} do not fit its config.json: {min(report['missing_keys'])} is missing.")
    return model


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers and safetensors report a damaged file with no narrower class
        sys.exit(f"Cannot load the checkpoint in {folder}: {type(error).__name__}: {error}")
