"""Says which back end each attention gets, and on an accelerator compares it with dense attention.

The kernels belong to their vendors and change with JAX, and a wrong gradient would show in no loss.
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.core.backends import BACKENDS, report
from relpos_jax.core.inputs import AttentionInputs, Extras, Pairs
from relpos_jax.core.visibility import Visibility
from relpos_jax.errors import RunError
from relpos_jax.schemes.far_keys import FarKeys
from relpos_jax.schemes.terms import Tables, Terms

logger = logging.getLogger(__name__)

_ROWS, _LENGTH, _WIDEST_CLIP, _WIDEST_WINDOW = 2, 320, 32, 200
_TOLERANCE = 0.04
"""Of the relative error. Rounding to bfloat16 gives under 0.01, and a wrong merge over 0.1."""


def watched(step: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """Wraps a jitted step, so that no result of a new kind of attention is used unchecked."""
    known: set[str] = set()

    def run(*arguments: Any) -> Any:
        with report.recording(platform) as calls:
            results = step(*arguments)
        for call in calls.values():
            if (kind := f"{call.description} {call.backend}") not in known:
                known.add(kind)
                logger.info("Attention with %s.", call)
                if platform != "cpu" and not call.backend.startswith("dense"):
                    compare_with_dense(call)
        return results

    return run


def compare_with_dense(call: report.Call) -> None:
    """Raises unless the back end agrees on a small call of the same kind, gradients included."""
    inputs = _small_like(call.inputs, packed=call.backend != "cudnn")
    wide = jax.tree.map(lambda x: x.astype("float32") if x.dtype == inputs.q.dtype else x, inputs)
    found = _results(call.backend, inputs)
    wanted = _results("dense", wide.replace(precision="highest"))
    for (path, x), y in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        # A gradient that should cancel, as that of a table with one row does, is only rounding.
        size = max(float(np.linalg.norm(y)), math.sqrt(y.size) / 10)
        if not (error := np.linalg.norm(x.astype("float32") - y) / size) <= _TOLERANCE:
            raise RunError(
                f"On this machine, {call.backend!r} attention differs from dense attention by "
                f"{error:.0%} in {jax.tree_util.keystr(path, simple=True, separator=' ')}, with "
                f"{call.description}. Nothing was saved from it. Set model.implementation to "
                "another back end, such as blockwise or dense, and report this as a fault."
            )


def _results(backend: str, inputs: AttentionInputs) -> dict[str, Any]:
    def loss(arrays: dict[str, Any], inputs: AttentionInputs) -> tuple[jax.Array, jax.Array]:
        result = BACKENDS[backend].attend(inputs.replace(**arrays))
        # A sink, so that the log-sum-exp has a gradient too.
        out = result.times(jax.nn.sigmoid(result.log_sum_exp - math.log(_LENGTH))).out
        return (out * np.random.default_rng(1).standard_normal(out.shape, np.float32)).sum(), out

    arrays = {name: getattr(inputs, name) for name in ("q", "plain_q", "k", "v", "terms")}
    gradients, out = jax.jit(jax.grad(loss, has_aux=True))(arrays, inputs)
    return jax.device_get({"the output": out, "the gradient of": gradients})


def _small_like(like: AttentionInputs, packed: bool) -> AttentionInputs:
    """Random inputs with the same type, widths, groups of heads, tables and visibility."""
    rng, dtype, seen = np.random.default_rng(0), like.q.dtype, like.pairs.visibility
    key_heads = min(like.k.shape[2], 2)
    heads = key_heads * like.q.shape[2] // like.k.shape[2]

    def draw(*shape: int, size: float = 1.0) -> np.ndarray:
        return (size * rng.standard_normal(shape)).astype(dtype)

    def queries(like: Any) -> np.ndarray:
        return draw(_ROWS, _LENGTH, heads, like.shape[3], size=2 / math.sqrt(like.shape[3]))

    def keys(like: Any) -> np.ndarray:
        return draw(_ROWS, _LENGTH, key_heads, like.shape[3])

    def tables(like: Tables) -> Tables:
        left, right = (min(x, _WIDEST_CLIP) for x in like.clip or ())

        def table(x: Any) -> np.ndarray:
            return draw(left + right + 1, heads if x.shape[1] > 1 else 1, *x.shape[2:])

        return jax.tree.map(table, like.replace(clip=(left, right), queries=None))

    slots = np.arange(_LENGTH, dtype=np.int32)
    of_queries, of_keys = slots.reshape(1, 1, -1, 1), slots.reshape(1, 1, 1, -1)
    by_offset = (x for x in like.terms.tables if x.clip is not None)
    terms: Any = Terms(tuple(x for x in map(tables, by_offset) if jax.tree.leaves(x)))
    if isinstance(far := like.terms.product, FarKeys):
        product = far.replace(
            clip=min(far.clip, 2 * _WIDEST_CLIP),
            to_left=queries(far.to_left),
            to_right=queries(far.to_right),
            keys=keys(far.keys),
            positions=(slots[None].astype(np.float32),) * 2,
        )
        terms = terms.replace(product=product)
    window: Any = seen.window and tuple(map(functools.partial(min, _WIDEST_WINDOW), seen.window))
    visibility = Visibility(seen.causal, window=window)
    if seen.kv_segment_ids is not None:
        ids = np.stack([slots < 300, (slots >= 9) * (1 + packed * (slots > 200))]).astype(np.int32)
        visibility = visibility.with_segments(ids[:, None, :, None], ids[:, None, None])
    return like.replace(
        q=queries(like.q),
        plain_q=None if like.plain_q is None else queries(like.plain_q),
        k=keys(like.k),
        v=keys(like.v),
        terms=terms,
        pairs=Pairs(jnp.asarray(of_queries), jnp.asarray(of_keys), visibility),
        return_weights=False,
        extras=Extras(),
    )
