"""All of a model but its weights, as files in a run's folder or a saved model's."""

import dataclasses
from typing import Any

from etils import epath

from relpos_jax import schemes
from relpos_jax.errors import InputError
from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.model import Model
from relpos_jax.pretrained.tokenizer import CODECS, Tokenizer
from relpos_jax.runs import code
from relpos_jax.schemes.table import to_config
from relpos_jax.storage import versioned

FILE = "model.json"


def write(model: Model, folder: epath.Path) -> None:
    tokenizer, parts = model._tokenizer, model.arch.position.parts
    if model.arch.decoder_position is not None:
        raise InputError("The model's decoder has a scheme of its own, which no run can store.")
    content = {
        "kind": model.kind,
        "train_length": model.train_length,
        code.KEY: code.of(parts),
        "architecture": dataclasses.asdict(model.arch)
        | {"position": to_config(model.arch.position)},
        "tokenizer": tokenizer and {**vars(tokenizer), "codec": tokenizer.codec.file},
    }
    if tokenizer:
        tokenizer.codec.save(folder / tokenizer.codec.file)
    # Written last: where it exists, the tokenizer beside it is whole.
    versioned.write(folder / FILE, content)


def read(folder: epath.Path) -> Model:
    """Returns the model with no parameters."""

    def parse(content: dict[str, Any]) -> Model:
        arch, tokenizer = content["architecture"], content["tokenizer"]
        code.load_schemes(arch["position"], content[code.KEY])
        arch["position"] = schemes.from_config(arch["position"])
        arch["conventions"] = Conventions(**arch["conventions"])
        if tokenizer:
            tokenizer["codec"] = CODECS[tokenizer["codec"]].load(folder / tokenizer["codec"])
        parts = content["kind"], Architecture(**arch), tokenizer and Tokenizer(**tokenizer)
        return Model({}, *parts, content["train_length"] or arch["position"].length_limit)

    return versioned.read(folder / FILE, parse)
