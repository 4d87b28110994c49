"""The form that "auto" takes on a CPU for many short rows."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import relpos_jax as rp
from tests.conformance import assert_close, operands

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_halves_have_second_derivatives(dtype):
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
