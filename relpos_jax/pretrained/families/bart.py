"""BART (Lewis et al. 2020)."""

from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families import opt
from relpos_jax.pretrained.families.base import Config, Family, Stored, attention, layers
from relpos_jax.pretrained.families.bert import ROBERTA
from relpos_jax.schemes import Learned


def _architecture(config: Config) -> Architecture:
    config.require(
        decoder_layers=config.size("encoder_layers"),
        decoder_attention_heads=config.size("encoder_attention_heads"),
        decoder_ffn_dim=config.size("encoder_ffn_dim"),
        normalize_before=False,
        add_final_layer_norm=False,
        static_position_embeddings=False,
    )
    conventions = Conventions(
        norm_epsilon=1e-5,
        embedding_norm=True,
        output_bias=True,
    )
    return Architecture(
        config.size("vocab_size"),
        Learned(config.size("max_position_embeddings")),
        conventions,
        features=config.size("d_model"),
        num_heads=config["encoder_attention_heads"],
        num_layers=config["encoder_layers"],
        mlp_features=config["encoder_ffn_dim"],
        activation=config.activation("activation_function", "gelu"),
        norm="post",
        scale_embedding=config.get("scale_embedding", False),
        dropout=config.get("dropout", 0.1),
        attention_dropout=config.get("attention_dropout", 0.0),
    )


def _stack(name: str) -> dict[str, str | Stored]:
    layer = {
        **opt.LAYER,
        **attention("cross_attention", "encoder_attn", "q_proj k_proj v_proj out_proj"),
        "cross_norm": "encoder_attn_layer_norm",
    }
    return {
        f"{name}/absolute/learned/embedding": Stored(
            f"{name}.embed_positions.weight", unused_rows=2
        ),
        f"{name}/embedding_norm": f"{name}.layernorm_embedding",
        **layers(name, f"{name}.layers", layer),
    }


BART = Family(
    kind="encoder-decoder",
    architecture=_architecture,
    prefix="model.",
    weights={
        "embedding/table": "shared.weight|encoder.embed_tokens.weight|decoder.embed_tokens.weight",
        "embedding/output_table": "lm_head.weight",
        "embedding/output_bias": Stored("final_logits_bias", optional=True, as_row=True),
        **_stack("encoder"),
        **_stack("decoder"),
    },
    unused=r"(en|de)coder\.version",
    tokens={**ROBERTA.tokens, "decoder_start": "</s>"},
    template=ROBERTA.template,
)
