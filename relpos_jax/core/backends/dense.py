"""Attention with all its logits in memory: equations 3 to 5 of Shaw et al. 2018."""

import jax
import jax.numpy as jnp

from relpos_jax.core.backends import table_terms
from relpos_jax.core.backends.labels import AnyLabels
from relpos_jax.core.inputs import Attended, AttentionInputs, Logits
from relpos_jax.core.visibility import FLOOR


def attend(inputs: AttentionInputs) -> Attended:
    inputs = inputs.with_product_as_score()
    pairs, terms = inputs.pairs, inputs.terms

    # Equation 4, split as in equation 5: e[i,j] = q[i] . k[j] + q[i] . keys[r]
    logits = inputs.einsum("bqhd,bkhd->bhqk", inputs.q, inputs.k)
    for tables in terms.tables:
        logits = table_terms.add_key_term(logits, inputs, tables)
        if tables.queries is not None:
            labels = AnyLabels(pairs.labels(tables), tables.num_labels)
            logits += table_terms.meeting_keys(inputs.einsum, logits, labels, inputs.extras, tables)
    logits = pairs.finish(logits, terms, inputs.extras, inputs.precision)

    weights, log_sum_exp = softmax(pairs.hide(logits))
    kept = pairs.drop(weights)

    # Equation 3: z[i] = sum over j of weight[i,j] * (v[j] + values[r])
    out = inputs.einsum("bhqk,bkhd->bqhd", kept, inputs.v)
    for tables in terms.tables:
        if tables.values is not None:
            out += table_terms.value_term(kept, inputs, tables)
    return Attended(out, log_sum_exp, weights if inputs.return_weights else None)


@jax.custom_jvp
def softmax(logits: Logits) -> tuple[Logits, jax.Array]:
    """A softmax that gives zeros where a query sees no key, and its log-sum-exp."""
    top = jnp.maximum(logits.max(-1, keepdims=True), FLOOR)
    exponentials = jnp.exp(logits - top)
    total = jnp.maximum(exponentials.sum(-1, keepdims=True), 1)
    return exponentials * (1 / total), (top + jnp.log(total))[..., 0]


@softmax.defjvp
def _softmax_jvp(primals: tuple[Logits], tangents: tuple[Logits]) -> tuple[tuple, tuple]:
    (weights, log_sum_exp), (tangent,) = softmax(*primals), tangents
    mean = (weights * tangent).sum(-1, keepdims=True)
    return (weights, log_sum_exp), (weights * (tangent - mean), mean[..., 0])
