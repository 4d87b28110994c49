"""Texts as forward passes, and which token is read off which slot, for each kind of model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relpos_jax import pretrained
from relpos_jax.errors import InputError
from relpos_jax.pretrained.families.t5 import SENTINEL
from relpos_jax.pretrained.passes import Pass, from_start


class Text(NamedTuple):
    """`scored` is scored after `context`, which is only read. `place` is its file and line."""

    scored: str
    place: str
    context: str = ""


class Framed(NamedTuple):
    """A text's ids between its special tokens, and the slots that are scored."""

    ids: tuple[int, ...]
    scored: range


@dataclasses.dataclass(frozen=True)
class Framing:
    """`prefix` is "start", "start+end" or "none". `score_end` scores the end token too."""

    prefix: str = "start"
    score_end: bool = False

    def frame(self, model: pretrained.Model, texts: Sequence[Text]) -> list[Framed]:
        tokenizer, causal = model.tokenizer, model.kind == "causal"
        start, end = ([] if id is None else [id] for id in (tokenizer.bos, tokenizer.eos))
        if not end and (self.score_end or self.prefix == "start+end"):
            raise InputError("The model has no end token. Use --prefix start, and no --score_end.")
        opening = {"start": start, "start+end": (start or end) + end, "none": []}[self.prefix]
        closing = end if self.score_end or not (causal or self.prefix == "none") else []
        contexts = tokenizer.encode([text.context for text in texts])
        bodies = tokenizer.encode([text.scored for text in texts])
        framed = []
        for text, context, body in zip(texts, contexts, bodies, strict=True):
            first = len(opening) + len(context)
            # A causal model predicts nothing for the token that opens its input.
            scored = range(max(first, causal), first + len(body) + self.score_end)
            if not scored:
                raise InputError(f"{text.place}: there is no token to score. Give a longer text.")
            framed.append(Framed((*opening, *context, *body, *closing), scored))
        return framed


def readings(model: pretrained.Model, text: Framed) -> Iterator[tuple[Pass, int, int]]:
    """Yields the terms of the log-probability or, for a model that masks, pseudo-log-likelihood.

    Each is a pass, a slot of its last stack, and the token whose probability is read there.
    """
    ids, tokenizer = text.ids, model.tokenizer
    if model.kind == "causal":
        # Without the last token, candidates of one token share their pass.
        shared = Pass(ids[:-1])
        yield from ((shared, slot - 1, ids[slot]) for slot in text.scored)
        return
    if tokenizer.mask is None:
        raise InputError("The model's tokenizer has no mask token, so it cannot score a text.")
    for slot in text.scored:
        masked = (*ids[:slot], tokenizer.mask, *ids[slot + 1 :])
        if model.kind == "masked":
            yield Pass(masked), slot, ids[slot]
            continue
        # BART writes the whole text again. T5 writes only the gap.
        is_t5 = tokenizer.decode([tokenizer.mask]) == SENTINEL
        written = (tokenizer.mask,) if is_t5 else ids[:slot]
        yield Pass(masked, from_start(model, written)), len(written), ids[slot]
