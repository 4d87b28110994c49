"""Google's flash kernel for TPUs, splash attention. On a CPU it is interpreted."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import config
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from relpos_jax.core import meshes
from relpos_jax.core.backends.flash import vendor
from relpos_jax.core.backends.flash.kernel import Ids, Kernel, Shape
from relpos_jax.core.backends.flash.vendor import Arrays
from relpos_jax.core.inputs import AttentionInputs
from relpos_jax.core.visibility import HIDDEN
from relpos_jax.errors import InputError

_WIDEST = 256
"""Wider blocks of 512 tokens would about fill the 16 MiB that a kernel gets of a v4 or v5e."""

LONGEST = 2**18
"""Splash keeps 3 bytes for each pair of blocks in the chip's 1 MiB of scalar memory."""


def check(inputs: AttentionInputs) -> None:
    """Raises where the TPU's compiler is expected to fail."""
    if any(device.device_kind in ("TPU v2", "TPU v3") for device in jax.local_devices()):
        raise InputError("it needs a TPU v4 or later")
    if max(inputs.k.shape[3], inputs.v.shape[3]) > _WIDEST:
        raise InputError(f"heads may be at most {_WIDEST} wide")


@functools.cache
def kernel(interpret: bool, precision: str) -> Kernel:
    # A TPU's products are 128 wide, however narrow the band is.
    return Kernel(functools.partial(_run, interpret, precision), _block, least_block=128)


def _block(length: int) -> int:
    """The largest block that adds at most an eighth to the length: each has a fixed cost."""
    return next((size for size in (512, 256) if -length % size <= length / 8), 128)


def _run(
    interpret: bool,
    precision: str,
    of_queries: Arrays,
    of_keys: Arrays,
    ids: Ids | None,
    shape: Shape,
) -> tuple[Any, Any]:
    def swapped(arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.swapaxes(1, 2), arrays)

    def run_pass(*arrays: Arrays) -> tuple[Arrays, Arrays]:
        with jax.default_matmul_precision(precision), jax.enable_x64(False):
            return vendor.run_pass(functools.partial(_attend, shape, interpret), *arrays)

    call = vendor.folding_vmap(functools.partial(_when_lowered, run_pass))
    of_queries, of_keys = swapped(call(*swapped((of_queries, of_keys)), tuple(ids or ())))
    if ids is None or of_keys:
        return of_queries, of_keys
    out, log_sum_exp = of_queries
    sees = (ids.queries[..., None] != 0) & (log_sum_exp > HIDDEN)  # To splash, 0 is just an id.
    return (out, jnp.where(sees, log_sum_exp, HIDDEN)), ()


def _attend(shape: Shape, interpret: bool, q: Array, k: Array, v: Array, *ids: Array) -> Array:
    # Pallas is slow to import, and seldom needed.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    lengths = q.shape[2], k.shape[2]
    mask: splash.Mask = (splash.CausalMask if shape.causal else splash.FullMask)(lengths)
    if shape.window is not None:
        mask = splash.LocalMask(lengths, (shape.window - 1, 0), offset=0)
    rows, columns = (next(x for x in (512, 256, 128) if n % x == 0) for n in lengths)
    sizes: dict[str, Any] = {f"block_q{x}": rows for x in ("", "_dq", "_dkv")}
    sizes |= {f"block_kv{x}": columns for x in ("", "_dq", "_dkv")}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * q.shape[1]),
        block_sizes=splash.BlockSizes(**sizes),
        interpret=interpret,
    )
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(*ids) if ids else None)


def _when_lowered(function: Callable[..., Any], *arrays: Any) -> Any:
    """Puts the call off until the program is lowered.

    A TPU kernel must be split by hand, and under `jit(in_shardings=...)` the number of devices is
    known only then. Also, a program for another platform never pays for tracing the kernel.
    """
    leaves, tree = jax.tree.flatten(arrays)
    (q, *saved), (k, v), _ = jax.tree.map(jax.typeof, arrays)
    rows = jax.typeof(jnp.zeros_like(leaves[0], jnp.float32)[..., 0])
    results = ((q,), (k, v)) if saved else ((q.update(shape=(*rows.shape, v.shape[3])), rows), ())
    types, of_results = jax.tree.flatten(results)

    def flat(leaves: Arrays) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))

    return jax.tree.unflatten(of_results, _later.bind(*leaves, function=flat, types=tuple(types)))


def _lower(context: Any, *operands: Any, function: Callable[..., Any], types: Any) -> Any:
    mesh = next((x.sharding.mesh for x in context.avals_in if not x.sharding.mesh.empty), None)
    count = getattr(context.module_context.axis_context, "num_devices", 1)
    if mesh is None and count > 1:
        mesh = AbstractMesh((count,), ("devices",))
    # In a `shard_map`, splash cannot say how its results vary between devices. `types` has.
    plain = {
        name: [jax.core.ShapedArray(x.shape, x.dtype) for x in getattr(context, name)]
        for name in ("avals_in", "avals_out")
    }
    split = mlir.lower_fun(lambda *arrays: meshes.on_each_device(function, arrays, mesh))
    with config._check_vma(False):
        return split(context.replace(**plain), *operands)


_later = Primitive("splash_attention")
_later.multiple_results = True
_later.def_abstract_eval(lambda *_, function, types: types)
_later.def_impl(
    lambda *arrays, **params: jax.jit(functools.partial(_later.bind, **params))(*arrays)
)
mlir.register_lowering(_later, _lower)
