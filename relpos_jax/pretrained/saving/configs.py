"""Finding the config.json, if there is one, with which transformers builds a given model.

No family has a writer. Each family's reader is offered the architecture under all the keys that
any family uses. If it builds that same architecture, the keys that it read are the config.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from relpos_jax.errors import InputError
from relpos_jax.models.architecture import ADJUSTABLE, Architecture
from relpos_jax.pretrained.families import FAMILIES
from relpos_jax.pretrained.families.base import Config
from relpos_jax.pretrained.loading import without_head
from relpos_jax.pretrained.model import Model
from relpos_jax.schemes import NoPE, RoPE, SoftCap, T5Bias, Window

# DeBERTa is missing because its tables cannot be taken apart into those that they were made from.
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt_neox": "GPTNeoXForCausalLM",
    "bloom": "BloomForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "opt": "OPTForCausalLM",
    "bert": "BertForMaskedLM",
    "roberta": "RobertaForMaskedLM",
    "modernbert": "ModernBertForMaskedLM",
    "bart": "BartForConditionalGeneration",
    "t5": "T5ForConditionalGeneration",
}
_ACTIVATIONS = {"gelu": "gelu_pytorch_tanh", "exact_gelu": "gelu"}


class _Offer(Config):
    """Notes the keys that are read."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def find(forms: Sequence[Model]) -> tuple[Model, dict[str, Any]] | None:
    """Returns the first of these forms of one model that transformers has, with its config."""
    names = [name for name in _CLASSES if FAMILIES[name].kind == forms[0].kind]
    names.sort(key=lambda name: not _is_marked(forms[0], name))
    for name, model in itertools.product(names, forms):
        with contextlib.suppress(InputError):
            config = _config(name, model)
            built = FAMILIES[name].architecture(FAMILIES[name].config(config))
            built = built if model.arch.conventions.logits else without_head(built)
            if _meaning(built) == _meaning(model.arch):
                return model, config
    return None


def _is_marked(model: Model, name: str) -> bool:
    """An OPT is also a GPT-2, and a RoBERTa a BERT. Their start tokens tell them apart."""
    if name not in ("opt", "roberta") or not model._tokenizer or model.tokenizer.bos is None:
        return False
    return model.tokenizer.decode([model.tokenizer.bos]) == FAMILIES[name].tokens["bos"]


def _meaning(arch: Architecture) -> dict[str, Any]:
    """Returns all that decides the logits, but the tying, in one spelling."""
    values = {**vars(arch), **vars(arch.conventions), **_filled(arch)}
    for name in ("position", "decoder_position"):
        scheme = getattr(arch, name) or arch.position
        values[name] = [{*scheme.for_layer(i).parts} - {NoPE()} for i in range(arch.num_layers)]
    return {k: x for k, x in values.items() if k not in (*ADJUSTABLE, "conventions", "tied")}


def _filled(arch: Architecture) -> dict[str, Any]:
    biases = {name: getattr(arch.conventions, name) for name in ("qkv_bias", "out_bias")}
    filled = {name: arch.biases if x is None else x for name, x in biases.items()}
    return filled | {"head_features": arch.head_dim, "num_kv_heads": arch.kv_heads}


def _config(name: str, model: Model) -> dict[str, Any]:
    family, spelled = FAMILIES[name], _sizes(model.arch) | _positions(model, name)
    values = {key: x for keys, x in spelled.items() for key in keys.split()}
    # Left out, these would be the ids of the family's first model.
    ids = {
        f"{role}_token_id": getattr(model._tokenizer, role, 1 if name == "roberta" else None)
        for role in ("bos", "eos", "pad", *["decoder_start"] * (model.kind == "encoder-decoder"))
    }
    offer = _Offer(family.config(values | ids | {"tie_word_embeddings": model.arch.tied}))
    family.architecture(offer)
    config: dict[str, Any] = {"model_type": name, "tie_word_embeddings": model.arch.tied, **ids}
    if model.arch.conventions.logits:
        config["architectures"] = [_CLASSES[name]]
    for key in sorted(values.keys() & offer.read):
        if values[key] is not None or key in family.defaults:
            config[key] = values[key]
    if model.train_length and not model.length_limit:
        config["max_position_embeddings"] = model.train_length
    if (scaling := config.get("rope_scaling") or {}).get("rope_type") == "yarn":
        # Some versions of transformers 4 put the ratio of the two lengths in place of the factor.
        stretched = scaling["factor"] * scaling["original_max_position_embeddings"]
        config["max_position_embeddings"] = round(stretched)
    return config


