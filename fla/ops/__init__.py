"""Recurrences as functions of tensors, one file for each family."""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.ops.abc import *  # noqa: F403
    from fla.ops.atk import *  # noqa: F403
    from fla.ops.attn import *  # noqa: F403
    from fla.ops.attnres import *  # noqa: F403
    from fla.ops.based import *  # noqa: F403
    from fla.ops.comba import *  # noqa: F403
    from fla.ops.cyfa import *  # noqa: F403
    from fla.ops.delta_rule import *  # noqa: F403
    from fla.ops.deltaformer import *  # noqa: F403
    from fla.ops.dsa import *  # noqa: F403
    from fla.ops.forgetting_attn import *  # noqa: F403
    from fla.ops.gated_delta_product import *  # noqa: F403
    from fla.ops.gated_delta_rule import *  # noqa: F403
    from fla.ops.gated_oja_rule import *  # noqa: F403
    from fla.ops.gdn2 import *  # noqa: F403
    from fla.ops.generalized_delta_rule import *  # noqa: F403
    from fla.ops.gla import *  # noqa: F403
    from fla.ops.gsa import *  # noqa: F403
    from fla.ops.hgrn import *  # noqa: F403
    from fla.ops.kda import *  # noqa: F403
    from fla.ops.lightnet import *  # noqa: F403
    from fla.ops.lightning_attn import *  # noqa: F403
    from fla.ops.linear_attn import *  # noqa: F403
    from fla.ops.log_linear_attn import *  # noqa: F403
    from fla.ops.mamba import *  # noqa: F403
    from fla.ops.mesa_net import *  # noqa: F403
    from fla.ops.moba import *  # noqa: F403
    from fla.ops.momentum_delta_rule import *  # noqa: F403
    from fla.ops.nsa import *  # noqa: F403
    from fla.ops.parallax import *  # noqa: F403
    from fla.ops.path_attn import *  # noqa: F403
    from fla.ops.precond_gated_delta_rule import *  # noqa: F403
    from fla.ops.precond_kda import *  # noqa: F403
    from fla.ops.rebased import *  # noqa: F403
    from fla.ops.retention import *  # noqa: F403
    from fla.ops.rwkv4 import *  # noqa: F403
    from fla.ops.rwkv6 import *  # noqa: F403
    from fla.ops.rwkv7 import *  # noqa: F403
    from fla.ops.simple_gla import *  # noqa: F403
    from fla.ops.stickbreaking_attn import *  # noqa: F403
    from fla.ops.titans import *  # noqa: F403
    from fla.ops.ttt import *  # noqa: F403
    from fla.ops.wall_attn import *  # noqa: F403

make_lazy(__name__, _catalog.OPS)
