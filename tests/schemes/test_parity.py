"""The schemes against the code of Hugging Face's transformers, with the same weights."""

import functools
import importlib

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.conformance import assert_close

pytestmark = pytest.mark.slow

HEADS, HEAD_DIM, FEATURES = 3, 8, 24


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    with torch.no_grad():
        yield torch


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def randomised(torch, layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    return layer.eval()


def our_layer(torch, x, projections, scheme, params, **options):
    """`rp.attention` between another layer's query, key, value and output projections."""
    q, k, v = (f(x).numpy().reshape(*x.shape[:2], -1, HEAD_DIM) for f in projections[:3])
    out = jax.jit(functools.partial(rp.attention, scheme=scheme, **options))(q, k, v, params=params)
    return projections[3](torch.tensor(np.asarray(out)).flatten(2)).numpy()


def wav2vec2_bert(torch, **options):
    module = modeling("wav2vec2_bert")
    config = module.Wav2Vec2BertConfig(
        hidden_size=FEATURES, num_attention_heads=HEADS, attn_implementation="eager", **options
    )
    layer = randomised(torch, module.Wav2Vec2BertSelfAttention(config))
    return layer, (layer.linear_q, layer.linear_k, layer.linear_v, layer.linear_out)


def test_shaw_keys_are_those_of_wav2vec2_bert(torch):
    layer, projections = wav2vec2_bert(
        torch,
        position_embeddings_type="relative_key",
        left_max_position_embeddings=5,
        right_max_position_embeddings=2,
    )
    x = torch.randn(2, 13, FEATURES)
    params = {"keys": layer.distance_embedding.weight.numpy()[:, None]}
    ours = our_layer(torch, x, projections, rp.Shaw((5, 2), values=False), params)
    assert_close(ours, layer(x)[0].numpy())

    chunks = torch.arange(13) // 3
    back = chunks[:, None] - chunks
    mask = torch.where((back == 0) | (back == 1), 0.0, -1e9)[None, None]
    scheme, cache = (
        rp.Shaw((5, 2), values=False) + rp.Chunks(3, left=1),
        rp.Cache.empty(2, 6, HEADS, HEAD_DIM),
    )
    step, outputs = jax.jit(functools.partial(rp.attention, scheme=scheme)), []
    for chunk in x.split(3, dim=1):
        qkv = (f(chunk).numpy().reshape(2, -1, HEADS, HEAD_DIM) for f in projections[:3])
        out, cache = step(*qkv, params={"shaw": params}, cache=cache)
        outputs.append(out)
    streamed = projections[3](torch.tensor(np.hstack(outputs)).flatten(2)).numpy()
    assert_close(streamed, layer(x, attention_mask=mask)[0].numpy())


@pytest.mark.parametrize("clamp", [None, 12])
def test_xl_is_the_relative_attention_of_wav2vec2_bert(torch, clamp):
    layer, projections = wav2vec2_bert(torch, position_embeddings_type="relative")
    x = torch.randn(2, 13, FEATURES)
    sinusoids = modeling("wav2vec2_bert").Wav2Vec2BertRelPositionalEmbedding(layer.config)(x)
    # Its sines and cosines alternate.
    projection = layer.linear_pos.weight.numpy().T.reshape(FEATURES, HEADS, HEAD_DIM)
    params = {
        "projection": np.concatenate([projection[0::2], projection[1::2]]),
        "content_bias": layer.pos_bias_u.numpy(),
        "position_bias": layer.pos_bias_v.numpy(),
    }
    ours = our_layer(torch, x, projections, rp.TransformerXL(clamp), params)
    assert_close(ours, layer(x, relative_position_embeddings=sinusoids)[0].numpy())


@pytest.mark.parametrize("decoder", [False, True])
def test_t5_bias(torch, decoder):
    t5 = modeling("t5")
    config = t5.T5Config(
        d_model=FEATURES,
        d_kv=HEAD_DIM,
        num_heads=HEADS,
        is_decoder=decoder,
        attn_implementation="eager",
    )
    layer = randomised(torch, t5.T5Attention(config, True, layer_idx=0))
    x = torch.randn(1, 140, FEATURES)
    mask = torch.full((140, 140), -1e9).triu(1)[None, None] if decoder else None
    scheme = rp.T5Bias().for_decoder() if decoder else rp.T5Bias()
    params = {"bias": layer.relative_attention_bias.weight.numpy()}
    projections = (layer.q, layer.k, layer.v, layer.o)
    ours = our_layer(torch, x, projections, scheme, params, scale=1.0, causal=decoder)
    assert_close(ours, layer(x, mask=mask)[0].numpy())


def test_alibi_is_that_of_bloom(torch):
    build = modeling("bloom").build_alibi_tensor
    for heads in range(1, 113):
        slopes = build(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
        np.testing.assert_allclose(rp.ALiBi().slopes(heads), slopes.numpy(), 1e-5)
    # BLOOM adds slope * key position: other logits, but the same weights under a causal mask.
    logits = build(torch.ones(1, 9), 12, torch.float32) + torch.full((9, 9), -1e9).triu(1)
    x = np.zeros((1, 9, 12, 1), np.float32)
    run = jax.jit(lambda x: rp.attention(x, x, x, rp.ALiBi(), causal=True, return_weights=True))
    assert_close(run(x)[1], logits.softmax(-1).numpy()[None])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"rope_type": "default"}),
        ({"scaling": "linear", "factor": 4}, {"rope_type": "linear", "factor": 4.0}),
        # At twice the training length, dynamic scaling by 3 is static scaling by 3 * 2 - 2.
        ({"scaling": "ntk", "factor": 4}, {"rope_type": "dynamic", "factor": 3.0}),
        (
            {"scaling": "yarn", "factor": 4, "train_length": 16},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        ),
        (
            {"scaling": "yarn", "factor": 2, "train_length": 4096},
            {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096},
        ),
        (
            {"scaling": "llama3", "factor": 8, "train_length": 100},
            {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 100}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        ),
        ({"proportion": 0.5}, {"rope_type": "proportional", "partial_rotary_factor": 0.5}),
    ],
)
def test_rope_is_the_attention_of_llama(torch, ours, theirs):
    llama = modeling("llama")
    config = llama.LlamaConfig(
        hidden_size=4 * HEAD_DIM,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=ours.get("train_length", 0) * ours.get("factor", 1) or 64,
        rope_parameters={"rope_theta": 5000.0, **theirs},
        attn_implementation="eager",
    )
    layer = randomised(torch, llama.LlamaAttention(config, layer_idx=0))
    x, positions = torch.randn(1, 128, 4 * HEAD_DIM), torch.arange(128)[None]
    angles = llama.LlamaRotaryEmbedding(config)(x, positions)
    expected, _ = layer(x, angles, torch.full((128, 128), -1e9).triu(1)[None, None])
    projections = (layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj)
    out = our_layer(torch, x, projections, rp.RoPE(5000, **ours), {}, causal=True)
    assert_close(out, expected.numpy())


