"""Device facts and argument checks."""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.utils.memo import *  # noqa: F403

make_lazy(__name__, _catalog.UTILS)
