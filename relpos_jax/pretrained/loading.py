"""Opening a Hugging Face model or a language-model run."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from etils import epath
from flax import traverse_util

from relpos_jax.errors import InputError, checks
from relpos_jax.models import Architecture
from relpos_jax.pretrained import description, weights
from relpos_jax.pretrained.families import FAMILIES
from relpos_jax.pretrained.families.base import Config, Family
from relpos_jax.pretrained.files import OWN_WEIGHTS, Files
from relpos_jax.pretrained.model import Model, param_shapes
from relpos_jax.pretrained.runs import load_run
from relpos_jax.pretrained.special_tokens import read_tokenizer
from relpos_jax.pretrained.tokenizer import CODECS
from relpos_jax.runs import code

OWN_TYPE = "relpos_jax"
"""The `model_type` of a saved model whose architecture transformers lacks."""


def load(source: epath.PathLike, *, dtype: str = "float32", trust_code: bool = False) -> Model:
    """Returns the model in a folder, or else the one of that name on the Hugging Face hub.

    The folder is in Hugging Face's format, was written by `Model.save`, or is that of a finished
    language-model run. A name may end in "@revision". `dtype`, "float32" or "bfloat16", is the type
    of the weights and activations, but a run keeps its own. `trust_code` lets a user's scheme or
    task be imported, if a run or a saved model names one.
    """
    checks.choice("dtype", dtype, ("float32", "bfloat16"))
    files = Files(source)
    values = files.json("config.json")
    files.refuse_adapter()
    if values is None:
        raise InputError(f"{files.name} has no config.json, so it is neither a model nor a run.")
    if files.folder is not None and is_run(source):
        if dtype != "float32":
            raise InputError(
                f"dtype is for imported models, but {files.name} is a run; leave it out."
            )
        with code.trusting(trust_code):
            return load_run(files.folder)
    if values.get("model_type") == OWN_TYPE:
        with code.trusting(trust_code), _naming(files):
            return _load_own(files, dtype)
    with _naming(files):
        family = _family(values)
        config = family.config(values)
        arch = family.architecture(config)
    stored = files.weights()
    with _naming(files):
        arrays = weights.plain_names(family, stored)
        if family.derived:
            arrays = arrays | family.derived(config, arrays)
        tied = weights.tie(family, arrays, config.get("tie_word_embeddings", True))
        arch = dataclasses.replace(arch, tied=tied, dtype=dtype)
        if family.kind == "masked" and not weights.has_head(family, arch, arrays):
            arch = without_head(arch)
        params = weights.convert(family, arch, arrays, dtype)
    tokenizer = read_tokenizer(files, family, config, arch)
    return Model(params, family.kind, arch, tokenizer, _train_length(config, arch))


def _load_own(files: Files, dtype: str) -> Model:
    """Opens what `Model.save` wrote of an architecture that transformers lacks."""
    if (path := files.find(description.FILE)) is None or not files.optional(OWN_WEIGHTS):
        raise InputError(f"it needs both {description.FILE} and {OWN_WEIGHTS}. Copy it again.")
    for file in CODECS:
        files.optional(file)  # From the hub, this brings the tokenizer into the same folder.
    model = description.read(path.parent)
    arch = dataclasses.replace(model.arch, dtype=dtype)
    shapes = traverse_util.flatten_dict(param_shapes(model.kind, arch), sep="/")
    params = {name: jnp.asarray(read(), dtype) for name, read in files.weights().items()}
    for name in sorted(shapes.keys() | params.keys()):
        if name not in shapes or name not in params or shapes[name].shape != params[name].shape:
            raise InputError(
                f"its weights and {description.FILE} disagree about {name}. Are they of one model?"
            )
    return model.replace(params=traverse_util.unflatten_dict(params, sep="/"), arch=arch)


def is_run(source: epath.PathLike) -> bool:
    files = Files(source)
    values = files.json("config.json") or {} if files.folder is not None else {}
    return "task" in values and "model_type" not in values


@contextlib.contextmanager
def _naming(files: Files) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot import {files.name}: {error}") from None


def _family(config: dict[str, Any]) -> Family:
    if (name := config.get("model_type")) not in tuple(FAMILIES):
        raise InputError(
            f"the architecture {name!r} (model_type in config.json) is not supported; use one of "
            f"{', '.join(FAMILIES)}."
        )
    for key in ("quantization_config", "pruned_heads", "auto_map"):
        if config.get(key):
            raise InputError(f"config.json has {key}, which is not supported.")
    return FAMILIES[name]


def without_head(arch: Architecture) -> Architecture:
    off: dict[str, Any] = dict.fromkeys(("logits", "output_transform", "output_bias"), False)
    conventions = dataclasses.replace(arch.conventions, **off)
    return dataclasses.replace(arch, conventions=conventions, tied=True)


def _train_length(config: Config, arch: Architecture) -> int | None:
    stated = config.get("max_position_embeddings", config.get("seq_length"))
    return arch.position.length_limit or (stated if isinstance(stated, int) else None)
