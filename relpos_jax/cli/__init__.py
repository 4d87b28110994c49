"""What all commands share, and the `relpos` entry point. Imports no JAX, so `--help` is instant.

A command is a file in `experiments/` with a docstring and this ending:

    def main() -> None:
        args = cli.parser(__doc__).parse_args()
        from relpos_jax import training  # heavy imports come after the flags

    if __name__ == "__main__":
        cli.run(main)
"""

import argparse
import ast
import importlib.util
import sys

from relpos_jax.cli.flags import (
    add_code_flags,
    add_sweep_flags,
    integers,
    parse_with_overrides,
    parser,
    part,
    words,
)
from relpos_jax.cli.process import leave_gpu_memory_free, run
from relpos_jax.storage import bundled

__all__ = [
    "add_code_flags",
    "add_sweep_flags",
    "integers",
    "leave_gpu_memory_free",
    "main",
    "parse_with_overrides",
    "parser",
    "part",
    "run",
    "words",
]


def main() -> None:
    """Runs `relpos COMMAND ...` as `python -m experiments.COMMAND ...`."""
    commands = bundled.files("experiments")
    top = argparse.ArgumentParser(
        prog="relpos",
        description="Experiments on position in Transformers.",
        epilog="See `relpos COMMAND --help` for a command's flags.",
    )
    choices = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, file in commands.items():
        docstring = ast.get_docstring(ast.parse(file.read_bytes())) or ""
        choices.add_parser(name, help=docstring.partition("\n")[0].replace("%", "%%"))
    name = top.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"relpos {name}"]
    spec = importlib.util.spec_from_file_location("__main__", commands[name])
    assert spec and spec.loader
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
