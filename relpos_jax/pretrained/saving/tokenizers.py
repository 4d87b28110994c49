"""A tokenizer as the files that transformers reads."""

from typing import Any

import tokenizers
from etils import epath
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from relpos_jax.pretrained.special_tokens import BY_LINE, GENERATION, LEARNED
from relpos_jax.pretrained.tokenizer import END_OF_LINE, HubCodec, PieceCodec, Tokenizer, WordCodec

_SPACE = "▁"
# What `str.split` splits at.
_BLANKS = r"[\s\x1c-\x1f]+"


def write(tokenizer: Tokenizer, folder: epath.Path) -> dict[str, dict[str, Any]]:
    """Writes the vocabulary, and returns the JSON files that go beside it, by name."""
    codec = tokenizer.codec
    # A family's own class would put its own rules in place of those in tokenizer.json.
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if isinstance(codec, HubCodec):
        table = tokenizers.Tokenizer.from_str(codec.table.to_str())
        settings |= {BY_LINE: True} if tokenizer.by_line else {}
    else:
        # A run's own vocabulary ends a line with `eos`, which is therefore spelled as a line break.
        table = _of_words(codec) if isinstance(codec, WordCodec) else _of_pieces(codec)
        table.add_special_tokens([table.id_to_token(i) for i in tokenizer.special_ids.values()])
        codec.save(folder / codec.file)
        settings[LEARNED] = codec.file
    table.post_processor = _framing(tokenizer, table)
    HubCodec(table).save(folder / HubCodec.file)
    # To name a token of ordinary text would change how that text is split.
    whole = table.get_added_tokens_decoder()
    settings |= {name: whole[i].content for name, i in tokenizer.special_ids.items() if i in whole}
    settings["clean_up_tokenization_spaces"] = False
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    if tokenizer.second_type:
        settings["model_input_names"].append("token_type_ids")
    if tokenizer.chat_template:
        settings["chat_template"] = tokenizer.chat_template
    generation = {
        "bos_token_id": tokenizer.bos,
        "eos_token_id": list(tokenizer.ends) or tokenizer.eos,
        "pad_token_id": tokenizer.pad,
        "decoder_start_token_id": tokenizer.decoder_start,
    }
    return {"tokenizer_config.json": settings, GENERATION: generation}


def _framing(tokenizer: Tokenizer, table: tokenizers.Tokenizer) -> processors.PostProcessor:
    first, second = (side.split() for side in tokenizer.template.split("|"))
    single = [word.replace("text", "$A") for word in first]
    more = [f"{word.replace('text', '$B')}:{tokenizer.second_type}" for word in second]
    ids = {role: getattr(tokenizer, role) for role in sorted({*first, *second} - {"text"})}
    special = [{"id": x, "ids": [i], "tokens": [table.id_to_token(i)]} for x, i in ids.items()]
    return processors.TemplateProcessing(single, single + more, special)


def _of_words(codec: WordCodec) -> tokenizers.Tokenizer:
    words = ["\n" if word == END_OF_LINE else word for word in codec.table.words]
    table = tokenizers.Tokenizer(models.WordLevel({x: i for i, x in enumerate(words)}, "<unk>"))
    table.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(_BLANKS), "removed")
    spaced = decoders.WordPiece("\t", cleanup=False)  # No word starts with a tab.
    unspaced = decoders.Replace(tokenizers.Regex(" ?\n ?"), "\n")
    table.decoder = decoders.Sequence([spaced, decoders.Fuse(), unspaced])
    return table


def _of_pieces(codec: PieceCodec) -> tokenizers.Tokenizer:
    stored = sentencepiece_model_pb2.ModelProto.FromString(codec.table.model)  # type: ignore[attr-defined]
    spec, pieces = stored.trainer_spec, [x.piece for x in stored.pieces]
    pieces[spec.eos_id] = "\n"
    model: models.Model
    if spec.model_type == spec.UNIGRAM:
        model = models.Unigram(
            [(pieces[i], x.score) for i, x in enumerate(stored.pieces)], spec.unk_id
        )
    else:
        # sentencepiece joins the neighbours that make the earliest piece.
        ids = {piece: i for i, piece in enumerate(pieces)}
        normal = (x.piece for x in stored.pieces if x.type == x.NORMAL)
        cuts = ((piece[:at], piece[at:]) for piece in normal for at in range(1, len(piece)))
        merges = [(a, b) for a, b in cuts if a in ids and b in ids]
        model = models.BPE(ids, merges, unk_token=pieces[spec.unk_id], fuse_unk=True)
    table = tokenizers.Tokenizer(model)
    table.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(tokenizers.Regex(_BLANKS), " "),
            normalizers.Strip(),
            normalizers.Prepend(" "),
            normalizers.Replace(" ", _SPACE),
        ]
    )
    starts = tokenizers.Regex("^ ")
    table.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.Fuse(), decoders.Replace(starts, "")]
    )
    return table
