"""WMT14 on real TFDS files, which TFDS's own builder makes from news test sets."""

import functools
import importlib.util
import itertools
import json
import shutil
import sys

import jax
import numpy as np
import pytest
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import training
from relpos_jax.data import text, wmt
from relpos_jax.data.corpora import CORPORA
from relpos_jax.errors import InputError, checks
from relpos_jax.metrics import translation as scores
from relpos_jax.storage import paths
from relpos_jax.tasks.translation import Translation, preparation
from relpos_jax.training.step import initial_state, train_step
from tests.tasks.translation.small_wmt import build
from tests.training.stand_in import empty_bucket

tfds = pytest.importorskip("tensorflow_datasets", reason="needs the extra wmt")

FOLDER = "wmt14_translate/de-en/1.0.0"
ODD_PAIR = ("a cafe\u0301\rin\u2028town\r", "ein Cafe\u0301 in der Stadt\r")
SMALL = {
    "data.vocab_size": 400,
    "data.max_length": 128,
    "data.pack_length": 128,
    "data.batch_tokens": 1024,
}


def news(data_dir, name, language="deu", count=None):
    files = (data_dir / f"{name}.{side}.gz" for side in ("eng", language))
    return list(zip(*map(text.read_lines, files), strict=True))[:count]


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
        patch.setattr(tfds.download.DownloadManager, "_download", pytest.fail)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def built(data_dir, tmp_path_factory):
    train = news(data_dir, "newstest_other/eng-deu/newssyscomb2009")
    valid, test = (news(data_dir, f"wmt14/eng-deu/newstest{y}", count=9) for y in (2013, 2014))
    root = tmp_path_factory.mktemp("wmt")
    build(root, "de", [*train, ODD_PAIR, (" ", "leer")], valid, test)
    return root, [[*train, ("a café\rin\u2028town", "ein Café in der Stadt")], valid, test]


@pytest.fixture
def splits(built, monkeypatch):
    monkeypatch.setenv("RELPOS_DATA_DIR", str(built[0]))
    return built[1]


@pytest.fixture
def copy(built, tmp_path, monkeypatch):
    monkeypatch.setenv("RELPOS_DATA_DIR", str(tmp_path))
    return shutil.copytree(built[0] / FOLDER, tmp_path / FOLDER)


def read(corpus="wmt14", source="en", target="de"):
    found = CORPORA[corpus].read(ConfigDict({"source": source, "target": target}))
    return [sorted(zip(pairs.sources, pairs.targets, strict=True)) for pairs in found]


def prepared(folder, **overrides):
    task = Translation(configs.load("wmt_base", SMALL | overrides), epath.Path(folder))
    task.prepare()
    return task


def test_the_splits_hold_the_text_in_either_direction_without_tensorflow(splits, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    train, valid, test = splits
    assert read() == [sorted([*train, (" ", "leer")]), sorted(valid), sorted(test)]
    assert read("wmt14_dev")[1:] == [sorted(valid)] * 2
    assert read(source="de", target="en")[2] == sorted((de, en) for en, de in test)


def test_a_range_across_files_is_what_tfds_decodes(built, splits):
    source = tfds.builder_from_directory(built[0] / FOLDER).as_data_source("train")
    pairs = wmt.Split("en", "de", "train").read(160, 340)
    assert pairs.targets == [
        text.normalise(text.clean(source[i]["de"].decode())) for i in range(160, 340)
    ]


def test_french_is_prepared_and_found_in_the_cache(data_dir, tmp_path, monkeypatch):
    pairs = news(data_dir, "wmt14/eng-fra/newstest2013", "fra", 20)
    test = news(data_dir, "wmt14/eng-fra/newstest2014", "fra", 5)
    monkeypatch.setattr(paths, "cache", lambda: epath.Path(tmp_path))
    build(tmp_path, "fr", pairs[5:], pairs[:5], test)
    assert read(target="fr") == [sorted(pairs[5:]), sorted(pairs[:5]), sorted(test)]
    # Once it is there, the command needs no TensorFlow.
    assert wmt.prepare("fr") == tmp_path / "wmt14_translate/fr-en/1.0.0"


def test_a_bucket_is_copied_once(built, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "relpos_jax")
    monkeypatch.setattr(paths, "cache", lambda: epath.Path(tmp_path / "cache"))
    bucket = empty_bucket()
    for file in (built[0] / FOLDER).iterdir():
        (bucket / FOLDER / file.name).write_bytes(file.read_bytes())
    monkeypatch.setenv("RELPOS_DATA_DIR", str(bucket))
    remote = read()
    assert caplog.text.count("Copying") == 1
    # As after a copy that was cut off.
    next(tmp_path.glob("cache/*/*/*train*00002-of-*")).unlink()
    assert read() == remote and "Copying 1 files" in caplog.text
    monkeypatch.setenv("RELPOS_DATA_DIR", str(built[0]))
    assert remote == read()


def test_an_epoch_holds_the_pairs_that_fit_and_resumes_exactly(splits, tmp_path, monkeypatch):
    task = prepared(tmp_path)
    steps = task._training.batches.steps_per_epoch
    batches = list(itertools.islice(task.batches(0), steps + 2))
    assert jax.tree.map(np.shape, batches[0]) == jax.tree.map(np.shape, task.sketch()[0])
    seen = [
        tuple(
            task.vocabulary.decode(batch[side][row][batch[f"{side}_segment_ids"][row] == segment])
            for side in ("source", "target")
        )
        for batch in batches[:steps]
        for row, segments in enumerate(batch["source_segment_ids"])
        for segment in range(1, segments.max() + 1)
    ]
    fitting = [pair for pair in splits[0] if task.vocabulary.encode(pair).lengths.max() <= 128]
    assert sorted(seen) == sorted(tuple(" ".join(s.split()) for s in pair) for pair in fitting)
    assert task._training.counts == {
        "stored_pairs": 504,
        "sample_train_pairs": len(fitting),
        "sample_dropped_empty": 1,
        "sample_dropped_long": 503 - len(fitting),
        "vocab_size": 400,
    }
    assert 400 < len(fitting) < 503

    monkeypatch.setattr(preparation, "_learn_vocabulary", pytest.fail)
    resumed = prepared(tmp_path).batches(steps - 1)
    np.testing.assert_equal(list(itertools.islice(resumed, 3)), batches[steps - 1 :])


def test_a_corpus_that_differs_beyond_its_sample_is_another(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("relpos_jax.data.streaming.BLOCK", 100)
    before = prepared(tmp_path / "run").fingerprints()["train"]
    info = json.loads((copy / "dataset_info.json").read_text())
    next(s for s in info["splits"] if s["name"] == "train")["shardLengths"][-1] = "150"
    (copy / "dataset_info.json").write_text(json.dumps(info))
    assert prepared(tmp_path / "run").fingerprints()["train"] != before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.target": "cs"}, "WMT14 needs en and one of de, fr"),
        ({"data.target": "fr"}, "relpos prepare_wmt --language fr"),
        ({"data.pack_length": 0}, "data.pack_length is 0, but the corpus wmt14 is streamed"),
        ({"data.batch_tokens": 255}, r"half of data.batch_tokens \(255\)"),
        ({"position.scheme": "learned", "position.learned.max_length": 127}, "max_length is 127"),
    ],
)
def test_unusable_settings_stop_prepare_before_it_writes(splits, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, **overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*train*00001-of-*", None, "00001-of-00003 is missing"),
        ("*train*00001-of-*", lambda content: content[:5000], "Copy it again"),
        ("*train*00001-of-*", lambda c: c[:5000] + bytes(50) + c[5050:], "Copy it again"),
        ("dataset_info.json", lambda content: content[:50], "Copy it again"),
        ("dataset_info.json", lambda c: c.replace(b"array_record", b"tfrecord"), "another --data"),
    ],
)
def test_damaged_or_unreadable_files_are_named(copy, pattern, change, message):
    (path,) = copy.glob(pattern)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=f"(?s){FOLDER}.*{message}"):
        read()


