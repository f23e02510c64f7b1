"""The `osct` command: a module for each subcommand, which parses, calls and prints."""
