import dataclasses
import json
import re
import runpy
import sys
import types

import jax
import numpy as np
import pytest
import tokenizers
from scipy.special import log_softmax

from relpos_jax import models, pretrained, training
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from relpos_jax.runs import provenance
from relpos_jax.storage import bundled
from relpos_jax.studies.context import passkeys, reader, study, texts
from tests.pretrained import hub, tiny
from tests.tables import unpadded
from tests.tasks.language_model import toy

COMMAND = runpy.run_path(str(bundled.files("experiments")["context"]))
TEXT = "Un été à Paris.\n\nThe quick brown fox jumps over the lazy dog,\nand runs far away. " * 3
logits = jax.jit(pretrained.Model.logits)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in this process, and returns its JSON."""
    monkeypatch.chdir(tmp_path)
    tiny.write("llama", "llama", max_position_embeddings=8, num_hidden_layers=1)
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")

    def run(line):
        arguments = f"context --model llama --text book.txt --output out/a.json --passkeys 0 {line}"
        monkeypatch.setattr(sys, "argv", arguments.split())
        COMMAND["main"]()
        assert sorted(x.name for x in (tmp_path / "out").iterdir()) == ["a.json", "a.md", "a.png"]
        return json.loads((tmp_path / "out/a.json").read_text())

    return run


def losses(model, ids):
    scores = log_softmax(np.asarray(logits(model, Tokens(ids[None, :-1]))[0], float), -1)
    return -scores[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.slow
def test_losses_are_the_literal_ones(run, tmp_path):
    results = run("--lengths 19,12 --methods ntk,clip,linear=3 --samples 2 --stride 3")
    model = pretrained.load("llama")
    samples = np.reshape(model.tokenizer.encode([TEXT])[0][:40], (2, 20))
    rows = {(row["method"], row["length"]): row for row in results["losses"]}
    assert len(rows) == 8

    def sliding(ids):
        """Each token is scored in the first window that holds it."""
        ends = [next(end for end in (8, 11, 14, 17, 19) if end > i) for i in range(19)]
        return [losses(model, ids[end - 8 : end + 1])[i - end] for i, end in enumerate(ends)]

    for (method, length), row in rows.items():
        options = {
            "ntk": {"scaling": "ntk", "factor": length / 8},
            "clip": {"clip": 4},
            "linear=3": {"scaling": "linear", "factor": 3},
        }.get(method)
        expected = np.array(
            [
                losses(pretrained.extend(model, **options), x) if options else sliding(x)
                for x in samples
            ]
        )[:, :length]
        assert row["loss"] == pytest.approx(expected.mean(), abs=1e-4)
        assert row["by_position"][-1]["stop"] == length
        for part in row["by_position"]:
            assert part["loss"] == pytest.approx(
                expected[:, part["start"] : part["stop"]].mean(), abs=1e-4
            )
    columns = (f"{expected[:, i : i + 8].mean():.3f}" for i in (0, 8, 16))
    assert f"| linear=3 | {' | '.join(columns)} |" in unpadded((tmp_path / "out/a.md").read_text())


@pytest.fixture
def interrupt(caplog):
    """Returns a function that runs a call as far as its second pass, as if Ctrl-C came then."""
    caplog.set_level("INFO", "relpos_jax")

    def press(record):
        if record.getMessage().startswith("2 of "):
            raise KeyboardInterrupt
        return True

    def interrupt(call, *arguments):
        study.logger.addFilter(press)
        try:
            with pytest.raises(KeyboardInterrupt):
                call(*arguments)
        finally:
            study.logger.removeFilter(press)

    return interrupt


def test_an_interrupted_call_carries_on_and_line_ends_do_not_matter(
    run, interrupt, tmp_path, caplog
):
    line = "--lengths 8 --methods none --samples 4"
    interrupt(run, line)
    resumed = run(line)
    assert re.findall(r"in (\d) passes", caplog.text) == ["4", "2"]
    (tmp_path / "book.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert run(line) == resumed


OWN = """
import relpos_jax as rp

class Own(rp.Scheme):
    name, slope = "own", {}

    def __repr__(self):
        return "Own()"
