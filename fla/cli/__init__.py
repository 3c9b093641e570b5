"""The `fla` command. `arguments` declares it, and each subcommand has a file with a `run`."""
