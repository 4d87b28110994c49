"""BERT (Devlin et al. 2019) and RoBERTa (Liu et al. 2019), with their masked-language heads."""

from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families.base import Config, Family, Stored, attention, layers
from relpos_jax.schemes import Learned


def _architecture(config: Config, unused_rows: int = 0) -> Architecture:
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    conventions = Conventions(
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        token_types=config.get("type_vocab_size", 2),
        embedding_norm=True,
        output_transform=True,
        output_bias=True,
    )
    return Architecture(
        config.size("vocab_size"),
        Learned(config.size("max_position_embeddings") - unused_rows),
        conventions,
        features=config.size("hidden_size"),
        num_heads=config.size("num_attention_heads"),
        num_layers=config.size("num_hidden_layers"),
        mlp_features=config.size("intermediate_size"),
        activation=config.activation("hidden_act", "gelu"),
        norm="post",
        scale_embedding=False,
        dropout=config.get("hidden_dropout_prob", 0.1),
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
    )


def _roberta(config: Config) -> Architecture:
    # Its positions start after the row of the padding id, and its head ignores hidden_act.
    config.require(pad_token_id=1, hidden_act="gelu")
    return _architecture(config, unused_rows=2)


_LAYER = {
    **attention("self_attention", "attention", "self.query self.key self.value output.dense"),
    "self_norm": "attention.output.LayerNorm",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_BODY: dict[str, str | Stored] = {
    "embedding/table": "embeddings.word_embeddings.weight",
    "embedding/types": "embeddings.token_type_embeddings.weight",
    "encoder/embedding_norm": "embeddings.LayerNorm",
    **layers("encoder", "encoder.layer", _LAYER),
}
_POSITIONS = "embeddings.position_embeddings.weight"
_UNUSED = r"embeddings\.position_ids|(pooler|cls\.seq_relationship)\..*"

BERT = Family(
    kind="masked",
    architecture=_architecture,
    prefix="bert.",
    weights={
        **_BODY,
        "encoder/absolute/learned/embedding": _POSITIONS,
        "embedding/transform": "cls.predictions.transform.dense",
        "embedding/transform_norm": "cls.predictions.transform.LayerNorm",
        "embedding/output_table": "cls.predictions.decoder.weight",
        "embedding/output_bias": "cls.predictions.decoder.bias|cls.predictions.bias",
    },
    unused=_UNUSED,
    tokens={"bos": "[CLS]", "eos": "[SEP]", "pad": "[PAD]", "mask": "[MASK]", "unknown": "[UNK]"},
    template="bos text eos | text eos",
    second_type=1,
)

ROBERTA = Family(
    kind="masked",
    architecture=_roberta,
    prefix="roberta.",
    weights={
        **_BODY,
        "encoder/absolute/learned/embedding": Stored(_POSITIONS, unused_rows=2),
        "embedding/transform": "lm_head.dense",
        "embedding/transform_norm": "lm_head.layer_norm",
        "embedding/output_table": "lm_head.decoder.weight",
        "embedding/output_bias": "lm_head.decoder.bias|lm_head.bias",
    },
    unused=_UNUSED,
    tokens={"bos": "<s>", "eos": "</s>", "pad": "<pad>", "mask": "<mask>", "unknown": "<unk>"},
    template="bos text eos | eos text eos",
)
