"""Measures time and memory beside the baselines, and writes a table and a plot.

Suites:
  attention      forward and backward for each shape and scheme, beside Flax, jax.nn, the
                 paper's form and, if installed, PyTorch's fused attention and transformers; on an
                 NVIDIA GPU, cuDNN and FlexAttention
  memory         the compiler's figure for the longest shape, and for ten times its length
  step_multi30k  a training step with Shaw attention, beside one with sinusoids
  step_base      the same at the size of the paper's base model
  trainer        tokens a second and share of the peak, beside PyTorch if installed
  decoding       tokens a second, likewise
  causal         only if named: causal attention at three lengths, beside PyTorch if installed
  step_pretrain  only if named: a language model's step with Shaw attention, beside one with RoPE
  structure      only if named: windows and other schemes on a long causal text, DeBERTa
                 beside transformers, clipped RoPE, a grid, and given positions
  scans          only if named: Sink, CoPE and StickBreaking at 4,096 causal tokens
  pretrained     only if named: --model scoring and generating, beside transformers

--config.NAME=VALUE changes the translation model of the steps, trainer and decoding, as for train.
Run it on an idle machine.
"""

import argparse
import os
import re

from relpos_jax import cli
from relpos_jax.cli import words

SUITES = ("attention", "memory", "step_multi30k", "step_base", "trainer", "decoding")
IF_NAMED = ("causal", "step_pretrain", "structure", "scans", "pretrained")


def shapes(text: str) -> list[tuple[int, ...]]:
    for word in words(text) or [text]:
        if not re.fullmatch(r"([1-9]\d*x){3}[1-9]\d*", word):
            raise argparse.ArgumentTypeError(f"{word!r} is not BATCHxLENGTHxHEADSxWIDTH")
    return [tuple(map(int, word.split("x"))) for word in words(text)]


def main() -> None:
    parser = cli.parser(__doc__)

    def flag(name: str, default: str, description: str, **options: object) -> None:
        text = f"{description} (default: {default})"
        parser.add_argument(f"--{name}", default=default, help=text, **options)  # type: ignore[arg-type]

    flag("output", "runs/benchmark", "the folder for the files", metavar="DIR")
    flag("suites", ",".join(SUITES), "which to run", type=words)
    lengths = "128x32x4x32,32x128x8x64,4x512x8x64,1x2048x8x64"
    flag("shapes", lengths, "each BATCHxLENGTHxHEADSxWIDTH", type=shapes)
    flag("schemes", "shaw,t5,xl,alibi,rope,none", "names or sums", type=words)
    flag("implementations", "auto", "those of rp.attention", type=words)
    flag("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "of the pretrained suite")
    flag("dtype", "float32", "of the activations", choices=["float32", "bfloat16"])
    flag("rounds", "7", "the least number of timed rounds of a case", type=int)
    flag("seconds", "20", "the least time that a case is timed for", type=float)
    flag("memory_limit", "8", "GiB of temporaries above which a program is not run", type=float)
    args, overrides = cli.parse_with_overrides(parser)
    cli.leave_gpu_memory_free()

    from relpos_jax import config, schemes
    from relpos_jax.core.backends import IMPLEMENTATIONS
    from relpos_jax.diagnostics.benchmark import cases, race, report
    from relpos_jax.errors import InputError, checks
    from relpos_jax.storage import outputs

    for suite in args.suites:
        checks.choice("--suites", suite, SUITES + IF_NAMED)
    for implementation in args.implementations:
        checks.choice("--implementations", implementation, IMPLEMENTATIONS)
    for name in args.schemes:
        if any(part.needs_edges for part in schemes.from_config({"scheme": name}).parts):
            raise InputError(f"--schemes has {name}, which needs edges; name other schemes.")
    checks.integer("--rounds", args.rounds, 1)
    if fixed := sorted(overrides.keys() & {"position.scheme", "model.dtype"}):
        raise InputError(f"The benchmark sets {fixed[0]} itself; see --schemes and --dtype.")
    if not config.load("multi30k", overrides).data.pack_length:
        raise InputError("The benchmark trains on packed rows; give data.pack_length above 0.")

    rules = race.Rules(args.rounds, args.seconds, int(args.memory_limit * 2**30))
    done = []
    settings = args.shapes, args.schemes, args.implementations, args.dtype
    every = cases.cases(*settings, overrides, rules, args.model)
    with outputs.replacing(args.output, ["results.json", "report.md"]) as drafts:
        for case in (case for case in every if case.suite in args.suites):
            done.append(case.run())
            report.write(done, drafts)
            print(report.table(done[-1]), end="\n\n", flush=True)
    print(f"Wrote {os.path.join(args.output, 'report.md')}")


if __name__ == "__main__":
    cli.run(main)
