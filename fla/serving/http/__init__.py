"""OpenAI's HTTP interface over an engine. It needs the extra `[serve]`."""

from fla.serving.http.app import create_app
from fla.serving.http.limits import Limits

__all__ = ["Limits", "create_app"]
