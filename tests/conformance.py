"""The schemes that the conformance tests run over, and their comparison with the oracle."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

import relpos_jax as rp
from relpos_jax.core import backends, ring
from relpos_jax.schemes import SCHEMES, from_config
from tests import oracle

# Small enough that a few dozen tokens reach beyond every clip and bucket.
SMALL = {
    "shaw": {"clip": 3},
    "graph": {"num_labels": 5},
    "t5": {"num_buckets": 8, "max_distance": 9},
    "learned": {"max_length": 64},
    "shape": {"max_offset": 9, "eval_offset": 4},
    "inkling": {"extent": 5, "channels": 3},
    "deberta": {"num_buckets": 4, "max_distance": 9},
    "fire": {"threshold": 6.0, "hidden": 4},
    "forgetting": {"initial_bias": 2.0},
    "window": {"size": 6},
    "log_scale": {"train_length": 4},
    "grid": {"height": 13, "width": 5},
    "axial_rope": {"width": 5},
    "grid_bias": {"height": 13, "width": 5},
    "xpos": {"scale_base": 24.0},
    "stepped_scale": {"step": 4, "slope": 0.4},
    "soft_cap": {"cap": 1.5},
    "chunks": {"size": 3, "left": 1},
    "cope": {"max_position": 4},
    "crowding": {"clip": 2},
    "random": {"max_position": 48, "eval_length": 16},
}


def override(monkeypatch, target, name, value):
    """Changes a constant of the core, and keeps programs traced with another value out of use."""
    monkeypatch.setattr(target, name, value)
    monkeypatch.setattr(backends, "_jitted", inspect.unwrap(backends._jitted))
    monkeypatch.setattr(ring, "attend", inspect.unwrap(ring.attend))


def small(name):
    return from_config({"scheme": name, **SMALL})


REGISTERED = {name: small(name) for name in SCHEMES}
IN_ATTENTION = {name: scheme for name, scheme in REGISTERED.items() if scheme.in_attention}
VARIANTS = {
    "shaw-per-head-uneven": rp.Shaw((5, 2), per_head=True),
    "shaw-keys-clip-1": rp.Shaw(1, values=False),
    "shaw-values-left-only": rp.Shaw((9, 0), keys=False),
    "shaw-clip-0": rp.Shaw(0),
    "shaw-beyond-length": rp.Shaw(40),
    "graph-per-head": rp.Graph(5, per_head=True),
    "t5-one-sided": rp.T5Bias(8, 20, bidirectional=False),
    "xl-clamped": rp.TransformerXL(4, features=6),
    "rope-partial-yarn": rp.RoPE(
        20, interleaved=True, fraction=0.75, scaling="yarn", factor=4, train_length=64
    ),
    "rope-llama3-proportional": rp.RoPE(
        20, scaling="llama3", factor=4, train_length=16, proportion=0.75
    ),
    "rope-last-yarn-unrounded": rp.RoPE(
        20, fraction=0.75, last=True, scaling="yarn", factor=4, train_length=64, truncate=False
    )
    + small("stepped_scale+xl"),
    "rope-hope": rp.RoPE(20, scaling="hope", train_length=16),
    "grids-with-a-prefix": rp.GridBias(8, 4, prefix=2)
    + rp.GridShaw(8, 4, prefix=2)
    + rp.AxialRoPE(4, prefix=2),
    "xpos-in-a-sum": small("xpos+xl+shaw+log_scale+stepped_scale"),
    "window-wider-than-a-tile": rp.Window(11) + rp.Shaw(2),
    "for-the-kernel": small("inkling+shaw+log_scale+pope+sink"),
    "every-token-term": rp.RoPE(clip=4)
    + rp.LogScale(9, slope=0.2, shrink=True)
    + small("xl+inkling+deberta+forgetting+fire+grid+graph"),
    "window-lopsided": rp.Window((3, 12)) + rp.Shaw(5),
    "window-with-first": rp.Window((4, 2), first=2) + rp.Shaw(5) + rp.LogScale(2),
    "chunks-wider-than-a-tile": rp.Chunks(7, left=1) + rp.ALiBi(),
    "rope-clipped": rp.RoPE(clip=4),
    "rope-clipped-yarn": rp.LogScale(4)
    + rp.RoPE(20, fraction=0.5, scaling="yarn", factor=4, train_length=64, clip=3),
    "rope-clipped-window": rp.RoPE(clip=2) + rp.Window((7, 5)) + rp.Sink(),
    "rope-clipped-beyond-window": rp.RoPE(clip=4) + rp.Window((3, 9)),
    "rope-clipped-beyond-length": rp.RoPE(clip=29),
    "every-hook": small("xl+pope+shaw+chunks+soft_cap+sink+log_scale+deberta"),
    "every-scan": small("stick_breaking+soft_cap+cope+shaw+rope+log_scale"),
    "scan-in-a-window": small("cope+window+t5"),
    "scan-in-a-wide-window": rp.StickBreaking() + rp.Window(11),
    "shaw+graph": small("shaw+graph"),
    "xl+rope+shaw": small("xl+rope+shaw"),
    "every-offset-term": rp.Shaw((2, 7)) + rp.TransformerXL(4) + small("t5+alibi+rope"),
}


def causal_if_needed(scheme):
    return {"causal": True} if any(part.needs_causal for part in scheme.parts) else {}


def random_like(shapes, seed=0, std=0.7):
    """Tables of zeros would hide most faults."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: std * rng.standard_normal(x.shape, np.float32), shapes)


