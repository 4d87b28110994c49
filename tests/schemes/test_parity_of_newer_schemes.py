"""Rotations, grids and other softmaxes against transformers and x-transformers."""

import functools
import types

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.conformance import assert_close
from tests.schemes.test_parity import (
    FEATURES,
    HEAD_DIM,
    HEADS,
    modeling,
    our_layer,
    randomised,
    torch,  # noqa: F401
)

# ruff: noqa: F811
pytestmark = pytest.mark.slow

LENGTH = 13
SIZES = dict(hidden_size=FEATURES, num_attention_heads=HEADS, num_key_value_heads=HEADS)


@pytest.fixture(scope="module")
def xt(torch):
    return pytest.importorskip("x_transformers.x_transformers")


@pytest.fixture
def qkv(torch):
    torch.manual_seed(0)
    return torch.randn(3, 2, HEADS, LENGTH, HEAD_DIM)


def future(torch):
    return torch.full((LENGTH, LENGTH), -1e9).triu(1)[None, None]


def compare(qkv, scheme, params, q, k, bias=None, causal=False, **options):
    """Ours on `qkv` [3, b, h, n, d], against a plain softmax of a peer's q, k and bias."""
    logits = q @ k.mT * HEAD_DIM**-0.5 + (0 if bias is None else bias)
    if causal:
        logits = logits + logits.new_full(logits.shape, -1e9).triu(1)
    expected = (logits.softmax(-1) @ qkv[2]).transpose(1, 2)
    assert_close(attend(qkv, scheme, params, causal=causal, **options), expected.numpy())


def attend(qkv, scheme, params, **options):
    run = jax.jit(functools.partial(rp.attention, scheme=scheme, **options))
    return run(*qkv.transpose(2, 3).numpy(), params=params)


def test_xpos(torch, xt, qkv):
    angles, scale = xt.RotaryEmbedding(HEAD_DIM, use_xpos=True, scale_base=9)(torch.arange(LENGTH))
    q, k = (
        xt.apply_rotary_pos_emb(x, angles, s) for x, s in [(qkv[0], scale), (qkv[1], 1 / scale)]
    )
    compare(qkv, rp.XPos(scale_base=9), {}, q, k, causal=True)


def test_pope(torch, xt, qkv):
    module = xt.PolarEmbedding(HEAD_DIM, HEADS)
    module.learned_bias.uniform_(-8, 2)
    q, k = xt.apply_polar_to_qk(*qkv[:2], module(torch.arange(LENGTH)))
    compare(qkv, rp.PoPE(), {"phase": module.learned_bias.numpy()[:, 0]}, q, k)


def test_cope(torch, xt, qkv):
    module, (q, k, _) = randomised(torch, xt.CoPE(HEAD_DIM, HEADS, 4)), qkv
    bias = module(q, q @ k.mT * HEAD_DIM**-0.5 + future(torch))
    compare(qkv, rp.CoPE(4), {"table": module.pos_emb.numpy()}, q, k, bias, causal=True)


def test_the_sink_of_gpt_oss_and_the_soft_cap_of_gemma_2(torch, qkv):
    sinks = torch.randn(HEADS)
    layer = types.SimpleNamespace(sinks=sinks, num_key_value_groups=1, training=False)
    for family, scheme, params, options in [
        ("gpt_oss", rp.Sink(), {"sink": sinks.numpy()}, {}),
        ("gemma2", rp.SoftCap(1.5), {}, {"softcap": 1.5}),
    ]:
        theirs = modeling(family).eager_attention_forward
        expected, _ = theirs(layer, *qkv, future(torch), scaling=HEAD_DIM**-0.5, **options)
        assert_close(attend(qkv, scheme, params, causal=True), expected.numpy())


