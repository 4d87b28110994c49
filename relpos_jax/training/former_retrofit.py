"""Keeps the command that began a run working, although the bundled `retrofit` has changed since."""

import logging

from ml_collections import ConfigDict

from relpos_jax.config import flatten, override
from relpos_jax.storage import remote
from relpos_jax.training import hosts
from relpos_jax.training.folder import Folder, config_of

logger = logging.getLogger(__name__)

# Each field's value before the config had a window, and now.
_CHANGES = {
    "position.scheme": ("shaw+t5", "shaw+t5+window"),
    "position.window.size": (512, 128),
    "data.rows": (4, 2),
    "data.segment_length": (128, 256),
    "evaluation.contexts": ((1, 16), (1, 8, 32)),
}


def as_begun(config: ConfigDict, folder: Folder) -> ConfigDict:
    """Returns `config`, with the former values if `folder` holds a run that has them."""
    if not flatten(config.to_dict()).get("pretrained.model"):
        return config
    if not (names := hosts.on_first(_former_fields, config, folder)):
        return config
    former = {name: _CHANGES[name][0] for name in names}
    logger.warning(
        "warning: this run began before the retrofit config had a window, and keeps %s. "
        "To train with the window, use another --workdir.",
        ", ".join(f"{name}={value}" for name, value in former.items()),
    )
    config = config_of(config.to_dict())
    override(config, former)
    return config


def _former_fields(config: ConfigDict, folder: Folder) -> list[str]:
    remote.connect(folder.path)
    if not folder.record.exists() or not folder.has_weights():
        return []
    then, now = (flatten(x.to_dict()) for x in (folder.stored_config(), config))
    names = [x for x, values in _CHANGES.items() if (then.get(x), now.get(x)) == values]
    # Today's config sets the size whatever the scheme, so no run of it has the default.
    is_former = "position.window.size" in names and "window" not in then["position.scheme"]
    return names if is_former else []
