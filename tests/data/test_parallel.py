import csv
import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relpos_jax.data.parallel import read_pairs
from relpos_jax.errors import InputError


@pytest.fixture
def read(tmp_path):
    def write_and_read(**contents):
        for suffix, content in contents.items():
            data = gzip.compress(content.encode()) if "_gz" in suffix else content.encode()
            (tmp_path / f"a b.{suffix.replace('_', '.')}").write_bytes(data)
        pairs = read_pairs(str(tmp_path / "a b"), "en", "de")
        return list(zip(pairs.sources, pairs.targets, strict=True))

    return write_and_read


def test_sides_saved_differently_stay_aligned(read):
    pairs = read(en="\ufeffa\rb\u2028c\fd\x85e\r\n\r\nz\r\n\r\n\r\n", de_gz="A\nM\nZ")
    assert pairs == [("a\rb\u2028c\fd\x85e", "A"), ("", "M"), ("z", "Z")]


def test_a_blank_last_line_is_an_empty_side_between_equal_files(read, caplog):
    assert read(en="a\n\n", de="A\nB\n") == [("a", "A"), ("", "B")]
    assert "has 1 lines but" in caplog.text and "taken as empty sides" in caplog.text


def test_unequal_sides_give_both_files_and_counts(read):
    with pytest.raises(InputError, match=r"a b\.en has 3 lines but .*a b\.de has 4"):
        read(en="1\n2\n3\n", de="1\n2\n3\n4\n")


def test_the_missing_side_is_named(read):
    with pytest.raises(InputError, match=r"^\S*a b\.de does not exist"):
        read(en="a\n", tsv="a\tA\n")


@pytest.mark.parametrize(
    "content",
    [
        "a\tA\nb\tB\n",
        "en\tde\na\tA\nb\tB",
        "DE\tEN\nA\ta\nB\tb\n",
        "a\tA\t\r\nb\tB\t\r\n\t\t\r\n",
        "en\tde\tnote\t\na\tA\t\nb\tB\tsure\tunnamed\n",
        "My title\t\n\nid\tde\ten\n1\tA\ta\n2\tB\tb\n",
    ],
)
def test_tables(read, content):
    assert read(tsv_gz=content) == [("a", "A"), ("b", "B")]


def test_dialogue_keeps_its_quotation_marks(read):
    rows = [('"Hi."', '"Hallo."'), ('"An open one', "Offen"), ('closed"', "zu")]
    assert read(tsv="".join(f"{a}\t{b}\n" for a, b in rows)) == rows


def test_marks_that_may_be_a_spreadsheets_are_kept_with_a_warning(read, caplog):
    assert read(tsv='"Yes."\tJa.\nNo.\tNein.\n')[0] == ('"Yes."', "Ja.")
    assert 'such as "Yes.", and are kept as text' in caplog.text


def test_marks_around_just_the_cells_with_a_comma_are_excels(read):
    assert read(tsv='"Yes, sir."\tJa.\nNo.\tNein.\n')[0] == ("Yes, sir.", "Ja.")


def test_a_pasted_column_may_have_missing_values(read):
    assert read(en="a\nb\n", de="#N/A\nNA\n") == [("a", ""), ("b", "NA")]


cell = st.text('ab" ,é', max_size=5).map("x{}".format)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(cell, cell), min_size=1, max_size=4),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, None]),
)
def test_tables_read_the_same_however_they_are_quoted(tmp_path_factory, rows, quoting):
    path = tmp_path_factory.getbasetemp() / "sheet.tsv"
    with path.open("w", encoding="utf-16", newline="") as file:
        if quoting is None:
            file.writelines(f"{a}\t{b}\n" for a, b in rows)
        else:
            csv.writer(file, "excel-tab", quoting=quoting).writerows(rows)
    pairs = read_pairs(str(path), "en", "de", columns=("1", "2"))
    assert list(zip(pairs.sources, pairs.targets, strict=True)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tA\nb,B\n", "line 2: 'b,B' has 1 tab-separated"),
        ("a\tA\n\nb\tB\tC\n", "line 3: .* has 3 .* need a header"),
        ("en\tfr\na\tA\n", "line 1: .* looks like a header, but does not name both en and de"),
        ("id\ten\tde\tnote\na\tA\tsure\n", "line 2: .* has 3 .* where 4"),
        ("en\tde\na\tA\nDE\tEN\t\nB\tb\n", "line 3: the header is repeated"),
        ("en\tde\n", "empty but for its header"),
    ],
)
def test_malformed_tables(read, content, message):
    with pytest.raises(InputError, match=message):
        read(tsv=content)
