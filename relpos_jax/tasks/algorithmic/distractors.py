"""Problems whose few telling tokens lie among others. The length counts only those others."""

from collections.abc import Sequence
from random import Random

from relpos_jax.tasks.algorithmic.examples import Example, spaced

_SYMBOLS = [f"s{index:02}" for index in range(16)]
_KEYS = "abcdef"


def flip_flop(rng: Random, length: int) -> Example:
    """Which bit was written last? After Liu et al. 2023, with only the last read scored."""
    bits = rng.choices("01", k=4)
    ignored = [f"ignore {bit}" for bit in rng.choices("01", k=length)]
    writes = [f"write {bit}" for bit in bits]
    return Example(f"{writes[0]} {_among(rng, writes[1:], ignored)} read", bits[-1])


def selective_copy(rng: Random, length: int) -> Example:
    """Copies eight symbols, and leaves out the blanks between them (Gu and Dao 2023)."""
    items = rng.choices(_SYMBOLS, k=8)
    return Example(f"copy {_among(rng, items, ['_'] * length)}", spaced(items))


def counting(rng: Random, length: int) -> Example:
    """Counts the increments since the last reset (Golovneva et al. 2024)."""
    earlier, count = rng.randrange(8), rng.randrange(8)
    steps = ["+1"] * earlier + ["reset"] + ["+1"] * count
    return Example(f"count {_among(rng, steps, ['pass'] * length)}", str(count))


def recall(rng: Random, length: int) -> Example:
    """Gives each key's value, with the keys in alphabetical order. After Arora et al. 2023."""
    pairs = [f"{key} {rng.randrange(10)}" for key in _KEYS]
    noise = rng.choices(_SYMBOLS, k=length)
    return Example(f"recall {_among(rng, rng.sample(pairs, len(pairs)), noise)}", spaced(pairs))


def _among(rng: Random, telling: Sequence[str], others: Sequence[str]) -> str:
    """Interleaves the two at random, and keeps the order of each."""
    mixed = list(others)
    places = sorted(rng.sample(range(len(telling) + len(others)), len(telling)))
    for place, item in zip(places, telling, strict=True):
        mixed.insert(place, item)
    return spaced(mixed)
