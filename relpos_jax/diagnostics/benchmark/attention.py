"""Attention alone, forward and backward, beside the ways that others compute it."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax import schemes
from relpos_jax.core.attention import attention
from relpos_jax.diagnostics.benchmark.race import (
    PYTORCH,
    Contender,
    Contenders,
    Row,
    Rules,
    pytorch_peers,
    race,
    temporary_bytes,
)

Shape = tuple[int, int, int, int]
"""Batch, length, heads, head width."""

CLIP = 16


def compare(
    shape: Shape, names: Sequence[str], implementations: Sequence[str], dtype: str, rules: Rules
) -> list[Row]:
    """Times the named schemes and the peers. PyTorch is the baseline, or else Flax."""
    host = operands(shape)
    arrays = [jnp.asarray(x, dtype) for x in host]

    def peer(function: Callable[..., jax.Array], *params: Any) -> Contender:
        return Contender.compile(both_ways(function), *arrays, *params)

    contenders = {
        **_fastest_peer(host, dtype, causal=False),
        "Flax, no positions": peer(nn.dot_product_attention),
        "jax.nn, no positions": peer(jax.nn.dot_product_attention),
        "the paper's form of Shaw": peer(papers_form, parameters(schemes.Shaw(CLIP), shape)),
    }
    raced = {name: named(name) for name in names}
    keys_only = schemes.Shaw(CLIP, values=False)
    peers = _shaw_in_pytorch(host, np.array(parameters(keys_only, shape)["keys"][:, 0]), dtype)
    if any(x.refusal is None for x in peers.values()):
        raced["shaw, keys only"] = keys_only
    if _is_nvidia():
        cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        contenders["cuDNN, no positions"] = Contender.of_peer(lambda: peer(cudnn))
    for name, scheme in raced.items():
        for implementation in implementations:
            label = name if implementation == "auto" else f"{name}, {implementation}"
            contenders[label] = ours(scheme, arrays, implementation=implementation)
    return race(contenders | peers, rules)


def causal(shape: Shape, dtype: str) -> Contenders:
    host = operands(shape)
    arrays = [jnp.asarray(x, dtype) for x in host]
    raced = {name: ours(named(name), arrays, causal=True) for name in ("none", "shaw")}
    return _fastest_peer(host, dtype, causal=True) | raced


def ours(scheme: schemes.Scheme, arrays: Sequence[jax.Array], **options: Any) -> Contender:
    params = parameters(scheme, arrays[0].shape)
    return Contender.compile(both_ways(with_scheme(scheme, **options)), *arrays, params)


def operands(shape: Shape) -> list[np.ndarray]:
    """The output's cotangent, q, k and v."""
    return list(np.random.default_rng(0).standard_normal((4, *shape), np.float32))


def describe(shape: Shape) -> str:
    return "batch {}, length {}, {} heads of {}".format(*shape)


def _is_nvidia() -> bool:
    return "cuda" in jax.devices()[0].client.platform_version


def _fastest_peer(arrays: list[np.ndarray], dtype: str, *, causal: bool) -> Contenders:
    if jax.default_backend() == "cpu" and (pytorch := pytorch_peers()):
        return {"PyTorch, no positions": pytorch.fused(arrays, dtype, causal)}
    return {}


def _shaw_in_pytorch(arrays: list[np.ndarray], table: np.ndarray, dtype: str) -> Contenders:
    if _is_nvidia():
        # Whatever is wrong with PyTorch, even its absence, goes into this row.
        flex = Contender.of_peer(
            lambda: importlib.import_module(PYTORCH).flex_shaw_keys(arrays, table, dtype)
        )
        return {"FlexAttention, Shaw keys only": flex}
    if jax.default_backend() == "cpu" and (pytorch := pytorch_peers("transformers")):
        return {"transformers, Shaw keys only": pytorch.shaw_keys(arrays, table, dtype)}
    return {}


def memory(shape: Shape, names: Sequence[str], dtype: str) -> list[Row]:
    """Compiles, and does not run, each scheme at this length and at ten times as much."""
    rows = []
    for name in names:
        scheme = named(name)
        function = jax.jit(both_ways(with_scheme(scheme)))
        for length in (shape[1], 10 * shape[1]):
            x = jax.ShapeDtypeStruct((shape[0], length, *shape[2:]), dtype)
            size = temporary_bytes(function.lower(x, x, x, x, parameters(scheme, shape)).compile())
            rows.append({"name": f"{name}, length {length}", "temporary_bytes": size})
    return rows


def papers_form(q: jax.Array, k: jax.Array, v: jax.Array, params: Any) -> jax.Array:
    """Section 3.3 of Shaw et al. 2018: a vector for every pair, shared by the heads."""
    slots = jnp.arange(q.shape[1])
    labels = jnp.clip(slots - slots[:, None], -CLIP, CLIP) + CLIP
    keys, values = (params[name][labels, 0].astype(q.dtype) for name in ("keys", "values"))
    q = q * q.shape[-1] ** -0.5
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) + jnp.einsum("bqhd,qkd->bhqk", q, keys)
    p = jax.nn.softmax(logits)
    return jnp.einsum("bhqk,bkhd->bqhd", p, v) + jnp.einsum("bhqk,qkd->bqhd", p, values)


def named(name: str) -> schemes.Scheme:
    return schemes.from_config({"scheme": name, "shaw": {"clip": CLIP}})


def parameters(scheme: schemes.Scheme, shape: Sequence[int]) -> Any:
    return jax.jit(scheme.init, static_argnums=(1, 2))(jax.random.key(0), *shape[2:])


def with_scheme(scheme: schemes.Scheme, **options: Any) -> Callable[..., jax.Array]:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, params: Any) -> jax.Array:
        reads_input = any(part.needs_inputs for part in scheme.parts)
        # The keys stand in for the layer's input, which is as wide.
        inputs: Any = {"kv_inputs": k.reshape(*k.shape[:2], -1)} if reads_input else {}
        return attention(q, k, v, scheme, params, **inputs, **options)

    return attend


def both_ways(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    """The output and every gradient, for a cotangent that the compiler cannot see."""

    def run(d_out: jax.Array, *args: Any) -> Any:
        out, pull = jax.vjp(function, *args)
        return out, pull(d_out)

    return run
