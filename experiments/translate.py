"""Translates standard input to standard output, line for line, with a finished run.

    relpos translate --workdir runs/multi30k < input.en > output.de

A blank line stays blank, and the output is UTF-8 in any locale. Lines are answered as they
arrive. The run's decoding settings can be changed, as in --config.decode.beam_size=1.
"""

import inspect
import os
import stat
import sys

from relpos_jax import cli
from relpos_jax.errors import InputError

NAME = "standard input"
# Enough to fill several batches with sentences of like length.
LINES_AT_ONCE = 256


def is_one_file() -> bool:
    """As after `< FILE >> FILE`, where each translation would be translated again for ever."""
    source = os.fstat(0)
    return stat.S_ISREG(source.st_mode) and os.path.samestat(source, os.fstat(1))


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--workdir", required=True, help="the folder of a finished run")
    parser.add_argument(
        "--encoding",
        default="utf-8",
        help="of the input, unless it has a byte-order mark (default: utf-8)",
    )
    cli.add_code_flags(parser)
    args, overrides = cli.parse_with_overrides(parser)
    for field in overrides:
        if not field.startswith("decode."):
            parser.error(f"{field} was fixed by training; only --config.decode.* can be changed")
    if is_one_file():
        parser.error("the input and the output are one file; send the output to another")

    from relpos_jax import config, training
    from relpos_jax.data import text

    config.consent(args.trust_code, args.config)
    run = training.open_run(args.workdir)
    if not hasattr(run.task, "translate"):
        raise InputError(f"{args.workdir} holds a {run.config.task} run. Give a translation run.")
    config.override(run.task.config, overrides)
    if sys.stdin.isatty():
        print("Type one sentence a line, and Ctrl-D to end.", file=sys.stderr)
    # A user's task may have a `translate` that does not number its lines.
    is_numbered, done = "first_line" in inspect.signature(run.task.translate).parameters, 0
    for arrived in text.arriving_lines(sys.stdin.buffer, NAME, args.encoding):
        for start in range(0, len(arrived), LINES_AT_ONCE):
            lines = arrived[start : start + LINES_AT_ONCE]
            place = {"first_line": done + 1} if is_numbered else {}
            translations = run.task.translate(run.params, run.parallel, lines, NAME, **place)
            sys.stdout.buffer.write("".join(f"{line}\n" for line in translations).encode())
            sys.stdout.buffer.flush()
            done += len(lines)


if __name__ == "__main__":
    cli.run(main)
