"""The model of a run, from its config and the files in its folder."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import schemes
from relpos_jax.errors import InputError, checks
from relpos_jax.models import Architecture, Decoder
from relpos_jax.models.architecture import ADJUSTABLE
from relpos_jax.pretrained import description, retrofitting, vocabularies
from relpos_jax.pretrained.extension import extend
from relpos_jax.pretrained.model import Model, param_shapes
from relpos_jax.runs import code, finished
from relpos_jax.storage import trees

ORIGINAL = "pretrained"
"""The folder in which a run describes the model that it started from."""


def changes(original: Model, config: Mapping[str, Any]) -> tuple[Model, schemes.Scheme]:
    """Returns the original with its own schemes dropped or changed, and the scheme to add to it."""
    model, added = original, schemes.from_config(config["position"])
    own = sorted({part.name for part in model.arch.position.parts})
    if dropped := config["pretrained"]["drop"]:
        checks.choice("pretrained.drop", dropped, own)
        model = retrofitting.without(model, lambda part: part.name == dropped)
    usual = schemes.default_options()["rope"]
    given = config["position"].get("rope", {}).items()
    given = {name: tuple(x) if isinstance(x, list) else x for name, x in given}  # JSON has lists.
    options = {name: x for name, x in given.items() if x != usual[name]}
    adds_rope = any(part.name == "rope" for part in added.parts)
    if options and (not adds_rope or ("rope" in own and dropped != "rope")):
        return extend(model, **options), added.select(lambda part: part.name != "rope")
    return model, added


def in_training(original: Model, config: Mapping[str, Any]) -> Model:
    if config["position"].get("decoder_scheme"):
        raise InputError(
            "position.decoder_scheme cannot be added to a trained model; leave it out."
        )
    model = retrofitting.with_scheme(*changes(original, config))
    adjusted = {name: config["model"][name] for name in ADJUSTABLE}
    return model.replace(arch=dataclasses.replace(model.arch, **adjusted))


def in_use(trained: Model, config: Mapping[str, Any]) -> Model:
    model = retrofitting.settled(trained)
    return retrofitting.faded(model) if config["pretrained"]["fade_steps"] else model


def load_run(folder: epath.Path) -> Model:
    """Returns the model of a finished language-model run."""
    folder = finished.serving(folder)
    finished.results(folder)
    config = finished.record(folder)
    finished.check_vocabulary(folder, config)
    code.load(config)
    if config["task"] != "language_model":
        model, shapes = _of_other_task(config, folder)
    elif config["pretrained"]["model"]:
        trained = in_training(description.read(folder / ORIGINAL), config)
        model, shapes = in_use(trained, config), param_shapes("causal", trained.arch)
    else:
        tokenizer = vocabularies.load(folder)
        scheme = schemes.from_config(config["position"])
        arch = Architecture(tokenizer.vocab_size, scheme, **config["model"])
        model, shapes = Model({}, "causal", arch, tokenizer), param_shapes("causal", arch)
    if config["task"] == "language_model":
        # Absolute positions restart in each segment, so a memory trains no later ones.
        remembers = not model.arch.position.is_absolute(model.arch.features)
        length = config["data"]["segment_length"] + config["data"]["memory_length"] * remembers
        # Fine-tuning on shorter texts leaves a model its positions, unless it fades them.
        before = 0 if config["pretrained"]["fade_steps"] else model.train_length or 0
        model = model.replace(train_length=max(length, before))
    return model.replace(params=jax.tree.map(jnp.asarray, trees.read_params(folder, shapes)[0]))


def _of_other_task(config: dict[str, Any], folder: epath.Path) -> tuple[Model, Any]:
    """A user's task says itself what its model is, if it has a tokenizer."""
    name = config["task"]
    kind = code.resolve(name, "task") if ":" in name else None
    task = kind(ConfigDict(config), folder) if kind and hasattr(kind, "tokenizer") else None
    if task is None or not isinstance(task.model, Decoder):
        raise InputError(f"{folder} holds a run of the task {name}. Give a language_model run.")
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    return Model({}, "causal", task.model.arch, task.tokenizer), shapes
