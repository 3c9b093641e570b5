"""Norms, convolutions and the other parts that layers are built from."""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.modules.convolution import *  # noqa: F403
    from fla.modules.dynamic_conv import *  # noqa: F403
    from fla.modules.fused_bitlinear import *  # noqa: F403
    from fla.modules.fused_cross_entropy import *  # noqa: F403
    from fla.modules.fused_kl_div import *  # noqa: F403
    from fla.modules.fused_linear_cross_entropy import *  # noqa: F403
    from fla.modules.grouplinear import *  # noqa: F403
    from fla.modules.l2norm import L2Norm  # noqa: F401
    from fla.modules.long_convolution import *  # noqa: F403
    from fla.modules.mlp import *  # noqa: F403
    from fla.modules.moe import *  # noqa: F403
    from fla.modules.norm import *  # noqa: F403
    from fla.modules.residuals import *  # noqa: F403
    from fla.modules.rotary import *  # noqa: F403
    from fla.modules.token_shift import TokenShift  # noqa: F401
    from fla.modules.ungated_mlp import UngatedMLP  # noqa: F401

make_lazy(__name__, _catalog.MODULES)
