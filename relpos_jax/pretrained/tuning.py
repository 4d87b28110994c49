"""What a task needs to start from a trained model. See docs/retrofit.md."""

import functools
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import models, schemes
from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained import description, retrofitting, runs
from relpos_jax.pretrained.loading import load
from relpos_jax.pretrained.model import Model, random_params
from relpos_jax.pretrained.tokenizer import Tokenizer


def default_options() -> dict[str, Any]:
    """The body of `config.pretrained`.

    Fields:
        pretrained.model: A model to start from: whatever `pretrained.load` takes.
        pretrained.drop: The name of a scheme to take out of the model, such as `rope`. To change
            its RoPE instead, set options of `position.rope`; those left at their defaults stay the
            model's own.
        pretrained.train: `all`, or `new` for the added scheme's parameters alone. The rest then
            stay the same, bit for bit.
        pretrained.new_rate_factor: Multiplies the learning rate of the added parameters. They start
            at zero, and have much further to go than the rest.
        pretrained.fade_steps: The absolute embedding is multiplied by a gate that falls from 1, in
            the first step, to 0 after this many. 0 keeps the embedding.
        pretrained.fade_power: The gate is `(1 - step / fade_steps) ** fade_power`. Above 1, more of
            the fade is spent near 0.
    """
    fade = {"fade_steps": 0, "fade_power": 1.0}
    return {"model": "", "drop": "", "train": "all", "new_rate_factor": 1.0, **fade}


class Tuning:
    """The model `config.pretrained.model`, with the scheme `config.position` added to it.

    Only a run that starts needs the original. After `store`, the run's folder is enough.
    """

    def __init__(self, config: ConfigDict, folder: epath.Path) -> None:
        self._config, self._options = config, config.pretrained
        self._folder = folder / runs.ORIGINAL
        self._loaded: Model | None = None

    def prepare(self) -> None:
        """Checks the config against the model, which it loads if the run is new."""
        options, steps = self._options, self._config.train.steps
        checks.choice("pretrained.train", options.train, ("all", "new"))
        checks.above("pretrained.new_rate_factor", options.new_rate_factor, 0)
        checks.integer("pretrained.fade_steps", options.fade_steps, 0)
        checks.above("pretrained.fade_power", options.fade_power, 0)
        if options.fade_steps > steps:
            raise InputError(
                f"pretrained.fade_steps is {options.fade_steps}, but train.steps is {steps}, so "
                "the fade would not end. Lower it."
            )
        if self._config.optimizer.schedule == "paper":
            raise InputError("optimizer.schedule=paper is for new models; use inverse_sqrt.")
        if not options.model:
            raise InputError("Set --config.pretrained.model to a model's name or folder.")
        if not (self._folder / description.FILE).exists():
            self._loaded = load(options.model)
        arch = self._model.arch
        for name, default in models.default_options().items():
            actual = getattr(arch, name)
            if (value := self._config.model[name]) not in (default, actual):
                raise InputError(
                    f"model.{name} is {value!r}, but {options.model} has "
                    f"{actual!r}. Leave it at its default, {default!r}."
                )
        if options.fade_steps and not arch.position.is_absolute(arch.features):
            raise InputError(
                f"{options.model} has no absolute embedding to fade. Set pretrained.fade_steps=0."
            )

    def store(self) -> None:
        """Writes the original's architecture and tokenizer into the run's folder."""
        if self._loaded is not None:
            description.write(self._original, self._folder)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._original.tokenizer

    def init(self, key: jax.Array) -> Any:
        """Returns random parameters, which have the shapes of `starting_params`."""
        return random_params(self._model.kind, self._model.arch, key)

    def starting_params(self) -> Any:
        """Returns the original's weights, and zeros for those of the added scheme."""
        original, self._loaded = self._loaded or load(self._options.model), None
        return retrofitting.retrofit(*runs.changes(original, self._config.to_dict())).params

    def rate(self, name: str) -> float:
        """Returns the factor on the learning rate of the parameter with this path; 0 freezes it."""
        if any(f"/position/{part.name}/" in name for part in self._added.parts):
            return self._options.new_rate_factor
        return float(self._options.train == "all")

    def gate(self, step: int) -> float:
        """Returns `Tokens.gate` for the step after `step` others: 1 at first, and 0 in the end."""
        steps, power = self._options.fade_steps, self._options.fade_power
        return max(1 - step / steps, 0.0) ** power if steps else 1.0

    def for_training(self, params: Any) -> Model:
        """Returns the model with the added scheme, and these parameters."""
        return self._model.replace(params=params)

    def for_evaluation(self, params: Any) -> Model:
        """Returns the model as it will be used, which after a fade has no absolute embedding.

        It lacks it from the first validation on, so no half-faded checkpoint is chosen as the best
        on the strength of what is left.
        """
        return runs.in_use(self.for_training(params), self._config)

    @functools.cached_property
    def _added(self) -> schemes.Scheme:
        return runs.changes(self._original, self._config.to_dict())[1]

    @functools.cached_property
    def _original(self) -> Model:
        return self._loaded.replace(params={}) if self._loaded else description.read(self._folder)

    @functools.cached_property
    def _model(self) -> Model:
        return runs.in_training(self._original, self._config.to_dict())
