"""Running a model over texts at each shift, in one batch shape and with little padding."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tqdm

from relpos_jax import models, pretrained
from relpos_jax.data import batching, layouts
from relpos_jax.errors import InputError, RunError
from relpos_jax.metrics import measures
from relpos_jax.pretrained import passes, shifting
from relpos_jax.pretrained.passes import Pass
from relpos_jax.pretrained.retrofitting import settled
from relpos_jax.studies.phase_shift.readings import Framed, Framing, Text, readings
from relpos_jax.training.devices import RowParallel

# In rows this wide packing leaves few gaps, and attention is still a small part of the work.
_ROW = 128
_TOKENS_PER_DEVICE = 1024
_READINGS_PER_CALL = 256
# Masking each token in turn, or keeping all attention weights, takes memory as this squared.
_MOST_SQUARED = 2048

PerToken = Callable[[pretrained.Model, Any], dict[str, jax.Array]]
"""Maps a batch to arrays [rows, length, ...], under "ids" or "target" as their slots are."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """`log_probability` is [shifts, texts]. `tokens` counts each text's scored tokens."""

    log_probability: np.ndarray
    tokens: np.ndarray
    unknown_tokens: int

    def counts(self) -> dict[str, int]:
        return {"tokens": int(self.tokens.sum()), "unknown_tokens": self.unknown_tokens}

    def ranking(self, per_token: bool) -> np.ndarray:
        return self.log_probability / self.tokens if per_token else self.log_probability


def accuracies(right: dict[bool, np.ndarray], per_token: bool) -> list[measures.Measures]:
    """Each shift's measures, given which answers [shifts, examples] either ranking gets right."""
    return [
        {
            **measures.accuracy(chosen),
            **measures.change(chosen, right[per_token][0]),
            "accuracy_summed": float(summed.mean()),
            "accuracy_per_token": float(averaged.mean()),
        }
        for chosen, summed, averaged in zip(
            right[per_token], right[False], right[True], strict=True
        )
    ]


class Scorer:
    """A model on all devices, and the shifts to run it at."""

    def __init__(
        self, model: pretrained.Model, shifts: Sequence[int], all_tokens: bool, framing: Framing
    ) -> None:
        self._parallel = RowParallel(jax.devices())
        self.model = self._parallel.placement.replicate(settled(model))
        self.shifts, self.all_tokens, self.framing = list(shifts), all_tokens, framing

    def score(self, texts: Sequence[Text]) -> Scores:
        """Runs each distinct pass once a shift, and computes logits only where they are read."""
        framed = self.framing.frame(self.model, texts)
        self.check_room(texts, framed, squared=self.model.kind != "causal")
        wanted: dict[Pass, dict[tuple[int, int], int]] = {}
        numbers, count = [], itertools.count()
        for text in framed:
            for of, slot, token in readings(self.model, text):
                known = wanted.setdefault(of, {})
                if (slot, token) not in known:
                    known[slot, token] = next(count)
                numbers.append(known[slot, token])
        values = np.zeros((len(self.shifts), next(count)))
        for row, outputs in zip(values, self.run(_hidden, list(wanted)), strict=True):
            stream = (
                (number, token, hidden[slot])
                for of, output in outputs
                for hidden in output.values()
                for (slot, token), number in wanted[of].items()
            )
            while part := list(itertools.islice(stream, _READINGS_PER_CALL)):
                which, tokens, vectors = map(np.array, zip(*part, strict=True))
                row[which] = self._parallel(_read)(self.model, (vectors, tokens.astype(np.int32)))
        for shift, row in zip(self.shifts, values, strict=True):
            _check_finite(row, shift)
        lengths = np.array([len(text.scored) for text in framed])
        sums = np.add.reduceat(values[:, numbers], np.cumsum(lengths) - lengths, axis=1)
        unknown = self.model.tokenizer.unknown
        return Scores(sums, lengths, sum(f.ids[i] == unknown for f in framed for i in f.scored))

    def check_room(self, texts: Sequence[Text], framed: Sequence[Framed], *, squared: bool) -> None:
        """Refuses the shifts unless every token, special ones too, has a position at each."""
        text, longest = max(zip(texts, framed, strict=True), key=lambda pair: len(pair[1].ids))
        shifting.check_room(self.model.length_limit, max(self.shifts), len(longest.ids), text.place)
        if squared and len(longest.ids) > _MOST_SQUARED:
            raise InputError(
                f"{text.place}: there are {len(longest.ids):,} tokens, over the limit of "
                f"{_MOST_SQUARED:,} for this measurement. Split the text."
            )

    def run(
        self, function: PerToken, inputs: Sequence[Pass]
    ) -> Iterator[Iterator[tuple[Pass, dict[str, np.ndarray]]]]:
        """For each shift in turn, yields every pass with its tokens' outputs, in any order."""
        examples = passes.fields(inputs)
        width = max(_ROW, *(int(field.lengths.max()) for field in examples.values()))
        tokens = max(_TOKENS_PER_DEVICE, width) * len(self._parallel.placement.devices)
        (bucket,) = layouts.packed(examples, tokens, width, seed=0)

        def at(shift: int) -> Iterator[tuple[Pass, dict[str, np.ndarray]]]:
            batches = batching.once_through(examples, [bucket])
            progress = {"total": bucket.num_batches, "leave": False, "disable": None}
            for indices, batch in tqdm.tqdm(batches, f"shift {shift}", **progress):
                shifted = shifting.at_shift(batch, shift, self.all_tokens)
                parts = {}
                for name, output in self._parallel(function)(self.model, shifted).items():
                    real = output[batch[f"{name}_segment_ids"] != 0]
                    _check_finite(real, shift)
                    parts[name] = np.split(real, np.cumsum(examples[name].lengths[indices])[:-1])
                for i, index in enumerate(indices):
                    yield inputs[index], {name: part[i] for name, part in parts.items()}

        return map(at, self.shifts)


def _check_finite(outputs: np.ndarray, shift: int) -> None:
    if not np.isfinite(outputs).all():
        raise RunError(f"At shift {shift} the model gives NaN. Check its weights.")


def _hidden(model: pretrained.Model, batch: Any) -> dict[str, jax.Array]:
    tokens, target = shifting.inputs(batch)
    return {"ids" if target is None else "target": model.hidden(tokens, target)}


def _read(model: pretrained.Model, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    vectors, tokens = batch
    return -models.cross_entropy(model.head(vectors), tokens)
