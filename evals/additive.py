"""`--import evals.additive` registers the model of `fla.evals.additive`."""

from fla.evals.additive import *  # noqa: F403
