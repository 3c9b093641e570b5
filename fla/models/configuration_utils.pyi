# For type checkers. At run time this path is an alias.
from fla._compat.upstream.attention_config import *  # noqa: F403
