"""Which of a config's fields have a say in a run."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict, FieldReference

from relpos_jax.errors import InputError
from relpos_jax.schemes.table import default_options, names_in

INCIDENTAL = frozenset(
    {
        "train.parallel",
        "train.accumulate",
        "train.sequence_shards",
        "train.log_every",
        "model.remat",
    }
)
"""The fields that change neither what a run learns nor which checkpoint it ends with."""

CHANGEABLE = INCIDENTAL | {"train.steps", "train.eval_every", "train.checkpoint_every"}
"""The fields that may differ when a run resumes."""


class SchemeField(FieldReference):
    """`position.scheme`. It holds the notes of `accept`, which a copy of the config thus keeps."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the leaves of nested dicts by dotted name."""
    return traverse_util.flatten_dict(dict(values), sep=".")


def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Returns the names that have another value on each side, or none on one of them."""
    return [name for name in sorted({*old, *new}) if old.get(name, ...) != new.get(name, ...)]


def with_tuples(value: Any) -> Any:
    """Undoes what JSON does to tuples."""
    if isinstance(value, dict):
        return {name: with_tuples(item) for name, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value


def read_by(config: ConfigDict) -> dict[str, Any]:
    """Returns all fields by dotted name, but the options that none of its schemes reads."""
    values = with_tuples(config.to_dict())
    named = names_in(values["position"])
    used = {"scheme", "decoder_scheme", *named}
    if (
        values.get("pretrained", {}).get("model")
        and values["position"]["rope"] != default_options()["rope"]
    ):
        used.add("rope")  # Its options change the imported model's own.
    position = {name: x for name, x in values["position"].items() if name in used}
    shadowed = {f"position.{name}.{option}" for name in named for option in named[name]}
    return {
        name: x
        for name, x in flatten(values | {"position": position}).items()
        if name not in shadowed
    }


def experiment(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields that can change a run's result."""
    return {name: x for name, x in read_by(config).items() if name not in INCIDENTAL}


def hashed(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def identity(config: ConfigDict) -> str:
    """A name that two configs share if, and only if, they describe the same experiment."""
    return hashed(experiment(config))


def refuse_changed_by_hand(record: Mapping[str, Any], folder: object) -> None:
    """Raises if a resume has made a sweep's run another than the one that it began as."""
    for resume in record.get("history", []):
        for name, change in resume["changes"].items():
            if name not in INCIDENTAL:
                raise InputError(
                    f"{folder} was continued with {name} {change}, so it is not the run that its "
                    "sweep describes. Move it elsewhere, and run the sweep again."
                )


def unread(config: ConfigDict) -> dict[str, Any]:
    """Returns the options that have been set in vain: for no scheme that the config has had."""
    usual, read = flatten({"position": default_options()}), read_by(config)
    scheme = dict(config.position.items(preserve_field_references=True))["scheme"]
    known = getattr(scheme, "accepted", ())
    options = flatten({"position": with_tuples(config.position.to_dict())})
    return {
        name: value
        for name, value in options.items()
        if name not in read and value != usual.get(name, value) and (name, repr(value)) not in known
    }


def accept(config: ConfigDict, names: Iterable[str]) -> None:
    """Lets these fields keep their values whatever the scheme, as when a flag swaps a file's."""
    values = flatten(with_tuples(config.to_dict()))
    notes = vars(config.position.get_ref("scheme"))
    notes["accepted"] = {*notes.get("accepted", ()), *((x, repr(values[x])) for x in names)}


def refuse(options: Mapping[str, Any], readers: str) -> None:
    for name, value in options.items():
        raise InputError(
            f"{name} is {value!r}, but {readers} does not use it, so it would change nothing. "
            f"Have position.scheme name a plain {name.split('.')[1]}, or leave the option out."
        )
