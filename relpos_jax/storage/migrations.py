"""All that the package knows of earlier formats: one pure step from each version to the next.

When a stored file changes, or a config gains a field, the last step must give older files the
value that does what they did. So a default is free to change.
"""

import re
from collections.abc import Callable
from typing import Any

Values = dict[str, Any]
Beside = Callable[[str], Values]
"""Gives the values of another file of the same folder, as stored; none if it is missing."""

# Format 1 is that of releases 1 and 2. These are the fields that release 1 lacked.
_ADDED_BY_RELEASE_2: Values = {
    "train": {"init_from": "", "sequence_shards": 1},
    "translation": {"data": {"source_column": "", "target_column": "", "split_seed": 0}},
    "algorithmic": {
        "data": {"test_lengths": [], "extra_train": "", "extra_tests": "", "use_positions": True},
        "evaluation": {"stop_at_error": False},
    },
}
_ADDED_SINCE: Values = {
    "model": {"head_features": None, "query_key_norm": False, "scale_embedding": True},
    "optimizer": {"position_weight_decay": None, "position_rate_factor": 1.0},
}
_RUNNING_TEXT: Values = {
    "data": {"text_column": "", "by_line": True, "held_out_bytes": 0, "tokenizer": ""}
    | {"attend_across": True},
    "evaluation": {"stretch_length": 0, "valid_stretch_length": 0, "stretches": 64},
}
# Release 1 lacked these too, and release 2 had None for them.
_MODEL_FLAGS: Values = {"biases": True, "gated_mlp": False, "rms_norm": False, "tied": True}
_ADDED_OPTIONS: Values = {
    "rope": {"clip": None, "proportion": 1.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | {"last": False, "truncate": True, "attention_factor": None, "long": False}
    | {name: [] for name in ("short_factor", "long_factor", "pair_axes", "pair_frequencies")},
    "window": {"first": 0},
    "grid": {"prefix": 0},
    "axial_rope": {"prefix": 0},
}
_SCHEMES_OF_RELEASE_1 = "none sinusoidal learned shaw graph t5 xl alibi rope shape random".split()  # noqa: SIM905


def version(values: Values) -> int | None:
    return values.get("format_version", values.get("format"))


def migrated(values: Values, beside: Beside) -> Values:
    """Returns the values of any stored JSON file in the newest format."""
    for step in STEPS[(version(values) or 1) - 1 :]:
        values = step(values, beside)
    return values


def v1_to_v2(values: Values, beside: Beside) -> Values:
    """A file's entries tell which kind it is, since a user may have copied it under any name."""
    values = {name: x for name, x in values.items() if name != "format"} | {"format_version": 2}
    if values.keys() >= {"task", "position", "train"}:
        return _config(values, beside("data.json"))
    if values.keys() >= {"selected", "steps"}:
        return _results(values, beside)
    if values.keys() >= {"evaluated", "runs"}:
        scores = {run: _results(x, lambda name: {}) for run, x in values["runs"].items()}
        return values | {"runs": scores}
    if "outputs" in values:
        return values | {"with_positions": "train_with_positions" in beside("data.json")}
    if values.keys() >= {"architecture", "tokenizer"}:
        return _description(values)
    return values


STEPS = (v1_to_v2,)


def _config(record: Values, data: Values) -> Values:
    shared = {**_ADDED_SINCE, "train": _ADDED_BY_RELEASE_2["train"]}
    record = _filled(record, shared | _ADDED_BY_RELEASE_2.get(record["task"], {}))
    record = _filled(record, {"vocabulary_sha256": {}, "scores": []})
    if "segment_length" in record.get("data", {}):
        record = _filled(record, _RUNNING_TEXT)
    if "train_length" in record.get("data", {}) and "problem" in record["data"]:
        record = _filled(record, {"data": {"valid_length": 0}})
    if "fade_steps" in record.get("pretrained", {}):
        record = _filled(record, {"pretrained": {"drop": ""}})
        if "rope" not in re.findall(r"\w+", record["position"]["scheme"]):  # Its options were idle.
            record["position"] = {k: x for k, x in record["position"].items() if k != "rope"}
    record["model"] |= {k: x for k, x in _MODEL_FLAGS.items() if record["model"].get(k) is None}
    if record["model"]["implementation"] in ("pallas", "pallas_gpu"):  # Both could mean Triton.
        record["model"]["implementation"] = "auto"
    if record.get("prepared"):
        record["prepared"] = [name for name in record["prepared"] if name != "data.json"]
    return record | {
        "position": {"decoder_scheme": "", **_position(record, record["position"])},
        "scheme_modules": _own_schemes(record, record["position"]),
        "made_from": _made_from(record, record, data),
    }


def _position(values: Values, position: Values) -> Values:
    if position.get("t5", {}).get("bidirectional"):  # A decoder took that for False.
        position = position | {"t5": position["t5"] | {"bidirectional": None}}
    ours = position.keys() - _own_schemes(values, position).keys()
    return _filled(position, {name: x for name, x in _ADDED_OPTIONS.items() if name in ours})


def _own_schemes(values: Values, position: Values) -> Values:
    """Release 1 did not say which schemes were the user's, but it had few of its own."""
    if "scheme_modules" in values or "decoder_scheme" in position:
        return values.get("scheme_modules", {})
    names = re.findall(r"\w+", position["scheme"])
    return {x: {"module": None, "file": None} for x in names if x not in _SCHEMES_OF_RELEASE_1}


def _made_from(values: Values, record: Values, data: Values) -> Values:
    """A hash of None is unknown. The package had none, and the user's code had another kind."""
    parts = values.get("made_from")
    if parts is None:
        files = record.get("data", {})
        name = files.get("train") or files.get("corpus") or files.get("problem") or ""
        parts = {"train": {"file": name, "sha256": data.get("train_sha256")}}
        parts |= {x: {"file": files.get(x) or name, "sha256": None} for x in ("valid", "test")}
    is_code = re.compile("task|scheme ").match
    parts = {name: x | {"sha256": None} if is_code(name) else x for name, x in parts.items()}
    if model := record.get("pretrained", {}).get("model"):
        parts["pretrained"] = {"file": model, "sha256": None}
    return parts | {"package": {"file": "relpos_jax", "sha256": None}}


def _results(results: Values, beside: Beside) -> Values:
    made_from, caveats = _made_from(results, beside("config.json"), beside("data.json")), []
    train, test = (made_from.get(split, {}).get("file") for split in ("train", "test"))
    if ":" in beside("config.json").get("task", ""):  # Only the user's task knew these.
        results = results | {"compared_by": {"metric": None, "sha256": None}}
    if "init_from" in made_from and train and test == train:
        caveats.append(
            "The test examples were held out of the training file, and the run that this one "
            "started from may have trained on them."
        )
    return results | {"made_from": made_from, "caveats": caveats, "test_in_training": None}


def _description(model: Values) -> Values:
    """model.json, which describes the model that a run started from."""
    arch = model["architecture"]
    position = _position(model, arch["position"])
    added: Values = {"logits": True, "norm_bias": True, "first_norm": True, "logit_cap": None}
    added |= {"norm_from_zero": False, "sublayer_norms": False, "input_convolution": None}
    conventions = added | arch["conventions"]
    flags = {name: conventions.pop(name) for name in _MODEL_FLAGS}
    flags |= {name: conventions.pop(name, False) for name in ("query_key_norm", "scale_embedding")}
    flags["head_features"] = conventions.pop("head_dim", None)
    by_line = model["tokenizer"]["codec"] != "tokenizer.json"
    return model | {
        "architecture": arch | flags | {"position": position, "conventions": conventions},
        "scheme_modules": _own_schemes(model, position),
        "train_length": model.get("train_length"),
        "tokenizer": {"ends": [], "chat_template": None, "by_line": by_line} | model["tokenizer"],
    }


def _filled(values: Values, missing: Values) -> Values:
    """Returns a copy of nested dicts, with the entries of `missing` that they lack."""
    both = (name for name, x in missing.items() if isinstance(x, dict) and name in values)
    return missing | values | {name: _filled(values[name], missing[name]) for name in both}
