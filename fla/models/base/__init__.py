"""The base classes that every model type is built from."""

from typing import TYPE_CHECKING

from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.models.base.block import Block  # noqa: F401
    from fla.models.base.causal_lm import CausalLM  # noqa: F401
    from fla.models.base.config import DecoderConfig  # noqa: F401
    from fla.models.base.decoder import Decoder  # noqa: F401
    from fla.models.base.layer_spec import LayerSpec, ModuleSpec  # noqa: F401
    from fla.models.base.registry import register  # noqa: F401

make_lazy(
    __name__,
    {
        "block": ("Block",),
        "causal_lm": ("CausalLM",),
        "config": ("DecoderConfig",),
        "decoder": ("Decoder",),
        "layer_spec": ("LayerSpec", "ModuleSpec"),
        "registry": ("register",),
    },
)
