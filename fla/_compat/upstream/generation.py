"""`generate` for other people's models whose cache allows only some ways of decoding."""

from typing import Any

from fla.models.base.generation import FLAGenerationMixin


class FLAUnsupportedCacheGenerationMixin(FLAGenerationMixin):
    """A `FLAGenerationMixin` that explains an `AttributeError` about `past_key_values`."""

    def generate(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            return super().generate(*args, **kwargs)
        except AttributeError as error:
            if "past_key_values" not in str(error):
                raise
            raise AttributeError(
                f"this decoding strategy manipulates `past_key_values`, which is not supported for "
                f"{type(self).__name__}: choose another strategy"
            ) from error
