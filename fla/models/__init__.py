"""Hugging Face models, one file for each. No other package imports transformers."""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.models.abc import *  # noqa: F403
    from fla.models.bitnet import *  # noqa: F403
    from fla.models.cat import *  # noqa: F403
    from fla.models.comba import *  # noqa: F403
    from fla.models.cyfa import *  # noqa: F403
    from fla.models.delta_net import *  # noqa: F403
    from fla.models.deltaformer import *  # noqa: F403
    from fla.models.forgetting_transformer import *  # noqa: F403
    from fla.models.gated_deltanet import *  # noqa: F403
    from fla.models.gated_deltaproduct import *  # noqa: F403
    from fla.models.gka import *  # noqa: F403
    from fla.models.gla import *  # noqa: F403
    from fla.models.gsa import *  # noqa: F403
    from fla.models.gsa2 import *  # noqa: F403
    from fla.models.hgrn import *  # noqa: F403
    from fla.models.hgrn2 import *  # noqa: F403
    from fla.models.iso_kdn import *  # noqa: F403
    from fla.models.kda import *  # noqa: F403
    from fla.models.lightnet import *  # noqa: F403
    from fla.models.linear_attn import *  # noqa: F403
    from fla.models.log_linear_mamba2 import *  # noqa: F403
    from fla.models.mamba import *  # noqa: F403
    from fla.models.mamba2 import *  # noqa: F403
    from fla.models.mamba3 import *  # noqa: F403
    from fla.models.memory_attn import *  # noqa: F403
    from fla.models.mesa_net import *  # noqa: F403
    from fla.models.mla import *  # noqa: F403
    from fla.models.moba import *  # noqa: F403
    from fla.models.mom import *  # noqa: F403
    from fla.models.nsa import *  # noqa: F403
    from fla.models.parallax import *  # noqa: F403
    from fla.models.path_attn import *  # noqa: F403
    from fla.models.precond_gated_deltanet import *  # noqa: F403
    from fla.models.precond_kda import *  # noqa: F403
    from fla.models.raven import *  # noqa: F403
    from fla.models.retnet import *  # noqa: F403
    from fla.models.rodimus import *  # noqa: F403
    from fla.models.rwkv6 import *  # noqa: F403
    from fla.models.rwkv7 import *  # noqa: F403
    from fla.models.samba import *  # noqa: F403
    from fla.models.stickbreaking_attn import *  # noqa: F403
    from fla.models.transformer import *  # noqa: F403
    from fla.models.wall_transformer import *  # noqa: F403
    from fla.models.yoco import *  # noqa: F403

make_lazy(__name__, _catalog.MODELS)
