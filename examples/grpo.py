"""Trains a model to add numbers with GRPO, on rollouts from `fla.serving.Engine`.

python examples/grpo.py --output runs/grpo
"""

import argparse
import copy
import random
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fla.cli.loading import load_model
from fla.evals.user_input import positive
from fla.serving import Engine, Result

CLIP = 0.2  # of the ratio between a token's new probability and that in the rollout
UPDATES = 2  # on each batch of rollouts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--output", type=Path, required=True, help="folder for the trained model")
    parser.add_argument("--steps", type=positive, default=20, help="(default: %(default)s)")
    parser.add_argument("--prompts", type=positive, default=4, help="in a step (default: %(default)s)")
    parser.add_argument("--group", type=positive, default=8, help="rollouts of each prompt (default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=positive, default=8, help="(default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=1e-5, help="(default: %(default)s)")
    parser.set_defaults(device=None, dtype="float32")
    arguments = parser.parse_args()
    if arguments.group < 2 or not 0 < arguments.learning_rate < 1:
        parser.error("--group must be at least 2, and --learning-rate between 0 and 1")
    return arguments


def make_problem(tokenizer: Any) -> tuple[list[int], str]:
    """A prompt's token ids, and its answer."""
    first, second = random.randrange(50), random.randrange(50)
    text = f"What is {first} + {second}?"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    return tokenizer.encode(text, add_special_tokens=False), str(first + second)


def reward(reply: str, answer: str) -> float:
    """1 for the right last number, and up to 1 more for a reply with nothing but digits."""
    is_right = re.findall("[0-9]+", reply)[-1:] == [answer]
    return is_right + len(re.findall("[0-9]", reply)) / max(len(reply), 1)


def reply_logprobs(policy: Any, prompts: list[list[int]], rollouts: list[Result]) -> Tensor:
    """[rollouts, longest reply], with each reply's last token in the last column."""
    rows = [torch.tensor(prompt + rollout.token_ids) for prompt, rollout in zip(prompts, rollouts, strict=True)]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(policy.device)
    longest = max(len(rollout.token_ids) for rollout in rollouts)
    with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
        logits = policy(ids.clamp_min(0), ids >= 0, logits_to_keep=longest + 1).logits[:, :-1]
    return logits.float().log_softmax(2).gather(2, ids[:, -longest:, None].clamp_min(0))[..., 0]


def grpo_loss(logprobs: Tensor, rollouts: list[Result], rewards: Tensor) -> Tensor:
    """Each reply is judged against the others to its prompt, in the rows of `rewards` [prompts, group]."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages = advantages.view(-1, 1).to(logprobs.device)
    sampled = [torch.tensor(rollout.logprobs) for rollout in rollouts]
    before = pad_sequence(sampled, batch_first=True, padding_value=torch.nan, padding_side="left").to(logprobs.device)
    ratios = (logprobs - before.nan_to_num()).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -gains[~before.isnan()].mean()


def main() -> None:
    arguments = parse_arguments()
    random.seed(0)
    torch.manual_seed(0)
    try:
        policy, tokenizer = load_model(arguments)
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"Cannot train {arguments.model} into {arguments.output}: {error}")
    sampler = copy.deepcopy(policy).to(torch.bfloat16 if policy.device.type == "cuda" else torch.float32)
    engine = Engine(sampler, tokenizer, max_running=arguments.prompts * arguments.group, watch_model=False)
    optimizer = torch.optim.AdamW(policy.train().parameters(), arguments.learning_rate, weight_decay=0)
    options = {"temperature": 1.0, "logprobs": True, "max_new_tokens": arguments.max_new_tokens}
    for step in range(1, arguments.steps + 1):
        problems = [make_problem(tokenizer) for _ in range(arguments.prompts)]
        rollouts = engine.generate([prompt for prompt, _ in problems], n=arguments.group, progress=False, **options)
        engine.sleep()  # the trainer gets its memory
        prompts, answers = zip(*(problem for problem in problems for _ in range(arguments.group)), strict=True)
        scores = [reward(rollout.text or "", answer) for rollout, answer in zip(rollouts, answers, strict=True)]
        rewards = torch.tensor(scores).view(arguments.prompts, arguments.group)
        for _ in range(UPDATES):
            grpo_loss(reply_logprobs(policy, list(prompts), rollouts), rollouts, rewards).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        engine.update_weights(policy.state_dict())
        engine.wake()
        print(f"Step {step}: mean reward {rewards.mean():.3f}, first reply {rollouts[0].text!r}", flush=True)
    policy.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
