"""Turns a pretrained transformer into a hybrid: a start from its weights, then three stages."""

from typing import TYPE_CHECKING

from fla._compat.lazy import make_lazy

if TYPE_CHECKING:
    from fla.linearization.recipe import train_hybrid  # noqa: F401
    from fla.linearization.report import measure  # noqa: F401
    from fla.linearization.stages import align, choose_layers, distill  # noqa: F401
    from fla.linearization.student import linearize, restore_layers  # noqa: F401
    from fla.linearization.text import text_rows, written_rows  # noqa: F401

make_lazy(
    __name__,
    {
        "recipe": ("train_hybrid",),
        "report": ("measure",),
        "stages": ("align", "choose_layers", "distill"),
        "student": ("linearize", "restore_layers"),
        "text": ("text_rows", "written_rows"),
    },
)
