"""Runs `fla.evals.compare`."""

from fla.evals.compare import main

if __name__ == "__main__":
    main()
