"""Imported models against transformers."""

import copy
import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest

from relpos_jax import RoPE, models, pretrained
from relpos_jax.models import Tokens
from relpos_jax.pretrained import weights
from relpos_jax.pretrained.families import FAMILIES
from tests.pretrained import hub, tiny

pytestmark = pytest.mark.slow

CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def compare(torch, model, peer, ids, types, tolerance):
    """Checks the logits and attention weights of two rows, the second of them padded."""
    ids, types = np.array(ids), np.array(types)
    seen = np.ones_like(ids)
    seen[1, -3:] = 0
    inputs = {"input_ids": ids, "attention_mask": seen}
    target, scored = None, seen != 0
    if model.kind == "masked":
        inputs["token_type_ids"] = types
    if model.kind == "encoder-decoder":
        inputs["decoder_input_ids"] = np.roll(ids, 1, axis=1)[:, :-2]
        target, scored = Tokens(inputs["decoder_input_ids"]), np.ones_like(scored[:, :-2])
    with torch.no_grad():
        theirs = peer(**{k: torch.tensor(x) for k, x in inputs.items()}, output_attentions=True)

    ours = jax.jit(lambda model, *xs: (model.logits(*xs), model.attention_weights(*xs)))
    logits, attention = ours(model, Tokens(ids, seen, type_ids=types), target)
    error = np.abs(np.asarray(logits) - theirs.logits.numpy())[scored].max()
    print(f"largest difference in logits: {error:.1e}")
    assert error < tolerance
    assert len(attention) == (1 if target is None else 3)
    for name, found in attention.items():
        expected = theirs["attentions" if target is None else f"{name}_attentions"]
        np.testing.assert_allclose(np.asarray(found)[:, 0], np.stack(expected)[:, 0], atol=1e-4)


def open_peer(transformers, model, source):
    kind = getattr(transformers, CLASSES[model.kind])
    peer, report = kind.from_pretrained(
        source, attn_implementation="eager", dtype="float32", output_loading_info=True
    )
    assert not report["missing_keys"]
    return peer.eval()


def compare_at_random(torch, model, peer):
    rng = np.random.default_rng(0)
    types = rng.integers(0, max(model.arch.conventions.token_types, 1), (2, 20))
    compare(torch, model, peer, rng.integers(3, tiny.VOCAB, (2, 20)), types, 1e-4)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_tiny_models(torch, transformers, folders, family):
    model = pretrained.load(folders(family))
    compare_at_random(torch, model, open_peer(transformers, model, folders(family)))


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "qwen3", "gpt_neox"])
def test_gradients(torch, transformers, folders, family):
    model, rng = pretrained.load(folders(family)), np.random.default_rng(0)
    peer = open_peer(transformers, model, folders(family))
    ids, direction = rng.integers(3, tiny.VOCAB, (2, 20)), rng.normal(size=(2, 20, tiny.VOCAB))
    names = ["input_ids", "decoder_input_ids"][: 1 + (model.kind == "encoder-decoder")]
    logits = peer(**dict.fromkeys(names, torch.tensor(ids))).logits
    (logits * torch.tensor(direction)).mean().backward()
    arrays = {name: x.grad.numpy for name, x in peer.named_parameters()}
    own = FAMILIES[family]
    expected = weights.convert(own, model.arch, weights.plain_names(own, arrays))

    def loss(model):
        return (model.logits(*[Tokens(ids)] * len(names)) * direction).mean()

    found = jax.jit(jax.grad(loss))(model).params
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


@pytest.mark.parametrize("family", ["opt", "bart", "gemma3_text", "bloom"])
def test_greedy_decoding(torch, transformers, folders, family):
    model = pretrained.load(folders(family))
    peer, ids = open_peer(transformers, model, folders(family)), np.arange(10, 24).reshape(2, 7)
    search = functools.partial(models.generate, max_length=6)
    if family == "bart":
        options = dict(bos=2, eos=2, max_length=6, beam_size=1)
        search = lambda *args: models.beam_search(*args, **options)[0]  # noqa: E731
    found = jax.jit(lambda x: search(x.module, {"params": x.params}, Tokens(ids)))(model)
    expected = peer.generate(torch.tensor(ids), max_new_tokens=5, decoder_start_token_id=2)
    # Beam search gives its last step to eos.
    np.testing.assert_array_equal(found[:, :5], expected[:, -5:])


