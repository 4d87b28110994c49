"""Fine-tuning an imported model."""

import dataclasses
import json
import runpy
import shutil
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath
from flax import traverse_util
from scipy.special import log_softmax

from relpos_jax import config as configs
from relpos_jax import pretrained, schemes, training
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from relpos_jax.pretrained import description
from relpos_jax.storage import bundled
from relpos_jax.sweeps.plan import Sweep, Variant
from relpos_jax.tasks.language_model import LanguageModel, preparation
from relpos_jax.training.config_checks import check_config
from relpos_jax.training.devices import RowParallel
from tests import finished
from tests.conformance import random_like
from tests.pretrained import tiny
from tests.tables import unpadded
from tests.tasks.language_model import toy

YARN = {"position.rope.scaling": "yarn", "position.rope.factor": 4.0}
logits = jax.jit(pretrained.Model.logits)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("gpt2"), "gpt2")


def configure(folder, source, **overrides):
    config = configs.load("retrofit")
    files = toy.configure(folder).data
    config.data.update(corpus="files", train=files.train, valid=files.valid, test=files.test)
    config.data.update(rows=2, segment_length=8, by_line=True)
    config.pretrained.update(model=str(source), fade_steps=2)
    config.position.scheme = "shaw"
    config.evaluation.contexts = (1,)
    config.train.update(steps=3, log_every=1, eval_every=1)
    config.optimizer.update(warmup_steps=1, schedule="constant")
    configs.override(config, overrides)
    return config


def make_task(folder, source, **overrides):
    return LanguageModel(configure(folder, source, **overrides), epath.Path(folder / "run"))


def flat(params):
    return traverse_util.flatten_dict(jax.device_get(params), sep="/")


def losses(model, inputs, targets):
    scores = log_softmax(np.asarray(logits(model, Tokens(inputs)), float), -1)
    return -np.take_along_axis(scores, targets[..., None], -1)[..., 0]


def test_the_gate_falls_and_the_folder_is_enough(tmp_path, gpt2):
    source = shutil.copytree(gpt2, tmp_path / "source")
    task = make_task(tmp_path, source, **{"pretrained.fade_steps": 4, "train.steps": 6})
    task.prepare()
    shutil.rmtree(source)
    resumed = LanguageModel(task.config, task.folder)
    resumed.prepare()
    assert resumed.model.arch == task.model.arch and task.model.arch.position.length_limit is None
    batches = resumed.batches(2)
    gates = [next(batches)["gate"].tolist() for _ in range(4)]
    assert gates == [[x**3, x**3] for x in (0.5, 0.25, 0, 0)]
    (tmp_path / "test").write_text(" a b \n\né", encoding="utf-8")
    for by_line, wanted in {True: "a b||é|", False: " a b \n\né|"}.items():
        task.config.data.by_line = by_line
        corpus = preparation.read(task.config.data, ["test"])["test"]
        ids = preparation.tokens(corpus, resumed.tokenizer, by_line)
        assert resumed.tokenizer.decode(ids.values).replace("<|endoftext|>", "|") == wanted
        assert preparation.counts(corpus, resumed.tokenizer, ids)["unknown_tokens"] == 0

    (tmp_path / "run/pretrained/model.json").write_text('{"format_version": 9}')
    with pytest.raises(InputError, match=r"model\.json has format version 9"):
        LanguageModel(task.config, task.folder).prepare()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pretrained.fade_steps": 4}, "the fade would not end"),
        ({"pretrained.drop": "rope"}, "choose from learned"),
        (YARN, "has no RoPE to extend"),
        ({"pretrained.train": "some"}, "choose from all, new"),
        ({"pretrained.new_rate_factor": 0.0}, "new_rate_factor is 0.0"),
        ({"pretrained.fade_power": 0.0}, "fade_power is 0.0"),
        ({"pretrained.model": ""}, "but pretrained.model is not set"),
        ({"model.num_layers": 1}, "model.num_layers is 1, but .* has 2"),
        ({"data.vocab_kind": "word"}, "an imported model has its tokenizer"),
        ({"optimizer.schedule": "paper"}, "is for new models"),
        ({"position.scheme": "rope", "pretrained.train": "new"}, "rope has no parameters"),
        ({"position.scheme": "sinusoidal"}, "is an absolute scheme"),
        ({"position.scheme": "shape", "position.shape.max_offset": 60}, "positions for 4 tokens"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, gpt2, overrides, message):
    with pytest.raises(InputError, match=message):
        make_task(tmp_path, gpt2, **overrides).prepare()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ({"position.scheme": "none", **YARN}, "extended"),
        ({"position.scheme": "rope", **YARN, "position.rope.train_length": 64}, "extended"),
        ({"position.scheme": "none", "pretrained.drop": "rope"}, schemes.NoPE()),
        ({"position.scheme": "rope", "pretrained.drop": "rope"}, schemes.RoPE()),
    ],
)
def test_the_models_own_rope_is_changed_or_dropped(tmp_path, overrides, wanted):
    source = tiny.write(tmp_path / "llama", "llama", rope_theta=500.0, max_position_embeddings=64)
    original = pretrained.load(source)
    if wanted == "extended":
        wanted = pretrained.extend(original, scaling="yarn", factor=4.0).arch.position
        assert (wanted.base, wanted.train_length) == (500, original.train_length)
    task = make_task(tmp_path, source, **overrides, **{"pretrained.fade_steps": 0})
    check_config(task.config)
    task.prepare()
    finished.store(task, params := task.start_from(None))
    assert flat(params).keys() == flat(original.params).keys()
    for model in (task.model, pretrained.load(task.folder)):
        assert {*model.arch.position.parts} - {schemes.NoPE()} == {wanted} - {schemes.NoPE()}


