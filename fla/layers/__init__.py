"""Token mixers, one file for each."""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.layers.abc import *  # noqa: F403
    from fla.layers.attn import *  # noqa: F403
    from fla.layers.base.mixer import *  # noqa: F403
    from fla.layers.base.plan import *  # noqa: F403
    from fla.layers.based import *  # noqa: F403
    from fla.layers.bitattn import *  # noqa: F403
    from fla.layers.comba import *  # noqa: F403
    from fla.layers.cyfa import *  # noqa: F403
    from fla.layers.delta_net import *  # noqa: F403
    from fla.layers.deltaformer import *  # noqa: F403
    from fla.layers.forgetting_attn import *  # noqa: F403
    from fla.layers.gated_conv import *  # noqa: F403
    from fla.layers.gated_deltanet import *  # noqa: F403
    from fla.layers.gated_deltaproduct import *  # noqa: F403
    from fla.layers.gdn2 import *  # noqa: F403
    from fla.layers.gka import *  # noqa: F403
    from fla.layers.gla import *  # noqa: F403
    from fla.layers.gsa import *  # noqa: F403
    from fla.layers.gsa2 import *  # noqa: F403
    from fla.layers.hgrn import *  # noqa: F403
    from fla.layers.hgrn2 import *  # noqa: F403
    from fla.layers.indexed_attn import *  # noqa: F403
    from fla.layers.iso_kdn import *  # noqa: F403
    from fla.layers.kda import *  # noqa: F403
    from fla.layers.lightnet import *  # noqa: F403
    from fla.layers.linear_attn import *  # noqa: F403
    from fla.layers.log_linear_mamba2 import *  # noqa: F403
    from fla.layers.mamba import *  # noqa: F403
    from fla.layers.mamba2 import *  # noqa: F403
    from fla.layers.mamba3 import *  # noqa: F403
    from fla.layers.mamba_attn import *  # noqa: F403
    from fla.layers.memory_attn import *  # noqa: F403
    from fla.layers.mesa_net import *  # noqa: F403
    from fla.layers.mla import *  # noqa: F403
    from fla.layers.moba import *  # noqa: F403
    from fla.layers.mom import *  # noqa: F403
    from fla.layers.momentum_deltanet import *  # noqa: F403
    from fla.layers.multiscale_retention import *  # noqa: F403
    from fla.layers.nsa import *  # noqa: F403
    from fla.layers.parallax import *  # noqa: F403
    from fla.layers.path_attn import *  # noqa: F403
    from fla.layers.precond_gated_deltanet import *  # noqa: F403
    from fla.layers.precond_kda import *  # noqa: F403
    from fla.layers.raven import *  # noqa: F403
    from fla.layers.rebased import *  # noqa: F403
    from fla.layers.rodimus import *  # noqa: F403
    from fla.layers.rwkv6 import *  # noqa: F403
    from fla.layers.rwkv7 import *  # noqa: F403
    from fla.layers.simple_gla import *  # noqa: F403
    from fla.layers.stickbreaking_attn import *  # noqa: F403
    from fla.layers.wall_attn import *  # noqa: F403
    from fla.layers.yoco import *  # noqa: F403

make_lazy(__name__, _catalog.LAYERS)
