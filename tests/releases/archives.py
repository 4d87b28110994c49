"""The folders that each release stored."""

import tarfile
from pathlib import Path

RELEASES = sorted(x.name.removesuffix(".tar.xz") for x in Path(__file__).parent.glob("*.tar.xz"))


def unpack(release, folder="."):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(folder)
