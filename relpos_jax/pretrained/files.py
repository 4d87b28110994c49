"""The files of a Hugging Face model, in a folder or on the hub."""

import contextlib
import functools
import hashlib
import json
import os
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from etils import epath
from huggingface_hub import errors

from relpos_jax.errors import InputError
from relpos_jax.pretrained.families.base import Arrays
from relpos_jax.storage import paths

WEIGHTS = "model.safetensors"
OWN_WEIGHTS = "relpos.safetensors"
"""Of an architecture that transformers lacks. Under this name, none of its classes finds them."""
_INDEX = f"{WEIGHTS}.index.json"


class NotCachedError(InputError):
    """The hub cannot be reached, and the cache has neither a file nor word that there is none."""


class Files:
    """`source` is a folder if there is one of that name, and else "name" or "name@revision"."""

    def __init__(self, source: epath.PathLike) -> None:
        self.name = os.fspath(source)
        path = epath.Path(os.path.expanduser(self.name))
        self.folder = path if self.name and path.is_dir() else None
        if self.folder is None and path.is_file():
            raise InputError(f"{self.name} is a file. Give the folder that holds config.json.")

    def find(self, file: str) -> epath.Path | None:
        """Returns a local path, after downloading if need be, or None if there is no such file."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        repository, _, revision = self.name.partition("@")
        wanted: dict[str, Any] = {
            "repo_id": repository,
            "filename": file,
            "revision": revision or None,
        }
        try:
            path = huggingface_hub.hf_hub_download(**wanted)
        except errors.LocalEntryNotFoundError as error:
            # Without the hub, only the cache can tell a file that the model lacks from a lost one.
            if huggingface_hub.try_to_load_from_cache(**wanted) is huggingface_hub._CACHED_NO_EXIST:
                return None
            # A mirror's 404 does not say whether the file or the model is missing. config.json is
            # fetched first, so after it the model is known to exist.
            answer = getattr(error.__cause__, "response", None)
            if getattr(answer, "status_code", None) == 404 and file != "config.json":
                return None
            raise NotCachedError(self._failure(file, error)) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Each version's HTTP and Xet clients raise their own kinds.
            raise InputError(self._failure(file, error)) from None
        return epath.Path(path)

    def _failure(self, file: str, error: BaseException) -> str:
        error = error.__cause__ or error
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        return (
            f"{self.name!r} is not a folder, and fetching its {file} from the Hugging Face hub "
            "failed. Check the name, the network and the disk, and try again, or give a folder. "
            f"The cause: {cause}"
        )

    def json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}. Copy it again.") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} does not hold a JSON object. Copy it again.")
        return values

    def optional(self, file: str) -> epath.Path | None:
        """For a small file that few models have. It counts as absent if nobody can be asked."""
        try:
            return self.find(file)
        except NotCachedError:
            return None

    def refuse_adapter(self) -> None:
        """Merging is no answer, since some tools store merged weights beside their adapter."""
        names = ["adapter_config.json", *self._matching("adapter_model.*")]
        for name in filter(self.optional, names):
            raise InputError(
                f"{self.name} holds an adapter ({name}), such as LoRA's, which is not applied. "
                "Merge it with peft's merge_and_unload and save that in a new folder. Or, if the "
                "weights beside it are the ones you want, give a folder without the adapter."
            )

    def _matching(self, pattern: str) -> list[str]:
        return sorted(path.name for path in self.folder.glob(pattern)) if self.folder else []

    def weight_files(self) -> list[epath.Path]:
        """Returns the local paths of model.safetensors, or of its shards in order."""
        if path := self.find(WEIGHTS):
            shards = self._matching("model-*-of-*.safetensors")
            if self.optional(_INDEX):
                # An index whose shards have been deleted does no harm.
                listed = [x for x in self._shards() if x != WEIGHTS]
                shards += [x for x in listed if self.folder is None or self.optional(x)]
            if shards:
                raise InputError(
                    f"{self.name} has both {WEIGHTS} and shards, such as {shards[0]}, so one of "
                    "them may be left from an earlier save. Give a folder with only the right one."
                )
            return [path]
        if path := self.optional(OWN_WEIGHTS):
            return [path]
        found = []
        for shard in self._shards():
            if (path := self.find(shard)) is None:
                raise InputError(
                    f"{self.name} lacks {shard}, which its index lists. Copy it again."
                )
            found.append(path)
        return found

    def _shards(self) -> list[str]:
        index = self.json(_INDEX)
        if index is None:
            raise InputError(
                f"{self.name} has no {WEIGHTS}. Other formats are pickles, which can run code, "
                "and are not read: convert them with save_pretrained of transformers, or give "
                "name@revision for a revision that has it."
            )
        shards = index.get("weight_map")
        if not isinstance(shards, dict):
            raise InputError(f"The index of {self.name} has no weight_map. Copy it again.")
        return sorted(set(map(str, shards.values())))

    def weights(self) -> Arrays:
        """Returns every stored array by name, from one file or from shards."""
        arrays: Arrays = {}
        for path in self.weight_files():
            with _opened(path) as file:
                arrays |= {x: functools.partial(_array, path, x) for x in file.keys()}  # noqa: SIM118
        return arrays


def weights_sha256(name: epath.PathLike) -> str:
    """Returns the SHA-256 of the weights that `load(name)` reads, from a folder or the hub alike.

    It is the hash of model.safetensors, or for shards, the hash of their hashes.
    """
    hashes = [_sha256(path) for path in Files(name).weight_files()]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def _sha256(path: epath.Path) -> str:
    # The hub's cache links each large file to a blob that is named by its hash.
    blob = pathlib.Path(os.path.realpath(path))
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


def _array(path: epath.Path, name: str) -> np.ndarray:
    # What has been read of an open file stays in memory, so it is closed after each array.
    with _opened(path) as file:
        return file.get_tensor(name)


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[Any]:
    if paths.is_remote(path):
        raise InputError(f"{path} is not on a local disk. Copy its folder to one, or mount it.")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Copy it again; in a Git clone, "
            "run `git lfs pull`."
        ) from None
