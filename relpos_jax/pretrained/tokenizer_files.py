"""Reading a Hugging Face tokenizer, whose tokens may be spread over several files."""

from collections.abc import Iterator
from typing import Any

import tokenizers

from relpos_jax.data import text
from relpos_jax.errors import InputError
from relpos_jax.pretrained.families.base import Family
from relpos_jax.pretrained.files import Files
from relpos_jax.pretrained.tokenizer import HubCodec

# In the order in which transformers gives ids to those that have none.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_LISTS = ["additional_special_tokens", "extra_special_tokens"]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_codec(files: Files, family: Family) -> tuple[HubCodec, dict[str, Any]] | None:
    """Returns the tokenizer and the settings in its other files, if its format is read."""
    path = files.find(HubCodec.file)
    codec = HubCodec.load(path) if path else _byte_level(files, family)
    if codec is None:
        return None
    settings = files.json("tokenizer_config.json") or {}
    try:
        if "added_tokens_decoder" not in settings:
            settings = settings | (files.json("special_tokens_map.json") or {})
        _add_tokens(codec.table, files, settings)
        splitter, space = codec.table.pre_tokenizer, settings.get("add_prefix_space")
        if isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel) and space is not None:
            splitter.add_prefix_space = space
        if not is_generic(settings):
            _set_normalizer(codec.table, settings, family, files.name)
        return codec, settings
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"tokenizer_config.json, added_tokens.json or special_tokens_map.json of {files.name} "
            f"is not as transformers writes it ({error!r}). Copy them again."
        ) from None


def is_generic(settings: dict[str, Any]) -> bool:
    """Whether transformers takes tokenizer.json as it is, and not through a family's class."""
    return settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")


def _set_normalizer(
    table: tokenizers.Tokenizer, settings: dict[str, Any], family: Family, name: str
) -> None:
    """In transformers, and so in training, these settings override tokenizer.json."""
    normalizer, lower = table.normalizer, settings.get("do_lower_case")
    if isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        for key in _BERT_NORMALIZER.keys() & settings.keys():
            setattr(normalizer, _BERT_NORMALIZER[key], settings[key])
    elif lower is not None and family.kind == "masked":
        if isinstance(table.model, tokenizers.models.BPE):
            return  # RoBERTa's class has no such setting.
        lowers = normalizer is not None and "a" in normalizer.normalize_str("A")
        if lowers != lower:
            raise InputError(
                f"do_lower_case is {lower} in tokenizer_config.json of {name}, but its "
                "tokenizer.json does the opposite. Make both say what the model was trained with."
            )


def _byte_level(files: Files, family: Family) -> HubCodec | None:
    # OPT was published without tokenizer.json, as are models saved by a "slow" tokenizer.
    if family.template is None:
        return None  # These two files do not say how a text is split, and such models differ in it.
    if not ((vocab := files.json("vocab.json")) and (merges := files.find("merges.txt"))):
        return None
    rules = [x.split() for x in text.read_lines(merges) if x and not x.startswith("#version")]
    try:
        table = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [(a, b) for a, b in rules]))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{merges} or the vocab.json beside it is damaged: {error}") from None
    table.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    table.decoder = tokenizers.decoders.ByteLevel()
    table.add_special_tokens([token for token in family.tokens.values() if token in vocab])
    return HubCodec(table)


def _add_tokens(table: tokenizers.Tokenizer, files: Files, settings: dict[str, Any]) -> None:
    """Makes each added or special token one id. Newer files override older, as in transformers."""
    if "added_tokens_decoder" in settings:
        source = "tokenizer_config.json"
        numbered = [(int(i), added_token(x)) for i, x in settings["added_tokens_decoder"].items()]
    else:
        source = "added_tokens.json"
        whole = {i: x.content for i, x in table.get_added_tokens_decoder().items()}
        named = {token.content: token for token in _special_tokens(settings)}
        numbered = [
            (i, named.get(x) or added_token(x))
            for x, i in (files.json(source) or {}).items()
            if whole.get(i) != x
        ]
    for wanted, token in sorted(numbered, key=lambda pair: pair[0]):
        table.add_tokens([token])
        if (found := table.token_to_id(token.content)) != wanted:
            raise InputError(
                f"{source} of {files.name} gives {token.content!r} the id {wanted}, but by the "
                f"vocabulary it is {found}. Are the tokenizer's files all of one model?"
            )
    added = {token.content for token in table.get_added_tokens_decoder().values()}
    table.add_tokens([x for x in _special_tokens(settings) if x.content not in added])


def _special_tokens(settings: dict[str, Any]) -> Iterator[tokenizers.AddedToken]:
    entries = [settings.get(role) for role in _ROLES]
    for key in _LISTS:
        listed = settings.get(key) or []
        entries += listed.values() if isinstance(listed, dict) else listed
    return (added_token(entry, special=True) for entry in entries if entry)


def added_token(entry: str | dict[str, Any], special: bool = False) -> tokenizers.AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else entry
    flags = {"special": special} | {flag: fields[flag] for flag in _FLAGS if flag in fields}
    return tokenizers.AddedToken(fields["content"], **flags)
