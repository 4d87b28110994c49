"""What a new user does first, with whatever versions are installed. Run it in an empty folder."""

import importlib
import importlib.metadata
import json
import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import relpos_jax as rp
from relpos_jax import cli, training

SWEEP = """
from relpos_jax.config import load

SEEDS = (0,)

def get_config():
    less = {"model.num_layers": 1, "data.buckets": 1, "decode.length_extra": 4}
    return load("quickstart", {"train.steps": 40, **less})

def sweep(add):
    add({}, name="shaw")
"""


def modules_import() -> None:
    assert Path(rp.__file__).is_relative_to(sys.prefix), f"{rp.__file__} is not the installed wheel"
    for module in pkgutil.walk_packages(rp.__path__, "relpos_jax."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "lm_eval"):  # for a benchmark's rival, and in an extra
                raise


def layers_agree() -> None:
    x, position = jax.random.normal(jax.random.key(0), (2, 10, 16)), rp.RoPE() + rp.Shaw(clip=4)
    module = rp.nnx.MultiHeadAttention(2, 16, position=position, decode=False, rngs=nnx.Rngs(0))
    expected = nnx.jit(lambda module, x: module(x, causal=True))(module, x)
    variables = {"params": nnx.to_pure_dict(nnx.state(module, nnx.Param))}
    assert np.std(expected) > 0.1
    for name in ("dense", "blockwise", "pallas_tpu"):
        layer = rp.linen.MultiHeadAttention(num_heads=2, position=position, implementation=name)
        found = jax.jit(layer.apply, static_argnames="causal")(variables, x, causal=True)
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)


def flash_kernels_agree() -> None:
    """They depend on what JAX saves for a kernel's backward pass, which any release may change."""
    emulation = runpy.run_path(str(Path(__file__).parents[1] / "tests/emulated_cudnn.py"))
    scheme, ids = rp.Shaw(clip=3) + rp.Sink(), np.array([[0] * 2 + [1] * 22] * 2)
    shapes: list[Any] = [np.empty((2, 24, heads, 8)) for heads in (2, 1, 1)]
    shapes.append(scheme.init(jax.random.key(0), num_heads=2, head_dim=8))
    rng = np.random.default_rng(0)
    arrays = jax.tree.map(lambda x: rng.normal(0, 0.7, x.shape).astype("float16"), shapes)

    def gradients(name: str) -> list[jax.Array]:
        def loss(arrays: list[Any]) -> jax.Array:
            q, k, v, params = arrays
            q, k, v = (x.astype("float16" if name == "cudnn" else "float32") for x in (q, k, v))
            options: Any = {"causal": True, "kv_segment_ids": ids, "implementation": name}
            return jax.numpy.sin(rp.attention(q, k, v, scheme, params, **options)).sum()

        return jax.tree.leaves(jax.jit(jax.grad(jax.checkpoint(loss)))(arrays))

    found = {"splash": gradients("splash")}
    with emulation["as_on_a_gpu"]():
        found["cudnn"] = gradients("cudnn")
    for index, expected in enumerate(gradients("dense")):
        for name, leaves in found.items():
            bound = 5e-3 * float(abs(expected).max())
            np.testing.assert_allclose(leaves[index], expected, 0, bound, False, name)


def a_hub_model_reads_text() -> None:
    model = rp.pretrained.load("distilbert/distilgpt2")
    ids = jax.numpy.array(model.tokenizer.encode(["The Statue of Liberty is in New"]))
    logits = jax.jit(rp.pretrained.Model.logits)(model, rp.models.Tokens(ids))
    assert model.tokenizer.decode([logits[0, -1].argmax()]) == " York"


def a_sweep_trains_and_reports() -> None:
    Path("small.py").write_text(SWEEP)
    for command in ("sweep --config small.py --workdir runs", "report --workdir runs"):
        sys.argv = ["relpos", *command.split()]
        cli.main()
    assert "shaw" in Path("runs/report.md").read_text() and any(Path("runs").glob("*.png"))
    (run,) = (path.parent for path in Path("runs").rglob("results.json"))
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["valid_loss"] < 2, last  # A uniform guess among 23 words has 3.1.
    assert any(run.glob("checkpoints/*/commit_success.txt")), "Runs in the cloud need orbax's mark."
    training.open_run(run)


def the_check_passes() -> None:
    sys.argv = ["relpos", "check", "--parts=backends", "--implementations=dense"]
    cli.main()
    assert json.loads(Path("runs/check/results.json").read_text())["verdict"] == "passed"


if __name__ == "__main__":
    names = ["jax", "flax", "numpy", "orbax-checkpoint", "tokenizers", "huggingface-hub"]
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in names), flush=True)
    modules_import()
    layers_agree()
    flash_kernels_agree()
    a_hub_model_reads_text()
    a_sweep_trains_and_reports()
    the_check_passes()
