"""The RoPE of a config.json, in the old spelling or the new."""

import math
from typing import Any

from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained.families.base import Config
from relpos_jax.schemes import RoPE

FULL, SLIDING = LAYER_TYPES = ("full_attention", "sliding_attention")

# "dynamic" turns a token by the length of its batch, which no cache can follow.
_TYPES = ("default", "linear", "yarn", "llama3", "proportional", "longrope")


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


def of_layer_type(config: Config, kind: str, key: str, base: float, scaled: bool = True) -> RoPE:
    """For a family with a RoPE for each type of layer.

    In the old spelling, this type's base is under `key`, and rope_scaling is for it if `scaled`.
    """
    by_type = config.get("rope_parameters") or {}
    for name in by_type:
        checks.choice("a key of rope_parameters", name, LAYER_TYPES)
    own = {
        "rope_parameters": by_type.get(kind),
        "rope_theta": config.get(key),
        "rope_scaling": config.get("rope_scaling") if scaled else None,
    }
    return read(Config(config | own), config.get(key) or base)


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
    if kind in ("yarn", "longrope"):
        options["factor"] = options["factor"] or longest / options["train_length"]
        options["attention_factor"] = given.get("attention_factor")
    if kind == "longrope":
        options |= {name: given.get(name) for name in ("short_factor", "long_factor")}
    if kind == "yarn":
        options |= {name: given[name] for name in ("beta_fast", "beta_slow") if given.get(name)}
        options["truncate"] = given.get("truncate", True)
        if options["attention_factor"] is None:
            options["attention_factor"] = _ratio_of_mscales(given, options["factor"])
    return RoPE(**options)


def _ratio_of_mscales(given: Config, factor: float) -> float | None:
    """DeepSeek's way to state YaRN's attention factor. One of the two alone counts for nothing."""
    scales = {name: given.get(name) for name in ("mscale", "mscale_all_dim")}
    if not all(scales.values()):
        return None
    for name, value in {**scales, "factor": factor}.items():
        checks.above(name, value, 0)
    above, below = (1 + 0.1 * given[name] * math.log(factor) for name in scales)
    return above / below
