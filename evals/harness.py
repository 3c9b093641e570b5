"""Runs `fla.evals.harness`."""

from fla.evals.harness import main

if __name__ == "__main__":
    main()
