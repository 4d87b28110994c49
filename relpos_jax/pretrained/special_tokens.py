"""Which of an imported tokenizer's ids start, end and pad a text."""

from typing import Any

from relpos_jax.errors import InputError
from relpos_jax.models import Architecture
from relpos_jax.pretrained.families.base import Config, Family
from relpos_jax.pretrained.files import Files
from relpos_jax.pretrained.tokenizer import HubCodec, Tokenizer
from relpos_jax.pretrained.tokenizer_files import read_codec


def read_tokenizer(
    files: Files, family: Family, config: Config, arch: Architecture
) -> Tokenizer | None:
    if (found := read_codec(files, family)) is None:
        return None
    codec, named = found
    spellings = dict(family.tokens) if family.template else {**family.tokens, **named}
    special: dict[str, Any] = {}
    for role, token in spellings.items():
        stated = config.get(f"{role}_token_id")
        ids = [codec.table.token_to_id(token), *(stated if isinstance(stated, list) else [stated])]
        # A config often keeps its family's default ids, whatever the vocabulary. So it comes first
        # only for the start of decoding, and where neither family nor tokenizer settles a spelling.
        if role == "decoder_start" or not (family.template or role in named):
            ids = [*ids[1:], ids[0]]
        special[role] = next(
            (i for i in ids if isinstance(i, int) and 0 <= i < arch.vocab_size), None
        )
        if special[role] is None and role in (family.template or "").split():
            raise InputError(f"The tokenizer of {files.name} lacks {token}. Is it the model's own?")
    template = family.template or _template(codec, special, files.name)
    # Without a table of types, a model has no use for their ids.
    second_type = family.second_type if arch.conventions.token_types else 0
    return Tokenizer(codec, arch.vocab_size, **special, template=template, second_type=second_type)


def _template(codec: HubCodec, special: dict[str, Any], name: str) -> str:
    """Reads off what the tokenizer itself puts around a text."""
    encoded, words = codec.table.encode("a"), []
    for i, is_added in zip(encoded.ids, encoded.special_tokens_mask, strict=True):
        roles = ("eos", "bos") if "text" in words else ("bos", "eos")
        word = next((role for role in roles if special[role] == i), None) if is_added else "text"
        if word is None:
            raise InputError(
                f"The tokenizer of {name} adds {codec.decode([i])!r} to each text, which is "
                "neither its bos_token nor its eos_token. Are its files all of one model?"
            )
        if word != "text" or "text" not in words:
            words.append(word)
    return " | ".join([" ".join(words)] * 2)
