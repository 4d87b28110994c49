"""Starting from imported weights, and training only some of them."""

import jax
import numpy as np
import optax
import pytest

from relpos_jax.errors import InputError
from relpos_jax.training import train
from relpos_jax.training.step import initial_state
from tests.training import toy

IMPORTED = np.random.default_rng(0).normal(size=(toy.VOCABULARY, toy.FEATURES)).astype("f")


class Tuned(toy.Toy):
    def start_from(self, params):
        return {**params, "embedding": IMPORTED}

    def rate_factor(self, name):
        return {"embedding": 0, "output/kernel": 4, "output/bias": 4}[name]


class Constant(toy.Toy):
    """The same model, for which the embedding is no parameter at all."""

    def init(self, key):
        return {"output": super().init(key)["output"]}

    def loss(self, params, *others):
        return super().loss({**params, "embedding": jax.numpy.asarray(IMPORTED)}, *others)

    def mean_loss(self, params, *others):
        return super().mean_loss({**params, "embedding": IMPORTED}, *others)


def configure(task, **train):
    optimizer = {"optimizer.weight_decay": 0.5, "optimizer.clip_norm": 0.1}
    optimizer["optimizer.learning_rate"] = {"Tuned": 0.01, "Constant": 0.04}[task]
    return toy.configure({"task": f"{__name__}:{task}", **optimizer}, **train)


def test_frozen_weights_act_as_constants_also_after_a_resume(tmp_path, monkeypatch):
    train(configure("Constant", steps=4, eval_every=2), tmp_path / "constant")
    train(configure("Tuned", steps=2, eval_every=2), tmp_path / "tuned")
    monkeypatch.delattr(Tuned, "start_from")
    run = train(configure("Tuned", steps=4, eval_every=2), tmp_path / "tuned")
    np.testing.assert_array_equal(run.params["embedding"], IMPORTED)
    for row, expected in zip(
        toy.logged(tmp_path / "tuned"), toy.logged(tmp_path / "constant"), strict=True
    ):
        row["learning_rate"] *= 4
        assert row == pytest.approx(expected, rel=1e-5)


def test_frozen_weights_have_no_moments():
    config = configure("Tuned")
    state = jax.eval_shape(
        lambda key: initial_state(Tuned(config, None), config, key), jax.random.key(0)
    )
    assert [x.shape for x in jax.tree.leaves(optax.tree.get(state.optimizer, "nu"))] == [
        (7,),
        (8, 7),
    ]


def test_weights_of_another_shape_and_training_nothing_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Tuned, "start_from", lambda _, params: {**params, "embedding": IMPORTED.T})
    with pytest.raises(ValueError, match=r"float32\(8, 7\) for embedding.*float32\(7, 8\)"):
        train(configure("Tuned"), tmp_path)
    monkeypatch.setattr(Tuned, "rate_factor", lambda *_: 0)
    with pytest.raises(InputError, match="trains none"):
        train(configure("Tuned"), tmp_path)
