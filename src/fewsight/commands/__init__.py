"""One module per command, each with `add_arguments(parser)` and `run_command(arguments)`.

Each command imports its implementation inside `run_command`, so that `--help` starts quickly.
"""
