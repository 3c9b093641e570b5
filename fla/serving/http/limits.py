"""The sizes beyond which the server refuses a request."""

from dataclasses import dataclass

from fla.utils.checks import check_counts

__all__ = ["Limits"]


@dataclass(frozen=True)
class Limits:
    """The server's limits.

    Attributes:
        max_length: Tokens of a prompt and its reply. By default the config's `max_position_embeddings`.
        max_body_bytes: The size of a request's body.
        max_choices: Replies to one request: `n` times its prompts.
        max_pending: Replies that are waiting or running, over all requests.
        max_schema_depth: Nested objects and arrays in the JSON of a schema.
    """

    max_length: int | None = None
    max_body_bytes: int = 2**21
    max_choices: int = 64
    max_pending: int = 1024
    max_schema_depth: int = 32

    def __post_init__(self) -> None:
        check_counts(**{name: limit for name, limit in vars(self).items() if limit is not None or name != "max_length"})
