"""Real TFDS files of WMT14's layout, which TFDS's own builder makes from a few pairs."""

import functools
import gzip

import jax
import pytest

from relpos_jax.data import wmt
from relpos_jax.errors import checks


def unpack(folder, language, train, valid, test):
    """Lays out pairs of English and `language` as in WMT's archives."""
    pair = f"{language}-en"
    corpora = ["training/europarl-v7", "commoncrawl", "training/news-commentary-v9"]
    stems = [f"{corpus}.{pair}" for corpus in corpora]
    stems += [f"un/undoc.2000.{pair}", "giga-fren.release2.fixed"] if language == "fr" else []
    for column, side, role in [(0, "en", "ref"), (1, language, "src")]:
        files = {f"{stem}.{side}": train[i :: len(stems)] for i, stem in enumerate(stems)}
        files[f"dev/newstest2013.{side}"] = valid
        files[f"dev/newstest2014-{language}en-{role}.{side}.sgm"] = [
            [f'<seg id="{number}">{line}</seg>' for line in pair]
            for number, pair in enumerate(test, 1)
        ]
        for name, pairs in files.items():
            content = "".join(f"{pair[column]}\n" for pair in pairs).encode()
            if name.startswith("giga"):
                name, content = f"{name}.gz", gzip.compress(content)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def build(root, language, *splits):
    """Runs `wmt.prepare` with a local folder in place of the downloads, which need TensorFlow."""
    tfds = pytest.importorskip("tensorflow_datasets", reason="needs the extra wmt")
    unpack(root / "unpacked", language, *splits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
        patch.setattr(checks, "installed", lambda *args: None)
        patch.setattr(
            tfds.download.DownloadManager,
            "download_and_extract",
            lambda self, urls: jax.tree.map(lambda url: root / "unpacked", urls),
        )
        three_shards = functools.partial(tfds.download.DownloadConfig, num_shards=3)
        patch.setattr(tfds.download, "DownloadConfig", three_shards)
        wmt.prepare(language, root)
