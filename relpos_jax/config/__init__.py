"""The fields that every config has, and how config files and overrides are read."""

import ast
import difflib
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference

from relpos_jax import models, schemes
from relpos_jax.config import fields
from relpos_jax.config.fields import flatten
from relpos_jax.errors import InputError
from relpos_jax.runs import code, finished, neighbours
from relpos_jax.storage import bundled, versioned

RECORD_FIELDS = (
    *("format_version", "versions", "commit", "prepared", "history"),
    *("made_from", "vocabulary_sha256", "scores", code.KEY, finished.DIVERGED),
)
"""What a run's config.json holds beside the config."""


def defaults() -> ConfigDict:
    """Returns the config that every config file starts from.

    Its sections refuse unknown fields. The top level is open for a task's own sections.

    Fields:
        task: `translation`, `language_model`, `dependency`, `algorithmic`, `classification`, or
            `package.module:Class` for a task of your own.
        seed: Fixes the initial parameters, the order of the data, and dropout.
        position.scheme: A scheme's name, or a sum such as `sinusoidal+shaw`. Commas give the layers
            schemes in turn, as in `rope+window,none`. Options in brackets, as in `rope(base=1e6)`,
            hold for one part alone.
        position.decoder_scheme: Another scheme for a translation model's decoder.
        train.steps: Optimiser steps in all.
        train.log_every: Steps between rows of the log. A validation also writes a row.
        train.eval_every: Steps between validations. The last step is always validated.
        train.checkpoint_every: Steps between regular checkpoints. The last step always has one.
        train.average_last: How many regular checkpoints to average at the end.
        train.select: Which parameters are the final ones: `last`, `best` or `average`. `auto` takes
            whichever of those has the lowest validation loss.
        train.parallel: `jit` or `pmap` split the batch over the devices. `fsdp` also splits the
            parameters and the optimiser's state.
        train.accumulate: Runs each batch in this many parts, in turn, to save memory.
        train.sequence_shards: Splits each row's length over this many devices.
        train.label_smoothing: For the training loss only.
        train.init_from: A finished run whose weights and vocabulary this one starts from.
        optimizer.name: `adam`, `adamw` or `adafactor`. Adafactor scales each update by its
            parameter's size, so it needs a larger rate.
        optimizer.learning_rate: The peak rate. For the `paper` schedule it is a factor: set it to
            1.0.
        optimizer.schedule: The rate at step t, counted from 1, after the warm-up. `constant` keeps
            the peak. `inverse_sqrt` is `learning_rate * sqrt(warmup_steps / t)`. `paper` is
            `learning_rate / sqrt(model.features * t)`, as in Vaswani et al. 2017. `linear` and
            `cosine` fall to 0, which they reach one step after the last.
        optimizer.warmup_steps: The rate rises linearly to its peak over these steps.
        optimizer.weight_decay: Decoupled, and scaled by the rate. It applies to matrices and
            position tables, T5's included, and to no bias or norm. `adam` refuses it.
        optimizer.position_weight_decay: Another decay for the parameters of the position scheme.
        optimizer.position_rate_factor: Multiplies the learning rate of those parameters.
        optimizer.clip_norm: The largest global norm of the gradient. 0 does not clip.
        optimizer.beta1: Adam's decay for the first moment.
        optimizer.beta2: Adam's decay for the second moment.
        optimizer.epsilon: Adam's epsilon.

    >>> config = defaults()
    >>> config.position.shaw.clip = (8, 4)
    >>> config.data = {"name": "mine"}
    """
    position: dict[str, Any] = {"scheme": "shaw", "decoder_scheme": "", **schemes.default_options()}
    position["scheme"] = fields.SchemeField(position["scheme"])
    for name, option in (("shaw", "clip"), ("window", "size")):  # Each one distance or a pair.
        position[name][option] = FieldReference(position[name][option], field_type=object)
    sections = {
        "position": position,
        "model": models.default_options(),
        "train": {
            "steps": 1000,
            "log_every": 50,
            "eval_every": 500,
            "checkpoint_every": 500,
            "average_last": 1,
            "select": "auto",
            "parallel": "jit",
            "accumulate": 1,
            "sequence_shards": 1,
            "label_smoothing": 0.0,
            "init_from": "",
        },
        "optimizer": {
            "name": "adamw",
            "learning_rate": 1e-3,
            "schedule": "inverse_sqrt",
            "warmup_steps": 100,
            "weight_decay": 0.0,
            "position_weight_decay": FieldReference(None, field_type=float),
            "position_rate_factor": 1.0,
            "clip_norm": 0.0,
            "beta1": 0.9,
            "beta2": 0.98,
            "epsilon": 1e-9,
        },
    }
    config = ConfigDict({"task": "translation", "seed": 0})
    for name, section in sections.items():
        config[name] = ConfigDict(section).lock()
    return config


