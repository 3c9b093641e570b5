"""Runs `fla.evals.needle`."""

from fla.evals.needle import main

if __name__ == "__main__":
    main()
