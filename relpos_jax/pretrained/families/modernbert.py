"""ModernBERT (Warner et al. 2024), with its masked-language head."""

from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families import bert, llama, rotation
from relpos_jax.pretrained.families.base import Config, Family, Stored, layers, packed


def _architecture(config: Config) -> Architecture:
    biases, activation = config["mlp_bias"], config["hidden_activation"]
    config.require(classifier_bias=biases, classifier_activation=activation)
    ropes = {
        kind: rotation.of_layer_type(config, kind, key, base)
        for kind, key, base in [
            (rotation.FULL, "global_rope_theta", 160000.0),
            (rotation.SLIDING, "local_rope_theta", 10000.0),
        ]
    }
    period, window = config.size("global_attn_every_n_layers"), config.size("local_attention")
    conventions = Conventions(
        norm_epsilon=config.get("norm_eps", 1e-5),
        norm_bias=config.get("norm_bias", False),
        first_norm=False,
        **llama.attention_biases(config),
        embedding_norm=True,
        output_transform=True,
        output_bias=config.get("decoder_bias", True),
    )
    return Architecture(
        config.size("vocab_size"),
        llama.position(config, window // 2 + 1, lambda layer: layer % period != 0, ropes=ropes),
        conventions,
        features=config.size("hidden_size"),
        num_heads=config.size("num_attention_heads"),
        num_layers=config.size("num_hidden_layers"),
        mlp_features=config.size("intermediate_size"),
        activation=config.activation("hidden_activation", "gelu"),
        gated_mlp=True,
        biases=biases,
        scale_embedding=False,
        dropout=config.get("embedding_dropout", 0.0),
        attention_dropout=config.get("attention_dropout", 0.0),
    )


_LAYER: dict[str, str | Stored] = {
    "self_norm": "attn_norm",
    **packed("attn.Wqkv"),
    "self_attention/out": "attn.Wo",
    "mlp_norm": "mlp_norm",
    "mlp_in": Stored("mlp.Wi", piece=0, pieces=2),
    "mlp_linear": Stored("mlp.Wi", piece=1, pieces=2),
    "mlp_out": "mlp.Wo",
}

MODERNBERT = Family(
    kind="masked",
    architecture=_architecture,
    prefix="model.",
    weights={
        "embedding/table": "embeddings.tok_embeddings.weight",
        "encoder/embedding_norm": "embeddings.norm",
        **layers("encoder", "layers", _LAYER),
        "encoder/final_norm": "final_norm",
        "embedding/transform": "head.dense",
        "embedding/transform_norm": "head.norm",
        "embedding/output_table": "decoder.weight",
        "embedding/output_bias": "decoder.bias",
    },
    unused="",
    tokens=bert.BERT.tokens,
    template=bert.BERT.template,
    defaults={
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        **dict.fromkeys(("mlp_bias", "classifier_bias"), False),
        **dict.fromkeys(("hidden_activation", "classifier_activation"), "gelu"),
    },
    # Its classifiers have the same head.dense, trained for their own labels.
    untrained_head=r"classifier\..*",
)
