"""Finds the length at which a run of the config `addition` breaks, in linear time.

    relpos long_sums --workdir runs/addition --digits 1000,10000,100000 --output long.json

It searches each sum for a wrong digit, and stops at the first length where every sum has one. An
error that it finds is real, but it may miss one. `relpos evaluate` checks every digit.
"""

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="a finished run's folder")
    add("--digits", required=True, type=cli.integers, metavar="1000,10000", help="of each operand")
    add("--examples", type=int, default=10, metavar="N", help="sums of each length (default: 10)")
    add("--output", required=True, metavar="FILE.json", help="each sum's worst digit")
    cli.add_code_flags(parser)
    args = parser.parse_args()

    from relpos_jax import config, training
    from relpos_jax.storage import outputs
    from relpos_jax.studies.long_sums import search

    config.consent(args.trust_code, args.config)
    with outputs.replacing_json(args.output) as draft:
        run = training.open_run(args.workdir)
        table = search.write(run, args.digits, args.examples, draft, args.workdir)
    print(table)
    print(f"\nWrote {args.output}")


if __name__ == "__main__":
    cli.run(main)
