"""The RoPE of a config.json, in the old spelling or the new."""

import math
from typing import Any

from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained.families.base import Config
from relpos_jax.schemes import RoPE

# "dynamic" and "longrope" turn a token by the length of its batch, which no cache can follow.
_TYPES = ("default", "linear", "yarn", "llama3", "proportional")


def read(config: Config, base: float, fraction: float | None = None) -> RoPE:
    """`base` and `fraction` are the family's defaults. Without a fraction, all channels turn."""
    sets = {key: config[key] for key in ("rope_parameters", "rope_scaling") if config.get(key)}
    for key, given in sets.items():
        if not isinstance(given, dict) or any(isinstance(x, dict) for x in given.values()):
            raise InputError(f"{key} is {given!r}, and only one set for all layers is supported.")
    # Model cards advise adding rope_scaling by hand. It replaces the scaling, and nothing else.
    key = "rope_scaling" if "rope_scaling" in sets else "rope_parameters"
    given = dict(sets.get(key, {}))
    for name in ("rope_theta", "partial_rotary_factor"):
        stated = [x[name] for x in (config, *sets.values()) if x.get(name) is not None]
        if any(x != stated[0] for x in stated):
            raise InputError(f"{name} is stated in several places, as {stated}; keep one.")
        if name in sets.get("rope_parameters", {}):
            given.setdefault(name, sets["rope_parameters"][name])
    try:
        return _rope(config, Config(given), base, fraction)
    except InputError as error:
        raise InputError(f"in its RoPE ({key}), {error}") from None


def _rope(config: Config, given: Config, base: float, fraction: float | None) -> RoPE:
    kind = given.get("rope_type", given.get("type", "default"))
    checks.choice("rope_type", kind, _TYPES)
    config.require(rope_interleaved=False)
    options: dict[str, Any] = {"base": given.get("rope_theta", base)}
    share = given.get("partial_rotary_factor", fraction or config.get("partial_rotary_factor"))
    if kind == "proportional":
        options["proportion"] = share or 1.0
        kind = "linear" if "factor" in given else "default"
    elif fraction is None:
        Config(partial_rotary_factor=share).require(partial_rotary_factor=1)
    else:
        options["fraction"] = share
    if kind == "default":
        return RoPE(**options)

    options |= {"scaling": kind, "factor": given.get("factor")}
    if kind != "linear":
        name, longest = "original_max_position_embeddings", config.size("max_position_embeddings")
        options["train_length"] = Config({name: longest} | given | config).size(name)
    if kind == "llama3":
        options |= {name: given.get(name) for name in ("low_freq_factor", "high_freq_factor")}
    if kind == "yarn":
        options["factor"] = options["factor"] or longest / options["train_length"]
        options |= {name: given[name] for name in ("beta_fast", "beta_slow") if given.get(name)}
    rope = RoPE(**options)
    if kind == "yarn":
        _check_yarn(given, rope.factor)
    return rope


def _check_yarn(given: Config, factor: float) -> None:
    """Refuses any other ramp or temperature than the paper's."""
    if not given.get("truncate", True):
        raise InputError(f"truncate is {given['truncate']!r}, and only True is supported.")
    if given.get("attention_factor") is not None:
        if not math.isclose(given["attention_factor"], usual := 1 + 0.1 * math.log(factor)):
            given.require(attention_factor=usual)
    elif given.get("mscale") and given.get("mscale_all_dim"):
        raise InputError("mscale and mscale_all_dim are set, which is not supported.")
