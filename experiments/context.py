"""Measures how a language model reads beyond its training length.

    relpos context --model EleutherAI/pythia-70m --text book.txt --lengths 2048,8192 \\
        --methods none,yarn,clip --output pythia.json

It gives the loss by position in the text, beside that of a sliding context of the training length,
and how often the model finds a passkey, by length and depth. It writes the JSON, and beside it the
tables (.md) and a plot (.png). If it is interrupted, the same command carries on. The methods:

  none               the model as it is
  linear, ntk, yarn  stretch its RoPE to each length, or by a fixed factor, as in yarn=4
  clip               distances over half the training length count as that; or as in clip=512

The sliding context moves on by --stride tokens at a time.
"""

import argparse

from relpos_jax import cli


def fractions(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


def parse() -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face name or folder, or a language model's run")
    add("--text", metavar="FILE", help="a long text; without one, only passkeys are measured")
    add("--output", required=True, metavar="FILE.json", help="where to write")
    add("--lengths", type=cli.integers, metavar="N,N", help="(default: as trained, and twice that)")
    add("--methods", type=cli.words, metavar="A,B", help="(default: all that the model can take)")
    add("--train_length", type=int, metavar="N", help="(default: what the model's files say)")
    add("--samples", type=int, default=1, metavar="N", help="stretches of the text (default: 1)")
    add("--stride", type=int, metavar="N", help="(default: a quarter of the training length)")
    add("--passkeys", type=int, default=1, metavar="N", help="at each depth (default: 1)")
    add("--depths", type=fractions, default="0.1,0.5,0.9", help="(default: 0.1,0.5,0.9)")
    add("--seed", type=int, default=0, metavar="N", help="for drawing the keys (default: 0)")
    add("--dtype", default="float32", choices=("float32", "bfloat16"), help="(default: float32)")
    add("--encoding", default="utf-8", help="of --text, unless it has a byte-order mark")
    cli.add_code_flags(parser)
    return parser.parse_args()


def main() -> None:
    flags = vars(parse())
    model, text, output = map(flags.pop, ("model", "text", "output"))

    from relpos_jax import config
    from relpos_jax.storage import outputs
    from relpos_jax.studies.context import report, study

    config.consent(flags.pop("trust_code"), flags.pop("config"))
    with outputs.replacing_json(output, [".md", ".png"], [text]) as draft:
        passes = outputs.workplace(output) / "passes"
        results = study.measure(model, text, study.Settings(**flags), passes)
        tables = report.write(results, draft)
    print(tables)
    print(f"\nWrote {output}, and its .md and .png")


if __name__ == "__main__":
    cli.run(main)
