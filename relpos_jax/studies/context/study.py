"""From the command's flags to a measurement, with every check made before the model runs."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tqdm

from relpos_jax import pretrained
from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained.retrofitting import settled
from relpos_jax.runs import software
from relpos_jax.studies.context import methods, passkeys, texts
from relpos_jax.studies.context.reader import Job, Reader

logger = logging.getLogger(__name__)

SLIDING = "sliding"
_LEAST = {"samples": 1, "passkeys": 0, "seed": 0, "stride": 1, "train_length": 4}
Row = dict[str, Any]
Cell = tuple[Row, list[Job]]
"""The labels of one row of the results, and the passes that it is made from."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags that change a result. None stands for a default that depends on the model."""

    lengths: Sequence[int] | None = None
    methods: Sequence[str] | None = None
    train_length: int | None = None
    samples: int = 1
    stride: int | None = None
    passkeys: int = 1
    depths: Sequence[float] = (0.1, 0.5, 0.9)
    seed: int = 0
    dtype: str = "float32"
    encoding: str = "utf-8"


def measure(source: str, text: str | None, settings: Settings, scratch: Path) -> dict[str, Any]:
    """Returns the results. `scratch` keeps the finished passes, for a call that was cut short."""
    if text is None and not settings.passkeys:
        raise InputError("There is nothing to measure. Give --text, or --passkeys above 0.")
    model, settings = _resolve(source, settings)
    assert settings.lengths and settings.methods and model.train_length
    variants = {
        (method, length): methods.apply(method, model, length)
        for method, length in itertools.product(settings.methods, settings.lengths)
    }
    results = {"model": source, **software.describe(), "settings": dataclasses.asdict(settings)}
    of_losses, of_keys = [], _passkey_cells(variants, settings)
    if text is not None:
        sizes = settings.samples, max(settings.lengths)
        by_line = texts.is_read_by_line(source)
        ids = texts.read(text, settings.encoding, model.tokenizer, by_line, *sizes)
        tokenizer = model.tokenizer  # Some give their end token a second job, as the unknown one.
        has_own = tokenizer.unknown not in (tokenizer.bos, tokenizer.eos)
        unknown = int(np.sum(ids == tokenizer.unknown)) if has_own else 0
        digest = hashlib.sha256(ids.tobytes()).hexdigest()
        results["text"] = {"name": Path(text).name, "ids_sha256": digest, "unknown_tokens": unknown}
        of_losses = _loss_cells(model, variants, ids, settings)

    results["schemes"] = [
        {"method": method, "length": length, "scheme": repr(variant.arch.position)}
        for (method, length), variant in variants.items()
    ]
    reader = Reader(model, scratch)
    _run(reader, [job for _, passes in of_losses + of_keys for job in passes])
    edges = _edges(settings.lengths, model.train_length)
    return results | {
        "losses": [_losses(*cell, reader, edges, settings.samples) for cell in of_losses],
        "passkeys": [_retrieval(*cell, reader) for cell in of_keys],
    }


