import jax
import numpy as np
import optax
import pytest

import relpos_jax as rp
from relpos_jax.config import flatten
from relpos_jax.training.optimizer import optimizer, schedule
from tests.training.toy import configure


def rates(name, steps=7, **options):
    options = {"schedule": name, "learning_rate": 2.0, "warmup_steps": 4} | options
    config = configure({f"optimizer.{k}": v for k, v in options.items()}, steps=steps)
    config.model.features = 512
    return jax.jit(schedule(config))(np.arange(steps))


def test_the_papers_schedule_is_its_formula():
    step = np.arange(1, 100_001.0)
    expected = 512**-0.5 * np.minimum(step**-0.5, step * 4000**-1.5)
    actual = rates("paper", 100_000, learning_rate=1.0, warmup_steps=4000)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "decay"),
    [
        ("constant", [2, 2, 2]),
        ("linear", [1.5, 1, 0.5]),
        ("cosine", [1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
        ("inverse_sqrt", 4 / np.sqrt([5, 6, 7])),
    ],
)
def test_schedules_warm_up_and_decay(name, decay):
    np.testing.assert_allclose(rates(name), [0.5, 1, 1.5, 2, *decay], rtol=1e-6)


def test_no_warm_up_and_nothing_but_warm_up():
    np.testing.assert_allclose(rates("linear", 4, warmup_steps=0), [2, 1.5, 1, 0.5])
    np.testing.assert_allclose(rates("cosine", 2), [0.5, 1])


ADAM = {"b1": 0.9, "b2": 0.98, "eps": 1e-9}


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"name": "adam"}, optax.adam(0.05, **ADAM)),
        ({"name": "adafactor"}, optax.adafactor(0.05)),
        (
            {"name": "adamw", "weight_decay": 0.5, "clip_norm": 1.0},
            optax.chain(
                optax.clip_by_global_norm(1.0),
                optax.adamw(0.05, **ADAM, weight_decay=0.5, mask={"kernel": True, "bias": False}),
            ),
        ),
    ],
)
def test_optimisers_equal_those_of_optax(options, reference):
    options = {"schedule": "constant", "warmup_steps": 0} | options
    ours = optimizer(configure({f"optimizer.{k}": v for k, v in options.items()}))
    random = np.random.default_rng(0)
    params = {"kernel": random.normal(size=(128, 130)), "bias": random.normal(size=3)}
    params, scales = jax.tree.map(np.float32, params), np.float32([5, 0.01, 1])
    gradients = jax.tree.map(lambda x: np.multiply.outer(scales, np.cos(x)), params)

    def updates(rule):
        def step(state, gradient):
            return rule.update(gradient, state, params)[::-1]

        return jax.jit(lambda: jax.lax.scan(step, rule.init(params), gradients)[1])()

    for name, expected in updates(reference).items():
        np.testing.assert_allclose(updates(ours)[name], expected, rtol=1e-4, atol=1e-7)


def test_no_bias_and_no_norm_decays():
    scheme = rp.TransformerXL() + rp.T5Bias() + rp.Shaw(2)
    model = rp.models.Decoder(
        rp.models.Architecture(5, scheme, features=8, num_heads=2, num_layers=1)
    )
    shapes = jax.eval_shape(model.init, jax.random.key(0), rp.models.Tokens(np.zeros((1, 2), int)))
    ones = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes["params"])
    rule = optimizer(configure({"optimizer.weight_decay": 0.1}))
    step = jax.jit(lambda: rule.update(jax.tree.map(np.zeros_like, ones), rule.init(ones), ones)[0])
    decayed = {"/".join(name.split(".")[-2:]) for name, x in flatten(step()).items() if np.any(x)}
    kept = {name.split(".")[-1] for name, x in flatten(step()).items() if not np.any(x)}
    assert {x for x in decayed if not x.endswith(("kernel", "embedding/table"))} == {
        "t5/bias",
        "shaw/keys",
        "shaw/values",
        "xl/projection",
    }
    assert kept == {"bias", "scale", "content_bias", "position_bias"}


def test_a_schemes_parameters_have_their_own_rate_and_decay():
    options = {"schedule": "constant", "warmup_steps": 0, "weight_decay": 0.5}
    options |= {"position_weight_decay": "0.1", "position_rate_factor": 3.0}
    rule = optimizer(configure({f"optimizer.{name}": x for name, x in options.items()}))
    x = np.ones((2, 2), np.float32)
    ones = {"kernel": x, "position": {"shaw": {"keys": x}}, "absolute": {"embedding": x}}
    steps = {
        name: x[0, 0] for name, x in flatten(rule.update(ones, rule.init(ones), ones)[0]).items()
    }
    own = dict.fromkeys(["position.shaw.keys", "absolute.embedding"], -0.15 * 1.1)
    assert steps == pytest.approx({"kernel": -0.05 * 1.5, **own}, rel=1e-4)
