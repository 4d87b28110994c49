"""Scores a model when its input does not start at position 0.

    relpos phase_shift --model gpt2 --task blimp --shifts 0,100 --limit 5 --output gpt2.json

It writes the JSON, and beside it the tables (.md) and a plot (.png). The tasks:

  blimp        minimal pairs: accuracy, also by phenomenon, perplexity and the best shifts
  perplexity   of the sentences in --data
  globality    how far each attention head looks
  copa, piqa, winogrande, arc_easy, rte, mrpc, cola
               prompting, after --shots solved examples
  matrix       training shift by test shift; --model is the workdir of sweeps/phase_shift
"""

import argparse
from pathlib import Path

from relpos_jax import cli

PROMPTED = ("copa", "piqa", "winogrande", "arc_easy", "rte", "mrpc", "cola")
TASKS = ("blimp", "perplexity", "globality", *PROMPTED, "matrix")


def parse() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face name or folder, or a language model's run")
    add("--task", default="blimp", choices=TASKS, metavar="TASK", help="(default: blimp)")
    add("--shifts", type=cli.integers, metavar="K,K,...", help="(default: 0,100,200,300)")
    add("--output", required=True, metavar="FILE.json", help="where to write")
    add("--limit", type=int, metavar="N", help="only the first N examples of each file")
    add("--all_tokens", action="store_true", help="shift the first token too")
    add(
        "--prefix",
        default="start",
        choices=("start", "start+end", "none"),
        help="the special tokens put in front (default: start)",
    )
    add("--score_end", action="store_true", help="also score an end token after the text")
    add("--per_token", action="store_true", help="rank by mean, not summed, log-probability")
    add("--shots", type=int, default=0, metavar="N", help="solved examples to show (default: 0)")
    add("--seed", type=int, default=0, metavar="N", help="for drawing them (default: 0)")
    add("--data", metavar="FILE", help="in place of BLiMP: a sentence, or a JSON pair, a line")
    add("--encoding", default="utf-8", help="of --data, unless it has a byte-order mark")
    add("--compare", nargs="+", default=[], type=Path, metavar="FILE.json", help="show these too")
    cli.add_code_flags(parser)
    args = parser.parse_args()
    names = [Path(path).stem for path in (args.output, *args.compare)]
    if len(set(names)) < len(names):
        parser.error("--output and --compare name the curves; give each file a different name")
    return args


def main() -> None:
    flags = vars(parse())
    task, model, at, compare, output = map(
        flags.pop, ("task", "model", "shifts", "compare", "output")
    )

    from relpos_jax import config
    from relpos_jax.storage import outputs
    from relpos_jax.studies.phase_shift import report, study

    config.consent(flags.pop("trust_code"), flags.pop("config"))
    with outputs.replacing_json(output, [".md", ".png"], [flags["data"], *compare]) as draft:
        results, others = study.measure(task, model, at, study.Settings(**flags), compare)
        tables = report.write(results, others, draft)
    print(tables)
    print(f"\nWrote {output}, and its .md and .png")


if __name__ == "__main__":
    cli.run(main)
