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
import errno
import importlib.util
import io
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from relpos_jax.cli import allocator
from relpos_jax.errors import InputError, RunError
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


def check_measurement_output(
    parser: argparse.ArgumentParser, output: Path, source: str | None
) -> None:
    """Checks that a JSON file, with its .md and .png, can be written and will spare `source`."""
    if output.suffix != ".json":
        parser.error(f"--output is {output}; give a name that ends in .json")
    written = [output.with_suffix(suffix).resolve() for suffix in (".json", ".md", ".png")]
    if source and Path(source).expanduser().resolve() in written:
        parser.error(f"--output {output} would overwrite {source}; give another name")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if output.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{output} cannot be written. Give another --output.")


def make_output(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make --output {folder}: {error.strerror}.") from None


def leave_gpu_memory_free() -> None:
    """Has JAX take a GPU's memory only as it needs it, so that PyTorch can be timed beside it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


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


def run(main: Callable[[], None], *, tune_allocator: bool = True) -> None:
    """Sets up the process, calls `main`, and turns expected failures into short messages."""
    if tune_allocator:
        allocator.keep_freed_memory()
    cache = platformdirs.user_cache_path("relpos_jax") / "xla"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    # Where TensorFlow is installed, it would otherwise take gs:// paths over from gcsfs.
    os.environ.setdefault("EPATH_USE_TF", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A summary quotes the user's sentences, which the locale may have no characters for.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("relpos_jax")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [logging.StreamHandler()], False
    _hide_abandoned_coroutines()
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs the traceback that it raises.
    # Unwind as for Ctrl-C, so that clean-up code runs.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        main()
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: this machine's memory is full. Use less data, or a larger machine.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if not (remedy := _storage_remedy(error)):
            raise
        sys.exit(f"error: {type(error).__name__}: {error}\n{remedy}, then run the command again.")


def _storage_remedy(error: Exception) -> str | None:
    """Recognises a full disk and failing cloud storage, which any use of a path may meet."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Make room on the disk"
    # gcsfs, aiohttp and google-auth raise many kinds, but all of them by way of gcsfs.
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_globals.get("__package__") == "gcsfs" for frame, _ in frames):
        return "A request to cloud storage failed. Check the network and this machine's access"
    return None


def _hide_abandoned_coroutines() -> None:
    """When orbax fails on one array, asyncio would print a traceback for each of the others."""

    def report(ignored: Any) -> None:
        if str(ignored.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(ignored)

    sys.unraisablehook = report
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)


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
