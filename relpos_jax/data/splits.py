"""Finding a corpus that has one file for each split."""

from collections.abc import Collection, Mapping, Sequence

from ml_collections import ConfigDict

from relpos_jax.data import downloads
from relpos_jax.data.corpora import SPLITS
from relpos_jax.errors import InputError, checks

FIELDS = {"corpus": "files", **dict.fromkeys(SPLITS, ""), "encoding": "utf-8"}
"""What the `data` section of a task that reads files begins with."""


def locate(
    data: ConfigDict, named: Mapping[str, Sequence[str]], *, scoring: bool = False
) -> list[str]:
    """Returns the training, validation and test files; "" for one that the user has left unset.

    `named` gives the three files of each data set that `data.corpus` may name besides "files".
    In `scoring`, a file of the user's takes the place of the data set's.
    """
    check(data, ["files", *named], scoring=scoring)
    if data.corpus == "files":
        return [data[split] for split in SPLITS]
    train, *valid, test = map(str, downloads.locate(data.corpus, named[data.corpus]))
    return [data.train or train, data.valid or "".join(valid), data.test or test]


def check(data: ConfigDict, corpora: Collection[str], *, scoring: bool = False) -> None:
    """Refuses an unknown `data.corpus`, and files that a named one would ignore."""
    checks.choice("data.corpus", data.corpus, corpora)
    for split in SPLITS:
        if data[split] and data.corpus != "files" and not scoring:
            raise InputError(
                f"data.{split} is {data[split]!r}, but the corpus {data.corpus} has its own "
                "splits. Set data.corpus=files to read your files."
            )
