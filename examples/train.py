"""Trains a small language model on English text, and saves it for generate.py.

python examples/train.py --output runs/demo
python examples/train.py --output runs/mine --text book.txt --config config.json --steps 5000
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from fla.evals.user_input import byte_tokenizer, load_checkpoint, positive, read_config, read_text, split_text

SMALL_MODEL = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "head_dim": 64,
    "expand_v": 1.0,
    "intermediate_size": 384,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="folder for the model and its tokenizer")
    parser.add_argument("--text", type=Path, help="text file to learn (default: Python's help topics)")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--config", type=Path, help="config.json of a new model (default: a small Gated DeltaNet)")
    start.add_argument("--checkpoint", type=Path, help="folder with a model and tokenizer to train further")
    parser.add_argument("--steps", type=positive, default=600, help="optimiser steps (default: %(default)s)")
    parser.add_argument("--batch-size", type=positive, default=8, help="examples in a step (default: %(default)s)")
    parser.add_argument("--length", type=positive, default=256, help="tokens in an example (default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=5e-3, help="the peak (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.length < 2:
        parser.error("--length must be at least 2: one token to read and one to predict")
    if not 0 < arguments.learning_rate < math.inf:
        parser.error(f"--learning-rate must be a positive number, got {arguments.learning_rate}")
    return arguments


def new_model(config_file: Path | None) -> tuple[Any, Any]:
    tokenizer = byte_tokenizer()
    config = read_config(config_file) if config_file else AutoConfig.for_model("gated_deltanet", **SMALL_MODEL)
    if config_file and config.vocab_size != len(tokenizer):
        print(f"The tokenizer reads bytes, so vocab_size is {len(tokenizer)} in place of {config.vocab_size}.")
    config.vocab_size, config.bos_token_id = len(tokenizer), None
    config.eos_token_id = config.pad_token_id = tokenizer.eos_token_id
    try:
        return AutoModelForCausalLM.from_config(config).float(), tokenizer
    except (TypeError, ValueError) as error:
        sys.exit(f"Cannot build a model from {config_file}: {error}")


def cut_examples(name: str, text: str, tokenizer: Any, length: int) -> Tensor:
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(ids) < length:
        sys.exit(f"The {name} part of the text has {len(ids)} tokens, fewer than --length {length}. Give more text.")
    return ids.unfold(0, length, length)


def as_dataset(examples: Tensor) -> Any:
    return [{"input_ids": ids, "labels": ids} for ids in examples]  # the model shifts the labels


def unigram_loss(training: Tensor, held_out: Tensor, vocab_size: int) -> float:
    """The loss of a model that knows only how common each token is, on the targets that ours is scored on."""
    counts = training.flatten().bincount(minlength=vocab_size) + 1
    return -(counts / counts.sum()).log()[held_out[:, 1:]].mean().item()


def main() -> None:
    arguments = parse_arguments()
    set_seed(arguments.seed)
    text = read_text(arguments.text) if arguments.text else "\n".join(topics.values())
    model, tokenizer = load_checkpoint(arguments.checkpoint) if arguments.checkpoint else new_model(arguments.config)
    training_text, held_out_text = split_text(text)
    training = cut_examples("training", training_text, tokenizer, arguments.length)
    held_out = cut_examples("held-out (unrepeated)", held_out_text, tokenizer, arguments.length)
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {arguments.output}: {error.strerror}")

    gpu = torch.cuda.is_available()
    settings = TrainingArguments(
        output_dir=str(arguments.output),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        learning_rate=arguments.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=arguments.steps // 20,
        weight_decay=0.1,
        bf16=gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        dataloader_pin_memory=gpu,
        logging_steps=math.ceil(arguments.steps / 6),
        disable_tqdm=False,
        save_strategy="no",
        report_to="none",
        seed=arguments.seed,
    )
    print(
        f"Training {model.num_parameters():,} parameters on {settings.device}, "
        f"with {training.numel():,} tokens of text and {held_out.numel():,} held out."
    )
    # Weights stay in float32, even from a 16-bit checkpoint, or small updates would be rounded away.
    trainer = Trainer(model.float(), settings, train_dataset=as_dataset(training))
    trainer.train()
    loss = trainer.evaluate(as_dataset(held_out))["eval_loss"]
    if not math.isfinite(loss):
        sys.exit("Training diverged, and nothing was saved. Try a lower --learning-rate.")
    model.config.use_cache = True  # Trainer turns it off
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    baseline = unigram_loss(training, held_out, len(tokenizer))
    print(f"Held-out loss: {loss:.3f} nats a token (a unigram model: {baseline:.3f}). Saved to {arguments.output}")


if __name__ == "__main__":
    main()
