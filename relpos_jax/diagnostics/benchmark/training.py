"""Whole models on random text: a training step, and decoding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import models
from relpos_jax.data import batching, layouts
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.vocabulary import BOS, EOS
from relpos_jax.diagnostics.benchmark.race import (
    Contender,
    Contenders,
    Row,
    Rules,
    pytorch_peers,
    race,
    temporary_bytes,
)
from relpos_jax.pretrained import vocabularies
from relpos_jax.tasks.base import Batch, Task
from relpos_jax.tasks.language_model import LanguageModel
from relpos_jax.tasks.translation import Translation
from relpos_jax.training.devices import Jit, count_rows
from relpos_jax.training.step import initial_state, train_step

SIZES: dict[str, dict[str, Any]] = {
    "multi30k": {},
    # Shaw et al.'s base model, with a quarter of the batch that each of their GPUs had.
    "base": {
        "model.features": 512,
        "model.num_heads": 8,
        "model.num_layers": 6,
        "model.mlp_features": 1024,
        "model.norm": "post",
        "model.dropout": 0.1,
        "position.shaw.per_head": True,
        "data.vocab_size": 32768,
        "data.batch_tokens": 1024,
    },
}
"""Each size's changes to the multi30k config."""

STEPS = 4
"""Of the trainer in each round: enough for the host to run ahead of the device."""

SENTENCES, LENGTH = 64, 20
"""Of a batch to decode."""


def step(overrides: dict[str, Any]) -> Contenders:
    """A training step with Shaw attention, beside one with sinusoids."""
    contenders = {}
    for name in ("sinusoidal", "shaw"):
        config = configs.load("multi30k", {**overrides, "position.scheme": name})
        batches = _batches(config, config.data.pack_length, 1)
        contenders[name] = _trainer(_task(config), batches).of_tokens(_tokens(batches))
    return contenders


def language_model_step(dtype: str) -> Contenders:
    """A step of the config `pretrain` with Shaw attention, beside one with RoPE."""
    contenders = {}
    for name in ("rope", "shaw"):
        config = configs.load("pretrain", {"position.scheme": name, "model.dtype": dtype})
        task, data = LanguageModel(config, epath.Path()), config.data
        task.tokenizer = vocabularies.of_ids(data.vocab_size - 1)
        ids = np.random.default_rng(0).integers(
            data.vocab_size, size=(data.rows, data.segment_length), dtype=np.int32
        )
        batch = {"inputs": ids, "targets": ids, "weights": np.ones(ids.shape, np.float32)}
        contenders[name] = _trainer(task, [batch]).of_tokens(ids.size)
    return contenders


def trainer(overrides: dict[str, Any], rules: Rules) -> list[Row]:
    """Times the multi30k config's steps, beside PyTorch's and a large matrix product."""
    config = configs.load("multi30k", overrides)
    arch = _task(config).model.arch
    batches = {"shaw": _batches(config, config.data.pack_length, STEPS)}
    ours = _trainer(_task(config), batches["shaw"])
    contenders = {"shaw": ours.of_tokens(_tokens(batches["shaw"]))}
    if pytorch := _pytorch(arch):
        # nn.Transformer has no segments, but new shapes cost it nothing: give it many buckets.
        padded = batches[pytorch.NAME] = _batches(config, 0, STEPS)
        contenders[pytorch.NAME] = pytorch.training(arch, padded).of_tokens(_tokens(padded))
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square = jnp.asarray(np.random.default_rng(0).random((side, side), np.float32), arch.dtype)
    contenders[f"a matrix product of side {side}"] = Contender.compile(jnp.dot, square, square)

    *rows, product = race(contenders, rules)
    for row, batch in zip(rows, batches.values(), strict=True):
        if "seconds" in row and "seconds" in product:
            peak = product["flops_per_second"] = 2 * side**3 / product["seconds"]
            row["flops_per_second"] = useful_flops(arch, batch) / row["seconds"]
            row["share_of_peak"] = row["flops_per_second"] / peak
    # The batches differ, so only rates compare.
    return [{k: v for k, v in row.items() if "ratio" not in k} for row in (*rows, product)]


