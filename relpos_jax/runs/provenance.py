"""What a run was made from: a fingerprint of each split, and of code from outside the package."""

import logging
from collections.abc import Iterable
from typing import Any

from etils import epath

from relpos_jax.data import record as data_record
from relpos_jax.data.record import Fingerprint
from relpos_jax.errors import InputError
from relpos_jax.runs import own_code
from relpos_jax.schemes.table import all_parts
from relpos_jax.tasks.base import Task

logger = logging.getLogger(__name__)

KEY = "made_from"
"""The entry of config.json and of results.json."""

MadeFrom = dict[str, Fingerprint]
"""By part: "train", "valid", "test", "init_from", "task", or "scheme NAME"."""

FIXED = ("train", "valid", "init_from")
"""The parts that shape or choose the weights, and so may not change within a run."""

_PARTS = {
    "train": "training data",
    "valid": "validation data",
    "test": "test data",
    "init_from": "starting weights",
}


def of(task: Task) -> MadeFrom:
    """Returns what a prepared task has read, and the user's code that it runs."""
    parts = all_parts(task.config.position.to_dict())
    kinds = {"task": type(task), **{f"scheme {part.name}": type(part) for part in parts}}
    code = {name: found for name, kind in kinds.items() if (found := own_code.of(kind))}
    return {**task.fingerprints(), **code}


def stored(folder: epath.Path, record: dict[str, Any]) -> MadeFrom:
    """Returns what a run has recorded. Of release 1's runs, that is the training data alone."""
    if KEY in record or not (folder / data_record.FILE).exists():
        return record.get(KEY, {})
    data = record.get("data", {})
    file = data.get("train") or data.get("corpus") or data.get("problem")
    return {"train": {"file": file, "sha256": data_record.train_sha256(folder)}}


def differing(old: MadeFrom, new: MadeFrom) -> list[str]:
    """Returns the parts that both have, but with other contents."""
    return [part for part in new if part in old and old[part]["sha256"] != new[part]["sha256"]]


def carried_on(old: MadeFrom, new: MadeFrom, folder: epath.Path) -> MadeFrom:
    """Returns the record of a run that resumes. Code may be mended, but the record then says so."""
    changed = differing(old, new)
    if refused := [part for part in changed if part in FIXED]:
        raise InputError(
            f"Since the run in {folder} began, {describe(refused, new)} has changed. Restore it, "
            "or use another --workdir. There, train.init_from can start from this run's model."
        )
    merged = {part: {**old.get(part, {}), **new.get(part, {})} for part in old | new}
    for part in changed:
        logger.warning("warning: since this run began, %s has changed.", describe([part], new))
        if part != "test":
            merged[part]["earlier"] = [*old[part].get("earlier", []), old[part]["sha256"]]
    return merged


def mixed(made_from: MadeFrom) -> list[str]:
    """Returns the parts of which one run has used several versions."""
    return [part for part, found in made_from.items() if found.get("earlier")]


def may_have_seen_the_test(made_from: MadeFrom) -> bool:
    """Test examples that are held out of other data than the first run's may be among its own."""
    if not made_from.keys() >= {"init_from", "train", "test"}:
        return False
    train, test = made_from["train"], made_from["test"]
    is_other = made_from["init_from"].get("train_sha256") != train["sha256"]
    return is_other and test["file"] == train["file"]


def title(part: str) -> str:
    return _PARTS.get(part, f"code of the {part}")


def describe(parts: Iterable[str], made_from: MadeFrom) -> str:
    return " and ".join(f"the {title(part)} ({made_from[part]['file']})" for part in parts)
