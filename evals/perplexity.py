"""Runs `fla.evals.perplexity`."""

from fla.evals.perplexity import main

if __name__ == "__main__":
    main()