UNTIED = {"tie_word_embeddings": False}
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
OPTIONS = {
    "llama": dict(attention_bias=True, head_dim=6, rms_norm_eps=0.1, tie_word_embeddings=True),
    "llama, linear": dict(mlp_bias=True, rope_scaling=dict(type="linear", factor=3.0)),
    "llama, llama3": dict(
        head_dim=16,
        rope_theta=50.0,
        rope_scaling=dict(YARN, rope_type="llama3", low_freq_factor=0.5, high_freq_factor=2.0),
    ),
    "llama, proportional": dict(
        head_dim=16,
        rope_parameters=dict(rope_type="proportional", partial_rotary_factor=0.3, factor=2.0),
    ),
    "mistral": dict(sliding_window=None, hidden_act="gelu_pytorch_tanh"),
    "qwen2": dict(
        head_dim=16,
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters=dict(YARN, rope_theta=20.0, beta_fast=2.0, beta_slow=0.5),
    ),
    "llama, yarn": dict(
        head_dim=16,
        rope_parameters=dict(YARN, rope_theta=9.0, truncate=False, mscale=3.0, mscale_all_dim=0.5),
    ),
    "gemma2": dict(UNTIED, attention_bias=True, attn_logit_softcapping=None, rope_theta=30.0),
    "gemma3_text": dict(
        rope_theta=90.0,
        rope_local_base_freq=7.0,
        rope_scaling=dict(YARN, attention_factor=1.5),
        final_logit_softcapping=2.0,
    ),
    "modernbert": dict(
        dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
        **UNTIED,
        decoder_bias=False,
        global_rope_theta=90.0,
        local_rope_theta=7.0,
        rope_scaling=dict(rope_type="linear", factor=3.0),
    ),
    "qwen2, no window": dict(use_sliding_window=False),
    "qwen3": dict(
        attention_bias=True, use_sliding_window=True, sliding_window=3, max_window_layers=0
    ),
    "smollm3": dict(UNTIED, no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=4),
    "gpt_neox": dict(use_parallel_residual=False, attention_bias=False, rotary_emb_base=30),
    "gpt_neox, yarn": dict(hidden_size=32, hidden_act="gelu_fast", rope_scaling=YARN),
    "bloom": dict(UNTIED, hidden_size=24, n_head=6, layer_norm_epsilon=0.1),
    "deberta-v2": dict(
        conv_kernel_size=3, conv_act="gelu", norm_rel_ebd="layer_norm", legacy=False
    ),
    "deberta-v2, as v1": dict(
        max_position_embeddings=32,
        max_relative_positions=6,
        position_buckets=-1,
        position_biased_input=True,
        share_att_key=False,
        type_vocab_size=2,
        conv_kernel_size=5,
    ),
    "gpt2": dict(UNTIED, scale_attn_weights=False, n_inner=20, layer_norm_epsilon=0.1),
    "opt": dict(word_embed_proj_dim=12, do_layer_norm_before=False, enable_bias=False),
    "bert": dict(UNTIED, hidden_act="relu", layer_norm_eps=0.1),
    "bart": dict(scale_embedding=True, activation_function="gelu_new"),
    "t5": dict(UNTIED, feed_forward_proj="gated-gelu", num_heads=3),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_other_options_as_transformers_saves_them(torch, transformers, tmp_path, case):
    family = case.partition(",")[0]
    sizes = {"vocab_size": tiny.VOCAB, **tiny.CONFIGS[family], **copy.deepcopy(OPTIONS[case])}
    kind = getattr(transformers, CLASSES[FAMILIES[family].kind])
    config = transformers.AutoConfig.for_model(family, **sizes)
    peer = kind.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(0)
    if family == "t5":
        peer.lm_head.weight = torch.nn.Parameter(peer.lm_head.weight.clone())
    for name, x in peer.named_parameters():
        x.data = 0.3 * torch.randn_like(x) + ("norm.weight" in name.lower())
    peer.save_pretrained(tmp_path, max_shard_size="10KB")
    assert not (tmp_path / "model.safetensors").exists()
    model = pretrained.load(tmp_path)
    compare_at_random(torch, model, peer)
    if isinstance(model.arch.position.parts[0], RoPE):  # Its options have older spellings too.
        as_typed = {"model_type": family, **sizes, **OPTIONS[case]}
        (tmp_path / "config.json").write_text(json.dumps(as_typed))
        assert pretrained.load(tmp_path).arch.position == model.arch.position


def test_longrope_has_its_short_factors_until_it_is_extended(torch, transformers, tmp_path):
    scaling = dict(rope_type="longrope", short_factor=[1.5, 2.0], long_factor=[3.0, 9.0])
    for length, long in [(20, False), (19, True)]:
        own = scaling | {"original_max_position_embeddings": length}
        model = pretrained.load(
            folder := tiny.write(tmp_path / str(long), "llama", rope_scaling=own)
        )
        assert model.length_limit == length
        model = pretrained.extend(model, long=True) if long else model
        compare_at_random(torch, model, open_peer(transformers, model, folder))


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_a_compiled_model_as_safetensors_saves_it(torch, transformers, folders, tmp_path, family):
    from safetensors.torch import save_model

    model = pretrained.load(folders(family))
    wrapper = torch.nn.Module()
    wrapper._orig_mod = open_peer(transformers, model, folders(family))  # as torch.compile does
    shutil.copy(folders(family) / "config.json", tmp_path)
    save_model(wrapper, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, pretrained.load(tmp_path).params, model.params)


TEXTS = ["Zoë's café isn't open,  so we walked 1,024 m to Tōkyō.", "The cats that she saw sleep."]
PUBLISHED = {
    "openai-community/gpt2": ("bos", "eos"),
    "google-bert/bert-base-uncased": ("pad", "mask"),
    "FacebookAI/roberta-base": ("bos", "eos", "pad", "mask"),
    "facebook/bart-base": ("bos", "eos", "pad"),
    "google-t5/t5-small": ("eos", "pad"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("bos", "eos", "pad"),
}


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.optimised
def test_published_models(torch, transformers, name):
    with hub.needed():
        model = pretrained.load(name)
    tokenizer, theirs = model.tokenizer, transformers.AutoTokenizer.from_pretrained(name)
    assert tokenizer.encode(TEXTS) == theirs(TEXTS, add_special_tokens=False).input_ids
    assert tokenizer.frame(TEXTS)[0] == theirs(TEXTS).input_ids
    for role in PUBLISHED[name]:
        assert getattr(tokenizer, role) == getattr(theirs, f"{role}_token_id")
    ids, types = tokenizer.frame(TEXTS, TEXTS[::-1])
    pairs = theirs(TEXTS, TEXTS[::-1])
    assert ids == pairs.input_ids
    assert types == pairs.get("token_type_ids", [[0] * len(row) for row in ids])
    compare(torch, model, open_peer(transformers, model, name), ids, types, 1e-3)


@pytest.mark.optimised
def test_modernbert_beyond_its_window(torch, transformers):
    """At a few tokens, transformers' own float32 is over 0.002 from its float64."""
    with hub.needed():
        model = pretrained.load(name := "answerdotai/ModernBERT-base")
    texts, theirs = [" ".join(3 * TEXTS)], transformers.AutoTokenizer.from_pretrained(name)
    ids, _ = model.tokenizer.frame(texts, TEXTS[:1])
    assert ids == theirs(texts, TEXTS[:1]).input_ids and len(ids[0]) > 100
    assert model.tokenizer.mask == theirs.mask_token_id
    with torch.no_grad():
        expected = open_peer(transformers, model, name)(torch.tensor(ids)).logits.numpy()
    found = jax.jit(pretrained.Model.logits)(model, Tokens(np.array(ids)))
    errors = np.abs(found - expected).max(-1)
    print(f"largest difference in logits: {errors.max():.1e}, median {np.median(errors):.1e}")
    assert errors.max() < 0.05 and np.median(errors) < 5e-4


@pytest.mark.optimised
def test_a_published_encoder_without_a_head(torch, transformers):
    with hub.needed():
        model = pretrained.load(name := "sentence-transformers/all-MiniLM-L6-v2")
    ids, types = model.tokenizer.frame(TEXTS, TEXTS[::-1])
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, TEXTS[::-1], return_tensors="pt"
    )
    assert (ids, types) == (inputs.input_ids.tolist(), inputs.token_type_ids.tolist())
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    found = jax.jit(pretrained.Model.hidden)(model, Tokens(np.array(ids), type_ids=np.array(types)))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.optimised
def test_pythia_as_far_as_float32_allows(torch, transformers):
    """Its logits are over 1,000, and transformers' own two forms of attention differ by 0.01."""
    with hub.needed():
        model = pretrained.load(name := "EleutherAI/pythia-70m")
    tokenizer, theirs = model.tokenizer, transformers.AutoTokenizer.from_pretrained(name)
    assert tokenizer.frame(TEXTS)[0] == theirs(TEXTS).input_ids
    assert (tokenizer.bos, tokenizer.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    ids, logits = np.array(tokenizer.encode([" ".join(TEXTS)])), jax.jit(pretrained.Model.logits)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float64")
    with torch.no_grad():
        exact = peer(torch.tensor(ids)).logits.numpy()
        rounded = peer.float()(torch.tensor(ids)).logits.numpy()
    found = np.asarray(logits(model, Tokens(ids)))
    # No user can choose float64. It takes the rounding out of the comparison.
    object.__setattr__(arch := dataclasses.replace(model.arch), "dtype", "float64")
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: x.astype("float64"), model.replace(arch=arch))
        found_wide = np.asarray(logits(wide, Tokens(ids)))
    errors = [np.abs(x - exact).max() for x in (found_wide, found, rounded)]
    print(
        "from float64: {:.1e} in float64, {:.1e} in float32; transformers' {:.1e}".format(*errors)
    )
    assert errors[0] < 1e-3
    assert np.abs(found - exact).mean() < 3 * np.abs(rounded - exact).mean()


def test_debertas_published_buckets(torch, transformers, tmp_path):
    sizes = {"max_position_embeddings": 512, "position_buckets": 256, "num_hidden_layers": 1}
    model = pretrained.load(tiny.write(tmp_path, "deberta-v2", **sizes))
    ids = np.random.default_rng(0).integers(3, tiny.VOCAB, (2, 560))
    compare(torch, model, open_peer(transformers, model, tmp_path), ids, 0 * ids, 1e-4)
