"""The bodies of OpenAI's requests. A field that is not declared here is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from fla.serving.http.errors import ApiError

Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Tokens = Annotated[list[int], Field(fail_fast=True)]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class NamedSchema(Part):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _type_fits(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('`json_schema` goes with the type "json_schema", which needs it')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Part):
    include_usage: bool = False


class Body(Part):
    """The fields of both endpoints."""

    model: str
    n: int = Field(1, ge=1)
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=16)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str = ""  # a label for the caller's own use
    # Beyond OpenAI's:
    top_k: Count = 0
    min_p: float = Field(0.0, ge=0, le=1)
    min_tokens: Count = 0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    ignore_eos: bool = False
    stop_token_ids: Tokens = Field([], max_length=1024)
    regex: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _streams_if_told_how(self) -> "Body":
        if self.stream_options is not None and not self.stream:
            raise ValueError("`stream_options` needs `stream`")
        return self

    @property
    def has_grammar(self) -> bool:
        return self.response_format.type != "text" or self.regex is not None

    @property
    def is_quick_to_prepare(self) -> bool:
        """Whether no text has to be tokenized or decoded, and no grammar compiled."""
        return False

    def sampling_options(self) -> dict[str, Any]:
        """Keywords of `SamplingParams`."""
        return {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "min_new_tokens": self.min_tokens,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "json_schema": self.response_format.definition,
            "regex": self.regex,
        }


class CompletionBody(Body):
    prompt: list[str | Tokens] = Field(min_length=1, fail_fast=True)
    max_tokens: Count | None = 16
    logprobs: TopCount | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_or_several(cls, given: Any) -> Any:
        is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
        return [given] if is_one else given

    @property
    def is_quick_to_prepare(self) -> bool:
        return not (self.has_grammar or self.echo or any(isinstance(prompt, str) for prompt in self.prompt))


class TextPart(Part):
    type: Literal["text"]
    text: str


class FunctionCall(Part):
    name: str
    arguments: dict[str, Any]  # as chat templates take them

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, given: Any) -> Any:
        return from_json(given) if isinstance(given, str) else given


class ToolCall(Part):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        content = "".join(part.text for part in self.content)
        return self.model_dump(exclude_none=True) | {"role": role, "content": content}


class Function(Part):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] = Field(False, exclude=True)  # arguments are not constrained


class Tool(Part):
    type: Literal["function"]
    function: Function


class TemplateOptions(Part):
    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    store: Literal[False] = False
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @model_validator(mode="after")
    def _one_length(self) -> "ChatBody":
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ValueError("`max_tokens` and `max_completion_tokens` differ")
            self.max_tokens = self.max_completion_tokens
        return self

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools] if self.tool_choice == "auto" else []


B = TypeVar("B", bound=Body)


def parse_body(kind: type[B], data: bytes) -> B:
    """Raises `ApiError` for the first field at fault."""
    try:
        return kind.model_validate(from_json(data, allow_inf_nan=False))
    except ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        field = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"`{field}` is not supported", field, "unsupported_parameter") from None
        raise ApiError(400, f"`{field or 'body'}`: {first['msg']}", field or None) from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def json_depth(value: Any) -> int:
    """The JSON parser has bounded it already, so this cannot overflow the stack."""
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(json_depth, value.values() if isinstance(value, dict) else value), default=0)
