"""Tunes and trains a scheme in six events, and ranks it among the stored standings.

Every scheme gets as many trials, and is scored as trained and on longer inputs. Without --scheme,
this writes the page of the standings. With --size large, --afresh or any --config.NAME=VALUE, there
are no stored standings, and all our entrants are trained too.
"""

import os

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--scheme", metavar="NAME", help="as in position.scheme; {length} is the training length")
    add("--config", metavar="FILE", help="registers the scheme; only its position options are used")
    add("--option", metavar="NAME=A,B", help="the scheme's main option, with two values to try")
    add("--workdir", required=True, metavar="DIR", help="a local folder for the runs and the page")
    add("--events", type=cli.words, metavar="A,B", help="only these (default: all)")
    add("--size", choices=("small", "large"), default="small", help="large is for accelerators")
    add("--afresh", action="store_true", help="leaves the stored standings out")
    add("--jobs", type=int, metavar="N", help="runs at a time (default: one for each core or chip)")
    add("--dry_run", action="store_true", help="checks the configs and data, and counts the runs")
    args, overrides = cli.parse_with_overrides(parser)
    if not args.scheme and (args.config or args.option):
        parser.error("--config and --option describe a scheme, so give --scheme too")

    import jax

    from relpos_jax.errors import InputError, checks
    from relpos_jax.storage import outputs, paths
    from relpos_jax.studies.arena import contest, entrants, events, page
    from relpos_jax.studies.arena.standings import Standings
    from relpos_jax.sweeps import plan, slots

    jax.config.update("jax_platforms", "cpu")  # The chips are for the runs.
    if paths.is_remote(workdir := paths.locate(args.workdir)):
        raise InputError(f"--workdir is {args.workdir}, but the arena needs a local folder.")
    if args.jobs is not None:
        checks.integer("--jobs", args.jobs, 1)
    for name in args.events or ():
        checks.choice("--events", name, events.MEASURES)
    names = [name for name in events.MEASURES if name in (args.events or [name])]
    held = [events.Event(name, args.size, overrides) for name in names]
    is_stored = args.size == "small" and not overrides and not args.afresh
    stored = Standings.stored().only(names) if is_stored else Standings()
    newcomer = entrants.Entrant.parse(args.scheme, args.option) if args.scheme else None
    outputs.check_outside_runs(workdir)
    if plan.Sweep.stored(workdir):
        raise InputError(
            f"{args.workdir} is a sweep's folder, whose report.md and results.csv the arena would "
            "replace. Give another --workdir."
        )
    # In a folder of their own, the runs can have a report that leaves the arena's page alone.
    entry = contest.Contest(held, stored, workdir / "training", newcomer, args.config)
    print(f"There are {entry.work.total} runs in all.", flush=True)
    if args.dry_run:
        return
    with outputs.replacing(workdir, page.FILES) as drafts:
        entry.check()
        standings, control = entry.train(slots.of_this_machine(args.jobs))
        standings += entry.costs(standings)
        print(page.write(standings, control, held, entry.newcomer and entry.newcomer.name, drafts))
    print(f"\nWrote {os.path.join(args.workdir, 'report.md')}")


if __name__ == "__main__":
    cli.run(main)