def test_a_start_token_opens_each_document_and_is_no_target(tmp_path):
    source = tiny.write(tmp_path / "llama", "llama", num_hidden_layers=1)
    (source / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    model, texts = pretrained.load(source), ["abc", "<s>cba", "bca"]
    config = configure(tmp_path, source, **{"pretrained.fade_steps": 0, "position.scheme": "none"})
    (file := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in texts))
    config.data.update(dict.fromkeys(("train", "valid", "test"), str(file)))
    config.data.update(by_line=False, attend_across=False, rows=1, segment_length=10)
    config.evaluation.update(rows=1, stretch_length=4)
    (task := LanguageModel(config, epath.Path(tmp_path / "run"))).prepare()

    bos, eos = model.tokenizer.bos, model.tokenizer.eos
    alone = np.array([[bos, *ids[-3:], eos] for ids in model.tokenizer.encode(texts)])
    expected = losses(model, alone[:, :-1], alone[:, 1:])
    results = task.test(model.params, RowParallel(jax.devices()[:1]))
    stored = np.load(task.folder / "test.losses.npz")
    assert results["tokens"] == 12 and stored["tokens"].tolist() == alone[:, 1:].ravel().tolist()
    np.testing.assert_allclose(stored["no_memory_1x"], expected.ravel(), atol=1e-4)
    np.testing.assert_allclose(results["by_position"]["whole"], expected.mean(0), atol=1e-4)
    batch = next(task.batches(0))
    assert batch["weights"].sum() == 8 and not batch["weights"][batch["targets"] == bos].any()


def test_a_masked_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="its kind is masked"):
        make_task(tmp_path, tiny.write(tmp_path / "bert", "bert")).prepare()


def test_the_excerpt_of_wikitext_is_plain_prose(data_dir):
    assert (data_dir / "wikitext2").is_dir()
    texts = preparation.read(configs.load("retrofit").data, ("train", "valid", "test"))
    train, valid, test = ("".join(x.texts(x.passages)).split("\n") for x in texts.values())
    assert train[0].startswith("Homarus gammarus, known as the European lobster or common lobster,")
    assert len(" ".join(train)) / len(" ".join(valid + test)) == pytest.approx(9, abs=0.01)
    # The splits on which the manual's results were measured.
    hashes = [preparation.source(x, True).fingerprint["sha256"][:12] for x in texts.values()]
    assert hashes == ["8c73406c63e4", "66d236e49bcd", "4be36e0a1dae"]
    assert not any("@-@" in line or line.startswith("=") for line in train)


def command(name, *flags):
    with mock.patch.object(sys, "argv", [name, *map(str, flags)]):
        runpy.run_path(str(bundled.files("experiments")[name]))["main"]()


