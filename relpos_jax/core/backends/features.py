"""What a call may ask of a back end, beyond plain attention in bfloat16, causal or not."""

import enum
from collections.abc import Mapping

from relpos_jax.core.inputs import AttentionInputs
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.terms import Terms


class Feature(enum.Enum):
    """Each value is what a refusal calls it."""

    TABLES = "tables"
    SLOPES = "slopes"
    SEGMENTS = "segment ids"
    WEIGHTS = "return_weights, since it never holds all the attention weights"
    DROPOUT = "dropout (dropout_rate)"
    MASK = "a dense mask (mask)"
    POSITIONS = "a cache, or q_positions and kv_positions that are not consecutive in each segment"
    SHARDS = "a length split over devices (sequence_axis)"
    EDGES = "graph edges"
    SCORES = "`bias`, or a score function"
    PRODUCT = "another product in place of q . k"
    RULES = "a rule for who sees whom"
    SCANS = "a scan along the keys"
    MAPS = "a map of the logits"
    SINK = "a sink"
    KEY_TABLES = "a table that meets the keys"
    WINDOW = "a window"
    FLOAT16 = "float16 inputs"
    FLOAT32 = "float32 inputs"
    FLOAT64 = "float64 inputs"


def needed(inputs: AttentionInputs) -> list[Feature]:
    pairs = inputs.pairs
    is_needed = {
        Feature.SCORES: bool(inputs.extras.scores),
        Feature.RULES: bool(pairs.visibility.rules),
        Feature.SCANS: bool(inputs.extras.scans),
        Feature.MAPS: bool(inputs.extras.maps),
        Feature.KEY_TABLES: inputs.extras.table_k is not None,
        Feature.WINDOW: pairs.visibility.window is not None,
        Feature.SEGMENTS: pairs.visibility.kv_segment_ids is not None,
        Feature.WEIGHTS: inputs.return_weights,
        Feature.DROPOUT: pairs.dropout_seeds is not None,
        Feature.MASK: pairs.visibility.mask is not None,
        Feature.POSITIONS: not pairs.consecutive,
        Feature.SHARDS: pairs.in_shards,
        Feature.FLOAT16: inputs.q.dtype == "float16",
        Feature.FLOAT32: inputs.q.dtype == "float32",
        Feature.FLOAT64: inputs.q.dtype == "float64",
    }
    is_needed = _of_terms(inputs.terms) | is_needed
    return [feature for feature in Feature if is_needed[feature]]


def describe(feature: Feature, by_part: Mapping[Scheme, Terms]) -> str:
    """Names the feature, and any part of the scheme that needs it."""

    def needs(part: Scheme) -> bool:
        features = _of_terms(by_part[part]) | {Feature.POSITIONS: not part.keeps_offsets}
        features[Feature.SCORES] |= features[Feature.PRODUCT]  # Most products become scores.
        return features.get(feature, False)

    return feature.value + "".join(f", which {part!r} needs" for part in filter(needs, by_part))


def _of_terms(terms: Terms) -> dict[Feature, bool]:
    by_edges = any(tables.clip is None for tables in terms.tables)
    return {
        Feature.TABLES: bool(terms.tables + terms.query_tables),
        Feature.SLOPES: terms.slopes is not None,
        Feature.EDGES: by_edges,
        Feature.SCORES: bool(terms.pair_scores),
        Feature.PRODUCT: terms.product is not None,
        Feature.RULES: bool(terms.sees),
        Feature.SCANS: bool(terms.scans),
        Feature.MAPS: bool(terms.maps),
        Feature.SINK: terms.sink is not None,
        Feature.KEY_TABLES: bool(terms.key_tables),
        Feature.WINDOW: terms.window is not None,
    }
