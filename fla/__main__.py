"""`python -m fla`, the same as the `fla` command."""

from fla.cli.main import main

if __name__ == "__main__":
    main()
