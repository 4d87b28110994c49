"""Keeps the command that began a run or a sweep working, although `retrofit` has changed since."""

import logging
from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict

from relpos_jax.config import flatten, override
from relpos_jax.runs.folder import Folder, config_of
from relpos_jax.storage import remote
from relpos_jax.training import hosts

logger = logging.getLogger(__name__)

# Each field's value before the bundled config had a window, and now.
_CHANGES = {
    "position.scheme": ("shaw+t5", "shaw+t5+window"),
    "position.window.size": (512, 128),
    "data.rows": (4, 2),
    "data.segment_length": (128, 256),
    "evaluation.contexts": ((1, 16), (1, 8, 32)),
}
# No other bundled config has these values. One is enough, as a user may have changed the other.
_MARKS = {"pretrained.fade_power": 3.0, "pretrained.new_rate_factor": 100.0}


def as_begun(config: ConfigDict, folder: Folder) -> ConfigDict:
    """Returns `config`, with the former values if `folder` holds a run that has them."""
    names = _is_retrofit(config) and hosts.on_first(_kept_names, config, folder)
    if not names:
        return config
    config = config_of(config.to_dict())
    override(config, {name: _CHANGES[name][0] for name in names})
    return config


def kept(config: ConfigDict, folders: Iterable[Folder]) -> dict[str, Any]:
    """Returns the former values that runs like those in `folders` keep, and warns of them."""
    if not _is_retrofit(config):
        return {}
    begun = (x for x in folders if x.record.exists() and x.has_weights())
    runs = [flatten(x.stored_config().to_dict()) for x in begun]
    # Today's config sets the size whatever the scheme, so no run of it has the default.
    if not any(
        run.get("position.window.size") == _CHANGES["position.window.size"][0]
        and "window" not in run["position.scheme"]
        for run in runs
    ):
        return {}
    now = flatten(config.to_dict())
    former = {
        name: before
        for name, (before, today) in _CHANGES.items()
        if now[name] == today and any(run.get(name) != today for run in runs)
    }
    logger.warning(
        "warning: training here began before the retrofit config had a window, and keeps %s. "
        "To train with the window, use another --workdir.",
        ", ".join(f"{name}={value}" for name, value in former.items()),
    )
    return former


def _is_retrofit(config: ConfigDict) -> bool:
    """Says whether `config` is today's bundled one, perhaps with changes."""
    fields = flatten(config.to_dict())
    has_window = fields.get("position.window.size") == _CHANGES["position.window.size"][1]
    return has_window and any(fields.get(name) == value for name, value in _MARKS.items())


def _kept_names(config: ConfigDict, folder: Folder) -> list[str]:
    """Returns names alone, since hosts cannot exchange the tuples among the values."""
    remote.connect(folder.path)
    return list(kept(config, [folder]))