def test_the_chunks_of_a_streaming_conformer(torch, qkv):
    sees = modeling("nemotron_asr_streaming").chunked_limited_mask_function(7, 2)
    slots = torch.arange(LENGTH)
    bias = torch.where(sees(0, 0, slots[:, None], slots), 0, -1e9)
    compare(qkv, rp.Chunks(3, left=2), {}, *qkv[:2], bias)


def test_the_temperatures_of_llama_4_and_ministral_3(torch, qkv):
    llama = modeling("llama4")
    options = dict(head_dim=HEAD_DIM, num_hidden_layers=1, no_rope_layers=[0], floor_scale=4)
    config = llama.Llama4TextConfig(**SIZES, **options, attn_scale=0.5, attn_implementation="eager")
    layer, x = randomised(torch, llama.Llama4TextAttention(config, 0)), torch.randn(2, 13, FEATURES)
    projections = (layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj)
    ours = our_layer(torch, x, projections, rp.SteppedScale(4, slope=0.5), {}, causal=True)
    assert_close(ours, layer(x, None, future(torch))[0].numpy())

    factor = modeling("ministral3").get_llama_4_attn_scale(torch.arange(LENGTH)[None], 0.5, 4)
    compare(qkv, rp.SteppedScale(4, slope=0.5, start=0), {}, qkv[0] * factor, qkv[1])


@pytest.mark.parametrize(
    ("family", "config", "rotary", "cycle"),
    [
        ("qwen2_vl", "Qwen2VLTextConfig", "Qwen2VLRotaryEmbedding", False),
        ("qwen3_vl", "Qwen3VLTextConfig", "Qwen3VLTextRotaryEmbedding", True),
    ],
)
def test_multimodal_rope(torch, family, config, rotary, cycle):
    qwen, sections = modeling(family), [4, 2, 2]
    own = dict(rope_type="linear", factor=2.0, rope_theta=50.0, mrope_section=sections)
    config = getattr(qwen, config)(**SIZES, head_dim=16, rope_parameters=own)
    x, cells = torch.randn(2, HEADS, LENGTH, 16), torch.randint(0, 40, (3, 2, LENGTH))
    cos, sin = (wave[:, None] for wave in getattr(qwen, rotary)(config)(x, cells))
    scheme = rp.RoPE.multimodal(sections, cycle, base=50, scaling="linear", factor=2)
    ours = jax.jit(scheme.rotate)(x.transpose(1, 2).numpy(), cells.permute(1, 2, 0).numpy())
    assert_close(ours, (x * cos + qwen.rotate_half(x) * sin).transpose(1, 2).numpy())


def test_a_frequency_for_each_pair_gives_pixtral(torch, qkv):
    pixtral, cells = modeling("pixtral"), torch.randint(0, 40, (LENGTH, 2))
    config = pixtral.PixtralVisionConfig(hidden_size=FEATURES, num_attention_heads=HEADS)
    waves = pixtral.PixtralVisionRotaryEmbedding(config)(qkv, cells)
    q, k = pixtral.apply_rotary_pos_emb(*qkv[:2], *waves, unsqueeze_dim=0)
    plain = rp.RoPE().frequencies(HEAD_DIM)
    scheme = rp.RoPE(pair_axes=(0, 0, 1, 1), pair_frequencies=[*plain[0::2], *plain[1::2]])
    compare(qkv, scheme, {}, q, k, kv_positions=cells.numpy()[None])


def test_real_positions_and_a_prefix_give_dinov3(torch, qkv):
    dino = modeling("dinov3_vit")
    config = dino.DINOv3ViTConfig(hidden_size=FEATURES, num_attention_heads=HEADS, patch_size=1)
    waves = dino.DINOv3ViTRopePositionEmbedding(config).eval()(torch.zeros(1, 3, 2, 5))
    q, k = dino.apply_rotary_pos_emb(*qkv[:2], *waves)
    centres = 2 * (np.argwhere(np.ones((2, 5))) + 0.5) / (2, 5) - 1
    places = np.vstack([np.full((3, 2), 7.0), 2 * np.pi * centres])[None]
    compare(qkv, rp.AxialRoPE(base=100, prefix=3), {}, q, k, kv_positions=places)


