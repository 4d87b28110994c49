"""Text in, text out."""

import dataclasses
import io
import json
import shutil
import sys
import unicodedata

import jax
import numpy as np
import pytest

import relpos_jax as rp
from experiments import generate
from relpos_jax import pretrained
from relpos_jax.errors import InputError
from relpos_jax.pretrained import chat
from tests.pretrained import hub
from tests.pretrained.test_saving import logits, trained

PROMPTS = ["a longer prompt,\n  indented", "short", "é"]


def likeliest(model, ids, count):
    """Greedy decoding, with no cache and no batch."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits(model, np.resize(ids, (1, 40)))[0, len(ids) - 1].argmax()))
    return ids[-count:]


def test_each_prompt_is_framed_and_continued_until_one_of_the_models_ends(folders, tmp_path):
    model = pretrained.load(folders("opt"))
    written = [likeliest(model, ids, 6) for ids in model.tokenizer.frame(PROMPTS)[0]]
    ends = [model.tokenizer.eos, written[0][-1]]
    shutil.copytree(folders("opt"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    cut = [ids[: next((at for at, i in enumerate(ids) if i in ends), 6)] for ids in written]
    assert len(cut[0]) < 6 and any(cut)
    decomposed = [unicodedata.normalize("NFD", prompt) for prompt in PROMPTS]
    found = pretrained.load(tmp_path).generate(decomposed, max_length=6)
    assert found == list(map(model.tokenizer.decode, cut))


@pytest.mark.slow
def test_a_short_prompts_padding_takes_no_room_in_a_window(folders):
    model = pretrained.load(folders("mistral"))
    written = [likeliest(model, ids, 6) for ids in model.tokenizer.frame(PROMPTS)[0]]
    assert model.generate(PROMPTS, max_length=6) == list(map(model.tokenizer.decode, written))


def test_a_runs_continuation_keeps_its_first_space_and_its_sample_in_any_batch():
    model, options = trained(rp.NoPE(), {}, "word"), dict(max_length=4, key=jax.random.key(1))
    model = model.replace(_tokenizer=dataclasses.replace(model.tokenizer, eos=None))
    first, second, third = model.generate(["the cat"] * 3, batch_size=2, top_p=0.9, **options)
    assert first.startswith(" ") and len({first, second, third}) == 3
    assert model.generate(["the cat", "at"], batch_size=2, top_p=0.9, **options)[0] == first


@pytest.mark.parametrize(
    ("family", "prompts", "options", "message"),
    [
        ("gpt2", "text", {}, "give a list"),
        ("gpt2", [[{"role": "user", "content": "Hi"}]], {}, "give chat=True"),
        ("gpt2", ["Hi"], {"chat": True}, "no chat template"),
        ("gpt2", ["Hi"], {"top_p": 0.5, "max_length": 2}, "give a random key"),
        ("gpt2", ["Hi"], {"max_length": 64}, "2 tokens and max_length=64 need more than .* 64"),
        ("bert", ["Hi"], {}, "masked model"),
    ],
)
def test_mistakes(folders, family, prompts, options, message):
    with pytest.raises(InputError, match=message):
        pretrained.load(folders(family)).generate(prompts, **options)


def test_a_chat_template_has_transformers_helpers_and_no_more(folders):
    def render(template):
        tokenizer = pretrained.load(folders("opt")).tokenizer
        return chat.render(dataclasses.replace(tokenizer, chat_template=template), "<é>")

    template = "{{ bos_token }}\n  {% generation %}\n{{ messages | tojson }}{% endgeneration %}"
    assert render(template) == '</s>\n[{"role": "user", "content": "<é>"}]'
    with pytest.raises(InputError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InputError, match="SecurityError"):
        render("{{ messages.__class__.__name__ }}")


def test_the_command_reads_a_prompt_of_several_lines(folders, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate", f"--model={folders('opt')}", "--max_length=6"])
    typed = f"{PROMPTS[0]}\n".replace("\n", "\r\n").encode("utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
    generate.main()
    (expected,) = pretrained.load(folders("opt")).generate(PROMPTS[:1], max_length=6)
    assert expected and capsys.readouterr().out == f"{expected}\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_against_transformers(name):
    transformers = pytest.importorskip("transformers")
    with hub.needed():
        model = pretrained.load(name)
    tokenizer, chats = transformers.AutoTokenizer.from_pretrained(name), model.kind == "causal"
    kind = transformers.AutoModelForCausalLM if chats else transformers.AutoModelForSeq2SeqLM
    peer, expected = kind.from_pretrained(name, dtype="float32"), []
    prompts = ["translate English to German: The house is small."]
    if chats:
        brief = {"role": "system", "content": "Be brief."}
        asked = {"role": "user", "content": "What is the capital of France?"}
        prompts = [[asked], [brief, asked | {"content": "Count to ten."}]]
    for prompt in prompts:
        options = dict(add_generation_prompt=True) if chats else {}
        encode = tokenizer.apply_chat_template if chats else tokenizer
        given = encode(prompt, return_tensors="pt", **options)
        (ids,) = peer.generate(**given, max_new_tokens=12, do_sample=False)
        new = ids[given.input_ids.shape[1] * chats :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    assert model.generate(prompts, max_length=12, chat=chats) == expected
