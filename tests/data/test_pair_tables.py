"""Pairs and labelled texts in the tables that people keep them in."""

import csv
import io
import json

import pytest

from relpos_jax.data import glue, parallel
from relpos_jax.errors import InputError

PAIRS = [("Yes, sir.", "Ja; gut."), ('A 5" nail', 'Ein "Nagel"'), ("Go \\ on", "Größer")]
CREDIT = "CC-BY 2.0 (France) Attribution: tatoeba.org #1 (a) & #2 (b)"


def written(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


def joined(rows, separator="\t", cell=str):
    return "".join(separator.join(map(cell, row)) + "\n" for row in rows)


def as_r(cell):
    return '"{}"'.format(cell.replace('"', '\\"'))


def objects(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def under(*header):
    """The pairs, German first, under a header."""
    return joined([header, *((de, en) for en, de in PAIRS)])


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, sides=("en", "de"), columns=("", "")):
        (tmp_path / name).write_bytes(content.encode())
        pairs = parallel.read_pairs(str(tmp_path / name), *sides, columns=columns)
        return list(zip(pairs.sources, pairs.targets, strict=True))

    return write_and_read


NUMBERED = [(str(number), *pair) for number, pair in enumerate(PAIRS, 1)]
FILES = {
    "commas.csv": written(PAIRS),
    "headed.csv": written([("English", "German"), *PAIRS]),
    "semicolons.csv": written([("en", "de"), *PAIRS], delimiter=";"),
    "bare semicolons.csv": written(PAIRS, delimiter=";"),
    "hint.csv": "sep=;\r\n" + written(PAIRS, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.csv": written(PAIRS, delimiter="\t"),
    "pandas.csv": written([("", "0", "1"), *NUMBERED]),
    "pandas.tsv": joined([("0", "1"), *PAIRS]),
    "title.csv": written([("My corpus", ""), (), ("en", "de"), *PAIRS, ("", "")]),
    "two-cell title.tsv": "Corpus\t2024\n" + under("de", "en"),
    "r.tsv": joined([("en", "de"), *PAIRS], cell=as_r),
    "r with row names.tsv": joined([("en", "de"), *NUMBERED], cell=as_r),
    "r.csv": joined([("en", "de"), *PAIRS], ",", as_r),
    "bare header.tsv": "en\tde\n" + joined(PAIRS, cell='"{}"'.format),
    "never doubled.tsv": joined(PAIRS, cell='"{}"'.format),
    "hub.jsonl": objects({"id": 1, "translation": {"de": de, "en": en}} for en, de in PAIRS),
    "flat.json": objects({"src": en, "tgt": de} for en, de in PAIRS),
    "deu.txt": joined((*pair, CREDIT) for pair in PAIRS),
    "Sentence pairs in German-English - 2024-01-01.tsv": joined(
        ("1", de, "2", en) for en, de in PAIRS
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_pairs(read, name):
    assert read(name, FILES[name]) == PAIRS


@pytest.mark.parametrize(
    "header",
    [
        ("German", "English"),
        ("Deutsch", "Englisch"),
        ("de_DE", "en_XX"),
        ("deu_Latn", "eng_Latn"),
        ("text_de", "text_en"),
        ("German sentence", "English (US)"),
        ("tgt", "src"),
        ("target_text", "source_text"),
    ],
)
def test_a_header_tells_the_direction(read, header):
    assert read("a.tsv", under(*header)) == PAIRS


WORDS = [("house", "Haus"), ("dog", "Hund"), ("to go", "gehen"), ("red", "rot")]
COUNTED = [("one two two one one", "eins zwei zwei eins eins")] * 5


@pytest.mark.parametrize(
    "rows",
    [
        [("Go.", "Geh."), *PAIRS],
        [("the cat sat on the mat", "die Katze saß auf der Matte"), *PAIRS],
        [("answer", "Antwort"), *WORDS],
        [("it", "es"), *WORDS],
        [("one", "eins"), *COUNTED],
    ],
    ids=lambda rows: rows[0][0],
)
def test_a_first_pair_like_the_others_is_kept(read, rows):
    assert read("a.tsv", joined(rows)) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [("answer", "question"), *PAIRS],
        [("Antwort", "Frage"), *PAIRS],
        [("What we replied", "What they asked"), *COUNTED],
        [("Back", "Front"), *WORDS],
        [("completion", "prompt"), *WORDS],
        [("total", "sum"), ("3", "1 + 2"), ("7", "3 + 4")],
        [("it", "es"), *PAIRS],
    ],
    ids=lambda rows: rows[0][0],
)
def test_a_first_row_unlike_the_others_is_asked_about_and_either_answer_works(read, rows):
    with pytest.raises(InputError, match=r"line 1: .* looks like a header"):
        read("a.csv", written(rows))
    assert read("a.csv", written(rows), columns=rows[0][::-1]) == [x[::-1] for x in rows[1:]]
    assert read("a.csv", written([("source", "target"), *rows])) == rows


def test_a_header_of_the_sides_vouches_for_the_first_pair(read):
    rows = [("German", "English"), *PAIRS]
    assert read("a.tsv", joined([("source", "target"), *rows])) == rows


@pytest.mark.parametrize("gap", ["#N/A", "\\N", "#VALUE!", "NA", "NaN", "NULL"])
def test_a_missing_value_is_an_empty_side_and_is_counted(read, gap, caplog):
    assert read("a.csv", f'"en","de"\n"a",{gap}\n"b",{gap}\n"c","NA"\n') == [
        *(("a", ""), ("b", ""), ("c", "NA"))
    ]
    assert "line 2" in caplog.text and "Such sides: 2" in caplog.text


@pytest.mark.parametrize(
    "header",
    [
        ("Source (German)", "Target (English)"),
        ("lang_de", "lang_en"),
        ("German:", "English:"),
        ("GermanText", "EnglishText"),
        ("German version", "English version"),
        ("tgt_sent", "src_sent"),
        ("target-text", "source-text"),
        ("targets", "inputs"),
    ],
)
def test_a_header_that_only_hints_at_the_sides_is_never_a_pair(read, header):
    with pytest.raises(InputError, match="looks like a header"):
        read("a.tsv", under(*header))


def test_a_nan_in_json_is_a_gap(read):
    assert read("a.jsonl", objects([{"en": "a", "de": float("nan")}])) == [("a", "")]


@pytest.mark.parametrize("content", [FILES["deu.txt"], joined(PAIRS)])
def test_tatoeba_has_english_first_whatever_the_direction(read, content):
    assert read("deu.txt", content, ("de", "en")) == [(de, en) for en, de in PAIRS]


def test_two_options_name_the_columns(read):
    assert read("a.tsv", under("Antwort", "Frage"), columns=("frage", "antwort")) == PAIRS
    assert read("a.csv", written(NUMBERED), columns=("2", "3")) == PAIRS
    assert read("a.tsv", under("0", "1"), columns=("1", "0")) == PAIRS
    nested = objects({"a": {"q": en}, "b": de} for en, de in PAIRS)
    assert read("a.jsonl", nested, columns=("a.q", "b")) == PAIRS
    for columns, message in {("1", ""): "or neither", ("1", "4"): "are 3 columns"}.items():
        with pytest.raises(InputError, match=message):
            read("a.csv", written(NUMBERED), columns=columns)
    with pytest.raises(InputError, match="its names or numbers from 1"):
        read("a.csv", written([(0, 1, 2), *NUMBERED]), columns=("1", "2"))


def test_a_line_break_in_a_cell_becomes_a_space(read, caplog):
    assert read("a.csv", 'a,"A\r\nB"\r\nc,C\r\n') == [("a", "A B"), ("c", "C")]
    assert "line 1: a quoted cell goes on" in caplog.text
    assert read("a.jsonl", objects([{"en": "a\nb", "de": None}])) == [("a b", "")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", under("French", "English"), r"line 1: 'French\\tEnglish' looks like a header"),
        ("a.tsv", under("sentence1", "sentence2"), "looks like a header.*data.source_column"),
        ("a.tsv", under("English", "Translation"), "looks like a header"),
        ("a.tsv", joined(PAIRS) + under("de", "en"), "line 4: .* has rows above it"),
        ("a.tsv", joined(PAIRS * 4) + under("German", "English"), "line 13: .* among the pairs"),
        ("a.csv", "en_US,en_GB,German\na,b,c\n", "several columns for en"),
        ("a.tsv", '"a"\t"A"\n"b"\t"B"\n5" nail\t"C"\n', "most cells are in quotation marks"),
        ("a.csv", "a,b;c\nd,e;f\n", "both commas and semicolons"),
        ("a.csv", 'a,A\n"b,B\nc,C\n', "line 2: .* is not valid CSV"),
        ("a.csv", "a,A\nb,B\nYes, sir,Ja\n", "line 3: .* 3 comma-separated columns, where 2"),
        ("a.jsonl", '{"en": "a", "de": "A"}\n{"en": "b"}', "line 2: the field de is missing"),
        ("a.jsonl", '{"en": "a", "de": ["A"]}', "line 1: the field de .* is not text"),
        ("a.jsonl", '{"en": "a", "fr": "A"}', "does not name both en and de"),
        ("fra.txt", FILES["deu.txt"], "Tatoeba's file for en and fr"),
        ("a.xlsx", "PK", "a.xlsx is a spreadsheet"),
        ("a.parquet", "PAR1", "is a Parquet"),
        ("a.tmx", "<tmx>", "TMX"),
        ("a.en", "a\n", "names one side"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_not_read_says_why(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "en,de\ne\u0301,A\nb,e\u0301\n"),
        ("a.jsonl", "\n" + objects([{"en": "e\u0301", "de": "A"}, {"en": "b", "de": "e\u0301"}])),
        ("deu.txt", f"e\u0301\tA\t{CREDIT}\nc\tC\t{CREDIT}\nb\te\u0301\t{CREDIT}\n"),
    ],
)
def test_every_format_counts_the_references_that_nfc_changed(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    pairs = parallel.read_pairs(str(tmp_path / name), "en", "de")
    assert (pairs.normalised_lines, pairs.targets[-1], pairs.lines[-1]) == ({3}, "é", 3)
    assert not pairs.select([0]).normalised_lines


def test_held_out_sources_leave_training_whatever_the_order_or_the_other_split():
    def divided(rows, splits, seed=0):
        parts = parallel.hold_out(
            parallel.Pairs(*map(list, zip(*rows, strict=True)), "a", "a"), splits, seed
        )
        return {split: set(zip(x.sources, x.targets, strict=True)) for split, x in parts.items()}

    rows = [(f"s{i // 2}", f"t{i}") for i in range(200)]
    parts = divided(rows, ["valid", "test"])
    assert [len(part) for part in parts.values()] == [180, 10, 10]
    assert sum(len({source for source, _ in part}) for part in parts.values()) == 100
    assert divided(rows[::-1], ["test"])["test"] == parts["test"]
    assert divided(rows, ["test"], seed=1)["test"] != parts["test"]


LABELLED = [("sentence", "label"), ("Yes, sir.", "1"), ('A 5" nail', "0"), ("Go", "1")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("title.tsv", "CoLA, train\n\n" + joined(LABELLED)),
        ("r.tsv", joined(LABELLED, cell=lambda x: x if x.isdecimal() else as_r(x))),
        ("a.csv", written(LABELLED, delimiter=";")),
        ("a.jsonl", objects({"sentence": a, "label": int(b)} for a, b in LABELLED[1:])),
    ],
    ids=lambda value: value[:9],
)
def test_classification_reads_the_same_tables(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [(*x.texts, x.label) for x in glue.read(tmp_path / name, LABELLED[0])] == LABELLED[1:]