def test_the_last_channels_turn_as_in_deepseek(torch):
    deepseek = modeling("deepseek_v3")
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=9.0)
    sizes = dict(qk_nope_head_dim=4, qk_rope_head_dim=4, v_head_dim=8, kv_lora_rank=6)
    config = deepseek.DeepseekV3Config(
        **SIZES,
        **sizes,
        q_lora_rank=None,
        max_position_embeddings=64,
        rope_parameters=dict(yarn, mscale=1.0, mscale_all_dim=1.0),
        attn_implementation="eager",
    )
    layer = randomised(torch, deepseek.DeepseekV3Attention(config, 0))
    x = torch.randn(2, LENGTH, FEATURES)
    latent, turning = layer.kv_a_proj_with_mqa(x)[:, None].split([6, 4], -1)
    k, v = (y.transpose(1, 2) for y in layer.expand_kv(layer.kv_a_layernorm(latent), turning))
    stretch = dict(scaling="yarn", factor=4, train_length=16, attention_factor=1.0)
    scheme = rp.RoPE(9, interleaved=True, fraction=0.5, last=True, **stretch)
    projections = (layer.q_proj, lambda _: k, lambda _: v, layer.o_proj)
    waves = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(LENGTH)[None])
    ours = our_layer(torch, x, projections, scheme, {}, scale=layer.scaling)
    assert_close(ours, layer(x, waves, None)[0].numpy())


def test_the_tables_of_swin_and_beit(torch, qkv):
    swin = randomised(torch, modeling("swin").SwinRelativePositionBias(HEADS, (3, 4)))
    params, patches = {"bias": swin.relative_position_bias_table.numpy()}, qkv[:, :, :, :12]
    compare(patches, rp.GridBias(3, 4), params, *patches[:2], swin())

    beit = modeling("beit")
    config = beit.BeitConfig(image_size=3, patch_size=1, num_attention_heads=HEADS)
    module, tokens = randomised(torch, beit.BeitRelativePositionBias(config)), qkv[:, :, :, :10]
    params = {"bias": module.relative_position_bias_table.numpy()}
    compare(tokens, rp.GridBias(3, 3, prefix=1), params, *tokens[:2], module((3, 3)))


def test_the_convolution_of_wav2vec2_stops_at_the_ends_of_packed_sounds(torch):
    wav2vec = modeling("wav2vec2")
    sizes = dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=3)
    config = wav2vec.Wav2Vec2Config(hidden_size=FEATURES, **sizes)
    peer = randomised(torch, wav2vec.Wav2Vec2PositionalConvEmbedding(config))
    conventions = rp.models.Conventions(input_convolution=(4, 3))
    arch = rp.models.Architecture(1, rp.NoPE(), conventions, features=FEATURES, num_layers=1)
    model, x = rp.models.Encoder(arch), torch.randn(1, 12, FEATURES)
    tokens = rp.models.Tokens.of_vectors(x.numpy()).replace(segment_ids=np.repeat([[1, 2]], 6, 1))
    params = jax.jit(model.init)(jax.random.key(0), tokens)["params"]
    params["embedding"]["project_vectors"]["kernel"] = np.eye(FEATURES, dtype=np.float32)
    own = {"kernel": peer.conv.weight.numpy().T, "bias": peer.conv.bias.numpy()}
    params["encoder"]["input_convolution"] = own
    options = dict(capture_intermediates=lambda x, _: x.name == "input_convolution", mutable=True)
    sown = jax.jit(functools.partial(model.apply, **options))({"params": params}, tokens)[1]
    found = sown["intermediates"]["encoder"]["input_convolution"]
    x = x.reshape(2, 6, -1)
    assert_close(found["__call__"][0].reshape(x.shape), (x + peer(x)).numpy())
