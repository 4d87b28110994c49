"""T5 (Raffel et al. 2020), with the gated form of T5 1.1 and Flan-T5."""

from relpos_jax.errors import checks
from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families.base import Config, Family, Stored, attention, layers
from relpos_jax.schemes import T5Bias

SENTINEL = "<extra_id_0>"
"""Stands for the first masked span, whatever the tokenizer calls its mask token."""

_ACTIVATIONS = {"relu": "relu", "gelu": "exact_gelu", "gated-relu": "relu", "gated-gelu": "gelu"}


def _architecture(config: Config) -> Architecture:
    mlp = config.get("feed_forward_proj", "relu")
    checks.choice("feed_forward_proj", mlp, _ACTIVATIONS)
    config.require(num_decoder_layers=config.size("num_layers"))
    # This key, where it is stored, overrides the one above.
    named = config.activation("dense_act_fn", "relu") if "dense_act_fn" in config else None
    conventions = Conventions(
        norm_epsilon=config.get("layer_norm_epsilon", 1e-6),
        scale_attention=False,
        scale_output=config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)),
    )
    position = T5Bias(
        config.get("relative_attention_num_buckets", 32),
        config.get("relative_attention_max_distance", 128),
    )
    return Architecture(
        config.size("vocab_size"),
        position,
        conventions,
        features=config.size("d_model"),
        num_heads=config.size("num_heads"),
        num_layers=config["num_layers"],
        mlp_features=config.size("d_ff"),
        activation=named or _ACTIVATIONS[mlp],
        norm="pre",
        rms_norm=True,
        biases=False,
        gated_mlp=config.get("is_gated_act", mlp.startswith("gated")),
        head_features=config.size("d_kv"),
        scale_embedding=False,
        dropout=config.get("dropout_rate", 0.1),
        attention_dropout=config.get("dropout_rate", 0.1),
    )


def _stack(name: str, mlp: str) -> dict[str, str | Stored]:
    layer = {
        "self_norm": "layer.0.layer_norm",
        **attention("self_attention", "layer.0.SelfAttention", "q k v o"),
        "cross_norm": "layer.1.layer_norm",
        **attention("cross_attention", "layer.1.EncDecAttention", "q k v o"),
        "mlp_norm": f"{mlp}.layer_norm",
        "mlp_in": f"{mlp}.DenseReluDense.wi|{mlp}.DenseReluDense.wi_0",
        "mlp_linear": f"{mlp}.DenseReluDense.wi_1",
        "mlp_out": f"{mlp}.DenseReluDense.wo",
    }
    first = f"{name}.block.0.layer.0.SelfAttention"
    return {
        f"{name}/position/t5/bias": f"{first}.relative_attention_bias.weight",
        **layers(name, f"{name}.block", layer),
        f"{name}/final_norm": f"{name}.final_layer_norm",
    }


T5 = Family(
    kind="encoder-decoder",
    architecture=_architecture,
    prefix="",
    weights={
        "embedding/table": "shared.weight|encoder.embed_tokens.weight|decoder.embed_tokens.weight",
        "embedding/output_table": "lm_head.weight",
        **_stack("encoder", mlp="layer.1"),
        **_stack("decoder", mlp="layer.2"),
    },
    unused=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
    tokens={
        "eos": "</s>",
        "pad": "<pad>",
        "mask": SENTINEL,
        "unknown": "<unk>",
        "decoder_start": "<pad>",
    },
    template="text eos | text eos",
)
