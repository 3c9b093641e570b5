"""The check for flash-linear-attention's files among ours. Standard library only."""

import os


def refuse_mixed_install() -> None:
    """Raises if another distribution that owns `fla/` is installed in the same folder."""
    site = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    records = [name for name in os.listdir(site) if name.endswith(".dist-info")] if os.path.isdir(site) else []
    others = {name.partition("-")[0].lower().replace("_", "-") for name in records}
    others &= {"flash-linear-attention", "fla-core"}
    if others:
        raise ImportError(
            f"fla-zoo cannot be installed together with {' and '.join(sorted(others))}: their files are mixed in "
            f"{os.path.join(site, 'fla')}. Run `pip uninstall fla-zoo flash-linear-attention fla-core`, "
            "then install the one library that you want."
        )
