"""What every row of the table of back ends keeps to."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import relpos_jax as rp
from relpos_jax.core import backends
from relpos_jax.core.inputs import Attended
from relpos_jax.core.products import product
from relpos_jax.core.visibility import FLOOR
from tests.conformance import assert_close, assert_gradients, operands

pytestmark = pytest.mark.usefixtures("small_tiles")


def spy(monkeypatch):
    """Collects what back ends are given and return."""
    calls, attend = [], backends.attend

    def recording(name, inputs):
        calls.append((inputs, attend(name, inputs)))
        return calls[-1][1]

    monkeypatch.setattr(backends, "attend", recording)
    return calls


@pytest.mark.parametrize("name", [x for x in backends.BACKENDS if x not in ("cudnn", "splash")])
def test_the_log_sum_exp_and_its_gradient_with_grouped_heads(name, monkeypatch):
    scheme, calls = rp.Shaw(2), spy(monkeypatch)
    arrays = operands(scheme, 2, 11, 11, 4, 8, kv_heads=2)
    ids = np.array([[1] * 9 + [0] * 2] * 2)
    weights = np.random.default_rng(0).normal(size=(2, 4, 9)).astype(np.float32)

    def literal(x):
        q, k, offsets = x["q"][:, :9], x["k"][:, :9], np.arange(9) - np.arange(9)[:, None]
        keys = k.repeat(2, 2)[:, None] + x["params"]["keys"][offsets.clip(-2, 2) + 2]
        logits = (q[:, :, None] * keys).sum(-1).transpose(0, 3, 1, 2) / 8**0.5
        return logsumexp(np.where(offsets <= 0, logits, -np.inf), -1)

    def loss(x):
        rp.attention(scheme=scheme, **x, causal=True, kv_segment_ids=ids, implementation=name)
        inputs, result = calls[-1]
        assert inputs.k.shape[2] == inputs.v.shape[2] == 2
        return (result.log_sum_exp[..., :9] * weights).sum(), result.log_sum_exp

    gradients, found = jax.jit(jax.grad(loss, has_aux=True))(arrays)
    assert_close(found[..., :9], literal(arrays))
    assert (found[..., 9:] == np.float32(FLOOR)).all()
    assert_gradients(gradients, lambda x: (literal(x) * weights).sum(), arrays)


@pytest.mark.parametrize(
    ("scheme", "batch", "length", "on_cpu", "on_gpu", "on_tpu"),
    [
        (rp.Shaw(2), 1, 32, "dense", "dense", "dense"),
        (rp.Shaw(2), 128, 32, "dense_cpu", "dense", "dense"),
        (rp.Shaw(2), 32, 104, "dense_cpu", "dense", "dense"),
        (rp.Shaw(2), 32, 105, "blockwise", "dense", "dense"),
        (rp.FIRE(), 32, 160, "dense_cpu", "dense", "dense"),
        (rp.FIRE(), 32, 161, "blockwise", "dense", "dense"),
        (rp.T5Bias(), 32, 128, "dense_cpu", "dense", "dense"),
        (rp.T5Bias(), 2, 256, "dense", "dense", "dense"),
        (rp.ALiBi(), 1, 321, "blockwise", "dense", "blockwise"),
        (rp.RoPE(), 2, 4096, "blockwise", "dense", "splash"),
        (rp.RoPE(), 3, 4096, "blockwise", "blockwise", "splash"),
    ],
)
def test_the_rule_of_auto(scheme, batch, length, on_cpu, on_gpu, on_tpu, monkeypatch):
    inputs = given_to_back_ends(monkeypatch, scheme, (batch, length, 4, 8))
    chosen = [backends.auto(inputs.replace(platform=x)) for x in ("cpu", "cuda", "tpu")]
    assert chosen == [on_cpu, on_gpu, on_tpu]


def given_to_back_ends(monkeypatch, scheme, shape, **options):
    calls = []

    def record(name, inputs):
        calls.append(inputs)
        return Attended(inputs.q, None)

    def call(x):
        params = scheme.init(jax.random.key(0), *shape[2:])
        return rp.attention(x, x, x, scheme, params, **options)

    monkeypatch.setattr(backends, "attend", record)
    jax.eval_shape(call, jax.ShapeDtypeStruct(shape, "float32"))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), calls[0])


@pytest.mark.parametrize(
    ("implementation", "options", "platform", "message"),
    [
        ("pallas", {}, "cuda", "does not run on an NVIDIA GPU"),
    ],
)
def test_what_only_one_platform_cannot_do_is_refused_there(
    implementation, options, platform, message
):
    def loss(v, x):
        key = jax.random.key(0)
        return rp.attention(
            x, x, v, implementation=implementation, dropout_key=key, **options
        ).sum()

    x = np.ones((1, 4, 1, 8), np.float32)
    traced = jax.jit(jax.grad(loss)).trace(x, x)
    traced.lower(lowering_platforms=("cpu",))
    with pytest.raises(rp.InputError, match=message):
        traced.lower(lowering_platforms=(platform,))


@dataclasses.dataclass(frozen=True)
class Mine(rp.OffsetBias):
    name = "mine"

    def bias(self, params, offsets):
        return -abs(offsets) / 2


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (rp.ALiBi() + Mine(), {}, r"a score function, which Mine\(\) needs\. Use"),
        (rp.TransformerXL(), {}, r"which TransformerXL\(clamp=None"),
        (rp.Graph(2) + rp.RoPE(), {"edges": np.zeros((1, 3, 3), int)}, r"which Graph\([^)]*\) ne"),
        (rp.RoPE(clip=1), {}, r"another product in place of q \. k, which RoPE"),
        (rp.Chunks(2), {}, r"a rule for who sees whom, which Chunks.*a window, which Chunks"),
        (rp.CoPE(), {"causal": True}, r"a scan along the keys, which CoPE"),
        (
            rp.SoftCap() + rp.Sink(),
            {},
            r"support a map of the logits, which SoftCap\([^)]*\) needs\.",
        ),
        (rp.ALiBi(), {"kv_positions": np.array([[0, 1, 3]])}, "kv_positions.*'blockwise'"),
        (rp.NoPE(), {"return_weights": True}, r"return_weights.*'dense', 'dense_cpu'\."),
    ],
)
def test_a_refusal_names_the_scheme_or_argument(scheme, options, message):
    arrays = operands(scheme, 1, 3, 3, 2, 4)
    with pytest.raises(rp.InputError, match=message):
        jax.eval_shape(
            lambda x: rp.attention(scheme=scheme, implementation="pallas", **x, **options), arrays
        )


@pytest.mark.parametrize("spec", ["bqhgd,bkhd->bhgqk", "bhgqk,bkhd->bqhgd", "bqhd,bkhd->bhqk"])
def test_the_rows_of_a_product_come_from_its_first_operand(spec):
    sizes, rng = dict(b=2, h=3, g=4, q=5, k=6, d=7), np.random.default_rng(0)
    a, b = (rng.normal(size=[sizes[x] for x in axes]) for axes in spec.partition("-")[0].split(","))
    multiply = functools.partial(product, spec, dtype="float32", precision=None)
    a, b = a.astype("float32"), b.astype("float32")
    np.testing.assert_allclose(multiply(a, b), np.einsum(spec, a, b), atol=1e-5)
    (dot,) = (x for x in jax.make_jaxpr(multiply)(a, b).eqns if x.primitive.name == "dot_general")
    assert [x.aval.shape for x in dot.invars] == [a.shape, b.shape]
