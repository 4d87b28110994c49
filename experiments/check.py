"""Tests and times this installation on the devices at hand, and writes a report.

Parts:
  backends   every implementation of attention against the literal formula, with gradients
  training   a short run, which must learn, and give the same losses when stopped and resumed
  benchmark  attention beside Flax's and, on an NVIDIA GPU, cuDNN and PyTorch's FlexAttention

The exit status is 1 if anything fails. It needs no download.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from relpos_jax import cli

PARTS = ("backends", "training", "benchmark")


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--output", default="runs/check", type=Path, metavar="DIR", help="(default: runs/check)")
    add("--parts", default=",".join(PARTS), type=cli.words, help="which to run (default: all)")
    add("--implementations", type=cli.words, help="those that the first part tries (default: all)")
    args = parser.parse_args()
    cli.leave_gpu_memory_free()

    from relpos_jax.core import backends
    from relpos_jax.diagnostics.check import agreement, findings, machine, resuming, timing
    from relpos_jax.errors import RunError, checks

    for part in args.parts:
        checks.choice("--parts", part, PARTS)
    implementations = args.implementations or ["auto", *backends.BACKENDS]
    for name in implementations:
        checks.choice("--implementations", name, backends.IMPLEMENTATIONS)
    cli.make_output(args.output)
    logging.getLogger("relpos_jax.training").setLevel(logging.WARNING)

    functions: dict[str, Callable[[], findings.Findings]] = {
        "machine": machine.check,
        "backends": lambda: agreement.check(implementations),
        "training": resuming.check,
        "benchmark": timing.check,
    }
    report = findings.Report(args.output, ["machine", *args.parts])
    for name in report.waiting:
        print(report.run(name, functions[name]).text, end="\n\n", flush=True)
    if report.failures:
        lines = "".join(f"\n  {failure}" for failure in report.failures)
        raise RunError(f"The check failed:{lines}\nThe report is {report.file}.")
    print(f"The check passed. The report is {report.file}.")


if __name__ == "__main__":
    cli.run(main)
