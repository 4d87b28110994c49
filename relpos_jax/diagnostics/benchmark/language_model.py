"""A published language model, scoring and generating, beside transformers if that is installed."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from relpos_jax import models, pretrained
from relpos_jax.diagnostics.benchmark.race import Contender, Contenders, pytorch_peers
from relpos_jax.errors import InputError

SCORED = ((1, 32), (8, 128), (1, 1024))
"""Rows and their length: a sentence, a batch of paragraphs, and a page."""
PROMPT, GENERATED = 64, 64


def scoring(shape: tuple[int, int], source: str, dtype: str) -> Contenders:
    model, ids = _load(source, dtype, shape)

    def loss(model: pretrained.Model, ids: jax.Array) -> jax.Array:
        logits = model.logits(models.Tokens(ids))
        return models.cross_entropy(logits, jax.numpy.roll(ids, -1, axis=1))[:, :-1].mean()

    ours = Contender.compile(loss, model, ids)
    return _beside(ours, lambda peers: peers.scoring(source, dtype, ids), ids.size)


def generation(source: str, dtype: str) -> Contenders:
    model, ids = _load(source, dtype, (1, PROMPT))

    def generate(model: pretrained.Model, ids: jax.Array) -> jax.Array:
        module: Any = model.module
        return models.generate(
            module, {"params": model.params}, models.Tokens(ids), max_length=GENERATED
        )

    ours = Contender.compile(generate, model, ids)
    return _beside(ours, lambda peers: peers.generation(source, dtype, ids, GENERATED), GENERATED)


def _load(source: str, dtype: str, shape: tuple[int, int]) -> tuple[pretrained.Model, np.ndarray]:
    model = pretrained.load(source, dtype=dtype)
    if model.kind != "causal":
        raise InputError(f"--model {source} is of the kind {model.kind}; give a causal one.")
    return model, np.random.default_rng(0).integers(
        model.arch.vocab_size, size=shape, dtype=np.int32
    )


def _beside(ours: Contender, peer: Callable[[Any], Contender], tokens: int) -> Contenders:
    contenders = {"relpos_jax": ours}
    if pytorch := pytorch_peers("transformers"):
        theirs = Contender.of_peer(lambda: peer(pytorch))
        contenders = {"transformers, on the CPU": theirs, **contenders}
    return {name: contender.of_tokens(tokens) for name, contender in contenders.items()}