def test_partial_interleaved_rope_is_the_attention_of_gpt_j(torch):
    gptj = modeling("gptj")
    config = gptj.GPTJConfig(n_embd=FEATURES, n_head=HEADS, rotary_dim=4, n_positions=64)
    layer = randomised(torch, gptj.GPTJAttention(config, layer_idx=0))
    x, positions = torch.randn(1, 13, FEATURES), 3 * torch.arange(13)[None]
    projections = (layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj)
    scheme = rp.RoPE(interleaved=True, fraction=0.5)
    ours = our_layer(torch, x, projections, scheme, {}, kv_positions=positions.numpy())
    assert_close(ours, layer(x, position_ids=positions)[0].numpy())


def test_the_three_sinusoids(torch):
    marian = modeling("marian").MarianSinusoidalPositionalEmbedding
    m2m = modeling("m2m_100").M2M100SinusoidalPositionalEmbedding
    distilbert = modeling("distilbert").create_sinusoidal_embeddings
    for convention, table in (
        ("interleaved", distilbert(50, 16, torch.empty(50, 16))),
        ("concatenated", marian(50, 16).create_weight()),
        ("tensor2tensor", m2m.get_embedding(50, 16)),
        ("tensor2tensor", m2m.get_embedding(50, 15)),
    ):
        embed = functools.partial(rp.Sinusoidal(convention).embed, {}, features=table.shape[1])
        assert_close(jax.jit(embed)(np.arange(50)[None]), table.numpy()[None])


