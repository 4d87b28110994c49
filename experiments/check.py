"""Tests and times this installation on the devices at hand, and writes a report.

Parts:
  backends   every implementation of attention against the literal formula, with gradients
  training   a short run, which must learn, and give the same losses when stopped and resumed
  benchmark  attention beside Flax's and, on an NVIDIA GPU, cuDNN and PyTorch's FlexAttention

The exit status is 1 if anything fails. It needs no download.
"""

import logging
import os
from collections.abc import Callable

from relpos_jax import cli

PARTS = ("backends", "training", "benchmark")


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--output", default="runs/check", metavar="DIR", help="(default: runs/check)")
    add("--parts", default=",".join(PARTS), type=cli.words, help="which to run (default: all)")
    add("--implementations", type=cli.words, help="those that the first part tries (default: all)")
    args = parser.parse_args()
    cli.leave_gpu_memory_free()

    from relpos_jax.core import backends
    from relpos_jax.diagnostics.check import agreement, findings, machine, resuming, timing
    from relpos_jax.errors import RunError, checks
    from relpos_jax.storage import outputs

    for part in args.parts:
        checks.choice("--parts", part, PARTS)
    implementations = args.implementations or ["auto", *backends.BACKENDS]
    for name in implementations:
        checks.choice("--implementations", name, backends.IMPLEMENTATIONS)
    logging.getLogger("relpos_jax.training").setLevel(logging.WARNING)

    functions: dict[str, Callable[[], findings.Findings]] = {
        "machine": machine.check,
        "backends": lambda: agreement.check(implementations),
        "training": resuming.check,
        "benchmark": timing.check,
    }
    with outputs.replacing(args.output, ["results.json", "report.md"]) as drafts:
        report = findings.Report(drafts, ["machine", *args.parts])
        for name in report.waiting:
            print(report.run(name, functions[name]).text, end="\n\n", flush=True)
    file = os.path.join(args.output, "report.md")
    if report.failures:
        lines = "".join(f"\n  {failure}" for failure in report.failures)
        raise RunError(f"The check failed:{lines}\nThe report is {file}.")
    print(f"The check passed. The report is {file}.")


if __name__ == "__main__":
    cli.run(main)
