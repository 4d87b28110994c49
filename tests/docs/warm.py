"""Runs `relpos` once for each line of arguments on standard input, and answers each with a line.

This spares a page's commands their imports. The first to fail ends the process.
"""

import contextlib
import shlex
import sys

from relpos_jax import cli

if __name__ == "__main__":
    for line in sys.stdin:
        sys.argv = ["relpos", *shlex.split(line)]
        with contextlib.redirect_stdout(sys.stderr):
            cli.main()
        print("done", flush=True)
