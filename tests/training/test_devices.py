import functools
import types

import jax
import numpy as np
import optax
import pytest

from relpos_jax.runs.folder import Folder
from relpos_jax.training import train
from relpos_jax.training.devices import PLACEMENTS, RowParallel, to_host
from relpos_jax.training.loop import Loop
from relpos_jax.training.step import initial_state, train_step
from tests.training import toy
from tests.training.toy import configure, losses

CARRY = {"data.carry": True}


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    run = train(configure(CARRY), folder, devices=jax.devices()[:1])
    return losses(folder), run.results["test_loss"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("parallel", PLACEMENTS)
def test_four_devices_give_the_losses_of_one(one_device, tmp_path, parallel, accumulate):
    assert jax.device_count() == 4
    run = train(configure(CARRY, parallel=parallel, accumulate=accumulate), tmp_path)
    np.testing.assert_allclose(losses(tmp_path), one_device[0], rtol=1e-5)
    assert run.results["test_loss"] == pytest.approx(one_device[1], rel=1e-5)


def test_a_run_resumes_on_other_devices_and_between_jit_and_pmap(one_device, tmp_path):
    stages = [(3, 4, "pmap", 2), (5, 4, "fsdp", 1), (7, 1, "jit", 1), (10, 2, "pmap", 1)]
    for steps, count, parallel, parts in stages:
        config = configure(CARRY, steps=steps, parallel=parallel, accumulate=parts)
        run = train(config, tmp_path, devices=jax.devices()[:count])
        assert run.params["embedding"].shape == (toy.VOCABULARY, toy.FEATURES)
    np.testing.assert_allclose(losses(tmp_path), one_device[0], rtol=1e-5)


def test_fsdp_keeps_a_quarter_of_each_matrix_and_its_moments_on_each_device(tmp_path):
    config = configure(CARRY, parallel="fsdp")
    task = toy.Toy(config, tmp_path)
    task.prepare()
    loop = Loop(task, Folder(tmp_path), RowParallel(jax.devices()))
    for _ in ("before training", "after it"):
        moments = optax.tree.get(loop.state.optimizer, "nu")
        for tree in (loop.state.params, moments):
            held = [x.addressable_data(0).shape for x in jax.tree.leaves(tree)]
            assert held == [(7, 2), (7,), (2, 7)]
        loop.run()


def take_steps(loss, batch, parallel, count, accumulate, carry=None, steps=1):
    """Steps on a model with one parameter, which starts at 1."""
    task = types.SimpleNamespace(
        init=lambda key: np.ones((), "f"), loss=loss, rate_factor=lambda _: 1
    )
    config = configure(accumulate=accumulate)
    placement = PLACEMENTS[parallel](jax.devices()[:count])
    compiled = placement.compile(functools.partial(train_step, task, config))
    state = placement.replicate(initial_state(task, config, jax.random.key(0)))
    rows = np.arange(len(batch["weight"]), dtype=np.int32)
    carry, *inputs = placement.split((carry, batch, rows), accumulate)
    for _ in range(steps):
        before = state
        state, carry, metrics = compiled(state, carry, *inputs)
        assert before.params.is_deleted()
        yield to_host(placement.unreplicate((state, metrics))), placement.join(carry, len(rows))


@pytest.mark.parametrize(
    ("parallel", "count", "accumulate"), [("jit", 2, 1), ("pmap", 2, 1), ("jit", 1, 2)]
)
def test_loss_and_gradient_are_means_over_tokens(parallel, count, accumulate):
    def loss(scale, batch, carry, keys):
        return scale * batch["loss"].sum(), batch["weight"].sum(), None

    batch = {"loss": np.float32([4, 0]), "weight": np.float32([1, 3])}
    [((state, metrics), _)] = take_steps(loss, batch, parallel, count, accumulate)
    assert metrics.loss / metrics.weight == 1  # a mean of the two means would be 2
    assert metrics.gradient_norm == 1
    assert optax.tree.get(state.optimizer, "mu") == pytest.approx(0.1)


def test_each_row_of_each_step_has_its_own_key_on_any_layout():
    def loss(scale, batch, carry, keys):
        return scale, batch["weight"].sum(), jax.vmap(jax.random.bits)(keys)

    def draws(*placement):
        steps = take_steps(
            loss, {"weight": np.ones(5)}, *placement, np.zeros(5, np.uint32), steps=2
        )
        return np.array([carry for _, carry in steps])

    expected = draws("jit", 1, 1)
    assert len(np.unique(expected)) == 10
    np.testing.assert_array_equal(draws("pmap", 4, 2), expected)


def test_evaluation_keeps_every_row_in_order_and_compiles_once():
    shapes = []

    def double(params, batch):
        shapes.append(batch["x"].shape)
        return {"y": params * batch["x"]}

    parallel = RowParallel(jax.devices())
    x = np.arange(24, dtype=np.float32).reshape(12, 2)
    outputs = [parallel(double)(2.0, {"x": part})["y"] for part in (x[:8], x[8:11], x[11:])]
    np.testing.assert_array_equal(np.concatenate(outputs), 2 * x)
    assert shapes == [(8, 2)]
    alone = RowParallel(jax.devices())(double)(2.0, {"x": x[3:4]})
    np.testing.assert_array_equal(alone["y"], [[12, 14]])


def test_arrays_with_unequal_rows_are_refused():
    with pytest.raises(ValueError, match="first axis"):
        PLACEMENTS["jit"](jax.devices()).split({"a": np.ones(4), "b": np.ones(8)})
