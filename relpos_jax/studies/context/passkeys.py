"""Passkey retrieval (Mohtashami and Jaggi 2023): a number is hidden in filler, and asked for."""

import numpy as np

from relpos_jax import pretrained
from relpos_jax.errors import InputError

_START = "A pass key is hidden in the long text below. Find it and keep it in mind."
_FILLER = " The river is wide. The hills are far. The wind is cold. The road goes on."
_STATED = " The pass key is {key}. Keep it in mind. {key} is the pass key."
_ASKED = " What is the pass key? The pass key is"


def draw(seed: int, depth: float, trial: int) -> int:
    """A key of five digits. All methods and lengths get the same."""
    return int(np.random.default_rng([seed, round(1e6 * depth), trial]).integers(10_000, 100_000))


def prompt(
    tokenizer: pretrained.Tokenizer, length: int, depth: float, key: int
) -> tuple[np.ndarray, int]:
    """Returns `length` + 1 ids that end with the answer, and how many of them the answer is.

    At depth 0 the key is stated before all the filler, and at depth 1 after it.
    """
    # Each piece is encoded after the start, since some tokenizers put a space before any text.
    pieces = ["", _FILLER, _STATED.format(key=key), _ASKED, f"{_ASKED} {key}"]
    start, *others = tokenizer.encode([_START + piece for piece in pieces])
    filler, stated, asked, answered = (ids[len(start) :] for ids in others)
    start = tokenizer.opening + start
    answer = answered[len(asked) :]
    while answer and not tokenizer.decode(answer[:1]).strip():
        answer = answer[1:]  # Whether a space comes first says nothing about retrieval.
    if tokenizer.decode(answer).strip() != str(key):
        raise InputError(f"The model's vocabulary cannot spell the key {key}. Give --passkeys 0.")
    room = length + 1 - len(start) - len(stated) - len(answered)
    if room < 0:
        raise InputError(
            f"A passkey needs {length - room} tokens, but --lengths has {length}. Give longer "
            "ones, or --passkeys 0."
        )
    # The filler is cut at its start, so that the key and the question follow whole sentences.
    filled = (filler * (room // len(filler) + 1))[len(filler) - room % len(filler) :]
    before = room - min(round((1 - depth) * room / len(filler)) * len(filler), room)
    ids = [*start, *filled[:before], *stated, *filled[before:], *answered]
    return np.array(ids, np.int32), len(answer)
