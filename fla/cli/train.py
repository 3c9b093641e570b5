"""`fla train`."""

import argparse
import math
import sys
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from fla.evals.training import has_bfloat16
from fla.evals.user_input import byte_tokenizer, load_checkpoint, read_config, read_text, split_text

SMALL_MODEL = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "head_dim": 64,
    "expand_v": 1.0,
    "intermediate_size": 384,
}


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


def run(arguments: argparse.Namespace) -> None:
    import_module("accelerate")  # `Trainer` would report its absence only after the text has been read
    set_seed(arguments.seed)
    text = read_text(arguments.text) if arguments.text else "\n".join(topics.values())
    model, tokenizer = load_checkpoint(arguments.checkpoint) if arguments.checkpoint else new_model(arguments.config)
    training_text, held_out_text = split_text(text)
    training = cut_examples("training", training_text, tokenizer, arguments.length)
    held_out = cut_examples("held-out (unrepeated)", held_out_text, tokenizer, arguments.length)
    rows = model.get_input_embeddings().num_embeddings
    if (largest := int(max(training.max(), held_out.max()))) >= rows:
        sys.exit(f"The tokenizer of {arguments.checkpoint} gives the id {largest}, outside its vocabulary of {rows}.")
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the folder {arguments.output}: {error.strerror}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    settings = TrainingArguments(
        output_dir=str(arguments.output),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        learning_rate=arguments.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=arguments.steps // 20,
        weight_decay=0.1,
        bf16=has_bfloat16(device),
        dataloader_pin_memory=device.type == "cuda",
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
