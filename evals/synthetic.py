"""Runs `fla.evals.synthetic`."""

from fla.evals.synthetic import main

if __name__ == "__main__":
    main()