@pytest.mark.slow
def test_a_faded_run_starts_as_the_original_and_ends_as_an_ordinary_one(tmp_path):
    source = tiny.write(tmp_path / "source", "gpt2", n_positions=32)
    original = pretrained.load(source)
    overrides = {"pretrained.train": "new", "evaluation.contexts": "1,5"}
    config = configure(tmp_path, source, **overrides, **{"optimizer.weight_decay": 0.1})
    run = training.train(config, tmp_path / "run", devices=jax.devices()[:1])
    first = next(run.task.batches(0))
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    expected = losses(original, first["inputs"], first["targets"]).mean()
    assert row["loss"] == pytest.approx(expected, rel=1e-5)

    shutil.rmtree(source)
    folder = shutil.move(tmp_path / "run", tmp_path / "runs/moved")
    model = pretrained.load(folder)
    before, after = flat(original.params), flat(model.params)
    assert all(np.array_equal(x, after[name]) for name, x in before.items())
    new = [after[name] for name in after.keys() - before.keys()]
    # Adam moves a parameter by about the learning rate in each step.
    assert len(new) == 4 and all(0.9e-2 < np.abs(x).max() < 3.5e-2 for x in new)

    stored = np.load(folder / "test.losses.npz")
    tokens = stored["tokens"]
    assert len(tokens) >= 40 > original.length_limit and model.length_limit is None
    expected = losses(model, np.roll(tokens, 1)[None, :40], tokens[None, :40])
    np.testing.assert_allclose(stored["no_memory_5x"][:40], expected[0], atol=1e-4)

    Sweep("mine", "", [Variant("faded", "", None, {}, {"0": "moved"})], {}).save(tmp_path)
    command("report", "--workdir", tmp_path)
    text, perplexity = (tmp_path / "report.md").read_text(), np.exp(stored["no_memory_1x"].mean())
    bits = run.results["bits_per_byte"]
    assert f"| faded | 1 of 1 | {bits:.4f} | {perplexity:.2f} |" in unpadded(text)
    assert "learned_tables.png" in text

    command("attention", folder, "--examples=1", "--output", tmp_path)
    (found,) = json.loads((tmp_path / "attention.json").read_text())["runs"]
    weights = jax.jit(pretrained.Model.attention_weights)(model, Tokens(tokens[None, :8]))
    back = np.arange(8) - np.asarray(weights["decoder"]).argmax(-1)
    counts = np.bincount((20 * back // np.arange(1, 9)).ravel(), minlength=20)
    assert found["attended_distance"] == pytest.approx(counts / counts.sum())

    # Far beyond the old table.
    flags = ["--task=perplexity", "--all_tokens", "--shifts=0,5000", f"--data={config.data.test}"]
    command("phase_shift", "--model", folder, *flags, "--output", tmp_path / "shift.json")
    still, moved = json.loads((tmp_path / "shift.json").read_text())["rows"]
    assert moved["sentence_perplexities"] == pytest.approx(still["sentence_perplexities"])


def test_random_offsets_act_in_training_alone(tmp_path, gpt2):
    overrides = {"position.scheme": "shape", "position.shape.max_offset": 40}
    task = make_task(tmp_path, gpt2, **overrides, **{"pretrained.fade_steps": 0})
    task.prepare()
    params, batch = task.start_from(None), next(task.batches(0))
    keys = jax.random.split(jax.random.key(0), 2)
    plain, shifted = jax.jit(lambda p: [task.loss(p, batch, None, k)[0] for k in (None, keys)])(
        params
    )
    expected = losses(pretrained.load(gpt2), batch["inputs"], batch["targets"]).sum()
    assert plain == pytest.approx(expected, rel=1e-5) and abs(shifted - plain) > 0.01
    assert task.model.arch.position.length_limit == 64


def test_the_stored_description_keeps_every_scheme(tmp_path, gpt2):
    model = pretrained.load(gpt2)
    for name in schemes.SCHEMES:
        named = name if schemes.SCHEMES[name]().stands_alone else f"sinusoidal+{name}"
        position = schemes.from_config({"scheme": named, "shaw": {"clip": (3, 0)}})
        model = model.replace(arch=dataclasses.replace(model.arch, position=position))
        description.write(model, epath.Path(tmp_path))
        assert description.read(epath.Path(tmp_path)).arch == model.arch


@pytest.mark.parametrize(
    ("task", "kind"),
    [("language_model", "word"), ("relpos_jax.tasks.language_model:LanguageModel", "bpe")],
)
def test_a_run_of_this_package_can_be_the_original(tmp_path, task, kind):
    changes = {"task": task, "position.scheme": "sinusoidal+xl", "data.vocab_kind": kind}
    own = toy.make_task(tmp_path, **changes)
    own.prepare()
    params = random_like(jax.eval_shape(own.init, jax.random.key(0)))
    finished.store(own, params)

    config = configure(tmp_path, tmp_path / "run")
    LanguageModel(config, epath.Path(tmp_path / "tuned")).prepare()
    task = LanguageModel(config, epath.Path(tmp_path / "tuned"))
    assert [part.name for part in task.model.arch.position.parts] == ["xl", "shaw"]
    ids = task.tokenizer.encode(["a b", "g"])
    assert ids == own.tokenizer.encode(["a b", "g"]) and task.tokenizer.decode(ids[0]) == "a b"
    started = flat(task.start_from(None))
    assert started.keys() == flat(jax.eval_shape(task.init, jax.random.key(0))).keys()
    assert all(np.array_equal(x, started[name]) for name, x in flat(params).items())
