"""A published language model, scoring and generating, beside transformers if that is installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from relpos_jax import models, pretrained
from relpos_jax.diagnostics.benchmark.race import Contender, Row, Rules, race
from relpos_jax.errors import InputError

SCORED = ((1, 32), (8, 128), (1, 1024))
"""Rows and their length: a sentence, a batch of paragraphs, and a page."""
PROMPT, GENERATED = 64, 64


def scoring(shape: tuple[int, int], source: str, dtype: str, rules: Rules) -> list[Row]:
    model, ids = _load(source, dtype, shape)

    def loss(model: pretrained.Model, ids: jax.Array) -> jax.Array:
        logits = model.logits(models.Tokens(ids))
        return models.cross_entropy(logits, jax.numpy.roll(ids, -1, axis=1))[:, :-1].mean()

    ours = Contender.compile(loss, model, ids)
    return _race(ours, lambda peers: peers.scoring(source, dtype, ids), ids.size, rules)


def generation(source: str, dtype: str, rules: Rules) -> list[Row]:
    model, ids = _load(source, dtype, (1, PROMPT))

    def generate(model: pretrained.Model, ids: jax.Array) -> jax.Array:
        module: Any = model.module
        return models.generate(
            module, {"params": model.params}, models.Tokens(ids), max_length=GENERATED
        )

    ours = Contender.compile(generate, model, ids)
    return _race(
        ours, lambda peers: peers.generation(source, dtype, ids, GENERATED), GENERATED, rules
    )


def _load(source: str, dtype: str, shape: tuple[int, int]) -> tuple[pretrained.Model, np.ndarray]:
    model = pretrained.load(source, dtype=dtype)
    if model.kind != "causal":
        raise InputError(f"--model {source} is of the kind {model.kind}; give a causal one.")
    return model, np.random.default_rng(0).integers(
        model.arch.vocab_size, size=shape, dtype=np.int32
    )


def _race(
    ours: Contender, peer: Callable[[Any], Contender], tokens: int, rules: Rules
) -> list[Row]:
    contenders = {}
    if all(map(importlib.util.find_spec, ["torch", "transformers"])):
        # The module imports PyTorch, which is optional.
        from relpos_jax.diagnostics.benchmark import pytorch

        contenders["transformers, on the CPU"] = Contender.of_peer(lambda: peer(pytorch))
    rows = race({**contenders, "relpos_jax": ours}, rules)
    return [
        row | {"tokens_per_second": tokens / row["seconds"]} if "seconds" in row else row
        for row in rows
    ]
