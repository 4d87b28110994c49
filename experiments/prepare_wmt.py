"""Downloads WMT14 and stores it for the wmt_* configs, once for each language.

    relpos prepare_wmt --language de

This needs TensorFlow, from the extra `prepare`. Training on the result does not.
"""

from relpos_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument(
        "--language", required=True, choices=("de", "fr"), help="the one paired with English"
    )
    parser.add_argument(
        "--data_dir",
        metavar="DIR",
        help="where to store it; set RELPOS_DATA_DIR to this for training (default: your cache)",
    )
    args = parser.parse_args()

    from relpos_jax.data import wmt
    from relpos_jax.storage import outputs, paths

    if args.data_dir and not paths.is_remote(args.data_dir):  # `prepare` refuses a URL.
        outputs.check_outside_runs(args.data_dir)
    print(f"Ready: {wmt.prepare(args.language, args.data_dir)}")


if __name__ == "__main__":
    cli.run(main, tune_allocator=False)
