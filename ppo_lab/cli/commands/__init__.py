"""One module for each command. Its docstring is the command's help, and its `command` function runs it."""
