"""Rents a Cloud TPU slice, trains a sweep's runs on it in turn, and deletes it.

  relpos tpu --config sweeps/clipping --workdir gs://BUCKET/multi30k --name clipping \\
      --zone ZONE --accelerator v5litepod-16 --runtime v2-alpha-tpuv5-lite --spot --dry_run

The slice costs money while it exists. This command has not been tried on a real one.
"""

from relpos_jax import cli
from relpos_jax.errors import InputError, RunError


def main() -> None:
    parser = cli.parser(__doc__)
    cli.add_sweep_flags(parser)
    add = parser.add_argument
    add("--workdir", required=True, metavar="gs://DIR", help="sweeps may share one")
    add("--data_dir", metavar="gs://DIR", help="RELPOS_DATA_DIR on the VMs")
    add("--name", required=True, help="for the slice; no TPU in the zone may have it")
    add("--zone", required=True, help="where to create the slice")
    add("--accelerator", required=True, metavar="TYPE", help="gcloud's --accelerator-type")
    add("--runtime", required=True, metavar="VERSION", help="gcloud's --version")
    add("--spot", action="store_true", help="a preemptible slice; if lost, tries 120 times")
    add("--dry_run", action="store_true", help="checks the runs and prints the commands")
    args, overrides = cli.parse_with_overrides(parser)

    import jax
    from etils import epath

    from relpos_jax import config
    from relpos_jax.storage import paths
    from relpos_jax.sweeps import cloud, plan, schedule

    jax.config.update("jax_platforms", "cpu")
    config.consent(args.trust_code)
    for flag, path in [("--workdir", args.workdir), ("--data_dir", args.data_dir)]:
        if path is not None and not paths.is_remote(paths.locate(path)):
            raise InputError(f"{flag} is {path}, but the VMs need a path that starts with gs://.")
    checkout = cloud.Checkout.of(config.find(args.config))
    tpu = cloud.Launch(
        args.name, args.zone, args.accelerator, args.runtime, args.spot, args.data_dir, checkout
    )
    workdir = epath.Path(args.workdir)
    stored = None if args.dry_run else workdir  # A dry run needs no access to the bucket.
    sweep = plan.expand(args.config, overrides, args.seeds, sketch=True, workdir=stored)
    if tuned := [variant.title for variant in sweep.variants if variant.tuning]:
        raise InputError(
            f"The variant '{tuned[0]}' has tune, but this command trains a fixed list of runs. Use "
            "`relpos sweep` on a TPU VM, or give each setting a variant of its own."
        )
    work = schedule.Schedule([sweep], workdir, args.shard)
    jobs = work.jobs
    if args.dry_run:
        print(tpu.script(jobs))
        return
    work.save()
    todo = [job for job in jobs if not job.is_done]
    if failed := todo and tpu.run(todo):
        lines = "".join(f"\n  {job.title} ({job.folder})" for job in failed)
        raise RunError(
            f"{len(failed)} of {len(jobs)} runs failed; see their messages above:{lines}"
        )
    print(f"All {len(jobs)} runs have finished.")


if __name__ == "__main__":
    cli.run(main)
