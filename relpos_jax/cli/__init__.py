"""The flags that commands share, and the `relpos` entry point.

It imports no JAX, so `--help` is instant. A command is a file in `experiments/` with a docstring
and this ending:

    def main() -> None:
        args = cli.parser(__doc__).parse_args()
        from relpos_jax import training  # heavy imports come after the flags

    if __name__ == "__main__":
        cli.run(main)
"""

import argparse
import ast
import importlib.util
import re
import sys

from relpos_jax.cli.process import leave_gpu_memory_free as leave_gpu_memory_free
from relpos_jax.cli.process import run as run
from relpos_jax.storage import bundled


def parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def part(text: str) -> tuple[int, int]:
    """Parses a flag's value `I/N`."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1")
    return int(match[1]), int(match[2])


def words(text: str) -> list[str]:
    """Parses a flag's value `a,b,c`."""
    return text.split(",")


def integers(text: str) -> list[int]:
    """Parses a flag's value `1,2,3`."""
    return [int(word) for word in text.split(",")]


def add_code_flags(parser: argparse.ArgumentParser, *, has_config: bool = False) -> None:
    """Adds the flags for `config.consent`, to a command that may open a run."""
    add = parser.add_argument
    add("--trust_code", action="store_true", help="imports the scheme or task that a run names")
    if not has_config:
        add("--config", metavar="FILE", help="run first, if it defines the run's scheme or task")


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that choose a sweep's runs: `--config`, `--seeds` and `--shard`."""

    def shard(text: str) -> slice:
        index, count = part(text)
        return slice(index, None, count)

    names = ", ".join(name for name in bundled.files("configs") if name.startswith("sweeps/"))
    add = parser.add_argument
    add("--config", required=True, metavar="FILE", help=f"a sweep file, or one of: {names}")
    add("--seeds", type=integers, metavar="0,1,2", help="in place of the file's SEEDS")
    add("--shard", type=shard, default="0/1", metavar="I/N", help="only part I, from 0, of N")
    add_code_flags(parser, has_config=True)


def parse_with_overrides(
    parser: argparse.ArgumentParser,
) -> tuple[argparse.Namespace, dict[str, str]]:
    """Parses the command line, and returns its `--config.a.b=value` flags as `{"a.b": "value"}`."""
    overrides, others = {}, []
    words = iter(sys.argv[1:])
    for word in words:
        if not word.startswith("--config."):
            others.append(word)
            continue
        name, equals, value = word.removeprefix("--config.").partition("=")
        if not equals:
            value = next(words, "--")
            if value.startswith("--"):
                parser.error(f"{word} needs a value, as in {word}=VALUE")
        overrides[name] = value
    return parser.parse_args(others), overrides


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
