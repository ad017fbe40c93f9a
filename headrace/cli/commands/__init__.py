"""One module for each command, with a function of the same name whose signature declares its flags.

These modules import the engine inside their functions, so that a command's `--help`, a usage error and a
typo in the job file all show at once. To add a command, add its module here and a line to
`headrace.cli.app.COMMAND_GROUPS`.
"""
