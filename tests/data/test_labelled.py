"""The readers of JSON Lines and of GLUE's TSV."""

import csv
import gzip
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relpos_jax.data import glue, jsonl
from relpos_jax.errors import InputError

ROWS = [('He said "café', "1"), ('"Quoted." ok', "0"), ("a\u2028b\x85c\x0cd", "1")]
COLUMNS = ("sentence", "label")
FORMS = {
    "clean": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last end": lambda text: text[:-1].encode(),
    "blank lines": lambda text: text.replace("\n", "\n\t\n\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def pairs(examples):
    return [(*example.texts, example.label) for example in examples]


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(tmp_path, form):
    path = tmp_path / "mes données"
    path.write_bytes(FORMS[form]("".join(f"{b}\t{a}\n" for a, b in [COLUMNS, *ROWS])))
    assert pairs(glue.read(path, COLUMNS)) == ROWS
    lines = (json.dumps({"a": a, "b": int(b)}, ensure_ascii=False) for a, b in ROWS)
    path.write_bytes(FORMS[form]("".join(f"{line}\n" for line in lines)))
    assert [(row.text("a"), str(row.index("b", "01"))) for row in jsonl.read(path)] == ROWS


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text('ab "\\,é\u2028', max_size=6).map(lambda x: f"{x}.".strip()), min_size=1),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_standard_library_writes_is_read_back(tmp_path_factory, texts, quoting):
    path, rows = tmp_path_factory.mktemp("written") / "file", [(text, "x") for text in texts]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows(rows)
    assert pairs(glue.read(path, ("1", "2"))) == rows
    path.write_text("\n".join(json.dumps({"a": unicodedata.normalize("NFD", t)}) for t in texts))
    assert [row.text("a") for row in jsonl.read(path)] == texts


def test_a_stray_carriage_return_stays_in_its_text(tmp_path):
    (tmp_path / "a").write_bytes(b"a\rb\t1\n" * 2)
    assert pairs(glue.read(tmp_path / "a", ("1", "2"))) == [("a\rb", "1")] * 2
    (tmp_path / "a").write_bytes(b'{"a": "a\rb"}\n' * 2)
    assert jsonl.read(tmp_path / "a")[0].text("a") == "a\rb"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sentence\tlabel\n\na\t1\tx\n", "line 3: .* has 3 tab-separated columns, where 2"),
        (b"sentence|label\na|1\n", "line 1: .* does not have the columns 'sentence'"),
        (b"sentence\tlabel\tlabel\na\t1\t0\n", "several columns for label"),
        (b"sentence\tlabel\na\t\n", "line 2: column label is empty"),
        (b'"sentence","label"\n"a","NA"\n"b",NA\n', "line 3: column label is NA, so"),
        (b"sentence\tlabel\n#N/A\t1\n", "line 2: column sentence is #N/A"),
        (b"sentence\tlabel\na\t1\nsentence\tlabel\n", "line 3: the header is repeated"),
        (b"sentence\tlabel\n", "empty but for its header"),
        (b"sentence\tlabel\na\tyes\n", "line 2: the label is 'yes'. Give one of 0, 1"),
        (b"sentence\tlabel\n\xe9\t1\n", "line 2: .*--config.data.encoding=cp1252"),
    ],
)
def test_a_malformed_table_is_refused(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=message):
        glue.classes(glue.read(tmp_path / "a", COLUMNS), ["0", "1"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("label 0 1 0 1 0 1", "line 1: no other row has the label 'label'. If this is a header"),
        ("0 1 0 1 0 1 3", "line 7: no other row has the label '3'.* a total"),
        ("yes no Yes", "line 3: the label is 'Yes', but 'yes'"),
        ("1 0 1.0", "line 3: the label is '1.0', but '1'"),
        ("0 1 2 -1 " * 3, "line 4: the label '-1' seems to mark a missing one. Such rows: 3"),
        ("0 1 " * 9 + "-1 -1", "line 19: the label '-1' seems"),
        ("1 2 None " * 3, "line 3: the label 'None' seems"),
        ("yes no " * 9 + "- -", "line 19: the label '-' seems"),
    ],
)
def test_no_label_becomes_a_class_by_accident(tmp_path, labels, message):
    (tmp_path / "a").write_text("".join(f"text\t{label}\n" for label in labels.split()))
    with pytest.raises(InputError, match=message):
        glue.labels(glue.read(tmp_path / "a", ("1", "2")))


@pytest.mark.parametrize("labels", ["-1 1", "-1 0 1", "-1 -2 0 1 2", "+ -", "hate none spam"])
def test_classes_may_resemble_a_missing_label(tmp_path, labels):
    (tmp_path / "a").write_text("".join(f"text\t{label}\n" for label in labels.split() * 2))
    assert glue.labels(glue.read(tmp_path / "a", ("1", "2"))) == sorted(labels.split())


def test_a_label_of_one_row_is_pointed_out(tmp_path, caplog):
    (tmp_path / "a").write_text("SENTENCE\tLabel\na\t1\nb\t0\nc\t2\nd\t0\ne\t1\n")
    assert glue.labels(glue.read(tmp_path / "a", COLUMNS)) == ["0", "1", "2"]
    assert "line 4: no other row has the label '2'" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": "x",', "this is not JSON"),
        ("[" * 100_000, "this is not JSON"),
        ("[1]", "this is a list"),
        ('{"b": 0}', "the field a is missing"),
        ('{"a": null}', "a is None. Give text"),
        ('{"a": "\\ud83d"}', "a holds .*surrogate"),
        ('{"a": "x", "b": 2}', "b is 2. Give one of 0, 1"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_object_is_refused(tmp_path, line, message):
    (tmp_path / "a").write_text(f'{{"a": "x", "b": 0}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"a, line 3: {message}"):
        [(row.text("a"), row.index("b", (0, 1))) for row in jsonl.read(tmp_path / "a")]


@pytest.mark.parametrize(
    ("name", "sizes"), [("cola", [8551, 1043]), ("mrpc", [3668, 408]), ("rte", [2490, 277])]
)
def test_glue_has_its_published_sizes_and_keeps_its_quotation_marks(data_dir, name, sizes):
    splits = [glue.read(data_dir / name / file, glue.COLUMNS[name]) for file in glue.FILES]
    assert list(map(len, splits)) == sizes and len(glue.labels(splits[0])) == 2
    marks = sum(text.count('"') for example in splits[0] for text in example.texts)
    assert marks == (data_dir / name / "train.tsv").read_bytes().count(b'"')
