"""GPT-2 (Radford et al. 2019)."""

from relpos_jax.models import Architecture, Conventions
from relpos_jax.pretrained.families.base import Config, Family, Stored, layers, packed
from relpos_jax.schemes import Learned


def _architecture(config: Config) -> Architecture:
    config.require(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    conventions = Conventions(
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        scale_attention=config.get("scale_attn_weights", True),
    )
    return Architecture(
        config.size("vocab_size"),
        Learned(config.size("n_positions")),
        conventions,
        features=config.size("n_embd"),
        num_heads=config.size("n_head"),
        num_layers=config.size("n_layer"),
        mlp_features=config.get("n_inner") or 4 * config["n_embd"],
        activation=config.activation("activation_function", "gelu_new"),
        norm="pre",
        scale_embedding=False,
        dropout=config.get("resid_pdrop", 0.1),
        attention_dropout=config.get("attn_pdrop", 0.1),
    )


_LAYER: dict[str, str | Stored] = {
    "self_norm": "ln_1",
    **packed("attn.c_attn", inputs_first=True),
    "self_attention/out": Stored("attn.c_proj", inputs_first=True),
    "mlp_norm": "ln_2",
    "mlp_in": Stored("mlp.c_fc", inputs_first=True),
    "mlp_out": Stored("mlp.c_proj", inputs_first=True),
}

GPT2 = Family(
    kind="causal",
    architecture=_architecture,
    prefix="transformer.",
    weights={
        "embedding/table": "wte.weight",
        "embedding/output_table": "lm_head.weight",
        "decoder/absolute/learned/embedding": "wpe.weight",
        **layers("decoder", "h", _LAYER),
        "decoder/final_norm": "ln_f",
    },
    unused=r"h\.\d+\.attn\.(masked_)?bias",
    tokens={"bos": "<|endoftext|>", "eos": "<|endoftext|>"},
    template="text | text",
)
