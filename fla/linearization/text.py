"""Rows of token ids to train on: cut from documents, or written by the teacher."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fla.evals.inputs import encode, first_tokens
from fla.linearization.teacher import as_teacher
from fla.serving import Engine
from fla.utils.checks import check_counts

__all__ = ["text_rows", "written_rows"]

_PIECE = re.compile(r".{1,20000}\Z|.{1,20000}(?<=\S)(?=\s)|.{1,20000}", re.DOTALL)  # up to the end of a word
_PIECES_AT_ONCE = 64
_RUNNING = 512  # requests
_QUESTION_TOKENS, _REPLY_TOKENS = 96, 384
_TOKENS_OF_A_CHAT = 200  # a guess, which only sizes the first batch of requests
_SURPLUS = 1.05  # a few chats too many take less time than one more batch
_PLACEHOLDER = "<question>"


def text_rows(documents: Iterable[str], tokenizer: Any, length: int = 2048, max_tokens: int | None = None) -> Tensor:
    """Joins documents with end tokens, and cuts them into rows. Each starts with the tokenizer's start token, if any.

    Args:
        documents: Texts.
        tokenizer: The teacher's.
        length: Tokens in a row. A last row that would be shorter is dropped.
        max_tokens: Reading stops once the rows hold this many.

    Returns:
        Token ids [N, length].
    """
    check_counts(2, length=length)
    if max_tokens is not None:
        check_counts(max_tokens=max_tokens)
    if isinstance(documents, str):
        raise TypeError("`documents` must be several texts: put a single one in a list")
    start = torch.tensor(first_tokens(tokenizer), dtype=torch.int32)
    width, parts, size = length - len(start), [start[:0]], 0
    wanted = None if max_tokens is None else math.ceil(max_tokens / length) * width
    for ids in _encoded(documents, tokenizer):
        parts.append(torch.tensor(ids, dtype=torch.int32))
        size += len(ids)
        if wanted is not None and size >= wanted:
            size = wanted
            break
    rows = torch.cat(parts)[: size - size % width].view(-1, width)
    return torch.cat([start.expand(len(rows), -1), rows], 1)


def _encoded(documents: Iterable[str], tokenizer: Any) -> Iterator[list[int]]:
    """Yields the ids of one piece after another. Tokenizers take a batch on all cores, and a long text on one."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = ((piece[0], piece.end() == len(text)) for text in documents for piece in _PIECE.finditer(text))
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        encoded = tokenizer([text for text, _ in batch], add_special_tokens=False, verbose=False)["input_ids"]
        yield from (ids + end if is_last else ids for ids, (_, is_last) in zip(encoded, batch, strict=True))


def written_rows(teacher: Any, tokenizer: Any, tokens: int, length: int = 2048) -> Tensor:
    """Has the teacher write its own text through the engine. Torch's seed decides what it writes.

    With a chat template it invents a user's message and answers it, and a row is several such chats. Without one it
    continues its start token.

    Args:
        teacher: As for `fla.linearize`.
        tokenizer: The teacher's, or None for plain text.
        tokens: How many to write, rounded up to whole rows.
        length: Tokens in a row.

    Returns:
        Token ids [N, length].
    """
    check_counts(tokens=tokens)
    check_counts(2, length=length)
    count, rows = math.ceil(tokens / length), list[list[int]]()
    is_chat = bool(getattr(tokenizer, "chat_template", None))
    requests_in_a_row = math.ceil(length / _TOKENS_OF_A_CHAT) if is_chat else 1
    running = min(_RUNNING, count * requests_in_a_row)
    engine = Engine(as_teacher(teacher), tokenizer, max_running=running, prefix_cache_bytes=0, watch_model=False)
    row: list[int] = []
    requested = 0
    with tqdm(total=count * length, desc="Writing", unit="token", unit_scale=True, delay=2) as bar:
        while len(rows) < count:
            per_row = requested / len(rows) if rows else requests_in_a_row
            requests = min(4 * running, math.ceil((count - len(rows)) * per_row * (_SURPLUS if is_chat else 1)))
            requested += requests
            for ids in (_chats if is_chat else _plain_texts)(engine, requests, length):
                row += ids
                if len(row) >= length:  # the rest is dropped, so that each row starts as a prompt does
                    rows.append(row[:length])
                    row = []
            bar.update(min(len(rows), count) * length - bar.n)
    engine.sleep()  # training needs the memory
    return torch.tensor(rows[:count], dtype=torch.int32)


def _plain_texts(engine: Engine, count: int, length: int) -> list[list[int]]:
    config = engine.model.config
    start = next((token for token in (config.bos_token_id, config.eos_token_id) if isinstance(token, int)), 0)
    texts = _write(engine, [[start]] * count, max_new_tokens=length - 1, temperature=1.0, ignore_eos=True)
    return [[start, *text.token_ids] for text in texts]


def _chats(engine: Engine, count: int, length: int) -> list[list[int]]:
    """A chat model that is shown its template up to the user's turn writes that turn (Magpie, arXiv 2406.08464)."""

    def prompt(question: str) -> str:
        chat = [{"role": "user", "content": question}]
        return engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    opening = encode(engine.tokenizer, prompt(_PLACEHOLDER).partition(_PLACEHOLDER)[0])
    if not opening:  # the template starts with the user's words
        return _plain_texts(engine, count, length)
    questions = _write(engine, [opening] * count, max_new_tokens=min(_QUESTION_TOKENS, length), temperature=1.0)
    prompts = [encode(engine.tokenizer, prompt(question.text.strip())) for question in questions]
    replies = _write(engine, prompts, max_new_tokens=min(_REPLY_TOKENS, length), temperature=0.7)
    return [ids + reply.token_ids for ids, reply in zip(prompts, replies, strict=True)]


def _write(engine: Engine, prompts: list[list[int]], **options: Any) -> list[Any]:
    results = engine.generate(prompts, progress=False, **options)
    if error := next((result.error for result in results if result.error), None):
        raise ValueError(f"the teacher cannot write its own text: {error}")
    return results
