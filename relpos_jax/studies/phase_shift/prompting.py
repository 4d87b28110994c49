"""Zero-shot and few-shot prompting: the answer is the candidate that scores highest."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from relpos_jax.data import downloads
from relpos_jax.errors import InputError
from relpos_jax.metrics import measures
from relpos_jax.studies.phase_shift.prompts import TASKS, Question
from relpos_jax.studies.phase_shift.scoring import Scorer, accuracies


def read(task: str, limit: int | None, shots: int, seed: int) -> list[Question]:
    """Returns the first `limit` questions, each after its own draw of solved ones."""
    files = TASKS[task]
    questions = files.read(*downloads.locate(task, [files.scored]))[:limit]
    if not shots:
        return questions
    solved = [q.candidates[q.answer] for q in files.read(*downloads.locate(task, [files.shown]))]
    if shots >= len(solved):
        raise InputError(f"--shots is {shots}; {task} has examples for {len(solved) - 1}.")
    prompted = []
    for index, (candidates, answer) in enumerate(questions):
        # By the index, so that `limit` changes no question's draw.
        order = np.random.default_rng([seed, index]).permutation(len(solved))
        # PIQA's come from the scored file, and none may give the answer away.
        others = (solved[i] for i in order if solved[i].context != candidates[answer].context)
        shown = "".join(f"{t.context}{t.scored}\n\n" for t in itertools.islice(others, shots))
        texts = [text._replace(context=shown + text.context) for text in candidates]
        prompted.append(Question(texts, answer))
    return prompted


def answer(
    scorer: Scorer, questions: Sequence[Question], labels: Sequence[str], per_token: bool
) -> dict[str, Any]:
    scores = scorer.score([text for question in questions for text in question.candidates])
    sizes = np.array([len(question.candidates) for question in questions])
    starts, gold = np.cumsum(sizes) - sizes, np.array([question.answer for question in questions])
    chosen = {
        by: np.stack([part.argmax(1) for part in np.split(scores.ranking(by), starts[1:], 1)], 1)
        for by in (False, True)
    }
    overall = accuracies({by: answers == gold for by, answers in chosen.items()}, per_token)
    rows = [
        {
            "shift": shift,
            **overall[i],
            **(measures.agreement(gold, chosen[per_token][i], labels) if labels else {}),
            **measures.perplexity(
                scores.log_probability[i, starts + gold], scores.tokens[starts + gold]
            ),
        }
        for i, shift in enumerate(scorer.shifts)
    ]
    # The best that a model can do without reading: the commonest class, or a guess.
    baseline = np.bincount(gold).max() / len(gold) if labels else np.mean(1 / sizes)
    return {**scores.counts(), "baseline_accuracy": float(baseline), "rows": rows}
