"""Device facts and argument checks."""

from typing import TYPE_CHECKING

from fla import _catalog
from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla._compat.upstream.capabilities import *  # noqa: F403
    from fla._compat.upstream.decorators import *  # noqa: F403
    from fla._compat.upstream.devices import *  # noqa: F403
    from fla._compat.upstream.testing import *  # noqa: F403
    from fla._compat.upstream.versions import *  # noqa: F403
    from fla.utils.memo import *  # noqa: F403

make_lazy(__name__, _catalog.UTILS)
