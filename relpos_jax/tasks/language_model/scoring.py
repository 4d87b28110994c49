"""A language model's scores on one split, in each context, and their summary."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import models
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.splits import PREFIXES
from relpos_jax.metrics import tables
from relpos_jax.storage import atomic
from relpos_jax.tasks.base import Batch, Carry, Parallel, Params
from relpos_jax.tasks.language_model import contexts, reading, settings, streams, stretches
from relpos_jax.tasks.language_model.contexts import Context


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    model: models.Decoder
    boundaries: reading.Boundaries
    config: ConfigDict
    documents: dict[str, Ragged]
    """Of "valid", "test" or both."""
    counts: dict[str, dict[str, int | None]]
    """Their sizes."""

    def validate(self, params: Params, parallel: Parallel) -> dict[str, float]:
        losses = self._losses(params, parallel, "valid", contexts.of_training(self.config))
        return {"loss": float(losses.mean(dtype=float)), "perplexity": _perplexity(losses)}

    def score(
        self, params: Params, parallel: Parallel, split: str, folder: epath.Path
    ) -> dict[str, Any]:
        """Returns a split's entries of results.json, and stores each token's loss in `folder`."""
        possible = contexts.possible(self.model.arch.position, self.config)
        losses = {
            context: self._losses(params, parallel, split, context)
            for context in tqdm.tqdm(possible, f"scoring {split}", leave=False, disable=None)
        }
        as_trained, counts = losses[contexts.of_training(self.config)], self.counts[split]
        results: dict[str, Any] = {"perplexity": _perplexity(as_trained), "bits_per_byte": None}
        if (size := counts["bytes"]) and not counts["unknown_tokens"]:
            results["bits_per_byte"] = float(as_trained.sum(dtype=float)) / math.log(2) / size
        if length := settings.stretch_length(self.config, split):
            results["by_position"] = found = self._by_position(params, parallel, split, length)
            for way in ("whole", "sliding"):
                results[f"{way}_perplexity"] = stretches.perplexity(found, way)
        named = contexts.of_evaluation(self.config)
        arrays = {name: losses[context] for name, context in named.items() if context in losses}
        for name in named:
            results[f"perplexity_{name}"] = _perplexity(arrays[name]) if name in arrays else None
        ids = self.documents[split].values.astype(np.int32)
        scored = ids[self.boundaries.is_scored(ids)]
        atomic.write_arrays(folder / f"{split}.losses.npz", tokens=scored, **arrays)
        return results | counts

    def _by_position(
        self, params: Params, parallel: Parallel, split: str, length: int
    ) -> dict[str, Any] | None:
        return stretches.by_position(
            self.boundaries.targets(self.documents[split]),
            length,
            self.config.evaluation,
            contexts.of_training(self.config),
            not contexts.obstacle(self.model.arch.position, Context(length, 0)),
            lambda memory: functools.partial(parallel(self._with_memory(memory)), params),
        )

    def _losses(
        self, params: Params, parallel: Parallel, split: str, context: Context
    ) -> np.ndarray:
        """Returns the loss of each scored token of the split, in order."""
        stream = self.documents[split].values
        room = max(len(x.values) for x in self.documents.values())
        batch = streams.evaluation_batch(stream, self.config.evaluation.rows, context.segment, room)
        losses = parallel(self._with_memory(context.memory))(params, batch)
        # The padding comes after all the text, so no real token has attended to it.
        losses = losses[:, : batch["used"][0]].reshape(-1)[: len(stream)]
        return losses[self.boundaries.is_scored(stream)]

    # Cached because compilations are found again by the function's identity.
    @functools.cached_property
    def _with_memory(self) -> Callable[[int], Callable[[Params, Batch], jax.Array]]:
        return functools.cache(lambda length: functools.partial(self._score_rows, length))

    def _score_rows(self, memory_length: int, params: Params, batch: Any) -> jax.Array:
        """One program for all segments, so that the memory never leaves the devices."""

        def score(index: jax.Array, state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
            memory, losses = state
            tokens = self.boundaries.tokens(batch["inputs"][:, index], memory)
            logits, memory = reading.read(self.model, params, tokens, memory)
            new = models.cross_entropy(logits, batch["targets"][:, index])
            return memory, losses.at[:, index].set(new)

        memory = reading.empty_memory(self.model, len(batch["inputs"]), memory_length)
        losses = jnp.full(batch["targets"].shape, jnp.nan, jnp.float32)
        return jax.lax.fori_loop(0, batch["used"].max(), score, (memory, losses))[1]


def _perplexity(losses: np.ndarray) -> float:
    return float(np.exp(losses.mean(dtype=float)))


def summary(results: dict[str, Any], config: ConfigDict) -> str:
    rows = []
    for name, context in contexts.of_evaluation(config).items():
        scores = [results[f"{prefix}perplexity_{name}"] for prefix in PREFIXES.values()]
        valid, test = ("-" if score is None else f"{score:.2f}" for score in scores)
        sizes = {field: str(size) for field, size in context._asdict().items()}
        rows.append({"perplexity": name, **sizes, "validation": valid, "test": test})
    lines = [tables.markdown(rows)]
    lines.append(
        f"As trained: validation {results['valid_perplexity']:.2f}, test "
        f"{results['perplexity']:.2f}, over {results['tokens']:,} test tokens "
        f"({results['unknown_tokens']:,} unknown) from a vocabulary of "
        f"{results['vocab_size']:,}."
    )
    if results.get("bits_per_byte") and results.get("valid_bits_per_byte"):
        valid, test = results["valid_bits_per_byte"], results["bits_per_byte"]
        lines.append(f"Bits per byte: validation {valid:.4f}, test {test:.4f}.")
    if "by_position" in results:
        lines.append(stretches.summary(results["by_position"]))
    return "\n".join([*lines, *results["notes"]])