def test_inkling_and_the_scaling_of_its_queries(torch):
    module = randomised(torch, modeling("inkling").InklingRelativeLogits(4, 6))
    x, projection = torch.randn(2, 13, FEATURES), torch.randn(FEATURES, HEADS, 4) / 3
    q, k, v = torch.randn(3, 2, HEADS, 13, HEAD_DIM)
    slots = torch.arange(13)
    bias = module(torch.einsum("bnf,fhc->bnhc", x, projection), slots, slots)
    tau = 1 + 0.3 * torch.log(((slots[:, None] + 1) / 5).clamp(min=1))
    mask = tau * bias + torch.full((13, 13), -1e9).triu(1)
    expected = torch.nn.functional.scaled_dot_product_attention(tau * q, k, v, mask)

    scheme = rp.Inkling(6, channels=4) + rp.LogScale(5, slope=0.3)
    params = {"inkling": {"projection": projection.numpy(), "table": module.proj.numpy().T}}
    qkv = (y.transpose(1, 2).numpy() for y in (q, k, v))
    attend = jax.jit(functools.partial(rp.attention, scheme=scheme, causal=True))
    ours = attend(*qkv, params=params, kv_inputs=x.numpy())
    assert_close(ours, expected.transpose(1, 2).numpy())


@pytest.mark.parametrize(("buckets", "distance"), [(8, 20), (-1, 8)])
def test_deberta_v2(torch, buckets, distance):
    v2 = modeling("deberta_v2")
    config = v2.DebertaV2Config(
        hidden_size=FEATURES,
        num_attention_heads=HEADS,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=buckets,
        max_relative_positions=distance,
    )
    layer = randomised(torch, v2.DisentangledSelfAttention(config))
    x, rows = torch.randn(2, 30, FEATURES), torch.randn(16, FEATURES)
    params = {
        name: project(rows).numpy().reshape(16, HEADS, HEAD_DIM)
        for name, project in (("keys", layer.pos_key_proj), ("queries", layer.pos_query_proj))
    }
    projections = (layer.query_proj, layer.key_proj, layer.value_proj, lambda x: x)
    scale = (3 * HEAD_DIM) ** -0.5
    ours = our_layer(torch, x, projections, rp.DeBERTa(8, distance), params, scale=scale)
    assert_close(ours, layer(x, torch.ones(2, 1, 30, 30), rel_embeddings=rows)[0].numpy())


def test_deberta_s_buckets_at_their_real_size(torch):
    offsets = np.arange(-700, 701)
    theirs = modeling("deberta_v2").make_log_bucket_position(torch.tensor(-offsets), 256, 512)
    assert (rp.DeBERTa().buckets(offsets) == (theirs.numpy() + 256).clip(0, 511)).all()


def test_the_grid_is_the_attention_of_sam(torch):
    sam = modeling("sam")
    config = sam.SamVisionConfig(hidden_size=FEATURES, num_attention_heads=HEADS)
    layer, x = randomised(torch, sam.SamVisionAttention(config, 4)), torch.randn(2, 4, 4, FEATURES)
    # Its offsets point the other way, and its tables meet the queries before scaling.
    params = {
        name: table.numpy()[::-1, None] * HEAD_DIM**0.5
        for name, table in (("rows", layer.rel_pos_h), ("columns", layer.rel_pos_w))
    }
    qkv = [lambda x, i=i: layer.qkv(x).chunk(3, -1)[i] for i in range(3)]
    ours = our_layer(torch, x.flatten(1, 2), (*qkv, layer.proj), rp.GridShaw(4, 4), params)
    assert_close(ours, layer(x)[0].flatten(1, 2).numpy())


def test_axial_rope_is_that_of_qwen2_vl(torch):
    qwen = modeling("qwen2_vl")
    config = qwen.Qwen2VLVisionConfig(embed_dim=32, num_heads=2)
    x, cells = torch.randn(13, 2, 16), torch.randint(0, 40, (13, 2))
    angles = qwen.Qwen2VLVisionRotaryEmbedding(config)(x, cells)
    expected, _ = qwen.apply_rotary_pos_emb_vision(x, x, *angles)
    ours = jax.jit(rp.AxialRoPE().rotate)(x.numpy()[None], cells.numpy()[None])
    assert_close(ours, expected.numpy()[None])
