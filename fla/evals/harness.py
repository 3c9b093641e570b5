"""`fla eval harness`: tasks of lm-evaluation-harness."""

import sys
from pathlib import Path

from yaml import YAMLError  # type: ignore[import-untyped]

from fla.evals.command import parse
from fla.evals.inputs import load_model
from fla.evals.results import write_json


def main(argv: list[str] | None = None) -> None:
    arguments = parse("harness", argv)
    if (arguments.shots or 0) < 0:
        sys.exit(f"--shots must not be negative, got {arguments.shots}")

    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import make_table

    names = [task for task in arguments.tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # indexing the built-in tasks is slow
    if unknown := [name for name in names if name not in manager.all_tasks]:
        sys.exit(f"{unknown[0]} is neither a file nor a task. `lm-eval ls tasks` lists them.")
    model, tokenizer = load_model(arguments)
    if arguments.chat and not tokenizer.chat_template:
        sys.exit(f"--chat needs a chat template, and the tokenizer of {arguments.model} has none.")
    length = arguments.length or getattr(model.config, "max_position_embeddings", None) or 2048
    wrapped = HFLM(
        model,
        "causal",
        tokenizer=tokenizer,
        batch_size=arguments.batch_size,
        max_length=length,
        softmax_dtype="float32",
    )
    try:
        result = simple_evaluate(
            wrapped,
            tasks=arguments.tasks,
            task_manager=manager,
            num_fewshot=arguments.shots,
            limit=arguments.limit,
            log_samples=arguments.samples,
            apply_chat_template=arguments.chat,
        )
    except (KeyError, OSError, YAMLError) as error:
        sys.exit(f"Cannot run {' '.join(arguments.tasks)}: {type(error).__name__}: {error}")
    write_json(arguments.output, {"settings": vars(arguments), **result})
    print(make_table(result))


if __name__ == "__main__":
    main()
