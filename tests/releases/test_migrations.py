"""The steps between formats, on the files that the releases stored."""

import copy
import json
import tarfile
from pathlib import Path

import pytest

from relpos_jax import config, tasks
from relpos_jax.config import fields
from relpos_jax.storage import migrations, versioned


@pytest.fixture(scope="module")
def stored():
    """Every JSON file of ours, by release and name."""
    found = {}
    for path in Path(__file__).parent.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name.endswith(".json") and member.name.startswith(("runs", "sweep")):
                    values = json.load(archive.extractfile(member))
                    if migrations.version(values):
                        found[f"{path.name[8]}/{member.name}"] = values
    return found


def migrated(stored, name, change=lambda values: None):
    change(values := copy.deepcopy(stored[name]))
    folder = name.rpartition("/")[0]
    return migrations.migrated(values, lambda other: stored.get(f"{folder}/{other}", {}))


def test_the_steps_change_no_argument_and_leave_the_newest_format_alone(stored):
    before = copy.deepcopy(stored)
    for name, values in stored.items():
        folder = name.rpartition("/")[0]
        new = migrations.migrated(values, lambda x, at=folder: stored.get(f"{at}/{x}", {}))
        assert new["format_version"] == versioned.VERSION and "format" not in new
        assert migrations.migrated(new, None) == new
    assert stored == before and len(stored) > 80


def test_no_field_of_a_stored_config_is_left_to_a_default(stored):
    """If this fails, give the new field its old value in the last step."""
    for name in (x for x in stored if x.endswith("config.json")):
        record = migrated(stored, name)
        # As if it had used every scheme of its release.
        record["position"]["scheme"] = "+".join(
            set(record["position"]) - {"scheme", "decoder_scheme"}
        )
        read = fields.read_by(tasks.completed(config.of_record(record)))
        assert not read.keys() - config.flatten(record).keys(), name


def test_one_experiment_has_one_identity_in_both_releases(stored):
    for run in ("translation", "language_model", "dependency", "algorithmic", "classification"):
        records = (migrated(stored, f"{n}/runs/{run}/config.json") for n in "12")
        assert len({fields.identity(config.of_record(x)) for x in records}) == 1, run


def test_a_hash_is_kept_where_it_still_compares_and_is_otherwise_unknown(stored):
    def known(name):
        parts = migrated(stored, name)["made_from"]
        return {part: found["sha256"] for part, found in parts.items() if found["sha256"]}

    for file in ("config.json", "results.json"):
        old, new = (known(f"{n}/runs/retrofit/{file}") for n in "12")
        assert old == {"train": new["train"]} and set(new) == {"train", "valid", "test"}
        assert "scheme sides" not in known(f"2/runs/own_scheme/{file}")


def test_a_name_that_the_package_took_later_stays_the_users(stored):
    def windowed(record):
        record["position"].update(scheme="rope+window", window={"width": 3})

    old, new = (migrated(stored, f"{n}/runs/translation/config.json", windowed) for n in "12")
    assert (list(old["scheme_modules"]), old["position"]["window"]) == (["window"], {"width": 3})
    assert not new["scheme_modules"]


def test_a_warm_start_that_held_its_test_out_is_doubted(stored):
    def held_out(results):
        results["made_from"]["test"]["file"] = results["made_from"]["train"]["file"]

    name = "2/runs/warm_start/results.json"
    assert not migrated(stored, name)["caveats"]
    assert "may have trained on them" in migrated(stored, name, held_out)["caveats"][0]


def test_the_kernel_that_is_gone_gives_way_to_auto(stored):
    def named(record):
        record["model"]["implementation"] = "pallas_gpu"

    record = migrated(stored, "2/runs/translation/config.json", named)
    assert record["model"]["implementation"] == "auto"


def test_a_stored_t5_bias_stays_one_sided_in_a_decoder(stored):
    names = [x for x in stored if x.endswith("config.json")]
    assert names and all(stored[x]["position"]["t5"]["bidirectional"] is True for x in names)
    assert all(migrated(stored, x)["position"]["t5"]["bidirectional"] is None for x in names)
