"""The `groot_thor` command: one file for each subcommand, with `add_arguments` and `run`."""
