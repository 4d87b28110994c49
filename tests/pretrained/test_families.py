"""The families with RoPE, ALiBi or DeBERTa's tables, in use. test_parity.py has their logits."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from etils import epath

from relpos_jax import RoPE, pretrained, training
from relpos_jax import config as configs
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from relpos_jax.pretrained import description
from relpos_jax.pretrained.model import param_shapes
from relpos_jax.studies.phase_shift import study
from tests.pretrained import tiny
from tests.tasks.classification.test_task import settings
from tests.tasks.language_model import toy
from tests.tasks.language_model.test_retrofit import configure, make_task

CAUSAL = ["llama", "mistral", "qwen2", "qwen3", "smollm3", "gpt_neox", "bloom"]
YARN = {"rope_type": "yarn", "factor": 2.0}
logits = jax.jit(pretrained.Model.logits)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "short_factor is None"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "one set for all layers"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor is None"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is True"),
        ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 7}}, r"as \[5, 7\]"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ("llama", {"attention_bias": True}, r"missing: layers\.0\.self_attn\.k_proj\.bias"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_window in use is None"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ("gemma3_text", {"rope_parameters": YARN}, "key of rope_parameters is 'rope_type'"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("modernbert", {"classifier_activation": "silu"}, "classifier_activation is 'silu'"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers is .* 2 layers"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "post_layernorm is True"),
        ("bloom", {"pretraining_tp": 2, "slow_but_exact": True}, "slow_but_exact is True"),
        ("deberta-v2", {"pos_att_type": ["c2p"]}, r"pos_att_type is \['c2p'\]"),
        ("deberta-v2", {"position_buckets": 16}, "position_buckets is 16"),
        ("deberta-v2", {"position_buckets": 6}, r"rel_embeddings\.\w+ has shape \(16, 2, 8\)"),
        ("deberta-v2", {"conv_groups": 2}, "conv_groups is 2"),
        ("deberta-v2", {"embedding_size": 8}, "embedding_size is 8"),
        ("deberta-v2", {"norm_rel_ebd": "layer_norm"}, r"missing: encoder\.LayerNorm\.weight"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(
    folders, tmp_path, family, options, message
):
    config = json.loads((folders(family) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | options))
    (tmp_path / "model.safetensors").symlink_to(folders(family) / "model.safetensors")
    with pytest.raises(InputError, match=f"Cannot import .*{message}"):
        pretrained.load(tmp_path)


@pytest.mark.parametrize("family", [*CAUSAL, "deberta-v2", "gemma2", "gemma3_text", "modernbert"])
def test_a_run_can_store_all_but_the_weights(folders, tmp_path, family):
    model = pretrained.load(folders(family))
    description.write(model, epath.Path(tmp_path))
    stored = description.read(epath.Path(tmp_path))
    assert (stored.arch, stored.train_length) == (model.arch, model.train_length)
    assert model.train_length == {"bloom": None, "deberta-v2": 16}.get(family, 64)


@pytest.mark.parametrize("kind", ["type", "rope_type"])
def test_scaling_that_is_added_by_hand_keeps_the_base(tmp_path, kind):
    saved = {"rope_type": "default", "rope_theta": 1e6}
    added = {kind: "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    model = pretrained.load(
        tiny.write(tmp_path, "qwen3", rope_parameters=saved, rope_scaling=added)
    )
    assert model.arch.position == RoPE(1e6, scaling="yarn", factor=4.0, train_length=16)


def test_weights_can_stay_in_bfloat16(folders):
    wide, narrow = (pretrained.load(folders("qwen3"), dtype=x) for x in ("float32", "bfloat16"))
    assert {x.dtype.name for x in jax.tree.leaves(narrow.params)} == {"bfloat16"}
    tokens = Tokens(np.arange(12)[None])
    found, expected = logits(narrow, tokens), logits(wide, tokens)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())
    with pytest.raises(InputError, match="dtype is 'float16'"):
        pretrained.load(folders("qwen3"), dtype="float16")


@pytest.mark.slow
def test_loading_needs_little_more_memory_than_the_weights(folders, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8}
    tiny.write(tmp_path, "llama", **sizes, vocab_size=8192)
    code = (
        "import sys, jax, psutil, relpos_jax as rp\n"
        "rp.pretrained.load(sys.argv[1]); before = psutil.Process().memory_info().rss\n"
        "model = rp.pretrained.load(sys.argv[2], dtype='bfloat16')\n"
        "peak = open('/proc/self/status').read().split('VmHWM:')[1].split()[0]\n"
        "print((1024 * int(peak) - before) / sum(x.nbytes for x in jax.tree.leaves(model)))"
    )
    if sys.platform != "linux":
        pytest.skip("reads the peak of memory from /proc")
    # The file is in float32, twice the size of the result.
    ratio = float(subprocess.check_output([sys.executable, "-c", code, folders("llama"), tmp_path]))
    assert 0.9 < ratio < 1.3


def test_debertas_convolution_stops_at_the_end_of_a_packed_text(tmp_path):
    model = pretrained.load(tiny.write(tmp_path, "deberta-v2", conv_kernel_size=3))
    ids = np.arange(10, 20)[None]
    packed = logits(model, Tokens(ids, np.repeat([[1, 2]], 5, axis=1)))
    np.testing.assert_allclose(
        packed.reshape(2, 5, -1), logits(model, Tokens(ids.reshape(2, 5))), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [*CAUSAL, "deberta-v2"])
def test_a_shift_of_all_tokens_changes_nothing(folders, tmp_path, family):
    (tmp_path / "text").write_text("a longer line\nand a short one\n")
    options = study.Settings(data=str(tmp_path / "text"), all_tokens=True)
    results, _ = study.measure("perplexity", str(folders(family)), [0, 5000], options, [])
    first, second = (row["perplexity"] for row in results["rows"])
    assert first == pytest.approx(second, rel=1e-4) and first > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "smollm3", "gpt_neox", "bloom"])
def test_fine_tuning_lowers_the_loss_and_the_run_opens(folders, tmp_path, family):
    changes = {"pretrained.fade_steps": 0, "optimizer.learning_rate": 0.02, "train.steps": 4}
    config = configure(tmp_path, folders(family), **changes, **{"position.scheme": "none"})
    training.train(config, tmp_path / "run")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    losses = [row["valid_loss"] for row in rows if "valid_loss" in row]
    assert losses[-1] < losses[0] - 0.1
    tuned, original = pretrained.load(tmp_path / "run"), pretrained.load(folders(family))
    for layer in range(2):
        assert len({x.arch.position.for_layer(layer).parts for x in (tuned, original)}) == 1
    assert tuned.train_length == (original.train_length or 8)


@pytest.mark.slow
def test_deberta_learns_to_classify(tmp_path):
    changes = {"train.steps": 30, "optimizer.warmup_steps": 1, "optimizer.learning_rate": 0.01}
    own = settings(tmp_path, "deberta-v2") | changes | {"shift.test": (0,), "model.dropout": 0.0}
    assert (
        training.train(configs.load("classification", own), tmp_path / "run").results["accuracy"]
        > 0.9
    )


def test_a_config_can_choose_llamas_layers(folders, tmp_path):
    llama = pretrained.load(folders("llama"))
    sizes = ("features", "num_heads", "num_kv_heads", "num_layers", "mlp_features")
    changes = {f"model.{name}": str(getattr(llama.arch, name)) for name in sizes}
    changes |= {"model.rms_norm": "true", "model.gated_mlp": "true", "model.activation": "silu"}
    changes |= {"model.biases": "false", "model.tied": "false", "position.scheme": "rope"}
    arch = toy.make_task(tmp_path, **changes)._architecture(tiny.VOCAB)
    assert jax.tree.structure(param_shapes("causal", arch)) == jax.tree.structure(llama.params)
    # Only the token embeddings are scaled otherwise.
    params = jax.tree.map(np.array, llama.params)
    params["embedding"]["table"] /= arch.features**0.5
    tokens = Tokens(np.arange(12)[None])
    found = logits(llama.replace(arch=arch, params=params), tokens)
    np.testing.assert_allclose(found, logits(llama, tokens), atol=1e-4)


def test_a_description_without_a_training_length_takes_that_of_the_table(folders, tmp_path):
    description.write(pretrained.load(folders("gpt2")), epath.Path(tmp_path))
    stored = json.loads((tmp_path / description.FILE).read_text())
    stored["train_length"] = None
    (tmp_path / description.FILE).write_text(json.dumps(stored))
    assert description.read(epath.Path(tmp_path)).train_length == 64


def test_fine_tuning_may_name_what_the_model_has(folders, tmp_path):
    changes = {"pretrained.fade_steps": 0, "model.rms_norm": True}
    make_task(tmp_path, folders("llama"), **changes).prepare()
    with pytest.raises(InputError, match=r"model\.num_layers is 3, but .* has 2"):
        make_task(tmp_path, folders("llama"), **changes, **{"model.num_layers": 3}).prepare()
