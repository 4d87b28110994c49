"""Finding a corpus that has one file for each split."""

from collections.abc import Collection, Mapping, Sequence

from ml_collections import ConfigDict

from relpos_jax.data import downloads
from relpos_jax.data.corpora import SPLITS
from relpos_jax.errors import InputError, checks

FIELDS = {"corpus": "files", **dict.fromkeys(SPLITS, ""), "encoding": "utf-8"}
"""What the `data` section of a task that reads files begins with."""

PREFIXES = {"valid": "valid_", "test": ""}
"""How the entries of results.json begin, for each split that is scored."""


def locate(data: ConfigDict, named: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Returns each split's file; "" for one that the user has left unset.

    `named` gives the files of each data set that `data.corpus` may name besides "files". A file of
    the user's takes the place of the data set's.
    """
    checks.choice("data.corpus", data.corpus, ["files", *named])
    if data.corpus == "files":
        return {split: data[split] for split in SPLITS}
    train, *valid, test = map(str, downloads.locate(data.corpus, named[data.corpus]))
    return {
        split: data[split] or x
        for split, x in zip(SPLITS, (train, "".join(valid), test), strict=True)
    }


def refuse_files(data: ConfigDict, named: Collection[str]) -> None:
    """A run on one of the `named` data sets is trained and scored on its own splits."""
    for split in SPLITS:
        if data[split] and data.corpus in named:
            raise InputError(
                f"data.{split} is {data[split]!r}, but the corpus {data.corpus} has its own "
                "splits. Set data.corpus=files to read your files."
            )
