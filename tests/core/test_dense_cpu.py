"""The form that "auto" takes on a CPU for many rows."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import relpos_jax as rp
from relpos_jax.core.backends import dense_cpu
from tests.conformance import assert_close, check, operands, override

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "scheme", [rp.Shaw(2), rp.Shaw(4, per_head=True) + rp.T5Bias(), rp.DeBERTa(4, 8) + rp.RoPE()]
)
def test_rows_too_long_to_halve_are_the_literal_formula(scheme, monkeypatch):
    override(monkeypatch, dense_cpu, "LONGEST", 4)
    arrays = operands(scheme, 4, 7, 9, 4, 2)
    check(scheme, arrays | {x: arrays[x][:, :, :2] for x in "kv"}, "dense_cpu", causal=True)


@slow
@pytest.mark.parametrize("longest", [4, 5])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_has_second_derivatives(dtype, longest, monkeypatch):
    override(monkeypatch, dense_cpu, "LONGEST", longest)
    scheme = rp.Shaw(2)
    arrays = jax.tree.map(lambda x: x.astype(dtype), operands(scheme, 4, 5, 5, 2, 4))

    def curvature(implementation):
        def loss(x):
            return (rp.attention(**x, scheme=scheme, implementation=implementation) ** 2).sum()

        return jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))(arrays)

    assert_close(curvature("dense_cpu"), curvature("dense"), 2e-5 if dtype == "float32" else 3e-2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_that_devices_share_is_not_halved(kind):
    def halved(devices):
        mesh = jax.make_mesh((devices,), ("data",), (kind,), devices=jax.devices()[:devices])
        sharding = NamedSharding(mesh, PartitionSpec("data"))
        x = jax.ShapeDtypeStruct((128, 32, 4, 8), "float32", sharding=sharding)
        return "concatenate" in jax.jit(lambda x: rp.attention(x, x, x)).lower(x).as_text()

    assert halved(1)
    assert not halved(4)
