"""Who takes part, and the trials that each gets."""

import ast
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from relpos_jax import schemes
from relpos_jax.errors import InputError
from relpos_jax.schemes.per_layer import turns

TRIALS = 8
SEEDS = (0, 1, 2)
RATE, SCHEME = "optimizer.learning_rate", "position.scheme"

_RANGE = 27
"""The highest rate of a grid, over its lowest."""


@dataclasses.dataclass(frozen=True)
class Entrant:
    """`scheme` is as in a config, but `{length}` stands for the longest sequence of training."""

    name: str
    scheme: str
    option: str = ""
    """Its main one. It is set in each part of the scheme that has it."""
    values: tuple[Any, ...] = ()

    @classmethod
    def parse(cls, scheme: str, option: str | None) -> "Entrant":
        """Reads the flags. One of our names has its own option, unless another is given.

        >>> Entrant.parse("shaw+sink", "clip=2,8")
        Entrant(name='shaw+sink', scheme='shaw+sink', option='clip', values=(2, 8))
        """
        entrant = ENTRANTS.get(scheme, cls(scheme, scheme))
        if option is None:
            return entrant
        name, _, text = option.partition("=")
        try:
            values = ast.literal_eval(f"({text},)")
        except (SyntaxError, ValueError):
            values = ()
        if not name.strip() or len(values) != 2 or values[0] == values[1]:
            raise InputError(
                f"--option is {option!r}. Give a name and two different values in Python's "
                "spelling, such as clip=4,16 or \"scaling='ntk','yarn'\". Every entrant has as "
                "many trials, so there is no room for more."
            )
        return dataclasses.replace(entrant, option=name.strip(), values=values)

    def candidates(self, position: Mapping[str, Any], length: int) -> list[str]:
        """Spells the scheme for each value. `position` has a config's options.

        >>> ENTRANTS["shaw+crowding"].candidates({}, 64)
        ['shaw+crowding', 'shaw(clip=4)+crowding(clip=4)']
        """
        text = self.scheme.replace("{length}", str(length))
        scheme = schemes.from_config({**position, "scheme": text})
        known = dict.fromkeys(name for part in scheme.parts for name in _options(part))
        if self.option and self.option not in known:
            remedy = f"Choose from {', '.join(known)}." if known else "Leave --option out."
            raise InputError(f"{self.scheme} has no option {self.option!r}. {remedy}")
        return [_spell(scheme, x) for x in [{self.option: x} for x in self.values] or [{}]]


# An option's first value is its default, and the second suits shorter inputs.
ENTRANTS = {
    entrant.name: entrant
    for entrant in (
        Entrant("none", "none"),
        Entrant("sinusoidal", "sinusoidal"),
        Entrant("shaw", "shaw", "clip", (16, 4)),
        Entrant("t5", "t5", "max_distance", (128, 32)),
        Entrant("alibi", "alibi"),
        Entrant("rope", "rope", "base", (10_000.0, 100.0)),
        Entrant("hope", "rope(scaling='hope', train_length={length})", "base", (10_000.0, 100.0)),
        Entrant("fire", "fire", "threshold", (512.0, 32.0)),
        Entrant("forgetting", "forgetting", "initial_bias", (5.0, 0.0)),
        Entrant("cope", "cope", "max_position", (64, 16)),
        Entrant("stick_breaking", "stick_breaking"),
        Entrant("pope", "pope", "base", (10_000.0, 100.0)),
        Entrant("shaw+crowding", "shaw+crowding", "clip", (16, 4)),
    )
}

CONTROL = "alibi"


def grid(candidates: list[str], middle_rate: float) -> dict[str, list[Any]]:
    """Returns a sweep's `tune`. With one candidate, the same range has twice as many rates.

    >>> grid(["shaw", "shaw(clip=4)"], 0.01)[RATE]
    [0.0019, 0.0058, 0.017, 0.052]
    """
    rates = middle_rate * _RANGE ** np.linspace(-0.5, 0.5, TRIALS // len(candidates))
    return {RATE: [float(f"{rate:.2g}") for rate in rates], SCHEME: candidates}


def _options(part: schemes.Scheme) -> dict[str, Any]:
    return {x.name: getattr(part, x.name) for x in dataclasses.fields(part)}  # type: ignore[arg-type]


def _spell(scheme: schemes.Scheme, changes: Mapping[str, Any]) -> str:
    """Names the scheme whole, with each option that is not the default in brackets."""

    def of_part(part: schemes.Scheme) -> str:
        usual, own = _options(type(part)()), _options(part) | dict(changes)
        given = ", ".join(f"{name}={own[name]!r}" for name in usual if own[name] != usual[name])
        return f"{part.name}({given})" if given else part.name

    return ",".join("+".join(map(of_part, layer.parts)) or "none" for layer in turns(scheme))
