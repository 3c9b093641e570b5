"""Commands that score checkpoints and compare architectures: `python -m fla.evals.<name> --help`."""
