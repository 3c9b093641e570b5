"""Fine-tunes a pretrained model of transformers on a text, with `fla.patch` and LoRA.

python examples/finetune.py --output runs/lora
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import fla
from fla.evals.user_input import positive, read_text, split_text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--text", type=Path, help="text file to learn (default: Python's help topics)")
    parser.add_argument("--output", type=Path, required=True, help="folder for the adapter")
    parser.add_argument("--steps", type=positive, default=30, help="(default: %(default)s)")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a row (default: %(default)s)")
    parser.add_argument("--batch-size", type=positive, default=2, help="(default: %(default)s)")
    return parser.parse_args()


def rows(text: str, tokenizer: Any, length: int, name: str) -> list[dict[str, list[int]]]:
    ids = tokenizer(text, verbose=False)["input_ids"]
    if len(ids) <= length:
        sys.exit(f"The {name} text has {len(ids)} tokens, and needs more than --length, {length}.")
    pieces = (ids[start : start + length + 1] for start in range(0, len(ids) - length, length))
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def main() -> None:
    arguments = parse_arguments()
    training, held_out = split_text(read_text(arguments.text) if arguments.text else "\n".join(topics.values()))
    set_seed(0)
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model: Any = fla.patch(AutoModelForCausalLM.from_pretrained(arguments.model, use_safetensors=True))
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"Cannot fine-tune {arguments.model} into {arguments.output}: {error}")
    on_gpu = torch.cuda.is_available()
    model = get_peft_model(model.float(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    settings = TrainingArguments(
        str(arguments.output),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        learning_rate=1e-3,
        bf16=on_gpu and torch.cuda.is_bf16_supported(),
        use_cpu=not on_gpu,
        label_names=["labels"],
        logging_steps=10,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=rows(training, tokenizer, arguments.length, "training"),
        eval_dataset=rows(held_out, tokenizer, arguments.length, "held-out")[:16],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Held-out loss: {before:.3f} nats a token before, {trainer.evaluate()['eval_loss']:.3f} after")
    model.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
