"""Greedy decoding of whole splits, in a few shapes."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from ml_collections import ConfigDict

from relpos_jax import models
from relpos_jax.data import layouts
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.words import UNKNOWN, Words
from relpos_jax.errors import DivergenceError
from relpos_jax.tasks.algorithmic import examples, problems
from relpos_jax.tasks.algorithmic.outputs import Output
from relpos_jax.tasks.algorithmic.preparation import END, SEPARATOR, Prepared, Split
from relpos_jax.tasks.base import Parallel, Params


class Greedy:
    """Decodes some splits in one shape. Refuses at once a model whose positions are too few."""

    def __init__(
        self, model: models.Decoder, words: Words, splits: dict[str, Split], config: ConfigDict
    ) -> None:
        self._model, self._words, self._splits = model, words, splits
        fields = list(map(self._fields, splits.values()))
        widths = {x: max(int(of_split[x].lengths.max()) for of_split in fields) for x in fields[0]}
        rows = min(config.evaluation.rows, max(len(split.lines) for split in splits.values()))
        self._shape = layouts.Shape(rows, widths)
        longest = max(int(_after_prompts(x, x.ids).lengths.max()) for x in splits.values())
        # An answer that runs on is wrong, but a scratchpad that does may still end rightly.
        self._limit = longest + longest // 4 * bool(config.data.scratchpad)
        model.arch.position.check_length(self._positions_needed())

    def __call__(self, params: Params, parallel: Parallel) -> Iterator[tuple[str, Output]]:
        """Yields each output with its split's name, from the shortest length up."""
        rows = self._shape.rows
        for name, split in self._splits.items():
            fields, targets = self._fields(split), _after_prompts(split, split.ids)
            order = np.argsort(split.lengths, kind="stable")  # A batch of like lengths stops early.
            for start in tqdm.trange(0, len(order), rows, desc=name, leave=False, disable=None):
                members = order[start : start + rows]
                batch = self._shape.fill(fields, members[:, None])
                for i, ids in zip(members, parallel(self._generate)(params, batch), strict=False):
                    prompt, mark, target = split.lines[i].partition(examples.SEPARATOR)
                    target, output = target.strip(), self._spell(self._kept(ids, targets[i]))
                    correct = examples.is_correct(output, target)
                    yield name, Output(split.lengths[i], correct, prompt + mark, target, output)

    def _fields(self, split: Split) -> dict[str, Ragged]:
        """What `_generate` is given."""
        return {"ids": _prompts(split, split.ids)}

    def _positions_needed(self) -> int:
        return self._shape.widths["ids"] + self._limit - 1

    def _generate(self, params: Params, batch: Any) -> jax.Array:
        """Returns the tokens that follow each prompt, with -1 where the logits are NaN."""
        prompt = models.Tokens(batch["ids"], batch["ids_segment_ids"])
        variables = {"params": params}
        return models.generate(self._model, variables, prompt, max_length=self._limit, eos=END)

    def _kept(self, written: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The start of a row of `_generate` that counts as the model's output."""
        return written

    def _spell(self, written: np.ndarray) -> str:
        ids = written.tolist()
        ids = ids[: ids.index(END) + 1] if END in ids else ids
        if min(ids) < 0:
            raise DivergenceError(
                "The model's logits are NaN on a test example, so it cannot be scored."
            )
        words = self._words.words
        # data.vocab_size may have added classes that stand for no token.
        return " ".join(words[index if index < len(words) else UNKNOWN] for index in ids)


class AtGivenPositions(Greedy):
    """The k-th token that the model writes gets the position of the answer's k-th, right or not."""

    def _fields(self, split: Split) -> dict[str, Ragged]:
        assert split.positions is not None
        return super()._fields(split) | {
            "positions": _prompts(split, split.positions),
            "later_positions": _after_prompts(split, split.positions),
        }

    def _positions_needed(self) -> int:
        return max(split.positions_needed for split in self._splits.values())

    def _generate(self, params: Params, batch: Any) -> jax.Array:
        def step(tokens: models.Tokens, past: Any) -> Any:
            return self._model.apply({"params": params}, tokens, past, method="step")

        def write(state: Any, positions: jax.Array) -> Any:
            ids, past = state
            logits, past = step(models.Tokens(ids, jnp.ones_like(ids), positions[:, None]), past)
            return (_likeliest(logits), past), _likeliest(logits)[:, 0]

        (rows, width), segment_ids = batch["ids"].shape, batch["ids_segment_ids"]
        empty = self._model.start(rows, width + self._limit - 1)
        logits, past = step(models.Tokens(batch["ids"], segment_ids, batch["positions"]), empty)
        first = jnp.take_along_axis(_likeliest(logits), _separators(batch["ids"]), axis=1)
        _, later = jax.lax.scan(write, (first, past), batch["later_positions"][:, :-1].T)
        return jnp.hstack([first, later.T])

    def _kept(self, written: np.ndarray, target: np.ndarray) -> np.ndarray:
        return written[: len(target)]  # An answer that runs on is wrong, and has no positions.


class UntilFirstError(Greedy):
    """Greedy decoding as far as its first wrong token, in one pass over the prompt and the target.

    Until it errs, greedy decoding reads what the target has. So its next token is the likeliest one
    after that much of the target. This needs neither a cache nor a step for each token.
    """

    def _fields(self, split: Split) -> dict[str, Ragged]:
        return split.fields

    def _positions_needed(self) -> int:
        return max(split.positions_needed for split in self._splits.values())

    def _generate(self, params: Params, batch: Any) -> jax.Array:
        read = {name: x[:, :-1] for name, x in batch.items()}
        tokens = models.Tokens(read["ids"], read["ids_segment_ids"], read.get("positions"))
        logits: Any = self._model.apply({"params": params}, tokens)
        slots = _separators(read["ids"]) + jnp.arange(self._limit)
        # Slots beyond a row's end come after its target's, so `_kept` drops them.
        return jnp.take_along_axis(_likeliest(logits), slots, axis=1, fill_value=-1)

    def _kept(self, written: np.ndarray, target: np.ndarray) -> np.ndarray:
        wrong = np.flatnonzero(written[: len(target)] != target)
        return written[: wrong[0] + 1 if len(wrong) else len(target)]


def decoders(model: models.Decoder, data: Prepared, config: ConfigDict) -> list[Greedy]:
    """Chosen lengths lie far apart, so each gets a shape of its own. The others share one."""
    shared = {name: split for name, split in data.splits.items() if name != "train"}
    longer = [{x: shared.pop(x)} for x in [problems.VALID_UNSEEN] if x in shared]
    chosen = config.data.test_lengths
    apart = {x: shared.pop(x) for x in list(shared) if chosen and x not in problems.AT_SEEN_LENGTHS}
    groups = [shared, *({name: x.at(length) for name, x in apart.items()} for length in chosen)]
    kind = AtGivenPositions if data.has_positions else Greedy
    if config.evaluation.stop_at_error:
        kind = UntilFirstError
    return [kind(model, data.words, splits, config) for splits in groups + longer]


def _likeliest(logits: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(logits).any(-1), -1, logits.argmax(-1)).astype(jnp.int32)


def _separators(ids: jax.Array) -> jax.Array:
    """The slot of each row's separator, as a column."""
    return jnp.argmax(ids == SEPARATOR, axis=1, keepdims=True)


def _prompts(split: Split, field: Ragged) -> Ragged:
    """Each sequence's ids or positions, up to and including those of its one separator."""
    ends = np.flatnonzero(split.ids.values == SEPARATOR) + 1
    return Ragged(field.values, field.starts, ends - split.ids.starts)


def _after_prompts(split: Split, field: Ragged) -> Ragged:
    skipped = _prompts(split, field).lengths
    return Ragged(field.values, field.starts + skipped, field.lengths - skipped)
