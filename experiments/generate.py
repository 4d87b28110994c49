"""Continues each prompt with a language model, or answers it.

    relpos generate --model runs/mine "It was a dark"
    relpos generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat "What is RoPE?"

It prints what the model writes, without the prompt. Given no prompt, it reads all of standard
input as one. It takes the likeliest token each time, unless a flag for sampling is given.
"""

import io
import sys

from relpos_jax import cli
from relpos_jax.errors import InputError

SAMPLING = ("temperature", "top_k", "top_p")


def standard_input() -> str:
    """The line break that ends a file, or the output of echo, is no part of the prompt."""
    try:
        return io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not UTF-8: {error}. Convert it.") from None


def main() -> None:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="(default: standard input, in UTF-8)")
    add("--model", required=True, help="a Hugging Face name or folder, or a language model's run")
    add("--max_length", type=int, default=64, metavar="N", help="new tokens (default: 64)")
    add("--chat", action="store_true", help="a prompt is a message, in the model's chat template")
    add("--seed", type=int, metavar="N", help="samples with this seed (default: 0)")
    add("--temperature", type=float, metavar="T", help="samples at this temperature (default: 1)")
    add("--top_k", type=int, metavar="K", help="samples from the K likeliest tokens")
    add("--top_p", type=float, metavar="P", help="samples from the fewest that add up to P")
    add("--dtype", default="float32", choices=("float32", "bfloat16"), help="(default: float32)")
    cli.add_code_flags(parser)
    args = parser.parse_args()
    prompts = args.prompts or [standard_input()]

    import jax

    from relpos_jax import config, pretrained

    config.consent(args.trust_code, args.config)
    options = {name: x for name in SAMPLING if (x := getattr(args, name)) is not None}
    if options or args.seed is not None:
        options["key"] = jax.random.key(args.seed or 0)
    model = pretrained.load(args.model, dtype=args.dtype)
    for text in model.generate(prompts, max_length=args.max_length, chat=args.chat, **options):
        sys.stdout.buffer.write(f"{text}\n".encode())


if __name__ == "__main__":
    cli.run(main)
