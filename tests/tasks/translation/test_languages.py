"""Scores in languages without spaces, and of references that are not in NFC."""

import numpy as np
import pytest
import sacrebleu
from etils import epath

from relpos_jax.metrics import translation as scores
from relpos_jax.tasks.translation import Translation
from tests.tasks.translation import toy

CHINESE = ["一只狗在跑", "两个人在公园里", "孩子们在玩球"]


def configure(folder, target, references):
    config = toy.configure(folder, "shaw")
    rows = zip(toy.PAIRS, references, strict=True)
    (folder / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in rows), encoding="utf-8")
    config.data.update(target=target, vocab_kind="char")
    return config


def notes(folder, caplog, target, references):
    Translation(configure(folder, target, references), epath.Path(folder / "run")).prepare()
    return caplog.text


def test_chinese_is_scored_as_sacrebleu_scores_it_and_normalising_is_told(tmp_path):
    # U+F9D1 is a compatibility form of U+516D, which NFC replaces.
    config = configure(tmp_path, "zh", [*CHINESE[:2], "\uf9d1个孩子在玩"])
    config.decode.length_extra = 10
    task = Translation(config, epath.Path(tmp_path / "run"))
    task.prepare()
    said = dict(zip(toy.PAIRS, ["一只狗在跑", "两个人在玩", "六个孩子在玩"], strict=True))

    def search(params, batch):
        """Stands in for a trained model."""
        rows = task.vocabulary.encode(
            [said.get(task.vocabulary.decode(x), "") for x in batch["source"]]
        )
        ids = np.array([np.pad(rows[i], (0, 20 - len(rows[i]))) for i in range(len(rows))])
        return ids, np.zeros(len(ids))

    results = task.test(None, lambda function: search)
    hypotheses, references = (
        (tmp_path / f"run/test.{name}.txt").read_text("utf-8").splitlines()
        for name in ("hypotheses", "references")
    )
    expected = sacrebleu.BLEU(trg_lang="zh").corpus_score(hypotheses, [references]).score
    assert results["bleu"] == pytest.approx(expected) and 50 < expected < 100
    summary = task.summary(results)
    assert "1 of 3 test references were normalised" in summary and "no spaces" not in summary


@pytest.mark.parametrize("language", ["zh", "ja", "ko", "de", "th"])
def test_the_tokeniser_is_sacrebleus(language):
    expected = sacrebleu.BLEU._TOKENIZER_MAP.get(language, "13a")
    assert {scores.tokenizer_for(x) for x in (language, f"{language.upper()}_XX")} == {expected}


@pytest.mark.parametrize(
    ("references", "warning"),
    [
        (CHINESE, "test references have next to no spaces"),
        (["เด็กผู้ชายสองคนกำลังเล่นฟุตบอล อยู่ในสวนสาธารณะใกล้บ้าน"] * 3, "next to no spaces"),
        (["বা\u09dcি বড", "ক খ", "গা\u09dcি ক"], "2 of 3 test references were normalised"),
        (["Ein Hund rennt", "Ja", "Zwei Männer"], None),
    ],
)
def test_a_doubtful_score_is_told_before_training(tmp_path, caplog, references, warning):
    said = notes(tmp_path, caplog, "tgt", references)
    assert warning in said if warning else "references have" not in said and "NFC" not in said