"""


def test_a_pass_is_not_taken_up_by_other_code_or_other_weights(tmp_path, monkeypatch):
    model = pretrained.load(tiny.write(tmp_path, "llama"))

    def stored_as(model):
        return reader.Reader(model, tmp_path).path(reader.Job(model, np.arange(5), 4))

    def with_own_scheme(slope):
        (file := tmp_path / "own.py").write_text(OWN.format(slope))
        monkeypatch.setitem(sys.modules, "own", module := types.ModuleType("own"))
        module.__file__ = str(file)
        exec(file.read_text(), vars(module))
        return model.replace(arch=dataclasses.replace(model.arch, position=module.Own()))

    one, again, two = (stored_as(with_own_scheme(slope)) for slope in (1, 1, 2))
    assert one == again != two
    first = stored_as(model)
    assert first == stored_as(jax.tree.map(np.array, model))
    assert first != stored_as(jax.tree.map(np.negative, model))
    monkeypatch.setattr(provenance, "package", lambda: {"file": "relpos_jax", "sha256": "other"})
    assert first != stored_as(model)


def test_every_window_opens_with_the_start_token(tmp_path):
    model = pretrained.load(tiny.write(tmp_path, "opt")).replace(train_length=4)
    (tmp_path / "text").write_text("abcdefghijklmn")
    ids = texts.read(tmp_path / "text", "utf-8", model.tokenizer, False, 2, 7)
    assert list(map(model.tokenizer.decode, ids)) == ["</s>abcdefg", "</s>hijklmn"]
    found = [(model.tokenizer.decode(x.ids), x.scored) for x in texts.windows(model, ids[0], 2)]
    assert found == [("</s>abcd", 4), ("</s>cdef", 2), ("</s>defg", 1)]


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_passkey_lies_at_its_depth_in_an_input_of_the_length(tmp_path, depth):
    tokenizer = pretrained.load(tiny.write(tmp_path, "llama")).tokenizer
    ids, scored = passkeys.prompt(tokenizer, 5000, depth, 12345)
    text = tokenizer.decode(ids)
    assert (len(ids), tokenizer.decode(ids[-scored:]), text.count("12345")) == (5001, "12345", 3)
    assert text.index("12345") / len(text) == pytest.approx(depth, abs=0.03)
    assert ". The pass key is 12345. " in text and text.endswith("? The pass key is 12345")


@pytest.mark.slow
@pytest.mark.optimised
def test_a_key_is_found_if_greedy_decoding_writes_it(tmp_path):
    options = study.Settings(lengths=[200], methods=["none"], depths=[0.5], passkeys=6)
    with hub.needed():
        model = pretrained.load(name := "EleutherAI/pythia-70m")
    (row,) = study.measure(name, None, options, tmp_path)["passkeys"]

    @jax.jit
    def generate(model, ids):
        return models.generate(
            model.module, {"params": model.params}, Tokens(ids, (ids != 0) * 1), max_length=5
        )

    written = 0
    for key in (passkeys.draw(0, 0.5, trial) for trial in range(6)):
        ids, scored = passkeys.prompt(model.tokenizer, 200, 0.5, key)
        # Padding gives all prompts one shape.
        prompt = np.pad(ids[:-scored], (scored, 0))[None]
        written += model.tokenizer.decode(generate(model, prompt)[0]).startswith(f" {key}")
    assert 0 < written < 6 and (row["found"], row["trials"]) == (written, 6)


@pytest.mark.slow
@pytest.mark.optimised
def test_clipping_extends_pythia_as_an_independent_implementation_found(data_dir, tmp_path):
    """Those losses are from transformers, with a choice of rotation for each pair."""
    with hub.needed():
        model = pretrained.load("EleutherAI/pythia-70m")
    (path,) = (data_dir / "wikitext2").glob("wiki.test.raw*")
    (ids,) = texts.read(path, "utf-8", model.tokenizer, False, 1, 4096)
    for variant, expected in [
        (model, [3.5106, 5.3523]),
        (pretrained.extend(model, clip=1024), [3.5145, 3.7755]),
    ]:
        scores = reader.Reader(model, tmp_path).score(reader.Job(variant, ids, 4096))
        np.testing.assert_allclose(scores.losses.reshape(2, -1).mean(1), expected, atol=0.005)


@pytest.mark.slow
def test_a_run_reads_the_text_as_it_was_trained_to(run, tmp_path):
    changes = {"position.scheme": "rope", "data.memory_length": 0, "data.segment_length": 4}
    changes |= {"train.steps": 2, "optimizer.warmup_steps": 1, "evaluation.contexts": (1,)}
    training.train(toy.configure(tmp_path, **changes), tmp_path / "run")
    (tmp_path / "book.txt").write_text("a b\nc zebra d\ne f g\n")
    results = run("--model run --methods none")
    model = pretrained.load("run")
    ids = np.array(model.tokenizer.encode(["a b <eos> c zebra d <eos> e f"])[0])
    assert results["settings"]["lengths"] == [4, 8] and results["text"]["unknown_tokens"] == 1
    assert results["losses"][-1]["loss"] == pytest.approx(losses(model, ids).mean(), abs=1e-4)
    with pytest.raises(InputError, match="cannot spell the key"):
        run("--model run --lengths 200 --passkeys 1")


@pytest.mark.parametrize(
    ("family", "line", "message"),
    [
        ("llama", "--lengths 500", "book.txt has 2.. tokens, but 501 are needed"),
        ("llama", "--lengths 8,8", "a value twice"),
        ("llama", "--methods rerope", "can take only none, linear, ntk, yarn, clip"),
        ("llama", "--methods clip=0", "In --methods clip=0: clip is 0"),
        ("llama", "--methods yarn=0.5", "factor is 0.5"),
        ("llama", "--stride 64", "less than the training length"),
        ("llama", "--depths 50", "from 0 to 1"),
        ("llama", "--passkeys 1", "A passkey needs"),
        ("gpt2", "", "a table of 64 positions"),
        ("bloom", "", "Give --train_length"),
        ("bloom", "--train_length 8 --methods clip", "can take only none\\."),
        ("bert", "", "give a causal"),
    ],
)
def test_refusals_come_before_any_pass(run, caplog, family, line, message):
    caplog.set_level("INFO", "relpos_jax")
    with pytest.raises(InputError, match=message):
        run(f"--model {tiny.write('other', family)} {line}")
    assert "passes" not in caplog.text


def test_a_tokenizer_that_puts_a_space_before_texts_gets_the_same_prompt(tmp_path):
    tokenizer = pretrained.load(tiny.write(tmp_path, "llama")).tokenizer
    tokenizer.codec.table.normalizer = tokenizers.normalizers.Prepend(" ")
    ids, scored = passkeys.prompt(tokenizer, 600, 0.5, 12345)
    assert "  " not in tokenizer.decode(ids) and scored == 5
