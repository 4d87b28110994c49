"""Which of an imported tokenizer's ids start, end and pad a text, and where they go.

The tokenizer's own files decide. Only where they are silent do the config and the family's usual
spellings count, since a config often keeps its family's ids whatever the vocabulary.
"""

from collections.abc import Iterator
from typing import Any

import tokenizers

from relpos_jax.errors import InputError
from relpos_jax.models import Architecture
from relpos_jax.pretrained import tokenizer_files
from relpos_jax.pretrained.families.base import Config, Family
from relpos_jax.pretrained.families.t5 import SENTINEL
from relpos_jax.pretrained.files import Files
from relpos_jax.pretrained.tokenizer import CODECS, Tokenizer, learned

GENERATION = "generation_config.json"
LEARNED = "relpos_vocabulary"
"""In tokenizer_config.json, names the file of a run from which tokenizer.json was made."""
BY_LINE = "relpos_by_line"
"""There too, for `Tokenizer.by_line`."""

_CHAT = "chat_template.jinja"
_ROLES = ("bos", "eos", "pad", "mask", "unknown", "decoder_start")
# A model of either family may have a vocabulary of the other's kind.
_OTHER_SPELLING = {
    "<s>": "[CLS]",
    "</s>": "[SEP]",
    "<pad>": "[PAD]",
    "<mask>": "[MASK]",
    "<unk>": "[UNK]",
}
_OTHER_SPELLING |= {b: a for a, b in _OTHER_SPELLING.items()}


def read_tokenizer(
    files: Files, family: Family, config: Config, arch: Architecture
) -> Tokenizer | None:
    if (found := tokenizer_files.read_codec(files, family)) is None:
        return None
    codec, settings = found
    if (own := CODECS.get(settings.get(LEARNED, ""))) and (path := files.find(own.file)):
        return learned(own.load(path))  # type: ignore[arg-type]
    template, second_type, framing = _own_template(codec.table, family, files.name)
    if not framing and not tokenizer_files.is_generic(settings):
        template, second_type = family.template or template, family.second_type
    if family.kind == "causal":
        template = _with_flags(template, framing, settings)

    special: dict[str, Any] = {}
    for role in _ROLES:
        named = [codec.table.token_to_id(x) for x in _named(role, family, settings)]
        if role in framing and named and framing[role] not in named:
            raise InputError(
                f"The tokenizer of {files.name} adds {codec.decode([framing[role]])!r} to each "
                f"text, but its {role}_token is another. Are its files all of one model?"
            )
        ids = [framing[role]] if role in framing else named
        ids = ids or list(_usual(role, codec.table, family, config))
        known = (i for i in ids if isinstance(i, int) and 0 <= i < arch.vocab_size)
        special[role] = next(known, None)
        if special[role] is None and role in template.split():
            raise InputError(
                f"The tokenizer of {files.name} has no {role}_token that the model knows, and "
                "each text needs one. Is it the model's own?"
            )
    if family.kind != "causal" and "bos" not in template.split():
        special["bos"] = None
    if special["unknown"] in (special["bos"], special["eos"]):
        special["unknown"] = None  # Vocabularies of bytes name one, and never use it.
    # A model without a row for it reads both texts of a pair alike.
    second_type = second_type if second_type < arch.conventions.token_types else 0
    return Tokenizer(
        codec,
        arch.vocab_size,
        **special,
        by_line=bool(settings.get(BY_LINE)),
        template=template,
        second_type=second_type,
        ends=_ends(files, arch.vocab_size),
        chat_template=_chat_template(files, settings),
    )


def _ends(files: Files, vocab_size: int) -> list[int]:
    own = files.json(GENERATION) if files.optional(GENERATION) else None
    stated = (own or {}).get("eos_token_id")
    stated = stated if isinstance(stated, list) else [stated]
    return [i for i in stated if isinstance(i, int) and 0 <= i < vocab_size]


def _chat_template(files: Files, settings: dict[str, Any]) -> str | None:
    if path := files.optional(_CHAT):
        return path.read_text("utf-8")
    if isinstance(stated := settings.get("chat_template"), list):
        return next((x["template"] for x in stated if x["name"] == "default"), None)
    return stated


def _named(role: str, family: Family, settings: dict[str, Any]) -> list[str]:
    """Returns the spellings that the tokenizer's settings give, the likeliest first."""
    keys = {"bos": ["bos", "cls"], "eos": ["eos", "sep"], "unknown": ["unk"]}.get(role, [role])
    keys = {"masked": keys[::-1], "causal": keys[:1]}.get(family.kind, keys)
    if role == "mask" and family.tokens.get(role) == SENTINEL:
        return []
    entries = (settings.get(f"{key}_token") for key in keys)
    return [tokenizer_files.added_token(entry).content for entry in entries if entry]


def _usual(role: str, table: tokenizers.Tokenizer, family: Family, config: Config) -> Iterator[Any]:
    """Yields the ids of a token that the tokenizer does not name, the likeliest first."""
    stated = config.get(f"{role}_token_id")
    stated = stated if isinstance(stated, list) else [stated]
    if role == "decoder_start" or not family.template:
        yield from stated
    if spelling := family.tokens.get(role):
        yield table.token_to_id(spelling)
        if family.kind != "causal":
            yield table.token_to_id(_OTHER_SPELLING.get(spelling, spelling))
    if family.kind == "causal":
        yield from stated


def _own_template(
    table: tokenizers.Tokenizer, family: Family, name: str
) -> tuple[str, int, dict[str, int]]:
    """Returns the template of tokenizer.json, its second type, and the ids that it adds by role."""
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0}, "text"))
    if table.post_processor is not None:
        probe.post_processor = table.post_processor
    single, pair = probe.encode("text"), probe.encode("text", "text")
    slot = single.special_tokens_mask.index(0)
    sides = {"bos": single.ids[:slot], "eos": single.ids[slot + 1 :]}
    framing = {role: ids[0] for role, ids in sides.items() if ids}

    def words(encoded: tokenizers.Encoding) -> Iterator[str]:
        rows = zip(encoded.ids, encoded.tokens, encoded.special_tokens_mask, strict=True)
        for at, (i, token, is_added) in enumerate(rows):
            roles = [x for x in (("eos", "bos") if at else ("bos",)) if framing.get(x) == i]
            if is_added and table.token_to_id(token) != i:
                raise InputError(
                    f"The tokenizer of {name} adds {token!r} as the id {i}, but by the vocabulary "
                    f"it is {table.token_to_id(token)}. Are its files all of one model?"
                )
            yield "text" if not is_added else roles[0] if roles else token

    first = list(words(single))
    # A causal model reads a pair as one text after another.
    both = first * 2 if family.kind == "causal" or not framing else list(words(pair))
    if both[: len(first)] != first or len(first) > len(framing) + 1 or not set(both) <= {*first}:
        raise InputError(
            f"The tokenizer of {name} frames a text as {' '.join(single.tokens)!r} and a pair as "
            f"{' '.join(pair.tokens)!r}. Only one start and one end token are supported, with the "
            "second text after the whole of the first."
        )
    return " ".join([*first, "|", *both[len(first) :]]), pair.type_ids[-1], framing


def _with_flags(template: str, framing: dict[str, int], settings: dict[str, Any]) -> str:
    """Applies add_bos_token and add_eos_token, which take away nothing of tokenizer.json's."""
    start, end = (
        [role] * bool(role in framing or settings.get(f"add_{role}_token", role in template))
        for role in ("bos", "eos")
    )
    return " | ".join([" ".join([*start, "text", *end])] * 2)
