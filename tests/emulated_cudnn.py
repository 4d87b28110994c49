"""Gives cuDNN's two primitives a rule for the CPU, so that all that JAX puts around them runs.

Like cuDNN, it rounds the weights to half precision, and its backward pass trusts the output and the
log-sum-exp that it is handed. What cuDNN leaves undefined is NaN here.
"""

import contextlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir


def _logits(q, k, lengths, mask_type, sliding_window_length, scale, **_):
    """Also returns which queries and keys lie within the lengths."""
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    assert i.size % 2 == j.size % 2 == 0 and q.shape[3] % 8 == 0
    if "PADDING" not in mask_type.name:
        lengths = jnp.array([[i.size], [j.size]])
    real = i[:, 0] < lengths[0][:, None], j < lengths[1][:, None]
    seen = real[0][:, None, :, None] & real[1][:, None, None]
    if "CAUSAL" in mask_type.name:
        seen &= (j <= i) & (i - j < (sliding_window_length or i.size))
    return jnp.where(seen, scale * _product("bqhd,bkhd->bhqk", q, k), -jnp.inf), *real


def _product(spec, a, b):
    heads = a.shape[spec.index("h")]
    return jnp.einsum(spec, a.astype("float32"), b.astype("float32").repeat(heads // b.shape[2], 2))


def _only(real, x, filler=jnp.nan):
    return jnp.where(real[:, :, None, None], x, filler)


def _forward(q, k, v, _bias, *rest, is_training, **options):
    logits, real, _ = _logits(q, k, rest[:2], **options)
    log_sum_exp = jax.nn.logsumexp(logits, -1)
    weights = jnp.exp(logits - log_sum_exp[..., None]).astype(q.dtype)
    out = _only(real, _product("bhqk,bkhd->bqhd", weights, v)).astype(q.dtype)
    return [out, jnp.where(real[:, None], log_sum_exp, jnp.nan)][: 1 + is_training]


def _backward(q, k, v, _bias, *rest, **options):
    logits, real_queries, real_keys = _logits(q, k, rest[:2], **options)
    log_sum_exp, out, d_out = (x.astype("float32") for x in rest[-3:])
    weights = jnp.where(logits > -jnp.inf, jnp.exp(logits - log_sum_exp[..., None]), 0)
    mean = (out * d_out).sum(-1).swapaxes(1, 2)[..., None]
    d_logits = (weights * (_product("bqhd,bkhd->bhqk", d_out, v) - mean)).astype(q.dtype)

    def to_keys(by_pair, of_queries):
        by_head = _product("bhqk,bqhd->bkhd", by_pair, of_queries)
        return _only(real_keys, by_head.reshape(*k.shape[:3], -1, k.shape[3]).sum(3))

    dq = _only(real_queries, _product("bhqk,bkhd->bqhd", d_logits, k))
    gradients = dq, to_keys(d_logits, q), to_keys(weights.astype(q.dtype), d_out)
    return [x.astype(q.dtype) for x in gradients]


mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


def with_library():
    """JAX finds cuDNN."""
    versions = types.SimpleNamespace(cudnn_get_version=lambda: 91200)
    return mock.patch.object(fused, "cuda_versions", versions)


@contextlib.contextmanager
def with_its_own_output():
    """The backward pass goes wrong in the way that no loss would show."""

    def backward(q, k, v, bias, *rest, **options):
        own, _ = _forward(q, k, v, bias, *rest, is_training=True, **options)
        return _backward(q, k, v, bias, *rest[:-2], jnp.nan_to_num(own), rest[-1], **options)

    mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(backward), "cpu")
    try:
        yield
    finally:
        mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


@contextlib.contextmanager
def as_on_a_gpu():
    """Attention also takes the branches of an NVIDIA GPU."""

    def choose(*args, default, **branches):
        # Only a CPU's own branch multiplies half precision rightly on a CPU.
        return branches.get("cuda", branches.get("cpu", default))(*args)

    with with_library(), mock.patch.object(jax.lax, "platform_dependent", choose):
        yield
