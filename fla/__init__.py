"""Linear-attention ops, layers and models.

Importing this makes the models known to transformers' Auto classes, and loads nothing else, not even torch.
"""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat import aliases as _aliases
from fla._compat.lazy import make_lazy as _make_lazy
from fla._compat.mixed_install import refuse_mixed_install as _refuse_mixed_install

__version__ = "0.6.2"

if TYPE_CHECKING:
    from fla import distributed, evals, layers, models, modules, ops, serving, training, utils  # noqa: F401
    from fla.interop.convert.exporter import to_transformers  # noqa: F401
    from fla.interop.convert.loader import from_transformers  # noqa: F401
    from fla.interop.patch.api import patch, unpatch  # noqa: F401
    from fla.layers import *  # noqa: F403
    from fla.linearization.student import linearize  # noqa: F401
    from fla.models import *  # noqa: F403

_refuse_mixed_install()
_aliases.install()
_make_lazy(
    __name__,
    {
        "interop.convert.exporter": ("to_transformers",),
        "interop.convert.loader": ("from_transformers",),
        "interop.patch.api": ("patch", "unpatch"),
        "linearization.student": ("linearize",),
        "layers": [name for names in _catalog.LAYERS.values() for name in names],
        "models": [name for names in _catalog.MODELS.values() for name in names if not name.endswith("Config")],
    },
)
