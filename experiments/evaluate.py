"""Scores a finished run, or every run of a sweep, on other data or with other settings.

    relpos evaluate --workdir runs/mine --config.data.test=corpus/other --output other.json

The run's folder stays as it is. The files behind the scores, such as the translations, go into
a folder beside the output, here other.outputs. `relpos report --scores` takes the output.
"""

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="a run's folder, or a sweep's")
    add("--output", required=True, metavar="FILE.json", help="gets the entries of results.json")
    add("--sweep", metavar="NAME", help="which of the folder's sweeps (default: all)")
    cli.add_code_flags(parser)
    args, overrides = cli.parse_with_overrides(parser)

    from relpos_jax import config
    from relpos_jax.studies import rescoring

    config.consent(args.trust_code, args.config)
    for title, run in rescoring.write(args.workdir, args.sweep, overrides, args.output):
        print(f"{title}\n{run.summary()}\n".lstrip("\n"), flush=True)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    cli.run(main)
