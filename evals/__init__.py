"""Entry points that run `fla.evals` from a checkout: `python -m evals.<name>`."""
