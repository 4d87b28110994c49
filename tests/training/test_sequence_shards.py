"""`train.sequence_shards` on four simulated devices, against one device."""

import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath

import relpos_jax as rp
from relpos_jax import config as configs
from relpos_jax import tasks, training
from relpos_jax.config.fields import identity
from relpos_jax.core import ring
from relpos_jax.errors import InputError
from relpos_jax.training.devices import PLACEMENTS, RowParallel
from relpos_jax.training.step import initial_state, train_step
from tests.conformance import random_like
from tests.tasks.language_model import toy as text
from tests.tasks.translation import toy as translation
from tests.training import toy

LENGTH, ROWS = 44, 6  # No other size of the models is a multiple of 11.


def language_model(folder, memory=0):
    sizes = {"data.segment_length": LENGTH, "data.memory_length": memory, "data.rows": ROWS}
    config = text.configure(folder, **sizes)
    (folder / "train").write_text((folder / "train").read_text() * 9)
    config.position.scheme = "xl" if memory else "sinusoidal+rope+shaw"
    return config


def packed_translation(folder):
    config = translation.configure(folder, "shaw")
    (folder / "pairs.tsv").write_text((folder / "pairs.tsv").read_text() * 30)
    config.data.update(max_length=8, pack_length=LENGTH, batch_tokens=ROWS * LENGTH)
    return config


def lowered_step(config, folder, shards, parallel="jit"):
    task = tasks.find(config.task)(config, epath.Path(folder))
    task.prepare()
    placement = PLACEMENTS[parallel](jax.devices(), shards)
    state = jax.eval_shape(functools.partial(initial_state, task, config), jax.random.key(0))
    batch = next(task.batches(0))
    rows = np.arange(len(next(iter(batch.values()))))
    step = placement.compile(functools.partial(train_step, task, config))
    return step.lower(state, *placement.split((task.initial_carry(), batch, rows)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("configure", "stages"),
    [
        (language_model, [{"sequence_shards": 4}, {"sequence_shards": 2, "parallel": "fsdp"}]),
        (functools.partial(language_model, memory=8), [{"sequence_shards": 2, "accumulate": 2}]),
        (packed_translation, [{"sequence_shards": 2}]),
    ],
    ids=["language model", "memory", "translation"],
)
def test_the_losses_are_one_devices_also_after_a_resume(configure, stages, tmp_path, monkeypatch):
    config = configure(tmp_path)
    config.model.update(dropout=0.2, attention_dropout=0.2)
    config.train.update(steps=3 * len(stages), log_every=1)
    config.optimizer.update(schedule="inverse_sqrt", learning_rate=0.02, warmup_steps=2)
    # Scoring has a test of its own, and takes longer to compile than training.
    monkeypatch.setattr(tasks.find(config.task), "validate", lambda *args: {"loss": 0.0})
    monkeypatch.setattr(tasks.find(config.task), "test", lambda *args: {})
    training.train(config, tmp_path / "one", devices=jax.devices()[:1])
    for index, stage in enumerate(stages, 1):
        config.train.update(steps=3 * index, **stage)
        config.model.remat = index > 1
        training.train(config, tmp_path / "four")
    expected, found = toy.logged(tmp_path / "one"), toy.logged(tmp_path / "four")
    assert len(found) == 3 * len(stages)
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose([x[name] for x in found], [x[name] for x in expected], 2e-5)
    # The finished run opens on a machine that could not split it.
    training.open_run(tmp_path / "four", devices=jax.devices()[:1])


@pytest.mark.slow
def test_a_language_model_is_scored_in_shards_too(tmp_path, monkeypatch):
    config = language_model(tmp_path, memory=8)
    config.position.scheme, config.train.sequence_shards = "shaw", 2
    task = tasks.find(config.task)(config, epath.Path(tmp_path / "run"))
    task.prepare()
    params, plain = (
        random_like(jax.eval_shape(task.init, jax.random.key(0))),
        RowParallel(jax.devices()),
    )
    expected = task.validate(params, plain)
    monkeypatch.setattr(ring, "attend", spy := mock.Mock(wraps=ring.attend))
    assert task.validate(params, plain.for_task(task)) == pytest.approx(expected, rel=1e-5)
    assert spy.called


@pytest.mark.parametrize(
    ("configure", "shards"),
    [(language_model, 2), pytest.param(packed_translation, 4, marks=pytest.mark.slow)],
)
def test_no_device_holds_a_whole_row_of_activations(configure, shards, tmp_path):
    program = lowered_step(configure(tmp_path), tmp_path, shards).compile().as_text()
    shapes = {tuple(map(int, x.split(","))) for x in re.findall(r"f32\[([\d,]+)\]", program)}
    rows, share = ROWS * shards // 4, LENGTH // shards
    assert any(shape[:2] == (rows, share) and len(shape) == 3 for shape in shapes)
    # The batch's own arrays, with one number per token, are whole. So are two shards' pairs.
    whole = [shape for shape in shapes if any(n % LENGTH == 0 and n != share**2 for n in shape)]
    assert all(np.prod(shape) <= rows * LENGTH for shape in whole), whole
    assert not re.search(r"f32\S* all-gather", program)


def test_it_is_the_same_experiment():
    assert identity(toy.configure(sequence_shards=4)) == identity(toy.configure())


def test_what_cannot_be_split_is_refused(tmp_path):
    for train, message in [
        ({"sequence_shards": 3}, "sequence_shards is 3, but there are 4 devices"),
        ({"sequence_shards": 0}, "sequence_shards must be at least 1"),
        ({"sequence_shards": 2, "parallel": "pmap"}, "pmap cannot serve train.sequence_shards"),
        ({"sequence_shards": 2}, "this task's loss splits no length"),
    ]:
        with pytest.raises(InputError, match=message):
            training.train(toy.configure(**train), tmp_path / "run")
    config = language_model(tmp_path)
    configs.override(config, {"data.segment_length": 6})
    with pytest.raises(InputError, match="6 tokens cannot be cut into 4 sequence_shards"):
        lowered_step(config, tmp_path, 4)


def test_a_model_refuses_edges_and_an_explicit_axis():
    model = rp.models.Encoder(rp.models.Architecture(9, rp.Graph(2), features=8, num_layers=1))
    tokens = rp.models.Tokens(np.ones((1, 4), int), edges=np.ones((1, 4, 4), int))
    for kind, message in [("Auto", "cannot be used with edges"), ("Explicit", "need an Auto")]:
        mesh = jax.make_mesh((4,), (rp.models.SEQUENCE_AXIS,), (jax.sharding.AxisType[kind],))
        with jax.set_mesh(mesh), pytest.raises(InputError, match=message):
            jax.eval_shape(model.init, jax.random.key(0), tokens)
