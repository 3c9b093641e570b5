"""The cache and the generation mixin, under the names that models outside this package import."""

from typing import TYPE_CHECKING

from fla.models.base.cache import Cache
from fla.models.base.generation import FLAGenerationMixin
from fla.state.layer_cache import FLALayer

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.generation import FLAUnsupportedCacheGenerationMixin  # noqa: F401

__all__ = ["Cache", "FLACache", "FLAGenerationMixin", "FLALayer", "LegacyFLACache"]

FLACache = LegacyFLACache = Cache
