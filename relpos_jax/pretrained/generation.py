"""Text in, text out."""

import functools
import itertools
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from relpos_jax import models
from relpos_jax.errors import InputError, RunError, checks
from relpos_jax.pretrained import chat as chats
from relpos_jax.pretrained.tokenizer import Tokenizer

if TYPE_CHECKING:
    from relpos_jax.pretrained.model import Model

Ids = list[int]


def texts(
    model: "Model", prompts: Sequence[str | chats.Conversation], chat: bool, **options: Any
) -> list[str]:
    """See `Model.generate`."""
    tokenizer = model.tokenizer
    if model.kind == "masked":
        raise InputError("This is a masked model, which cannot write. Give a causal one.")
    if isinstance(prompts, str):
        raise InputError("prompts is one string; give a list of them.")
    # Training text is read in NFC.
    prompts = [unicodedata.normalize("NFC", x) if isinstance(x, str) else x for x in prompts]
    if chat:
        ids = tokenizer.encode([chats.render(tokenizer, prompt) for prompt in prompts])
    elif len(plain := [x for x in prompts if isinstance(x, str)]) < len(prompts):
        raise InputError("A prompt is not a string. For conversations, give chat=True.")
    elif model.kind == "causal":
        ids = [opened(tokenizer, x) or [start(tokenizer)] for x in tokenizer.encode(plain)]
    else:
        ids = tokenizer.frame(plain)[0]
    written = continuations(model, ids, **options)
    if chat or model.kind != "causal":
        return [tokenizer.decode(i for i in own if i != tokenizer.bos) for own in written]
    # Decoded alone, a continuation may lose the space before its first word.
    decode = tokenizer.decode
    return [decode(a + b)[len(decode(a)) :] for a, b in zip(ids, written, strict=True)]


def opened(tokenizer: Tokenizer, ids: Ids) -> Ids:
    """Puts the start token before a text, if the model expects one and the text has none."""
    return ids if ids[:1] == tokenizer.opening else tokenizer.opening + ids


def start(tokenizer: Tokenizer) -> int:
    """Returns the token after which a text begins."""
    if (found := tokenizer.eos if tokenizer.bos is None else tokenizer.bos) is None:
        raise InputError("The model has no token that starts a text, so no prompt may be empty.")
    return found


def width(length: int, limit: int | None) -> int:
    """Rounds a length up to one of few, since each is compiled anew, but not beyond `limit`."""
    rounded = max(16, 1 << (length - 1).bit_length())
    return max(length, min(rounded, limit or rounded))


def continuations(
    model: "Model",
    prompts: Sequence[Ids],
    *,
    max_length: int,
    batch_size: int,
    key: jax.Array | None = None,
    **sampling: Any,
) -> list[Ids]:
    """Returns the ids that follow each prompt, up to but without an end token."""
    checks.integer("max_length", max_length, 1)
    checks.integer("batch_size", batch_size, 1)
    tokenizer, limit = model.tokenizer, model.length_limit
    ends = tuple(tokenizer.ends or {tokenizer.eos} - {None})
    options = {"max_length": max_length, "eos": ends or None, "bos": tokenizer.decoder_start}
    if limit and model.kind == "causal":
        limit, longest = limit - max_length + 1, max(map(len, prompts), default=0)
        if longest > limit:
            raise InputError(
                f"A prompt of {longest} tokens and max_length={max_length} need more than the "
                f"model's {model.length_limit} positions. Shorten either."
            )
    order = np.argsort([len(prompt) for prompt in prompts], kind="stable")
    written: dict[int, Ids] = {}
    for at in range(0, len(order), batch_size):
        rows = np.resize(order[at : at + batch_size], min(batch_size, len(order))).tolist()
        ids = np.zeros((2, len(rows), width(max(len(prompts[i]) for i in rows), limit)), np.int32)
        for row, i in enumerate(rows):
            ids[0, row, : len(prompts[i])], ids[1, row, : len(prompts[i])] = prompts[i], 1
        keys = None if key is None else jax.vmap(jax.random.fold_in, (None, 0))(key, np.array(rows))
        found = _generate(model, models.Tokens(*ids), keys, tuple((options | sampling).items()))
        if (found < 0).any():
            raise RunError("The model gives NaN on a prompt. Check its weights.")
        for i, row_ids in zip(rows, found.tolist(), strict=True):
            written[i] = list(itertools.takewhile(lambda x: x not in ends, row_ids))
    return [written[i] for i in range(len(prompts))]


@functools.partial(jax.jit, static_argnums=3)
def _generate(model: Any, prompt: models.Tokens, keys: jax.Array | None, options: Any) -> jax.Array:
    variables = {"params": model.params}
    return models.generate(model.module, variables, prompt, key=keys, **dict(options))
