"""Trains a model, resuming if it can, and prints its test scores.

Any config field can be set with --config.NAME=VALUE, as in

  --config multi30k --config.position.shaw.clip=4 --config.train.steps=2000
"""

import hashlib
import re
import sys
from pathlib import Path

from relpos_jax import cli
from relpos_jax.storage import bundled


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE",
        help=f"a config file, or one of: {', '.join(bundled.files('configs'))}",
    )
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="the run's folder, local or gs:// (default: under runs/, named after the config)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--compile_for",
        metavar="TOPOLOGY",
        help="only compiles the step, for TPUs (v5e:2x2) or GPUs (h100:8), and prints its memory",
    )
    mode.add_argument(
        "--distributed",
        nargs="?",
        const="",
        metavar="HOST:PORT",
        help="trains with other hosts; give process 0's address unless on a TPU VM, Slurm or MPI",
    )
    parser.add_argument(
        "--process", type=cli.part, metavar="I/N", help="with HOST:PORT: this is I, from 0, of N"
    )
    parser.add_argument("--hash", help="refuses a config with another hash; sweeps give this")
    cli.add_code_flags(parser, has_config=True)
    args, overrides = cli.parse_with_overrides(parser)
    if (args.distributed or args.process) and not (
        args.process and re.fullmatch(r".+:\d+", args.distributed or "")
    ):
        parser.error("give --distributed alone, or --distributed HOST:PORT with --process I/N")

    import jax

    from relpos_jax import config, training
    from relpos_jax.config import fields
    from relpos_jax.diagnostics import footprint
    from relpos_jax.errors import InputError
    from relpos_jax.training import hosts

    config.consent(args.trust_code)
    if args.compile_for is not None:
        # There is no accelerator to start, nor to load a cached program on.
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)
    if args.distributed is not None:
        hosts.join(args.distributed or None, args.process)
    settings = config.load(args.config, overrides)
    if args.hash:  # The sweep has checked that some variant reads each option.
        fields.accept(settings, fields.unread(settings))
    training.check_config(settings)
    if args.hash and args.hash != fields.identity(settings):
        raise InputError(
            f"{args.config} no longer gives the config that the sweep planned for this run. Undo "
            "the change to it or to a file that it loads, or start the sweep again."
        )
    if args.compile_for is not None:
        print(footprint.report(settings, args.compile_for))
        return
    # Overrides that make it another run give it another folder.
    distinct = [(name, settings[name]) for name in sorted(overrides.keys() - fields.CHANGEABLE)]
    suffix = f"-{hashlib.sha256(repr(distinct).encode()).hexdigest()[:8]}" if distinct else ""
    workdir = args.workdir or f"runs/{Path(args.config).stem}{suffix}"
    if hosts.is_first():
        print(f"Run folder: {workdir}", file=sys.stderr)
    run = training.train(settings, workdir)
    if hosts.is_first():
        print(run.summary())


if __name__ == "__main__":
    cli.run(main)
