"""Writing a model out: in transformers' form where it has one, and else in this package's own."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from relpos_jax.errors import InputError, RunError
from relpos_jax.pretrained import description, weights
from relpos_jax.pretrained.families import FAMILIES
from relpos_jax.pretrained.files import OWN_WEIGHTS, WEIGHTS
from relpos_jax.pretrained.loading import OWN_TYPE
from relpos_jax.pretrained.model import Model, param_shapes
from relpos_jax.pretrained.saving import configs, folding, tokenizers
from relpos_jax.storage import outputs, paths

_CONFIG = "config.json"


def save(model: Model, folder: epath.PathLike) -> str | None:
    """See `Model.save`."""
    check_empty(folder)
    with outputs.replacing(folder, [_CONFIG]) as local:
        drafts, arrays = epath.Path(local), _arrays(model)
        if found := configs.find([folding.folded(model), model]):
            model, config = found
            arrays = weights.checkpoint(FAMILIES[config["model_type"]], model.arch, model.params)
            config["dtype"] = arrays[max(arrays, key=lambda x: arrays[x].itemsize)].dtype.name
            files = tokenizers.write(model._tokenizer, drafts) if model._tokenizer else {}
        else:
            config, files = {"model_type": OWN_TYPE}, {}
            # How it was trained is not how it must be run.
            arch = dataclasses.replace(model.arch, remat=False, implementation="auto")
            description.write(model.replace(arch=arch), drafts)
            arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
        _write_arrays(arrays, drafts / (WEIGHTS if found else OWN_WEIGHTS))
        for name, values in {**files, _CONFIG: config}.items():
            (drafts / name).write_text(f"{json.dumps(values, indent=2)}\n")
    return config["model_type"] if found else None


def check_empty(folder: epath.PathLike) -> None:
    """Another model's files would be lost, or be read as part of this one."""
    outputs.check_outside_runs(path := paths.locate(folder))
    held = sorted(x.name for x in path.iterdir()) if path.is_dir() else []
    if visible := [name for name in held if not name.startswith(".")]:
        raise InputError(f"{path} already holds {visible[0]}. Give a new or an empty folder.")


def _arrays(model: Model) -> dict[str, Any]:
    """Returns the parameters that the model reads, which after a fade are not all that it has."""
    given = traverse_util.flatten_dict(model.params, sep="/")
    shapes = traverse_util.flatten_dict(param_shapes(model.kind, model.arch), sep="/")
    for name, wanted in shapes.items():
        if name not in given or given[name].shape != wanted.shape:
            raise InputError(
                f"The model's architecture needs {name}, of shape {wanted.shape}, which its params "
                "lack. To add a scheme to a model, use retrofit."
            )
    return {name: given[name] for name in shapes}


def _write_arrays(arrays: dict[str, np.ndarray], path: epath.Path) -> None:
    path.touch()
    mode = os.stat(path).st_mode
    try:
        safetensors.numpy.save_file(arrays, os.fspath(path), {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise RunError(f"Cannot write the weights: {error}. Make room on the disk.") from None
    os.chmod(path, mode)  # The library lets no one but the owner read its files.