def _sizes(arch: Architecture) -> dict[str, Any]:
    conventions, activation = arch.conventions, _ACTIVATIONS.get(arch.activation, arch.activation)
    return {
        "vocab_size": arch.vocab_size,
        "hidden_size n_embd d_model": arch.features,
        "num_attention_heads n_head num_heads": arch.num_heads,
        "encoder_attention_heads decoder_attention_heads": arch.num_heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim d_kv": arch.head_dim,
        "num_hidden_layers n_layer num_layers encoder_layers decoder_layers": arch.num_layers,
        "intermediate_size n_inner ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim": arch.mlp_features,
        "hidden_act activation_function hidden_activation classifier_activation": activation,
        "feed_forward_proj": "gated-" * arch.gated_mlp + arch.activation.removeprefix("exact_"),
        "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps": conventions.norm_epsilon,
        "mlp_bias enable_bias classifier_bias": arch.biases,
        "norm_bias": conventions.norm_bias,
        "decoder_bias": conventions.output_bias or not conventions.logits,
        "query_pre_attn_scalar": conventions.scaled_terms,
        "final_logit_softcapping": conventions.logit_cap,
        "embedding_dropout": arch.dropout,
        "attention_bias": _filled(arch)["qkv_bias"],
        "do_layer_norm_before": arch.norm == "pre",
        "use_parallel_residual": conventions.parallel_mlp,
        "scale_attn_weights": conventions.scale_attention,
        "scale_embedding": arch.scale_embedding,
        "word_embed_proj_dim": conventions.embedding_features,
        "type_vocab_size": conventions.token_types,
        "dropout dropout_rate resid_pdrop hidden_dropout hidden_dropout_prob": arch.dropout,
        "attention_dropout attn_pdrop attention_probs_dropout_prob": arch.attention_dropout,
    }


def _positions(model: Model, name: str) -> dict[str, Any]:
    arch = model.arch
    layers = [
        {type(x): x for x in arch.position.for_layer(i).parts} for i in range(arch.num_layers)
    ]
    first: dict[type, Any] = {kind: x for layer in layers[::-1] for kind, x in layer.items()}
    ropes: dict[bool, Any] = {Window in layer: layer[RoPE] for layer in layers if RoPE in layer}
    rope, local = (ropes.get(slides, first.get(RoPE, RoPE())) for slides in (False, True))
    window = first[Window].size if Window in first else None
    bias = first.get(T5Bias, T5Bias())
    kinds = ["sliding_attention" if Window in layer else "full_attention" for layer in layers]
    rows = model.length_limit and model.length_limit + 2 * (name == "roberta")
    return {
        "max_position_embeddings n_positions": rows or model.train_length or rope.train_length,
        # In this older spelling, since transformers 4 would ignore the newer without a word.
        "rope_theta rotary_emb_base global_rope_theta": rope.base,
        "rope_local_base_freq local_rope_theta": local.base,
        "attn_logit_softcapping": first[SoftCap].cap if SoftCap in first else None,
        "rotary_pct": rope.fraction,
        "rope_scaling": _scaling(rope),
        "no_rope_layers": [int(RoPE in layer) for layer in layers],
        "sliding_window": window,
        "local_attention": 2 * window - 2 if isinstance(window, int) else 128,
        "sliding_window_pattern": [*kinds, "full_attention"].index("full_attention") + 1,
        "global_attn_every_n_layers": [*kinds[1:], "full_attention"].index("full_attention") + 1,
        "use_sliding_window": Window in first,
        "layer_types": None if name == "mistral" else kinds,
        "relative_attention_num_buckets": bias.num_buckets,
        "relative_attention_max_distance": bias.max_distance,
    }


def _scaling(rope: RoPE) -> dict[str, Any] | None:
    if rope.proportion < 1:
        factor = {} if rope.scaling == "none" else {"factor": float(rope.factor)}
        return {"rope_type": "proportional", "partial_rotary_factor": rope.proportion, **factor}
    if rope.scaling == "none":
        return None
    own = {"yarn": ("beta_fast", "beta_slow"), "llama3": ("low_freq_factor", "high_freq_factor")}
    options = {x: float(getattr(rope, x)) for x in ("factor", *own.get(rope.scaling, ()))}
    rarer = ("attention_factor", "truncate", "short_factor", "long_factor")
    options |= {x: getattr(rope, x) for x in rarer if getattr(rope, x) != getattr(RoPE, x)}
    length = {"original_max_position_embeddings": rope.train_length} if rope.train_length else {}
    return {"rope_type": rope.scaling, **options, **length}
