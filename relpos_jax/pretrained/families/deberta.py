"""DeBERTa-v2 and v3 (He et al. 2021, 2023), with the masked-language head."""

import dataclasses
import functools

import numpy as np

from relpos_jax.errors import InputError, checks
from relpos_jax.models import Architecture
from relpos_jax.pretrained.families import bert
from relpos_jax.pretrained.families.base import Arrays, Config, attention, layers
from relpos_jax.schemes import DeBERTa


def _words(config: Config, key: str) -> set[str]:
    value = config.get(key) or []
    return {str(x).strip() for x in (value.lower().split("|") if isinstance(value, str) else value)}


def _scheme(config: Config) -> DeBERTa:
    if not config.get("relative_attention") or not _words(config, "pos_att_type") >= {"c2p", "p2c"}:
        raise InputError(
            f"relative_attention is {config.get('relative_attention')!r} and pos_att_type is "
            f"{config.get('pos_att_type')!r}, and only True with both c2p and p2c is supported."
        )
    has_own = config.get("max_relative_positions", -1) > 0
    distance = config.size("max_relative_positions" if has_own else "max_position_embeddings")
    if (buckets := config.get("position_buckets", -1)) >= distance:
        raise InputError(f"position_buckets is {buckets}, and only under {distance} is supported.")
    return DeBERTa(buckets if buckets > 0 else distance, distance)


def _architecture(config: Config) -> Architecture:
    arch = bert.BERT.architecture(config)
    config.require(embedding_size=arch.features, attention_head_size=arch.head_dim, conv_groups=1)
    checks.integer("conv_kernel_size", width := config.get("conv_kernel_size", 0), 0)
    if width and not width % 2:
        raise InputError(f"conv_kernel_size is {width}, and only an odd one is supported.")
    conventions = dataclasses.replace(
        arch.conventions,
        scaled_terms=3,
        convolution_width=width,
        convolution_activation=config.activation("conv_act", "tanh"),
    )
    scheme = _scheme(config)
    position = arch.position + scheme if config.get("position_biased_input", True) else scheme
    return dataclasses.replace(arch, position=position, conventions=conventions)


def _derived(config: Config, arrays: Arrays) -> Arrays:
    """Each layer's two tables are projections of one table, which is not kept."""

    def get(name: str) -> np.ndarray:
        if name not in arrays:
            raise InputError(f"these weights are missing: {name}. Give a whole checkpoint.")
        return arrays[name]().astype(np.float32)

    def table(projection: str) -> np.ndarray:
        x = get("encoder.rel_embeddings.weight")
        try:
            if "layer_norm" in _words(config, "norm_rel_ebd"):
                x = x - x.mean(-1, keepdims=True)
                x /= np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
                x = x * get("encoder.LayerNorm.weight") + get("encoder.LayerNorm.bias")
            x = x @ get(f"{projection}.weight").T + get(f"{projection}.bias")
            return x.reshape(len(x), config["num_attention_heads"], -1)
        except InputError:
            raise
        except ValueError:
            raise InputError(f"encoder.rel_embeddings does not fit {projection}.") from None

    def convolution() -> np.ndarray:
        return (x := get("encoder.conv.conv.weight")).reshape(len(x), -1)

    derived: Arrays = {}
    kind = "" if config.get("share_att_key") else "pos_"
    for i in range(config["num_hidden_layers"]):
        for side in ("key", "query"):
            projection = f"encoder.layer.{i}.attention.self.{kind}{side}_proj"
            derived[f"encoder.layer.{i}.rel_embeddings.{side}"] = functools.partial(
                table, projection
            )
    if config.get("conv_kernel_size"):
        derived["encoder.conv.conv.weight"] = convolution
    return derived


_PROJECTIONS = "self.query_proj self.key_proj self.value_proj output.dense"
_LAYER = {
    **attention("self_attention", "attention", _PROJECTIONS),
    "position/deberta/keys": "rel_embeddings.key",
    "position/deberta/queries": "rel_embeddings.query",
}
_HEAD = "lm_predictions.lm_head"

DEBERTA = dataclasses.replace(
    bert.BERT,
    architecture=_architecture,
    prefix="deberta.",
    weights={
        **bert.BERT.weights,
        **layers("encoder", "encoder.layer", _LAYER),
        "encoder/convolution/linear": "encoder.conv.conv",
        "encoder/convolution/norm": "encoder.conv.LayerNorm",
        "embedding/transform": f"{_HEAD}.dense|cls.predictions.transform.dense",
        "embedding/transform_norm": f"{_HEAD}.LayerNorm|cls.predictions.transform.LayerNorm",
        "embedding/output_bias": f"{_HEAD}.bias|cls.predictions.decoder.bias|cls.predictions.bias",
    },
    unused=(
        r"embeddings\.(position_ids|position_embeddings\.weight)|(pooler|mask_predictions)\..*"
        r"|lm_predictions\..*"
        r"|encoder\.(rel_embeddings|LayerNorm|layer\.\d+\.attention\.self\.pos_(key|query)_proj)\..*"
    ),
    defaults={"layer_norm_eps": 1e-7, "type_vocab_size": 0},
    derived=_derived,
    # v3 was trained to detect replaced tokens, and not to predict masked ones.
    untrained_head=r"mask_predictions\..*",
)
