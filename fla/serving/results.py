"""Bringing a request's result and updates level with its tokens. Doing any of it twice changes nothing."""

from fla.serving.prompts import Prompts
from fla.serving.request import FinishReason, Request, Update


def level_result(request: Request, prompts: Prompts) -> FinishReason | None:
    """Returns why the request ends, if it does, and then sets its text. A tokenizer that fails twice on it ends it."""
    result, count = request.result, request.generated
    result.token_ids[request.published :] = request.tokens[request.prompt_length + request.published :]
    if result.logprobs is not None:
        del result.logprobs[count:]
    if result.top_logprobs is not None:
        del result.top_logprobs[count:]
    try:
        if request.options.stream_text:
            prompts.follow_text(request)
        reason = prompts.finish_reason(request)
        if reason is not None:
            result.text = prompts.text(request)
        return reason
    except Exception as error:
        if not request.tokenizer_has_failed:
            request.tokenizer_has_failed = True
            raise
        request.error = f"the tokenizer failed: {error!r}"
        return "error"


def make_update(request: Request, token: int | None, reason: FinishReason | None) -> Update:
    """An update refuses assignments, so its details go straight into its `vars`."""
    result, stream = request.result, request.text_stream
    update = Update(result, token, reason)
    if stream is not None and reason is None:
        vars(update)["text"] = stream.pieces[-1]
    elif stream is not None:  # all that was held back
        vars(update)["text"] = (result.text or "")[sum(map(len, stream.pieces[: request.published])) :]
    if token is not None and result.logprobs:
        vars(update)["logprob"] = result.logprobs[-1]
    if token is not None and result.top_logprobs:
        vars(update)["top_logprobs"] = dict(result.top_logprobs[-1])
    return update
