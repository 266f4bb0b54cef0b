"""One file for each command: `command` returns a result, and `show` prints it.

`show` is given exactly what --json would print. A result for which `failed` is true exits with 1.
A command imports the core only when it runs, so that help does not wait for JAX.
"""