def decoding(overrides: dict[str, Any]) -> Contenders:
    """Searches in which no sentence may end, so that all do the same number of steps."""
    source = np.random.default_rng(0).integers(EOS + 1, 20, (SENTENCES, LENGTH), np.int32)
    contenders = {}
    for name, beam in (("shaw", 1), ("sinusoidal", 1), ("shaw", 4)):
        task = _task(configs.load("multi30k", {**overrides, "position.scheme": name}))
        search = functools.partial(
            models.beam_search,
            task.model,
            bos=BOS,
            eos=EOS,
            max_length=LENGTH,
            beam_size=beam,
            banned=(EOS,),
        )
        variables = {"params": jax.jit(task.init)(jax.random.key(0))}
        label = f"{name}, greedy" if beam == 1 else f"{name}, beam {beam}"
        contenders[label] = Contender.compile(search, variables, models.Tokens(jnp.array(source)))
    if pytorch := _pytorch(task.model.arch):
        contenders[f"{pytorch.NAME}, greedy"] = pytorch.greedy(task.model.arch, source, LENGTH)
    return {name: contender.of_tokens(source.size) for name, contender in contenders.items()}


def useful_flops(arch: models.Architecture, batches: Sequence[Batch]) -> int:
    """Six for each weight that a real token meets. Padding and attention count for nothing."""
    square, mlp = arch.features**2, 2 * arch.features * arch.mlp_features
    # Cross-attention projects the source twice and the target twice.
    layers = arch.num_layers * (4 * square + 2 * square + mlp)
    output = arch.features * arch.vocab_size
    return 6 * (layers * _tokens(batches, "source") + (layers + output) * _tokens(batches))


def _pytorch(arch: models.Architecture) -> Any:
    """The module of peers, where they would do the same work as ours."""
    alike = jax.default_backend() == "cpu" and arch.dtype == "float32"
    return pytorch_peers() if alike else None


def _task(config: ConfigDict) -> Translation:
    task = Translation(config, epath.Path())
    # Setting the model spares the task a vocabulary.
    task.model = models.EncoderDecoder(task._architecture(config.data.vocab_size))
    return task


def _batches(config: ConfigDict, pack_length: int, count: int) -> list[Batch]:
    """Random sentences of 17 pieces on average, as in Multi30k."""
    rng, data = np.random.default_rng(0), config.data
    typical = rng.lognormal(np.log(16.5), 0.3, 10_000)
    examples = {}
    for name in ("source", "target"):
        lengths = np.clip(typical * rng.lognormal(0, 0.12, len(typical)), 2, data.max_length)
        examples[name] = Ragged.of(rng.integers(EOS + 1, data.vocab_size, int(n)) for n in lengths)
    if pack_length:
        buckets = layouts.packed(examples, data.batch_tokens, pack_length, seed=0)
    else:
        buckets = layouts.by_length(examples, data.batch_tokens, count=16)
    shuffled = batching.ShuffledBatches(examples, buckets, seed=0)
    return [shuffled[i] for i in range(count)]


def _trainer(task: Task, batches: Sequence[Batch]) -> Contender:
    """The trainer's own step on one device, with the copying of each batch to it."""
    config, placement = task.config, Jit(jax.devices()[:1])
    state = jax.jit(functools.partial(initial_state, task, config))(jax.random.key(0))
    state = placement.replicate(state)
    rows = np.arange(count_rows(batches[0]), dtype=np.int32)
    jitted: Any = placement.compile(functools.partial(train_step, task, config))
    program = jitted.lower(state, None, *placement.split((batches[0], rows))).compile()

    def run() -> Any:
        nonlocal state
        for batch in batches:
            state, _, metrics = program(state, None, *placement.split((batch, rows)))
        return metrics

    return Contender(run, temporary_bytes(program))


def _tokens(batches: Sequence[Batch], side: str = "target") -> int:
    return sum(int(np.count_nonzero(batch[f"{side}_segment_ids"])) for batch in batches)