def operands(scheme, batch, queries, keys, heads, head_dim, kv_heads=None, seed=0):
    """The arguments of `rp.attention` that have a gradient."""
    kv = np.empty((batch, keys, kv_heads or heads, head_dim))
    params = jax.eval_shape(lambda: scheme.init(jax.random.key(0), heads, head_dim))
    q = np.empty((batch, queries, heads, head_dim))
    arrays = {"q": q, "k": kv, "v": kv, "params": params}
    if any(part.needs_inputs for part in scheme.parts):
        arrays["kv_inputs"] = np.empty((batch, keys, heads * head_dim))
    return random_like(arrays, seed)


def assert_close(actual, expected, tolerance=2e-5):
    """Compares two trees of arrays, relative to the size of each array. NaN never passes."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        x, y = oracle.float64(x), oracle.float64(y)
        assert x.shape == y.shape
        bound = tolerance * max(1, np.abs(y).max())
        np.testing.assert_allclose(x, y, 0, bound, False, jax.tree_util.keystr(path))


def assert_gradients(gradients, function, point, tolerance=5e-5):
    """Compares each array's gradient with central differences of a float64 function."""
    rng, step = np.random.default_rng(1), 1e-6
    leaves, structure = jax.tree.flatten(oracle.float64(point))
    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        gradient = oracle.float64(gradient)
        for direction in rng.standard_normal((2, *gradient.shape)):
            above, below = (
                function(structure.unflatten([*leaves[:index], moved, *leaves[index + 1 :]]))
                for moved in (leaves[index] + step * direction, leaves[index] - step * direction)
            )
            error = abs((gradient * direction).sum() - (above - below) / (2 * step))
            assert error <= tolerance * max(1, np.linalg.norm(gradient)), jax.tree_util.keystr(path)


def dropout_factors(shape, **dropout):
    """What dropout multiplies the weights [b, h, q, k] by, read off plain uniform attention."""
    batch, heads, queries, keys = shape
    q, k = (np.zeros((batch, n, heads, 1), np.float32) for n in (queries, keys))
    v = np.tile(np.eye(keys, dtype=np.float32)[None, :, None], (batch, 1, heads, 1))
    out = jax.jit(lambda v: rp.attention(q, k, v, implementation="dense", **dropout))(v)
    kept = np.asarray(out).swapaxes(1, 2) > 0
    assert 0 < kept.mean() < 1
    return kept / (1 - dropout["dropout_rate"])


def check(scheme, arrays, implementation, tolerance=2e-5, jit=jax.jit, **options):
    """Asserts that the output of `rp.attention` and all its gradients are the oracle's."""
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    fixed = {name: x for name, x in options.items() if name not in traced}
    batch, queries, heads, _ = arrays["q"].shape
    cotangent = np.random.default_rng(2).standard_normal(
        (batch, queries, heads, arrays["v"].shape[-1]), np.float32
    )

    def loss(arrays, traced, cotangent):
        out = rp.attention(
            scheme=scheme, implementation=implementation, **arrays, **traced, **fixed
        )
        return jnp.sum(out * cotangent), out

    gradients, out = jit(jax.grad(loss, has_aux=True))(arrays, traced, cotangent)

    options.pop("sequence_axis", None)
    if dropout := {name: options.pop(name) for name in list(options) if "dropout" in name}:
        shape = (batch, heads, queries, arrays["k"].shape[1])
        options["dropout"] = dropout_factors(shape, **dropout)

    def literal(arrays):
        return oracle.attention(scheme=scheme, **arrays, **options)

    assert out.dtype == arrays["q"].dtype
    assert_close(out, literal(arrays), tolerance)
    assert_gradients(gradients, lambda x: (literal(x) * cotangent).sum(), arrays, 2.5 * tolerance)
    return out, gradients
