"""Scores a finished run, or every run of a sweep, on other data or with other settings.

    relpos evaluate --workdir runs/mine --config.data.test=corpus/other --output other.json
    relpos evaluate --workdir runs/sweep --tasks piqa,lambada_openai --output tasks.json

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
    add = parser.add_argument_group("lm-evaluation-harness, for language models").add_argument
    add("--tasks", type=cli.words, metavar="A,B", help="its names for tasks, or their YAML files")
    add("--num_fewshot", type=int, metavar="N", help="examples in a prompt (default: the task's)")
    add("--limit", type=int, metavar="N", help="only the first N examples of each task")
    add("--max_length", type=int, metavar="N", help="tokens read at once (default: as trained)")
    cli.add_code_flags(parser)
    args, overrides = cli.parse_with_overrides(parser)
    options = {name: getattr(args, name) for name in ("num_fewshot", "limit", "max_length")}
    if args.tasks and overrides:
        parser.error("--tasks bring their own data and settings; leave out --config.FIELD")
    if not args.tasks and set(options.values()) != {None}:
        parser.error("--num_fewshot, --limit and --max_length are for --tasks")

    from relpos_jax import config
    from relpos_jax.studies import downstream, rescoring

    config.consent(args.trust_code, args.config)
    tasks = args.tasks and downstream.Tasks(args.tasks, **options)
    for title, summary in rescoring.write(args.workdir, args.sweep, overrides, args.output, tasks):
        print(f"{title}\n{summary}\n".lstrip("\n"), flush=True)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    cli.run(main)
