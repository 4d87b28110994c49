"""The `data` section of a dependency config."""

from typing import Any

from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import graphs, schemes
from relpos_jax.data import splits
from relpos_jax.errors import InputError, checks

NAMED = {"ud_ewt": [f"en_ewt-ud-{split}.conllu" for split in ("train", "dev", "test")]}

SECTIONS: dict[str, dict[str, Any]] = {
    "data": {
        **splits.FIELDS,
        "min_count": 2,
        "tree_clip": 2,
        "batch_tokens": 4096,
        "buckets": 4,
    }
}


def defaults() -> ConfigDict:
    """Returns `relpos_jax.config.defaults()` with the section that this task adds.

    Fields:
        data.corpus: `files` for your own, or `ud_ewt`.
        data.train, data.valid, data.test: CoNLL-U files.
        data.encoding: Of the files that have no byte-order mark.
        data.min_count: Words that occur less often in training are unknown.
        data.tree_clip: The `clip` of `graphs.from_tree`. `position.graph.num_labels` must be at
            least (clip + 1)² + 1.
        data.batch_tokens: Padded words in a step, over all devices.
        data.buckets: The most batch shapes. Each costs a compilation.
    """
    return configs.for_task("dependency", SECTIONS)


def check(config: ConfigDict, scheme: schemes.Scheme) -> None:
    """Raises `InputError` for a setting that no treebank could be used with."""
    splits.refuse_files(config.data, NAMED)
    for name in ("min_count", "tree_clip", "batch_tokens", "buckets"):
        checks.integer(f"data.{name}", config.data[name], 1)
    needed = graphs.from_tree([-1], config.data.tree_clip).num_labels
    for part in scheme.parts:
        if isinstance(part, schemes.Graph) and part.num_labels < needed:
            raise InputError(
                f"position.graph.num_labels is {part.num_labels}, but data.tree_clip="
                f"{config.data.tree_clip} makes {needed} labels. Set it to {needed}."
            )
