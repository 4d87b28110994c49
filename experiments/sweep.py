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
    from relpos_jax.errors import InputError, RunError, checks
    from relpos_jax.storage import outputs, paths, remote
    from relpos_jax.sweeps import changes, launch, plan, slots

    jax.config.update("jax_platforms", "cpu")  # The chips are for the runs.
    config.consent(args.trust_code)
    checks.integer("--jobs", args.jobs, 1)
    workdir = paths.locate(args.workdir)
    remote.connect(workdir)
    outputs.check_outside_runs(workdir)
    sweep = plan.expand(args.config, overrides, args.seeds, workdir=workdir)
    jobs = launch.jobs(sweep, args.config, workdir)[args.shard]
    for job in jobs:
        print(f"{job.state:9}{job.folder.name}  {job.title}", flush=True)
    changes.refuse_other_training(sweep, workdir)
    todo = [job for job in jobs if job.state != "finished"]

    def warn_of_changes() -> bool:
        if stale := changes.warnings(sweep, workdir):
            print(f"warning: {stale}", file=sys.stderr)
        return bool(stale)

    if todo or args.dry_run:
        warn_of_changes()
    if args.dry_run:
        return
    own_slots = slots.of_this_machine(args.jobs)
    try:
        sweep.save(workdir)
    except OSError as error:
        raise InputError(
            f"Cannot use {args.workdir} as a workdir: {error.strerror}. Give a folder that you may "
            "write to."
        ) from None
    failed = launch.run(todo, own_slots)
    is_stale = warn_of_changes()
    if failed:
        lines = (f"\n  {job.title} ({job.log}): {job.failure}" for job in failed)
        raise RunError(f"{len(failed)} of {len(jobs)} runs failed:{''.join(lines)}")
    print(f"All {len(jobs)} runs have finished{', but some scores are stale' * is_stale}.")


if __name__ == "__main__":
    cli.run(main)
