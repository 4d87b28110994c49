"""Draws schemes.png in docs/, from the schemes' own code."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import relpos_jax as rp

LENGTH, HEADS, WIDTH = 32, 4, 32
POSITIONS = jnp.arange(LENGTH)[None]
KEY = jax.random.key(0)


def logits(scheme: rp.Scheme, causal: bool = False, edges: jax.Array | None = None) -> np.ndarray:
    """One head's logits among identical tokens, less each query's own, scaled to at most 1."""

    def attend(key: jax.Array) -> jax.Array:
        x = jnp.ones((1, LENGTH, HEADS, WIDTH))
        params = scheme.init(key, HEADS, WIDTH)
        _, weights = rp.attention(
            x, x, x, scheme, params, causal=causal, edges=edges, return_weights=True
        )
        return weights[0, 0] / weights[0, 0].diagonal()[:, None]

    logs = np.ma.log(np.asarray(jax.jit(attend)(KEY)))
    return logs / max(np.abs(logs).max(), 0.01)


def embedding(scheme: rp.Scheme) -> np.ndarray:
    return np.asarray(scheme.embed(scheme.init_embedding(KEY, WIDTH), POSITIONS, WIDTH))[0]


def positions(scheme: rp.Scheme, draws: int = 5) -> np.ndarray:
    rows = POSITIONS.repeat(draws, 0)
    return np.asarray(jax.jit(scheme.reposition)(rows, rows * 0 + 1, jax.random.split(KEY, draws)))


def main() -> None:
    parent = (jnp.arange(LENGTH) - 1) // 2
    tree = (parent[:, None] == POSITIONS) + 2 * (parent == POSITIONS.T)
    attention = {
        "Shaw, clip 4": logits(rp.Shaw(4)),
        "Graph, a binary tree": logits(rp.Graph(3), edges=tree[None]),
        "T5Bias, 16 buckets": logits(rp.T5Bias(16, 32)),
        "TransformerXL": logits(rp.TransformerXL()),
        "ALiBi": logits(rp.ALiBi()),
        "RoPE": logits(rp.RoPE()),
        "NoPE, causal": logits(rp.NoPE(), causal=True),
    }
    inputs = {"Sinusoidal": embedding(rp.Sinusoidal()), "Learned": embedding(rp.Learned(LENGTH))}
    moved = {
        "SHAPE": positions(rp.SHAPE(100)),
        "RandomPositions": positions(rp.RandomPositions(128)),
    }

    plt.rcParams.update({"font.size": 8, "axes.titlesize": 8.5})
    figure, grid = plt.subplots(3, 4, figsize=(8.4, 6.3), layout="constrained")
    for axes, (title, image) in zip(grid.flat, attention.items(), strict=False):
        shown = axes.imshow(image, cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set(title=title, xlabel="key", ylabel="query", facecolor="gray")
    grid[1, 3].axis("off")
    label = "logit or embedding,\nscaled per panel"
    figure.colorbar(shown, grid[1, 3].inset_axes((0.1, 0, 0.08, 1)), label=label)
    for axes, (title, image) in zip(grid[2, :2], inputs.items(), strict=True):
        axes.imshow(image / np.abs(image).max(), cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set(title=f"{title}, at the input", xlabel="channel", ylabel="position")
    for axes, (title, rows) in zip(grid[2, 2:], moved.items(), strict=True):
        axes.plot(rows.T, ".", markersize=3)
        axes.set(title=f"{title}, 5 draws", xlabel="token", ylabel="position", box_aspect=1)
    figure.savefig(Path(__file__).parents[1] / "schemes.png", dpi=100)


if __name__ == "__main__":
    main()
