"""Trains every variant of a sweep with every seed, skipping finished runs and resuming others.

A sweep file is a config file that also defines sweep(add). --config.NAME=VALUE sets a field in
all its runs. `relpos report` then makes the tables and figures.
"""

import sys

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    cli.add_sweep_flags(parser)
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="local or gs://; sweeps may share one")
    add("--jobs", type=int, default=1, metavar="N", help="runs at a time, on own cores or chips")
    add("--dry_run", action="store_true", help="checks and lists the runs, and writes nothing")
    args, overrides = cli.parse_with_overrides(parser)

    import jax

    from relpos_jax import config
    from relpos_jax.errors import checks
    from relpos_jax.storage import outputs, paths, remote
    from relpos_jax.sweeps import plan, schedule, slots

    jax.config.update("jax_platforms", "cpu")  # The chips are for the runs.
    config.consent(args.trust_code)
    checks.integer("--jobs", args.jobs, 1)
    workdir = paths.locate(args.workdir)
    remote.connect(workdir)
    outputs.check_outside_runs(workdir)
    sweep = plan.expand(args.config, overrides, args.seeds, workdir=workdir)
    work = schedule.Schedule([sweep], workdir, args.shard)
    for job in work.jobs:
        print(f"{job.state:9}{job.folder.name}  {job.title}", flush=True)
    for _, variant in work.undecided:
        for seed in variant.seeds:
            print(f"{'awaits its trials':25}  {variant.title}, seed {seed}", flush=True)

    def warn_of_changes() -> bool:
        if stale := work.warnings():
            print(f"warning: {stale}", file=sys.stderr)
        return bool(stale)

    if args.dry_run or not all(job.is_done for job in work.jobs):
        warn_of_changes()
    if args.dry_run:
        return
    work.run(slots.of_this_machine(args.jobs))
    is_stale = warn_of_changes()
    print(f"All {work.total} runs have finished{', but some scores are stale' * is_stale}.")


if __name__ == "__main__":
    cli.run(main)
