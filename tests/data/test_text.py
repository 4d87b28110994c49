import bz2
import gzip
import io
import lzma
import os
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relpos_jax.data import text
from relpos_jax.errors import InputError
from relpos_jax.storage import paths

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
letters = st.characters(codec="utf-8", exclude_characters="\n\r\0\ufeff") | st.sampled_from(
    "é \t\u2028\x85\f"
)
clean_lines = st.lists(st.text(letters, max_size=8), max_size=6).map(
    lambda lines: [unicodedata.normalize("NFC", line) for line in [*lines, "Ende"]]
)


def read_stream(stream, name, encoding="utf-8"):
    return [line for lines in text.arriving_lines(stream, name, encoding) for line in lines]


def pipe(content):
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    return open(reader, "rb")


@seeded
@given(
    lines=clean_lines,
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    last_ends=st.integers(0, 3),
    encoding=st.sampled_from([None, "utf-8", "utf-16-le", "utf-16-be"]),
    form=st.sampled_from(["NFC", "NFD"]),
    pack=st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
)
def test_every_way_of_saving_reads_the_same(
    tmp_path_factory, lines, line_end, last_ends, encoding, form, pack
):
    content = unicodedata.normalize(form, line_end.join(lines) + line_end * last_ends)
    data = ("\ufeff" + content).encode(encoding) if encoding else content.encode()
    path = tmp_path_factory.getbasetemp() / "mon corpus é.txt"
    path.write_bytes(pack(data))
    assert text.read_lines(path) == lines


@seeded
@given(
    st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\xef\xbb\xbf"]),
    st.binary(max_size=30),
)
def test_any_bytes_give_text_or_a_message(head, body):
    try:
        lines = read_stream(io.BytesIO(head + body), "the input")
    except InputError as error:
        assert str(error).startswith("the input")
    else:
        assert not any(b"\n" in line.encode() for line in lines)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_stray_separators_do_not_split_a_line(end):
    line = "a\rb\u2028c\fd\x85e"
    assert read_stream(io.BytesIO(f"{line}{end}z{end}".encode()), "x") == [line, "z"]


def test_a_line_may_be_longer_than_what_is_read_at_once():
    assert read_stream(io.BytesIO(b"abc\r" * 2**19), "x") == ["abc"] * 2**19
    assert read_stream(io.BytesIO("aé".encode() * 2**20), "x") == ["aé" * 2**20]


def test_a_pipe_keeps_its_blank_lines():
    with pipe(gzip.compress(b"\na") + gzip.compress(b"\n\n")) as stream:
        assert read_stream(stream, "x") == ["", "a", ""]


def test_a_terminal_is_read_up_to_the_first_ctrl_d():
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stream:
        keys.write(b"a\n\x04later\n" + b"\x04" * 5)
        assert read_stream(stream, "x") == ["a"]


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("Größe €", "cp1252"), ("Привет", "cp1251"), ("你好图书馆", "gbk"), ("今日は", "sjis")],
)
def test_a_named_encoding_is_used_unless_the_file_has_a_mark(line, encoding):
    assert read_stream(io.BytesIO(line.encode(encoding)), "x", encoding) == [line]
    assert read_stream(io.BytesIO(line.encode("utf-8-sig")), "x", encoding) == [line]


def test_an_unknown_encoding_is_refused(tmp_path):
    (tmp_path / "a").write_text("a")
    with pytest.raises(InputError, match="'klingon', which is not an encoding"):
        text.read_lines(tmp_path / "a", encoding="klingon")
    (tmp_path / "a").write_bytes("ab".encode("utf-16-le"))
    with pytest.raises(InputError, match="Give the byte order"):
        text.read_lines(tmp_path / "a", encoding="utf-16")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ok\nGr\xf6\xdfe\n", r"line 2: .*column 3 are not UTF-8.*data\.encoding=cp1252"),
        (b"ok\rok\r\xf6\r", "line 3: .* not UTF-8"),
        (b"ok\ncut \xc3", "line 2: .* not UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2: .* not UTF-16"),
        ("größer\n".encode("utf-16-le"), "line 1: .*utf-16-le"),
        ("a\nb".encode("utf-32"), "line 1: .*Save the file as UTF-8"),
        (b"a\rb\rc\n", "CRs inside its only line"),
        (lzma.compress(b"text")[:-9], "is damaged"),
        (b"PK\x03\x04\x14\x00", "or an Office file"),
        (gzip.compress(b"some text\n" * 9, mtime=0)[:-6], "is damaged"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", "is empty"),
    ],
)
def test_bad_files_are_named(tmp_path, data, message):
    (tmp_path / "bad.txt").write_bytes(data)
    with pytest.raises(InputError, match=rf"bad\.txt.*{message}"):
        text.read_lines(tmp_path / "bad.txt")


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match="absent does not exist"):
        text.read_lines(tmp_path / "absent")
    with pytest.raises(InputError, match="cannot be read"):
        text.read_lines(tmp_path)


def test_a_bucket_that_refuses_is_named():
    message = r"(?s)^gs://b/a cannot be read: 401.*access"
    with pytest.raises(InputError, match=message), paths.reading("gs://b/a"):
        raise RuntimeError("401")


class Trickle(io.BytesIO):
    """A pipe whose writer sends `size` bytes at a time."""

    size = 1

    def read1(self, most):
        return super().read1(self.size)


@seeded
@given(
    content=st.text("aé\u0301 \r\n\ufeff", max_size=12).map("a\nb\n{}".format),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    size=st.integers(1, 9),
    zipped=st.booleans(),
)
def test_arriving_lines_are_those_of_the_whole(content, encoding, size, zipped):
    data = gzip.compress(content.encode(encoding)) if zipped else content.encode(encoding)
    stream = Trickle(data)
    stream.size = size
    assert read_stream(stream, "x") == read_stream(io.BytesIO(data), "x")


def test_a_line_arrives_before_the_next_is_read_and_a_later_fault_has_its_number():
    stream = Trickle(b"ab\nb\nca\xe9\n")
    arriving = text.arriving_lines(stream, "x")
    assert (next(arriving), stream.tell()) == (["ab"], 3)
    with pytest.raises(InputError, match="x, line 3: the bytes at column 3"):
        list(arriving)
