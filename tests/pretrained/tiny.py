"""Hugging Face folders of tiny random models: 16 features, 2 layers and 64 positions.

The weights are named by this package's own maps. test_parity.py has transformers read them.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from relpos_jax.pretrained import weights
from relpos_jax.pretrained.families import FAMILIES

VOCAB = 264
_BERT = dict(hidden_size=16, num_attention_heads=2, num_hidden_layers=2, intermediate_size=24)
_BART = dict(layers=2, attention_heads=2, ffn_dim=24)
_LLAMA = dict(_BERT, num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=64)
_GEMMA = dict(_LLAMA, head_dim=6, query_pre_attn_scalar=3, sliding_window=5)
CONFIGS = {
    "llama": _LLAMA,
    "mistral": dict(_LLAMA, sliding_window=5),
    "qwen2": dict(_LLAMA, use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "qwen3": dict(_LLAMA, head_dim=6),
    "smollm3": dict(_LLAMA, no_rope_layer_interval=2, pad_token_id=0),
    "gemma2": dict(_GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": dict(_GEMMA, sliding_window_pattern=2),
    "modernbert": dict(_BERT, max_position_embeddings=64, local_attention=6, pad_token_id=2),
    "gpt_neox": dict(_BERT, max_position_embeddings=64, rotary_pct=0.5),
    "bloom": dict(hidden_size=16, n_head=2, n_layer=2),
    "deberta-v2": dict(
        _BERT,
        max_position_embeddings=16,
        position_buckets=8,
        relative_attention=True,
        pos_att_type="p2c|c2p",
        share_att_key=True,
        position_biased_input=False,
    ),
    "gpt2": dict(n_embd=16, n_head=2, n_layer=2, n_positions=64),
    "opt": dict(
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=2,
        ffn_dim=24,
        max_position_embeddings=64,
    ),
    "bert": dict(_BERT, max_position_embeddings=64),
    "roberta": dict(_BERT, max_position_embeddings=66, type_vocab_size=1),
    "bart": dict(
        {f"{stack}_{key}": x for stack in ("encoder", "decoder") for key, x in _BART.items()},
        d_model=16,
        max_position_embeddings=64,
    ),
    "t5": dict(
        d_model=16,
        d_kv=8,
        num_heads=2,
        num_layers=2,
        d_ff=24,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=12,
    ),
}


def write(folder, family, **options):
    """Returns `folder`. Its tokenizer has a token for each byte, after the special ones."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family, "vocab_size": VOCAB, **CONFIGS[family], **options}
    (folder / "config.json").write_text(json.dumps(config))

    own, rng, arrays = FAMILIES[family], np.random.default_rng(0), {}
    arch, tied = own.architecture(own.config(config)), own.defaults.get("tie_word_embeddings", True)
    arch = dataclasses.replace(arch, tied=tied)
    for parameter in weights.parameters(own, arch):
        name = parameter.stored.names[0 if parameter.path == "embedding/table" else -1]
        x = 0.3 * rng.standard_normal(parameter.stored_shape, np.float32) + parameter.path.endswith(
            "scale"
        )
        if name == "final_logits_bias":
            x = x[None]
        elif name.endswith("wi_0.weight") and "gated" not in options.get("feed_forward_proj", ""):
            name = name.replace("wi_0", "wi")
        elif "rel_embeddings" in name:
            name, x = "encoder.rel_embeddings.weight", x.reshape(len(x), -1)
        elif name.endswith("conv.conv.weight"):
            x = x.reshape(len(x), len(x), -1)
        head = name.startswith(
            ("cls.", "lm_head.", "embed_out.", "final_logits", "head.", "decoder.bias")
        )
        arrays[name if head else own.prefix + name] = x
    save_file(arrays, folder / "model.safetensors")

    special = list(dict.fromkeys(own.tokens.values()))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    table = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: i for i, token in enumerate(special + alphabet)}, [])
    )
    table.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    table.decoder = tokenizers.decoders.ByteLevel()
    table.add_special_tokens(special)
    table.save(str(folder / "tokenizer.json"))
    return folder
