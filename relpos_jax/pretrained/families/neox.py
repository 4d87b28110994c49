"""GPT-NeoX (Black et al. 2022) and Pythia, and BLOOM (Le Scao et al. 2022), which is much alike."""

from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families import rotation
from relpos_jax.pretrained.families.base import Config, Family, Stored, layers, packed
from relpos_jax.schemes import ALiBi


def _neox(config: Config) -> Architecture:
    config.require(is_causal=True)
    conventions = Conventions(
        norm_epsilon=config.get("layer_norm_eps", 1e-5),
        qkv_bias=config.get("attention_bias", True),
        out_bias=config.get("attention_bias", True),
        parallel_mlp=config.get("use_parallel_residual", True),
    )
    return Architecture(
        config.size("vocab_size"),
        rotation.read(config, config.get("rotary_emb_base", 1e4), config.get("rotary_pct", 0.25)),
        conventions,
        features=config.size("hidden_size"),
        num_heads=config.size("num_attention_heads"),
        num_layers=config.size("num_hidden_layers"),
        mlp_features=config.size("intermediate_size"),
        activation=config.activation("hidden_act", "gelu"),
        scale_embedding=False,
        dropout=config.get("hidden_dropout", 0.0),
        attention_dropout=config.get("attention_dropout", 0.0),
    )


def _bloom(config: Config) -> Architecture:
    config.require(apply_residual_connection_post_layernorm=False, is_causal=True)
    if config.get("pretraining_tp", 1) != 1:
        config.require(slow_but_exact=False)  # That leaves out two biases in each layer.

    def size(key: str, other: str) -> int:
        return config.size(key if config.get(key) is not None else other)

    conventions = Conventions(
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        embedding_norm=True,
    )
    return Architecture(
        config.size("vocab_size"),
        ALiBi(),
        conventions,
        features=size("n_embed", "hidden_size"),
        num_heads=size("num_attention_heads", "n_head"),
        num_layers=size("num_hidden_layers", "n_layer"),
        mlp_features=4 * size("n_embed", "hidden_size"),
        activation="gelu",
        scale_embedding=False,
        dropout=config.get("hidden_dropout", 0.0),
        attention_dropout=config.get("attention_dropout", 0.0),
    )


def _layer(attention: str) -> dict[str, str | Stored]:
    return {
        "self_norm": "input_layernorm",
        **packed(f"{attention}.query_key_value", by_head=True),
        "self_attention/out": f"{attention}.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp_in": "mlp.dense_h_to_4h",
        "mlp_out": "mlp.dense_4h_to_h",
    }


GPT_NEOX = Family(
    kind="causal",
    architecture=_neox,
    prefix="gpt_neox.",
    weights={
        "embedding/table": "embed_in.weight",
        "embedding/output_table": "lm_head.weight|embed_out.weight",
        **layers("decoder", "layers", _layer("attention")),
        "decoder/final_norm": "final_layer_norm",
    },
    unused=r"layers\.\d+\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",
    tokens={"bos": "<|endoftext|>", "eos": "<|endoftext|>"},
    template=None,
    defaults={"tie_word_embeddings": False},
)

BLOOM = Family(
    kind="causal",
    architecture=_bloom,
    prefix="transformer.",
    weights={
        "embedding/table": "word_embeddings.weight",
        "embedding/output_table": "lm_head.weight",
        "decoder/embedding_norm": "word_embeddings_layernorm",
        **layers("decoder", "h", _layer("self_attention")),
        "decoder/final_norm": "ln_f",
    },
    unused="",
    tokens={"bos": "<s>", "eos": "</s>", "pad": "<pad>"},
    template=None,
)
