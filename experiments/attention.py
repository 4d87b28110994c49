"""Compares the attention of finished runs, and counts how far back it looks.

  relpos attention runs/none runs/rope --output analysis
  relpos attention --workdir runs/length --sweep length --group scan --output analysis

Distances are from the first run, or from the first finished seed of the group's first variant.
"""

import os

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="the folder of a finished run, local or gs://")
    add("--workdir", metavar="DIR", help="a sweep's folder, in place of runs")
    add("--sweep", metavar="NAME", help="which of the folder's sweeps, if it has several")
    add("--group", default="", metavar="NAME", help="which of the sweep's groups, if it has any")
    add("--output", required=True, metavar="DIR", help="where to write")
    add("--examples", type=int, default=200, metavar="N", help="test sequences (default: 200)")
    add("--unseen", action="store_true", help="only those longer than in training")
    cli.add_code_flags(parser)
    args = parser.parse_args()
    if bool(args.runs) == bool(args.workdir) or (args.runs and (args.sweep or args.group)):
        parser.error("give either the folders of runs, or --workdir with --sweep and --group")

    from relpos_jax import config
    from relpos_jax.storage import outputs
    from relpos_jax.studies import attention_report, collection

    config.consent(args.trust_code, args.config)
    named: list[attention_report.Named] = [(folder, folder) for folder in args.runs]
    if args.workdir:
        sweeps = collection.find([args.workdir], args.sweep)
        named = attention_report.of_group(sweeps, args.workdir, args.group)
    with outputs.replacing(args.output, ["attention.json"]) as drafts:
        table = attention_report.write(named, drafts, args.examples, args.unseen)
    print(f"Distance from the first row:\n\n{table}")
    print(f"\nWrote {os.path.join(args.output, 'attention.json')}")


if __name__ == "__main__":
    cli.run(main)
