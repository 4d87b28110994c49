"""OPT (Zhang et al. 2022)."""

from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families.base import Config, Family, Stored, attention, layers
from relpos_jax.schemes import Learned


def _architecture(config: Config) -> Architecture:
    config.require(_remove_final_layer_norm=False, layer_norm_elementwise_affine=True)
    features, narrow = config.size("hidden_size"), config.get("word_embed_proj_dim")
    conventions = Conventions(
        norm_epsilon=1e-5,
        embedding_features=None if narrow == features else narrow,
    )
    return Architecture(
        config.size("vocab_size"),
        Learned(config.size("max_position_embeddings")),
        conventions,
        features=features,
        num_heads=config.size("num_attention_heads"),
        num_layers=config.size("num_hidden_layers"),
        mlp_features=config.size("ffn_dim"),
        biases=config.get("enable_bias", True),
        activation=config.activation("activation_function", "relu"),
        norm="pre" if config.get("do_layer_norm_before", True) else "post",
        scale_embedding=False,
        dropout=config.get("dropout", 0.1),
        attention_dropout=config.get("attention_dropout", 0.0),
    )


LAYER = {
    "self_norm": "self_attn_layer_norm",
    **attention("self_attention", "self_attn", "q_proj k_proj v_proj out_proj"),
    "mlp_norm": "final_layer_norm",
    "mlp_in": "fc1",
    "mlp_out": "fc2",
}

OPT = Family(
    kind="causal",
    architecture=_architecture,
    prefix="model.",
    weights={
        "embedding/table": "decoder.embed_tokens.weight",
        "embedding/output_table": "lm_head.weight",
        "embedding/project_in": "decoder.project_in",
        "embedding/project_out": "decoder.project_out",
        "decoder/absolute/learned/embedding": Stored(
            "decoder.embed_positions.weight", unused_rows=2
        ),
        **layers("decoder", "decoder.layers", LAYER),
        "decoder/final_norm": "decoder.final_layer_norm",
    },
    unused="",
    tokens={"bos": "</s>", "eos": "</s>", "pad": "<pad>"},
    template="bos text | bos text",
)
