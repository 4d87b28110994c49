"""What the benchmark compares must be the same computation, and its arithmetic must be right."""

import itertools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import models
from relpos_jax.diagnostics.benchmark import attention, language_model, race, structure, training
from tests import oracle
from tests.conformance import assert_close, operands
from tests.pretrained import tiny


def test_the_papers_form_is_shaw_attention():
    scheme = rp.Shaw(attention.CLIP)
    arrays = operands(scheme, 2, 20, 20, 2, 4)
    expected = oracle.attention(scheme=scheme, **arrays)
    assert_close(jax.jit(attention.papers_form)(**arrays), expected)


@pytest.mark.slow
def test_pytorch_s_fused_attention_and_ours_give_the_same_output_and_gradients():
    pytest.importorskip("torch")
    theirs, ours, _ = (x.run() for x in attention.causal((2, 9, 3, 4), "float32").values())
    assert_close([x.detach().numpy() for x in jax.tree.leaves(theirs)], jax.tree.leaves(ours))


@pytest.mark.slow
def test_the_pytorch_peer_is_shaw_attention_with_keys_only():
    pytest.importorskip("transformers")
    from relpos_jax.diagnostics.benchmark import pytorch

    scheme = rp.Shaw(3, values=False)
    x = operands(scheme, 2, 9, 9, 2, 4)
    table = x["params"]["keys"][:, 0]
    out, gradients = pytorch.shaw_keys([x[name] for name in "qqkv"], table, "float32").run()
    assert_close(out.detach().numpy().reshape(2, 9, 2, 4), oracle.attention(scheme=scheme, **x))
    assert [bool(gradient.any()) for gradient in gradients] == [True] * 4


@pytest.mark.slow
def test_the_deberta_peer_is_ours_at_its_scale():
    pytest.importorskip("transformers")
    from relpos_jax.diagnostics.benchmark import pytorch

    scheme = rp.DeBERTa(4, 9)
    x = operands(scheme, 2, 12, 12, 2, 4)
    out, gradients = pytorch.deberta([x[n] for n in "qqkv"], scheme, x["params"], "float32").run()
    expected = oracle.attention(scheme=scheme, scale=12**-0.5, **x)
    assert_close(out.detach().numpy().reshape(2, 12, 2, 4), expected)
    assert [bool(gradient.any()) for gradient in gradients] == [True] * 5


@pytest.mark.slow
def test_a_published_model_and_its_peer_do_the_same_work(tmp_path):
    pytest.importorskip("transformers")
    source = str(tiny.write(tmp_path, "llama", eos_token_id=None))
    scoring = language_model.scoring((2, 9), source, "float32")
    (their_loss, loss), (their_ids, ids) = (
        [np.asarray(contender.run()) for contender in contenders.values()]
        for contenders in (scoring, language_model.generation(source, "float32"))
    )
    assert [contender.tokens for contender in scoring.values()] == [18, 18]
    assert loss == pytest.approx(their_loss, rel=1e-5)
    np.testing.assert_array_equal(ids, their_ids[:, language_model.PROMPT :])


@pytest.mark.slow
def test_the_given_positions_are_the_default_ones():
    promised, default, given = structure.given_positions((2, 8, 1, 4), "float32").values()
    assert_close([promised.run(), given.run()], [default.run()] * 2)


