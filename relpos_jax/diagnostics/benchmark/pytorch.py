"""The PyTorch peers: FlexAttention on a GPU, and the others on the CPU."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import flex_attention

from relpos_jax.data.vocabulary import BOS
from relpos_jax.diagnostics.benchmark.race import Contender
from relpos_jax.models import Architecture
from relpos_jax.schemes import DeBERTa

NAME = "PyTorch nn.Transformer"
_LONGEST = 256

# nn.Transformer asks for nested tensors, and then warns that pre-norm layers cannot use them.
warnings.filterwarnings("ignore", "enable_nested_tensor is True")


class _Constant(torch.nn.Module):
    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value

    def forward(self, _: Any) -> Any:
        return self.value


def _joined_heads(arrays: Sequence[np.ndarray], dtype: str) -> list[Any]:
    kind = getattr(torch, dtype)
    return [torch.tensor(x, dtype=kind).flatten(2).requires_grad_() for x in arrays]


def fused(arrays: Sequence[np.ndarray], dtype: str, causal: bool) -> Contender:
    """`scaled_dot_product_attention` without positions, forward and backward.

    `arrays` are the output's cotangent, q, k and v, laid out as a layer's projections leave them.
    """
    kind = getattr(torch, dtype)
    cotangent, *inputs = (torch.tensor(x, dtype=kind, requires_grad=True) for x in arrays)

    def run() -> Any:
        q, k, v = (x.swapaxes(1, 2) for x in inputs)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return (out := out.swapaxes(1, 2)), torch.autograd.grad(out, inputs, cotangent)

    return Contender(run)


def shaw_keys(arrays: Sequence[np.ndarray], table: np.ndarray, dtype: str) -> Contender:
    """transformers' Wav2Vec2-BERT attention, forward and backward, without its projections.

    `arrays` are the output's cotangent, q, k and v.
    """
    from transformers.models.wav2vec2_bert import modeling_wav2vec2_bert as bert

    batch, length, heads, head_dim = arrays[0].shape
    config = bert.Wav2Vec2BertConfig(
        hidden_size=heads * head_dim,
        num_attention_heads=heads,
        position_embeddings_type="relative_key",
        left_max_position_embeddings=len(table) // 2,
        right_max_position_embeddings=len(table) // 2,
        attn_implementation="sdpa",
    )
    layer = bert.Wav2Vec2BertSelfAttention(config)
    cotangent, *inputs = _joined_heads(arrays, dtype)
    layer.linear_q, layer.linear_k, layer.linear_v = map(_Constant, inputs)
    layer.linear_out = torch.nn.Identity()
    layer.distance_embedding.weight.data = torch.tensor(table)

    def run() -> Any:
        out, _ = layer(inputs[0])
        wanted = [*inputs, layer.distance_embedding.weight]
        return out, torch.autograd.grad(out, wanted, cotangent)

    # A vector per pair and its gradient, and the logits at their several stages.
    return Contender(run, estimated_bytes=4 * length**2 * (2 * head_dim + 6 * batch * heads))


def deberta(
    arrays: Sequence[np.ndarray], scheme: DeBERTa, tables: Mapping[str, Any], dtype: str
) -> Contender:
    """transformers' DeBERTa-v2 attention, likewise. Its buckets are worked out beforehand."""
    from transformers.models.deberta_v2 import modeling_deberta_v2 as v2

    batch, length, heads, head_dim = arrays[0].shape
    config = v2.DebertaV2Config(
        hidden_size=heads * head_dim,
        num_attention_heads=heads,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=scheme.num_buckets,
        max_relative_positions=scheme.max_distance,
    )
    layer = v2.DisentangledSelfAttention(config).eval()
    rows = [np.array(tables[name])[None] for name in ("keys", "queries")]
    cotangent, *inputs = _joined_heads([*arrays, *rows], dtype)
    names = ("query_proj", "key_proj", "value_proj", "pos_key_proj", "pos_query_proj")
    for name, x in zip(names, inputs, strict=True):
        setattr(layer, name, _Constant(x))
    buckets = v2.build_relative_position(*inputs[:2], scheme.num_buckets, scheme.max_distance)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool)

    def run() -> Any:
        out, _ = layer(inputs[0], mask, relative_pos=buckets, rel_embeddings=inputs[3][0])
        return out, torch.autograd.grad(out, inputs, cotangent)

    return Contender(run, estimated_bytes=4 * length**2 * 8 * batch * heads)


def flex_shaw(q: Any, k: Any, v: Any, table: Any) -> Any:
    """Shaw's key term as a change to the scores. The arrays are [batch, heads, length, width]."""
    clip, by_label = len(table) // 2, q @ table.T * q.shape[-1] ** -0.5

    def add_term(score: Any, row: Any, head: Any, query: Any, key: Any) -> Any:
        return score + by_label[row, head, query, (key - query).clamp(-clip, clip) + clip]

    return flex_attention(q, k, v, add_term)


