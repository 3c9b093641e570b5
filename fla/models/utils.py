"""The cache and the generation mixin, under the names that models outside this package import."""

from fla.models.base.cache import Cache
from fla.models.base.generation import FLAGenerationMixin
from fla.state.layer_cache import FLALayer

__all__ = ["Cache", "FLACache", "FLAGenerationMixin", "FLALayer", "LegacyFLACache"]

FLACache = LegacyFLACache = Cache
