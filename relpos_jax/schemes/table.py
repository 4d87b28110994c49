"""The one table that turns config names into schemes."""

import ast
import dataclasses
import functools
import inspect
import logging
import operator
import os
from collections.abc import Mapping
from typing import Any

from relpos_jax import schemes
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.per_layer import PerLayer, turns

SCHEMES: dict[str, type[Scheme]] = {
    scheme.name: scheme
    for scheme in (
        schemes.NoPE,
        schemes.Sinusoidal,
        schemes.Learned,
        schemes.Shaw,
        schemes.Graph,
        schemes.T5Bias,
        schemes.TransformerXL,
        schemes.ALiBi,
        schemes.RoPE,
        schemes.SHAPE,
        schemes.RandomPositions,
        schemes.Inkling,
        schemes.DeBERTa,
        schemes.FIRE,
        schemes.Forgetting,
        schemes.Window,
        schemes.LogScale,
        schemes.GridShaw,
        schemes.AxialRoPE,
        schemes.Sink,
        schemes.SoftCap,
        schemes.PoPE,
        schemes.Chunks,
        schemes.CoPE,
        schemes.StickBreaking,
        schemes.Crowding,
        schemes.GridBias,
        schemes.SteppedScale,
        schemes.XPos,
    )
}
"""The class of each name that a config may use."""

SOURCES: dict[type[Scheme], dict[str, Any]] = {}
"""The module and the file that registered each of the user's schemes."""

logger = logging.getLogger(__name__)


def register(scheme: type[Scheme]) -> type[Scheme]:
    """A class decorator that lets configs name a scheme. All its fields need defaults."""
    try:
        hash(example := scheme())
        dataclasses.asdict(example)  # type: ignore[call-overload]
        usable = scheme.name.isidentifier()
    except (TypeError, AttributeError):
        usable = False
    if not usable:
        raise InputError(
            f"{scheme.__name__} cannot be registered; make it a frozen dataclass with a default "
            "for every field, and an identifier as its `name`."
        )
    known = SCHEMES.get(scheme.name, scheme)
    # So that a scheme that the package gains stops no program. An inherited name is an oversight.
    if known is not scheme and known not in SOURCES and "name" in vars(scheme):
        logger.warning("warning: %r now names your scheme, not rp.%s.", known.name, known.__name__)
    # A config file may be loaded twice, so a class may replace its own earlier definition.
    elif known.__qualname__ != scheme.__qualname__ or known.__module__.startswith("relpos_jax."):
        raise InputError(f"The name {scheme.name!r} belongs to {known.__name__}; choose another.")
    caller = inspect.stack(0)[1].frame.f_globals
    file, name = caller.get("__file__"), caller.get("__name__")
    module = name if caller.get("__spec__") or name == "__main__" else None
    SOURCES[scheme] = {
        "module": module if file else "__main__",
        "file": file and os.path.abspath(file),
    }
    SCHEMES[scheme.name] = scheme
    return scheme


def default_options() -> dict[str, dict[str, Any]]:
    """The options of each scheme that has some, by name: the body of `config.position`."""
    options = {name: dataclasses.asdict(cls()) for name, cls in SCHEMES.items()}  # type: ignore[call-overload]
    return {name: values for name, values in options.items() if values}


def from_config(config: Mapping[str, Any]) -> Scheme:
    """Builds the scheme that `config["scheme"]` names, with the options under each part's name.

    A "+" adds schemes, and a "," parts those that the layers take in turn. Options in brackets,
    as in "rope(base=1e4)+window, rope(base=1e6)", hold for that one part.

    >>> from relpos_jax import Shaw, Sinusoidal
    >>> from_config({"scheme": "sinusoidal+shaw", "shaw": {"clip": 2}}) == Sinusoidal() + Shaw(2)
    True
    """
    layers = [_sum(names, config) for names in _split(config["scheme"], ",")]
    return layers[0] if len(layers) == 1 else PerLayer(layers)


def to_config(scheme: Scheme) -> dict[str, Any]:
    """Undoes `from_config`."""
    options = {x.name: dataclasses.asdict(x) for x in reversed(scheme.parts)}  # type: ignore[call-overload]

    def spelled(part: Scheme) -> str:
        own = ((name, getattr(part, name), usual) for name, usual in options[part.name].items())
        changes = ", ".join(f"{name}={value!r}" for name, value, usual in own if value != usual)
        return f"{part.name}({changes})" if changes else part.name

    layers = ("+".join(map(spelled, layer.parts)) or "none" for layer in turns(scheme))
    return {"scheme": ",".join(layers), **options}


def of_decoder(config: Mapping[str, Any]) -> Scheme | None:
    """Builds the scheme that `config["decoder_scheme"]` names, if it names one."""
    names = config.get("decoder_scheme")
    return from_config({**config, "scheme": names}) if names else None


def all_parts(config: Mapping[str, Any]) -> tuple[Scheme, ...]:
    """Returns the parts of every layer's scheme, in both stacks."""
    return from_config(config).parts + getattr(of_decoder(config), "parts", ())


def names_in(config: Mapping[str, Any]) -> dict[str, set[str]]:
    """Returns the names of `all_parts`, each with the options that brackets give all its parts."""
    found: dict[str, set[str]] = {}
    for part in _split(f"{config['scheme']},{config.get('decoder_scheme', '')}", ",+"):
        if name := part.partition("(")[0].strip():
            own = set(_in_brackets(part))
            found[name] = found.get(name, own) & own
    return found


def _split(text: str, marks: str) -> list[str]:
    """Splits at those of the marks that are outside brackets."""
    pieces, depth = [""], 0
    for letter in text:
        depth += (letter == "(") - (letter == ")")
        if letter in marks and not depth:
            pieces.append("")
        else:
            pieces[-1] += letter
    return pieces


def _in_brackets(part: str) -> dict[str, Any]:
    _, bracket, rest = part.partition("(")
    try:
        call = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            return {str(x.arg): ast.literal_eval(x.value) for x in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise InputError(
        f"position.scheme has {part.strip()!r}; give options by name, with Python's spelling of "
        "each value, as in rope(base=1e6, scaling='ntk', interleaved=True)."
    )


def _sum(names: str, config: Mapping[str, Any]) -> Scheme:
    parts = []
    for part in _split(names, "+"):
        name = part.partition("(")[0].strip()
        if name not in SCHEMES:
            raise InputError(
                f"position.scheme names the unknown scheme {name!r}; choose from "
                f"{', '.join(SCHEMES)}, or join several with '+'."
            )
        options = {**config.get(name, {}), **_in_brackets(part)}
        try:
            for option in options:
                checks.choice("an option", option, inspect.signature(SCHEMES[name]).parameters)
            parts.append(SCHEMES[name](**options))
        except InputError as error:
            raise InputError(f"In position.{name}: {error}") from None
    return functools.reduce(operator.add, parts)
