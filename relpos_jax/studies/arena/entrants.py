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
COLUMNS = {"spelled": SCHEME, "rate": RATE, "rate_factor": "optimizer.position_rate_factor"}
"""The fields that trials set, by their column in the standings."""

_RANGE = 27
"""The highest rate of a grid, over its lowest."""


@dataclasses.dataclass(frozen=True)
class Entrant:
    """`scheme` is as in a config, but `{length}` stands for the longest sequence of training."""

    name: str
    scheme: str
    option: str = ""
    """Its main one, which is set in each part of the scheme that has it. Or else `rate_factor`,
    which multiplies the learning rate of the scheme's parameters."""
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
        if self.option in known:
            return [_spell(scheme, {self.option: x}) for x in self.values]
        if self.option not in ("", "rate_factor"):
            names = ", ".join([*known, "rate_factor"])
            raise InputError(f"{self.scheme} has no option {self.option!r}. Choose from {names}.")
        return [_spell(scheme, {})]

    def grid(self, candidates: list[str], middle_rate: float) -> dict[str, list[Any]]:
        """Returns a sweep's `tune`. With no option, the same range has twice as many rates.

        >>> list(ENTRANTS["t5"].grid(["t5"], 0.01).values())
        [[0.0019, 0.0058, 0.017, 0.052], ['t5'], [1.0, 10.0]]
        """
        factors = list(self.values) if self.values and len(candidates) == 1 else [1.0]
        count = TRIALS // len(candidates) // len(factors)
        rates = [float(f"{x:.2g}") for x in middle_rate * _RANGE ** np.linspace(-0.5, 0.5, count)]
        return {RATE: rates, SCHEME: candidates, COLUMNS["rate_factor"]: factors}


# An option's first value is its default, and the second suits shorter inputs or shorter runs.
ENTRANTS = {
    entrant.name: entrant
    for entrant in (
        Entrant("none", "none"),
        Entrant("sinusoidal", "sinusoidal"),
        Entrant("shaw", "shaw", "clip", (16, 4)),
        # A bias moves by at most the rate in a step, which is too little in a few hundred steps.
        Entrant("t5", "t5", "rate_factor", (1.0, 10.0)),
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


def _options(part: schemes.Scheme) -> dict[str, Any]:
    return {x.name: getattr(part, x.name) for x in dataclasses.fields(part)}  # type: ignore[arg-type]


def _spell(scheme: schemes.Scheme, changes: Mapping[str, Any]) -> str:
    """Names the scheme whole, with each option that is not the default in brackets."""

    def of_part(part: schemes.Scheme) -> str:
        usual, own = _options(type(part)()), _options(part) | dict(changes)
        given = ", ".join(f"{name}={own[name]!r}" for name in usual if own[name] != usual[name])
        return f"{part.name}({given})" if given else part.name

    return ",".join("+".join(map(of_part, layer.parts)) or "none" for layer in turns(scheme))
