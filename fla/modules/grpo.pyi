# For type checkers. At run time this path is an alias.
from fla._compat.upstream.grpo import *  # noqa: F403
