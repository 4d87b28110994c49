"""Lines of text through beam search, in a few fixed shapes."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import numpy as np
import tqdm
from ml_collections import ConfigDict

from relpos_jax import models
from relpos_jax.data import batching, layouts
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.vocabulary import BOS, EOS, PAD, UNKNOWN, Vocabulary
from relpos_jax.errors import DivergenceError, InputError
from relpos_jax.tasks.base import Parallel, Params

logger = logging.getLogger(__name__)

# Each width costs a compilation, so they are far apart.
_WIDTH_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class Limits:
    """How long, in pieces with the end mark, a sentence and its translation may be."""

    decode: ConfigDict
    position_limit: int | None

    @property
    def longest(self) -> int:
        return min(self.decode.max_length, self.position_limit or self.decode.max_length)

    def of_output(self, source_lengths: np.ndarray | int) -> np.ndarray:
        scaled = np.floor(self.decode.length_ratio * np.asarray(source_lengths, float))
        return np.minimum(scaled + self.decode.length_extra, self.longest).astype(np.int32)

    def check(self, sentences: Ragged, name: str, lines: Sequence[int]) -> None:
        """Refuses a sentence that could only be evaluated by cutting it."""
        for index in np.flatnonzero(sentences.lengths > self.longest)[:1]:
            is_position = self.longest == self.position_limit
            setting = "the position scheme's max_length" if is_position else "decode.max_length"
            raise InputError(
                f"{name}, line {lines[index]}: its {sentences.lengths[index]} pieces are "
                f"over the limit of {self.longest}. Split it into sentences, or raise {setting}."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Translator:
    """Translates each line in a shape that its own length decides.

    So not even rounding lets a translation depend on the other lines.
    """

    model: models.EncoderDecoder
    vocabulary: Vocabulary
    limits: Limits

    def __call__(
        self, params: Params, parallel: Parallel, lines: Sequence[str], name: str, first: int = 1
    ) -> tuple[list[str], int]:
        """Returns one translation a line, and how many of them hit their limit."""
        sources = self.vocabulary.encode(lines)
        self.limits.check(sources, name, range(first, first + len(lines)))
        self._warn_of_unknown(sources, name, first)
        translations, unfinished = [""] * len(lines), []
        search, buckets = parallel(self._search), self._buckets(sources)
        for indices, batch in tqdm.tqdm(
            batching.once_through({"source": sources}, buckets),
            desc="translating",
            total=sum(bucket.num_batches for bucket in buckets),
            leave=False,
            disable=None,
        ):
            limits = self.limits.of_output(batch["source_segment_ids"].sum(1))
            outputs, scores = search(params, {**batch, "limits": limits})
            for row, index in enumerate(indices):
                if np.isnan(scores[row]):
                    raise DivergenceError(
                        f"{name}, line {index + first}: the model gives NaN, so there is no "
                        "translation. Check its weights, and its scheme at this length."
                    )
                ids = outputs[row, : limits[row]]
                translations[index] = self.vocabulary.decode(ids)
                if EOS not in ids:
                    unfinished.append(index + first)
        if unfinished:
            logger.warning(
                "%s: %d of %d translations hit the length limit, the first on line %d. "
                "decode.length_ratio and decode.length_extra set it.",
                *(name, len(unfinished), len(lines), min(unfinished)),
            )
        return translations, len(unfinished)

    def _search(self, params: Params, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return models.beam_search(
            self.model,
            {"params": params},
            models.Tokens(batch["source"], batch["source_segment_ids"]),
            bos=BOS,
            eos=EOS,
            beam_size=self.limits.decode.beam_size,
            alpha=self.limits.decode.alpha,
            max_length=int(self.limits.of_output(batch["source"].shape[1])),
            limits=batch["limits"],
            banned=(PAD, UNKNOWN, BOS),
        )

    def _warn_of_unknown(self, sources: Ragged, name: str, first: int) -> None:
        lost = [i for i in range(len(sources)) if self.vocabulary.is_unknown(sources[i])]
        if lost:
            logger.warning(
                "warning: %s, line %d: the vocabulary has none of its pieces, so its translation "
                "means nothing. Such lines: %d. Is it in the model's source language?",
                *(name, first + lost[0], len(lost)),
            )

    def _buckets(self, sources: Ragged) -> list[layouts.Bucket]:
        # Rows of like length end together, which lets the search stop early.
        order = np.argsort(sources.lengths, kind="stable")
        lengths = sources.lengths[order]
        buckets = []
        done, width = 1, self.limits.decode.width  # A blank line is one piece, and stays blank.
        while done < self.limits.longest:
            width = min(width, self.limits.longest)
            rows = int(layouts.rows_within(self.limits.decode.batch_tokens, width))
            members = Ragged.of(order[(done < lengths) & (lengths <= width), None].tolist())
            buckets.append(layouts.Bucket(layouts.Shape(rows, {"source": width}), members))
            done, width = width, width * _WIDTH_GROWTH
        return buckets
