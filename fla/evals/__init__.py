"""Commands that score checkpoints and compare architectures: `fla eval NAME --help`."""