@pytest.mark.slow
def test_a_grid_is_timed_beside_a_graph():
    rows = race.race(structure.grid((1, 9, 1, 4), "float32"), race.Rules(1, 0, 2**30))
    assert [row["name"] for row in rows if "not_run" not in row][1::2] == ["grid", "graph"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_attention_peer_is_shaw_attention_with_keys_only():
    torch = pytest.importorskip("torch")
    from relpos_jax.diagnostics.benchmark import pytorch

    scheme = rp.Shaw(3, values=False)
    x = operands(scheme, 2, 9, 9, 2, 16)
    qkv = (torch.tensor(x[name]).swapaxes(1, 2) for name in "qkv")
    out = pytorch.flex_shaw(*qkv, torch.tensor(x["params"]["keys"][:, 0]))
    assert_close(out.swapaxes(1, 2).numpy(), oracle.attention(scheme=scheme, **x))


@pytest.mark.slow
def test_on_a_gpu_a_peer_that_cannot_run_gets_a_row_that_says_why(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("needs a machine on which the peers cannot run")
    monkeypatch.setattr(attention, "_is_nvidia", lambda: True)
    rules = race.Rules(rounds=1, seconds=0, memory_limit=2**30)
    rows = attention.compare((1, 8, 1, 8), [], [], "bfloat16", rules)
    reasons = {row["name"]: row["not_run"] for row in rows if "not_run" in row}
    assert list(reasons) == ["cuDNN, no positions", "FlexAttention, Shaw keys only"]
    assert "cudnn" in reasons["cuDNN, no positions"].lower()


@pytest.mark.slow
def test_the_pytorch_model_has_as_many_weights_as_ours():
    pytest.importorskip("torch")
    from relpos_jax.diagnostics.benchmark import pytorch

    arch = models.Architecture(50, rp.Sinusoidal(), features=16, num_layers=2, mlp_features=24)
    theirs = sum(x.numel() for x in pytorch._Translator(arch).parameters())
    assert theirs == sum(x.size for _, x in parameters(arch))


def parameters(arch):
    tokens = models.Tokens(np.ones((1, 1), int))
    shapes = jax.eval_shape(models.EncoderDecoder(arch).init, jax.random.key(0), tokens, tokens)
    return [(jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(shapes)]


def test_useful_flops_count_each_matrix_for_the_real_tokens_that_meet_it():
    arch = models.Architecture(50, rp.NoPE(), features=16, num_layers=2, mlp_features=24)
    batch = {"source_segment_ids": np.array([[1, 1, 2, 0]]), "target_segment_ids": np.eye(5)}
    of_source = ("['encoder']", "['cross_attention']['key']", "['cross_attention']['value']")
    expected = sum(
        6 * x.size * (3 if any(part in name for part in of_source) else 5)
        for name, x in parameters(arch)
        if name.endswith(("['kernel']", "['table']"))
    )
    assert training.useful_flops(arch, [batch]) == expected


def test_a_race_pairs_the_rounds_and_spares_what_would_not_fit(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(race.time, "perf_counter", lambda: now[0])

    def taking(*seconds):
        durations = itertools.chain([1000], seconds)  # The first call warms up.
        return lambda: now.__setitem__(0, now[0] + next(durations))

    contenders = {
        "first": race.Contender(taking(1, 2, 10), 5),
        "second": race.Contender(taking(3, 8, 5), tokens=20),
        "huge": race.Contender(lambda: pytest.fail("ran"), 11),
    }
    first, second, huge = race.race(contenders, race.Rules(rounds=3, seconds=0, memory_limit=10))
    assert (first["seconds"], first["ratio"], first["rounds"]) == (2, 1, 3)
    assert (second["seconds"], second["ratio"], second["tokens_per_second"]) == (5, 3, 4)
    assert huge == {"name": "huge", "temporary_bytes": 11, "not_run": "over the memory limit"}


def test_what_cannot_be_compiled_is_reported_and_the_race_goes_on():
    def failing(message):
        def function():
            raise jax.errors.JaxRuntimeError(message)

        return race.Contender.compile(function)

    x = np.ones((1, 4, 1, 4), np.float32)
    contenders = {
        "kernel": race.Contender.compile(
            lambda x: rp.attention(x, x, x, mask=x[..., 0, 0] > 0, implementation="pallas"), x
        ),
        "huge": failing("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm."),
        "fine": race.Contender(lambda: None),
    }
    kernel, huge, fine = race.race(contenders, race.Rules(1, 0, 10))
    assert "mask" in kernel["not_run"]
    assert (huge["not_run"], fine["rounds"]) == ("over the device's memory", 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL"):
        failing("INTERNAL: a fault")
