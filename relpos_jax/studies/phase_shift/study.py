"""From the command's flags to a measurement, with every check made before the model runs."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from relpos_jax import pretrained
from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained import shifting
from relpos_jax.runs import software
from relpos_jax.storage import versioned
from relpos_jax.studies.phase_shift import acceptability, globality, matrix, prompting, prompts
from relpos_jax.studies.phase_shift.readings import Framing, Text
from relpos_jax.studies.phase_shift.report import Results
from relpos_jax.studies.phase_shift.scoring import Scorer

logger = logging.getLogger(__name__)

_SHIFTS = (0, 100, 200, 300)
_SCORING = ("limit", "all_tokens", "prefix", "score_end")
_FILE = ("data", "encoding")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags that change a result, with their defaults."""

    limit: int | None = None
    all_tokens: bool = False
    prefix: str = "start"
    score_end: bool = False
    per_token: bool = False
    shots: int = 0
    seed: int = 0
    data: str | None = None
    encoding: str = "utf-8"


_TAKES = {
    "blimp": (*_SCORING, *_FILE, "per_token"),
    "perplexity": (*_SCORING, *_FILE),
    "globality": ("limit", "all_tokens", "prefix", *_FILE),
    "matrix": (),
    **dict.fromkeys(prompts.TASKS, (*_SCORING, "per_token", "shots", "seed")),
}


def measure(
    task: str, model: str, shifts: Sequence[int] | None, settings: Settings, compare: Sequence[Path]
) -> tuple[Results, dict[str, Results]]:
    """Returns the results, and those of the files to compare them with, by name."""
    _check(task, settings, compare)
    if shifts is not None:
        shifting.check_shifts("--shifts", shifts)
    head = {"task": task, "model": model, **software.describe()}
    if task == "matrix":
        return {**head, **matrix.gather(model, shifts)}, {}

    examples, texts, score = _read(task, settings)
    digest = hashlib.sha256(repr([(t.context, t.scored) for t in texts]).encode()).hexdigest()
    others = {path.stem: _comparable(path, task, digest) for path in compare}
    framing = Framing(settings.prefix, settings.score_end)
    scorer = Scorer(pretrained.load(model), shifts or _SHIFTS, settings.all_tokens, framing)
    results = {
        **head,
        "kind": scorer.model.kind,
        "settings": {name: getattr(settings, name) for name in _TAKES[task]},
        "examples": len(examples),
        "texts_sha256": digest,
        **score(scorer, examples),
    }
    if unknown := results.get("unknown_tokens"):
        logger.warning("%d of %d tokens are unknown to the model.", unknown, results["tokens"])
    return results, others


def _check(task: str, settings: Settings, compare: Sequence[Path]) -> None:
    for field in dataclasses.fields(settings):
        if field.name not in _TAKES[task] and getattr(settings, field.name) != field.default:
            raise InputError(f"--task {task} has no use for --{field.name}. Leave it out.")
    if compare and task in ("globality", "matrix"):
        raise InputError(f"--task {task} has no use for --compare. Leave it out.")
    if settings.limit is not None:
        checks.integer("--limit", settings.limit, 1)
    checks.integer("--shots", settings.shots, 0)
    checks.integer("--seed", settings.seed, 0)


def _read(task: str, settings: Settings) -> tuple[list[Any], list[Text], Callable[..., Results]]:
    """Returns the examples, all their texts, and the function that scores the examples."""
    if task in prompts.TASKS:
        questions = prompting.read(task, settings.limit, settings.shots, settings.seed)
        labels = prompts.TASKS[task].labels
        answer = functools.partial(prompting.answer, labels=labels, per_token=settings.per_token)
        return questions, [text for question in questions for text in question.candidates], answer
    file = settings.data, settings.encoding, settings.limit
    if task == "blimp":
        pairs = acceptability.read_pairs(*file)
        judge = functools.partial(acceptability.judge, per_token=settings.per_token)
        return pairs, [text for pair in pairs for text in (pair.good, pair.bad)], judge
    texts = acceptability.read_sentences(*file)
    return texts, texts, globality.measure if task == "globality" else acceptability.perplexities


def _comparable(path: Path, task: str, digest: str) -> Results:
    other = versioned.read(path, remedy="Give --compare the --output of an earlier call.")
    if (other.get("task"), other.get("texts_sha256")) != (task, digest):
        raise InputError(
            f"{path} was not measured on the same texts. Use its --task, --data, --limit, --shots "
            "and --seed."
        )
    return other