def flex_shaw_keys(arrays: Sequence[np.ndarray], table: np.ndarray, dtype: str) -> Contender:
    """`flex_shaw`, compiled, forward and backward. It takes the arguments of `shaw_keys`."""
    if not torch.cuda.is_available():
        return Contender(lambda: None, refusal="this PyTorch finds no GPU")
    cotangent, *inputs = (
        torch.tensor(x, dtype=getattr(torch, dtype), device="cuda", requires_grad=True)
        for x in (*(np.ascontiguousarray(x.swapaxes(1, 2)) for x in arrays), table)
    )
    compiled = torch.compile(flex_shaw, dynamic=False)

    def run() -> None:
        torch.autograd.grad(compiled(*inputs), inputs, cotangent)
        torch.cuda.synchronize()

    return Contender(run)


class _Translator(torch.nn.Module):
    """nn.Transformer with tied embeddings and a fixed table of absolute positions."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(arch.vocab_size, arch.features)
        torch.nn.init.normal_(self.embedding.weight, std=arch.features**-0.5)
        self.positions = torch.randn(_LONGEST, arch.features)
        self.dropout = torch.nn.Dropout(arch.dropout)
        self.body = torch.nn.Transformer(
            arch.features,
            arch.num_heads,
            arch.num_layers,
            arch.num_layers,
            arch.mlp_features,
            arch.dropout,
            batch_first=True,
            norm_first=arch.norm == "pre",
        )
        # It would also drop attention weights and the MLP's activations, which ours does not.
        for layer in (*self.body.encoder.layers, *self.body.decoder.layers):
            layer.dropout = torch.nn.Identity()
        for module in self.modules():
            if isinstance(module, torch.nn.MultiheadAttention):
                module.dropout = arch.attention_dropout

    def embed(self, ids: Any) -> Any:
        scaled = self.embedding(ids) * self.embedding.embedding_dim**0.5
        return self.dropout(scaled + self.positions[: ids.shape[1]])

    def encode(self, source: Any, padding: Any) -> Any:
        return self.body.encoder(self.embed(source), src_key_padding_mask=padding)

    def decode(self, target: Any, encoded: Any, padding: Any) -> Any:
        causal = self.body.generate_square_subsequent_mask(target.shape[1])
        return self.body.decoder(
            self.embed(target), encoded, causal, memory_key_padding_mask=padding, tgt_is_causal=True
        )

    def logits(self, hidden: Any) -> Any:
        return hidden @ self.embedding.weight.T


def training(arch: Architecture, batches: Sequence[Mapping[str, np.ndarray]]) -> Contender:
    model = _Translator(arch)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run() -> None:
        for batch in batches:
            rows = batch["source_segment_ids"].any(1)
            source, labels = (torch.tensor(batch[n][rows]).long() for n in ("source", "target"))
            padding, real = source == 0, labels != 0
            inputs = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=BOS)
            hidden = model.decode(inputs, model.encode(source, padding), padding)
            loss = torch.nn.functional.cross_entropy(
                model.logits(hidden[real]), labels[real], label_smoothing=0.1
            )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return Contender(run)


def greedy(arch: Architecture, source: np.ndarray, length: int) -> Contender:
    """nn.Transformer has no cache, so each step decodes the whole prefix again."""
    model = _Translator(arch).eval()

    def run() -> None:
        with torch.inference_mode():
            encoded = model.encode(torch.tensor(source).long(), None)
            ids = torch.full((len(source), 1), BOS)
            for _ in range(length):
                last = model.decode(ids, encoded, None)[:, -1:]
                ids = torch.cat([ids, model.logits(last).argmax(-1)], 1)

    return Contender(run)


def _published(source: str, dtype: str) -> Any:
    import transformers

    name, _, revision = source.partition("@")
    kind: Any = transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, revision=revision or "main", dtype=dtype).eval()


def scoring(source: str, dtype: str, ids: np.ndarray) -> Contender:
    model, inputs = _published(source, dtype), torch.tensor(ids).long()
    score = torch.inference_mode()(model)
    return Contender(lambda: score(inputs, labels=inputs, use_cache=False).loss.item())


def generation(source: str, dtype: str, ids: np.ndarray, length: int) -> Contender:
    model, inputs = _published(source, dtype), torch.tensor(ids).long()
    options = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
    generate, seen = torch.inference_mode()(model.generate), torch.ones_like(inputs)
    return Contender(lambda: generate(inputs, attention_mask=seen, do_sample=False, **options))
