"""The table of model families, by `model_type`. A family is a config reader and a weight map."""

from relpos_jax.pretrained.families import (
    bart,
    bert,
    deberta,
    gemma,
    gpt2,
    llama,
    modernbert,
    neox,
    opt,
    t5,
)

FAMILIES = {
    "gpt2": gpt2.GPT2,
    "opt": opt.OPT,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "smollm3": llama.SMOLLM3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gpt_neox": neox.GPT_NEOX,
    "bloom": neox.BLOOM,
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "modernbert": modernbert.MODERNBERT,
    "deberta-v2": deberta.DEBERTA,
    "bart": bart.BART,
    "t5": t5.T5,
}