@pytest.mark.parametrize("module", ["tensorflow_datasets", "sacremoses", "tensorflow"])
def test_a_missing_package_names_its_extra(tmp_path, monkeypatch, module):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == module else name)
    extra = "prepare" if module == "tensorflow" else "wmt"
    with pytest.raises(InputError, match=rf"needs {module},.*pip install '\.\[{extra}\]'"):
        wmt.prepare("de", tmp_path) if extra == "prepare" else prepared(tmp_path)


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    def refuse(self, urls):
        raise tfds.download.DownloadError("HTTP code: 503.")

    monkeypatch.setattr(checks, "installed", lambda *args: None)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", refuse)
    with pytest.raises(InputError, match=r"(?s)503.*downloads/manual"):
        wmt.prepare("de", tmp_path)
    assert not (tmp_path / FOLDER).exists()
    with pytest.raises(InputError, match="Prepare the data in a local folder"):
        wmt.prepare("de", "gs://bucket/data")


@pytest.mark.slow
def test_a_run_reports_both_kinds_of_bleu(splits, tmp_path, monkeypatch):
    config = configs.load("wmt_base", SMALL)
    config.model.update(features=16, num_heads=2, num_layers=1, mlp_features=16, dropout=0.0)
    config.decode.update(width=256, max_length=256, length_ratio=0.0, length_extra=4, beam_size=1)
    config.train.steps = 2
    run = training.train(config, tmp_path)
    assert run.results["sentences"] == 9 and run.results["stored_pairs"] == 504
    assert sorted(text.read_lines(tmp_path / "test.references.txt")) == sorted(
        de for _, de in splits[2]
    )

    # A system that gets all but the hyphens right, which tells the two scores apart.
    spaced = {en: de.replace("-", " ") for en, de in splits[1] + splits[2]}
    monkeypatch.setattr(run.task, "_translator", lambda *a: ([spaced[s] for s in a[2]], 0))
    results = run.task.test(run.params, run.parallel)
    hypotheses, references = zip(*((spaced[en], de) for en, de in splits[2]), strict=True)
    expected = scores.compound_split_bleu(hypotheses, references, "de")
    assert results["bleu"] != results["compound_split_bleu"] == pytest.approx(expected)
    assert run.task.summary(results).endswith(f"test {expected:.2f}")
    assert "not comparable with sacreBLEU" in run.task.summary(results)


@pytest.mark.slow
def test_the_base_model_learns_from_a_few_small_batches(splits, tmp_path):
    small = {"data.max_length": 64, "data.pack_length": 64, "data.batch_tokens": 128}
    task = prepared(tmp_path, **small, **{"optimizer.learning_rate": 200.0})
    shapes = jax.eval_shape(functools.partial(initial_state, task, task.config), jax.random.key(0))
    assert sum(x.size for x in jax.tree.leaves(shapes.params)) > 30_000_000
    state = jax.jit(functools.partial(initial_state, task, task.config))(jax.random.key(0))
    step = jax.jit(functools.partial(train_step, task, task.config, lambda sums: sums))
    losses = []
    for batch in itertools.islice(task.batches(0), 4):
        state, _, metrics = step(state, None, batch, np.arange(2))
        losses.append(float(metrics.loss / metrics.weight))
    assert losses[-1] < losses[0] < np.log(400) + 1.5