def for_task(task: str, sections: Mapping[str, Mapping[str, Any]]) -> ConfigDict:
    """Returns `defaults()` with a task's name and its own sections."""
    config = defaults()
    config.task = task
    for name, section in sections.items():
        config[name] = ConfigDict(section).lock()
    return config


def load(
    source: str, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False
) -> ConfigDict:
    """Returns the locked config of a file or a bundled name, with `overrides` applied.

    The file is Python, or a run's config.json. The scheme, task or problem of its own that such a
    run names is imported only with `trust_code`.
    """
    file = find(source)
    if file.suffix == ".json":
        with code.trusting(trust_code):
            versioned.read(file, lambda record: code.load(record, with_data=True))
        config = versioned.read(file, of_record)
    elif (config := of_script(file)) is None:
        raise InputError(f"{file} must define get_config(), which returns a ConfigDict.")
    override(config.lock(), overrides or {})
    fields.accept(config, fields.read_by(config))
    return config


def consent(trust_code: bool, source: str | None = None) -> None:
    """Applies a command's `--trust_code`, and allows the code of its `--config`, if it has one."""
    code.trusted.set(trust_code)
    code.allowed.set(())
    if source:
        # A file that only registers a scheme will do.
        config = load(source) if (file := find(source)).suffix == ".json" else of_script(file)
        code.allowed.set(() if config is None else code.named_by(config.to_dict()))


def of_record(record: Mapping[str, Any]) -> ConfigDict:
    """Returns the locked config in the contents of a run's config.json. It imports nothing."""
    stored = {name: value for name, value in record.items() if name not in RECORD_FIELDS}
    config = defaults().lock()
    with config.unlocked(), config.ignore_type():
        config.update(fields.with_tuples(stored), task=record["task"])
    fields.accept(config, flatten(stored))
    return config


def of_script(file: Path) -> ConfigDict | None:
    """Runs a Python file, and returns its config if it defines `get_config`."""
    if not (is_bundled := file.resolve() in bundled.files("configs").values()):
        neighbours.offer(file.resolve().parent)
    try:
        definitions = runpy.run_path(str(file))
        if "get_config" not in definitions:
            return None
        config = definitions["get_config"]()
    except ModuleNotFoundError as error:
        raise InputError(f"{file}: {error}. Install it, or put it beside that file.") from error
    except SyntaxError as error:
        raise InputError(f"{file} is not valid Python: {error}") from error
    except (AttributeError, KeyError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if "ml_collections" not in frames[-1].filename:
            raise
        line = [frame.lineno for frame in frames if frame.filename == str(file)][-1]
        raise InputError(f"{file}, line {line}: {str(error.args[0]).strip()}") from error
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config() in {file} must return a ConfigDict.")
    # These two kinds of file may hold options for the schemes that a flag or a variant chooses.
    has_choices = is_bundled or "sweep" in definitions
    fields.accept(config, flatten(config.to_dict()) if has_choices else fields.read_by(config))
    return config


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Sets existing fields by dotted name. Text is read as a value of the field's type.

    >>> config = defaults()
    >>> override(config, {"train.steps": "20", "position.shaw.clip": "8,4"})
    >>> config.train.steps, config.position.shaw.clip
    (20, (8, 4))
    """
    for name, value in overrides.items():
        known = flatten(config.to_dict())
        if name not in known:
            inside = [field for field in known if field.startswith(f"{name}.")]
            similar = inside or difflib.get_close_matches(name, known)
            hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
            raise InputError(f"The config has no field {name}.{hint}")
        parent, _, field = name.rpartition(".")
        section = config[parent] if parent else config
        kind = section.get_type(field)
        try:
            section[field] = _parse(value, kind) if isinstance(value, str) else value
        except (TypeError, ValueError, SyntaxError) as error:
            raise InputError(
                f"{name} takes a value of type {kind.__name__}, like {known[name]!r}, "
                f"but got {value!r}."
            ) from error


def find(source: str) -> Path:
    """Returns the file that a path or a bundled name stands for."""
    named = bundled.files("configs")
    if Path(source).is_file():
        return Path(source)
    if source in named:
        return named[source]
    raise InputError(
        f"There is no config file {source}. Give a path, or one of: {', '.join(named)}."
    )


def _parse(text: str, kind: type) -> Any:
    if kind in (str, int, float):
        return kind(text)
    words: dict[str, Any] = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        value = words[text.lower()]
    else:
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            value = text  # A bare word. The ConfigDict refuses it unless the field has no type.
    if kind in (tuple, list):
        if isinstance(value, int | float):
            value = [value]
        if isinstance(value, tuple | list):
            return kind(value)
    if value is None and kind not in (object, type(None)):
        raise ValueError(text)
    return value
