"""Writes a model as safetensors, config and tokenizer, for other people and other tools.

    relpos export --model runs/mine --output exported/mine

`rp.pretrained.load` opens the folder. So does transformers if it has the architecture, and if it
has not, it refuses the folder.
"""

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a language model's run, or a Hugging Face name or folder")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    cli.add_code_flags(parser)
    args = parser.parse_args()

    from relpos_jax import config, pretrained
    from relpos_jax.pretrained import saving

    config.consent(args.trust_code, args.config)
    saving.check_empty(args.output)
    if name := pretrained.load(args.model).save(args.output):
        print(f"Wrote {args.output}. rp.pretrained.load opens it, and transformers too, as {name}.")
    else:
        print(
            f"Wrote {args.output}. rp.pretrained.load opens it. transformers has no such "
            "architecture, and will refuse it."
        )


if __name__ == "__main__":
    cli.run(main)
