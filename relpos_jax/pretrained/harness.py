"""A language model as lm-evaluation-harness wants it. This needs the extra `harness`."""

import collections
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import tqdm
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from relpos_jax.errors import InputError, RunError, checks
from relpos_jax.pretrained import generation, passes
from relpos_jax.pretrained.generation import Ids
from relpos_jax.pretrained.model import Model
from relpos_jax.pretrained.passes import LOGITS_AT_ONCE

logger = logging.getLogger(__name__)


class HarnessModel(TemplateLM):
    """Give it to `lm_eval.simple_evaluate` as the `model`.

    `max_length` is the most tokens that the model reads at once; by default, as many as in
    training. As in the harness's own adapters, a longer context loses its beginning. `caveats`
    then says so. A batch has up to `batch_tokens` tokens.
    """

    def __init__(
        self, model: Model, max_length: int | None = None, batch_tokens: int = 4096
    ) -> None:
        super().__init__()
        if model.kind != "causal":
            raise InputError(f"This model's kind is {model.kind}; give the harness a causal one.")
        if max_length is None:
            known = filter(None, [model.train_length, model.length_limit])
            max_length = min(known, default=2048)  # The harness's own default.
        checks.integer("max_length", max_length, 1)
        checks.integer("batch_tokens", batch_tokens, 1)
        model.arch.position.check_length(max_length)
        self.model, self.max_length, self._batch_tokens = model, max_length, batch_tokens
        self.caveats: list[str] = []
        self._key = jax.random.key(0)

    @property
    def eot_token_id(self) -> int | None:
        return self.model.tokenizer.eos

    @property
    def prefix_token_id(self) -> int:
        return generation.start(self.model.tokenizer)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Ids:
        (ids,) = self.model.tokenizer.encode([string])
        return ids if add_special_tokens is False else generation.opened(self.model.tokenizer, ids)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        def windows(text: str) -> list[Any]:
            sizes = self.prefix_token_id, self.max_length, 1
            pairs = utils.get_rolling_token_windows(self.tok_encode(text), *sizes)
            return [(None, *utils.make_disjoint_window(pair)) for pair in pairs]

        texts = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([x for text in texts for x in text]))
        return [sum(score for score, _ in itertools.islice(scores, len(text))) for text in texts]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        answers: list[str] = []
        for given, alike in itertools.groupby(requests, lambda request: request.args[1]):
            options = dict(normalize_gen_kwargs(given))
            until, length = options.pop("until"), options.pop("max_gen_toks")
            if length >= self.max_length:
                raise InputError(
                    f"A task generates {length} tokens, but max_length is {self.max_length}, which "
                    "leaves no room for its prompt. Raise max_length."
                )
            prompts = self._cut(
                [self.tok_encode(x.args[0]) for x in alike], self.max_length - length
            )
            written = generation.continuations(
                self.model,
                [prompt or [self.prefix_token_id] for prompt in prompts],
                max_length=length,
                batch_size=max(1, self._batch_tokens // (max(map(len, prompts)) + length)),
                **self._sampling(options),
            )
            texts = map(self.model.tokenizer.decode, written)
            answers += [postprocess_generated_text(text, until, None) for text in texts]
        return answers

    def _sampling(self, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            known = ("do_sample", "temperature", "top_k", "top_p")
            checks.choice("A task's option of generation", name, known)
        if not options.pop("do_sample"):
            return {}
        self._key, key = jax.random.split(self._key)
        return options | {"key": key}

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        for texts, _context, scored in requests:
            if not 0 < len(scored) <= self.max_length:
                raise InputError(
                    f"The answer {texts[1]!r} has {len(scored)} tokens of its own, but only 1 to "
                    f"max_length={self.max_length} can be scored."
                )
        unknown = sum(scored.count(self.model.tokenizer.unknown) for *_, scored in requests)
        self._note(unknown, "scored tokens are unknown to the vocabulary, which flatters them")
        whole = [(context or [self.prefix_token_id]) + scored for _, context, scored in requests]
        whole = self._cut(whole, self.max_length + 1)
        by_width = collections.defaultdict(list)
        for i, ids in enumerate(whole):
            by_width[generation.width(len(ids) - 1, self.max_length)].append(i)
        scores: dict[int, tuple[float, bool]] = {}
        with tqdm.tqdm(total=len(whole), desc="scoring", leave=False, disable=None) as bar:
            for width, alike in by_width.items():
                size = min(len(alike), max(1, self._batch_tokens // width))
                for rows in (alike[at : at + size] for at in range(0, len(alike), size)):
                    batch = [(whole[i], len(requests[i][2])) for i in rows]
                    scores.update(zip(rows, self._score(batch, size, width), strict=True))
                    bar.update(len(rows))
        return [scores[i] for i in range(len(whole))]

    def _score(
        self, batch: Sequence[tuple[Ids, int]], size: int, width: int
    ) -> Iterable[tuple[float, bool]]:
        """Takes each row's ids, and how many of the last are scored."""
        ids, is_scored = np.zeros((size, width + 1), np.int32), np.zeros((size, width + 1), bool)
        for row, (own, count) in enumerate(batch):
            ids[row, : len(own)], is_scored[row, len(own) - count : len(own)] = own, True
        # The padding comes last, so no real token attends to it.
        hidden = np.asarray(passes.hidden(self.model, ids[:, :-1]))[is_scored[:, 1:]]
        labels, count = ids[is_scored], is_scored.sum()
        parts = np.resize(np.arange(count), (-(-count // LOGITS_AT_ONCE), LOGITS_AT_ONCE))
        predicted = [passes.predict(self.model, hidden[x], labels[x]) for x in parts]
        losses, is_top = np.hstack(predicted)
        if not np.isfinite(losses).all():
            raise RunError("The model gives NaN on a task's text. Check its weights.")
        starts = np.cumsum([0, *(count for _, count in batch)])
        spans = itertools.starmap(slice, itertools.pairwise(starts))
        return [(-float(losses[x].sum(dtype=float)), bool(is_top[x].all())) for x in spans]

    def _cut(self, inputs: Sequence[Ids], room: int) -> list[Ids]:
        remark = f"of {len(inputs):,} inputs lost their beginning to max_length={self.max_length}"
        self._note(sum(len(ids) > room for ids in inputs), remark)
        return [ids[-room:] for ids in inputs]

    def _note(self, count: int, remark: str) -> None:
        if count:
            self.caveats.append(f"{count:,} {remark}.")
            logger.warning("warning: %s", self.caveats[-1])
