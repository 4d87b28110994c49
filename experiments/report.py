"""Writes report.md, results.csv and figures for a sweep, finished or not, or for plain runs."""

import os

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add(
        "--workdir",
        required=True,
        nargs="+",
        metavar="DIR",
        help="a sweep's folder, local or gs://; or the folders of runs, or one that holds them",
    )
    add("--sweep", metavar="NAME", help="which of the folder's sweeps (default: all)")
    add(
        "--output",
        metavar="DIR",
        help="the folder for the files (default: the workdir; for one run, DIR.report)",
    )
    add("--metric", metavar="NAME", help="of results.json (default: the task's main score)")
    add("--scores", metavar="FILE.json", help="of `relpos evaluate`, in place of the runs' own")
    cli.add_code_flags(parser)
    args = parser.parse_args()
    if len(args.workdir) > 1 and not args.output:
        parser.error("with several folders, give --output too")

    import jax

    from relpos_jax import config
    from relpos_jax.storage import outputs, paths
    from relpos_jax.studies import collection, report, rescoring

    jax.config.update("jax_platforms", "cpu")  # The sweep may still be using the chips.
    config.consent(args.trust_code, args.config)
    sweeps, first = collection.find(args.workdir, args.sweep), paths.resolved(args.workdir[0])
    output = args.output or (f"{first}.report" if collection.is_run(first) else args.workdir[0])
    scores = rescoring.Scores.read(args.scores) if args.scores else None
    with outputs.replacing(output, ["report.md", "results.csv"], [args.scores]) as drafts:
        print(report.write(sweeps, args.workdir[0], drafts, args.metric, scores))
    print(f"\nWrote {os.path.join(output, 'report.md')}")


if __name__ == "__main__":
    cli.run(main)
