"""The `calib-perception` command. Each subcommand is a module with a `run` function."""