def _resolve(source: str, settings: Settings) -> tuple[pretrained.Model, Settings]:
    """Returns the model, and the settings with their defaults filled in."""
    for name, least in _LEAST.items():
        if getattr(settings, name) is not None:
            checks.integer(f"--{name}", getattr(settings, name), least)
    for name in ("lengths", "methods", "depths"):
        if (values := getattr(settings, name)) and len(set(values)) < len(values):
            raise InputError(f"--{name} has a value twice; give each once.")
    for length in settings.lengths or ():
        checks.integer("A length in --lengths", length, 2)
    if not all(0 <= depth <= 1 for depth in settings.depths):
        raise InputError(f"--depths is {list(settings.depths)}; give numbers from 0 to 1.")

    model = settled(pretrained.load(source, dtype=settings.dtype))
    if model.kind != "causal":
        raise InputError(f"{source} is of the kind {model.kind}; give a causal language model.")
    if not (trained := settings.train_length or model.train_length):
        raise InputError(f"{source} does not say how long its inputs were. Give --train_length.")
    lengths = sorted(settings.lengths or (trained, 2 * trained))
    if model.length_limit is not None and lengths[-1] > model.length_limit:
        raise InputError(
            f"{source} has a table of {model.length_limit:,} positions, so it cannot read "
            f"{lengths[-1]:,} tokens. Give shorter --lengths, or retrofit it."
        )
    if (stride := settings.stride or max(trained // 4, 1)) >= trained:
        raise InputError(f"--stride is {stride}; give less than the training length, {trained}.")
    return model.replace(train_length=trained), dataclasses.replace(
        settings,
        lengths=lengths,
        methods=settings.methods or methods.possible(model),
        train_length=trained,
        stride=stride,
    )


def _loss_cells(
    model: pretrained.Model,
    variants: dict[tuple[str, int], pretrained.Model],
    ids: np.ndarray,
    settings: Settings,
) -> list[Cell]:
    assert settings.stride and settings.lengths
    sliding = [job for sample in ids for job in texts.windows(model, sample, settings.stride)]
    cells: list[Cell] = [
        ({"method": SLIDING, "length": length}, sliding) for length in settings.lengths
    ]
    for (method, length), variant in variants.items():
        # A causal model's shorter input is the start of its longer one.
        longest = max(n for (_, n), other in variants.items() if other.arch == variant.arch)
        passes = [Job(variant, sample[: longest + 1], longest) for sample in ids]
        cells.append(({"method": method, "length": length}, passes))
    return cells


def _passkey_cells(
    variants: dict[tuple[str, int], pretrained.Model], settings: Settings
) -> list[Cell]:
    cells = []
    for (method, length), variant in variants.items():
        for depth in settings.depths if settings.passkeys else ():
            keys = (passkeys.draw(settings.seed, depth, i) for i in range(settings.passkeys))
            prompts = (passkeys.prompt(variant.tokenizer, length, depth, key) for key in keys)
            labels = {"method": method, "length": length, "depth": depth}
            cells.append((labels, [Job(variant, *prompt) for prompt in prompts]))
    return cells


def _run(reader: Reader, passes: list[Job]) -> None:
    distinct = {reader.path(job): job for job in passes}
    left = [job for path, job in distinct.items() if not path.exists()]
    total = sum(len(job.ids) - 1 for job in left)
    logger.info("Reading %s tokens in %d passes.", f"{total:,}", len(left))
    with tqdm.tqdm(total=total, unit="token", unit_scale=True, leave=False, disable=None) as bar:
        for done, job in enumerate(left, 1):
            reader.score(job)
            bar.update(len(job.ids) - 1)
            if bar.disable:
                logger.info("%d of %d passes", done, len(left))


def _edges(lengths: Sequence[int], trained: int) -> list[int]:
    """Where one range of positions ends and the next begins."""
    starts = (range(0, max(lengths), step) for step in (max(trained // 4, 1), trained))
    return sorted({*lengths}.union(*starts))


def _losses(labels: Row, passes: list[Job], reader: Reader, edges: list[int], samples: int) -> Row:
    length = labels["length"]
    losses = np.concatenate([reader.score(job).losses for job in passes]).astype(float)
    losses = losses.reshape(samples, -1)[:, :length]
    by_position = [
        {"start": start, "stop": stop, "loss": losses[:, start:stop].mean()}
        for start, stop in itertools.pairwise(edges)
        if stop <= length
    ]
    return labels | {"loss": losses.mean(), "by_sample": losses.mean(1), "by_position": by_position}


def _retrieval(labels: Row, passes: list[Job], reader: Reader) -> Row:
    """Greedy decoding writes the key if, and only if, each of its tokens is the likeliest."""
    scores = list(map(reader.score, passes))
    return labels | {
        "trials": len(scores),
        "found": sum(bool(x.is_top.all()) for x in scores),
        "key_loss": np.mean([x.losses.sum(dtype=float) for x in scores]),
    }
