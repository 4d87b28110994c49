"""Reading a corpus, holding parts of it out, and the cache that both go through."""

import gzip
import http.server
import io
import json
import lzma
import threading
import urllib.parse

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from relpos_jax.data import cache, documents
from relpos_jax.data.corpus import Corpus
from relpos_jax.errors import InputError

TEXTS = ["def f(x):\n\tif x:\n        return 1\n\n\nf(2)  # été", "  indented", "中文\n two"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def json_lines(values, column="text"):
    return "".join(json.dumps({"id": 7, column: x}) + "\n" for x in values).encode()


def parquet(values, column="text"):
    pq.write_table(pa.table({"id": range(len(values)), column: values}), file := io.BytesIO(), 2)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def corpus_of(folder, files, name=None, **options):
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True, parents=True)
        (folder / file).write_bytes(content)
    name = name or next(iter(files))
    return Corpus.read(name, documents.find(name, **options))


def texts(corpus):
    return [corpus.path.read_bytes()[a:b].decode() for a, b in corpus.spans]


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"a.jsonl": json_lines([*TEXTS, " \n"])}, None),
        ({"a.json.gz": gzip.compress(json_lines(x.replace("\n", "\r\n") for x in TEXTS))}, None),
        ({"a.parquet": parquet([x.replace("é", "e\u0301") + "\n\n" for x in TEXTS])}, None),
        ({"a.parquet.xz": lzma.compress(parquet(TEXTS))}, None),
        ({"a[1]": parquet(TEXTS)}, None),
        ({f"c/{i}.txt": f"{x}\n".encode("utf-16") for i, x in enumerate([*TEXTS, ""])}, "c"),
        ({f"c/{i}/x.py": x.encode() for i, x in enumerate(TEXTS)}, "c/**/*.py"),
        (
            {"c/b/0.parquet": parquet(TEXTS[1:]), "c/a.parquet": parquet(TEXTS[:1])}
            | dict.fromkeys(["c/README.txt", "c/.cache/x.json", "c/_SUCCESS"], b"no"),
            "c/",
        ),
    ],
)
def test_every_form_gives_the_same_documents(tmp_path, files, name):
    assert texts(corpus_of(tmp_path, files, name)) == TEXTS


def test_other_columns_and_token_ids(tmp_path):
    nested = [{"body": x} for x in TEXTS]
    for files in [{"a.jsonl": json_lines(nested, "page")}, {"a.parquet": parquet(nested, "page")}]:
        assert texts(corpus_of(tmp_path, files, column="page.body")) == TEXTS
    assert texts(corpus_of(tmp_path, {"b.jsonl": b'{"a": 1}\n'}, column="")) == ['{"a": 1}']
    ids = [[1, 70000], [0, 3]]
    for files in [{"c.parquet": parquet(ids)}, {"c.npy": npy(np.array(ids))}]:
        found = corpus_of(tmp_path, files)
        assert (texts(found), found.largest_id) == (["1 70000", "0 3"], 70000)
    (long,) = texts(corpus_of(tmp_path, {"d.npy": npy(np.arange(70000))}))
    assert long.split() == list(map(str, range(70000)))


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({"a.jsonl": json_lines("ab") + b"\n{oops\n"}, None, "a.jsonl, line 4: this is not JSON"),
        ({"a.jsonl": json_lines("a", "body")}, None, "line 1 has no field 'text'.* id, body"),
        ({"a.jsonl": json_lines(["a", "\ud800"])}, None, "line 2: text holds half"),
        ({"a.jsonl": json_lines([[1, -2]])}, None, r"line 1: text is \[1, -2\]"),
        ({"a.jsonl": json_lines([[1], "a"])}, None, "both text and token ids"),
        ({"a.parquet": parquet([*"abc", None])}, None, "a.parquet, row 4: text is None"),
        ({"a.parquet": parquet(["a"], "body")}, None, "row 1 has no field 'text'.* id, body"),
        ({"a.parquet": parquet(TEXTS)[:-9]}, None, "not a whole Parquet file"),
        ({"a.npy": npy(np.arange(9))[:-9]}, None, "not a whole NumPy file"),
        ({"a.npy": npy(np.ones(3))}, None, "holds float64"),
        ({"a.txt": json_lines("ab")}, None, "looks like JSON Lines"),
        ({"a.txt": b"a\n\xff\n"}, None, "a.txt, line 2"),
        ({"a.txt": b" \n"}, None, "a.txt is empty"),
        ({"a.csv": b"text\na\n"}, None, "Save it as Parquet or JSON Lines"),
        ({"c/a.txt": b"a"}, "c/*.md", "does not exist"),
        ({"c/a.py": b"a"}, "c", "holds no file that ends in"),
        ({"c/a.txt": b"a", "c/b.jsonl": b""}, "c", "holds JSON Lines and text"),
        ({"c/train-0.txt": b"a", "c/test-0.txt": b"b"}, "c", "training files and test-0.txt"),
    ],
)
def test_bad_input_is_named(tmp_path, files, name, message):
    with pytest.raises(InputError, match=message):
        corpus_of(tmp_path, files, name)


def test_a_changed_file_is_read_again(tmp_path):
    for text in ("one", "two"):
        assert texts(corpus_of(tmp_path, {"a.txt": text.encode()})) == [text]


def test_whole_documents_are_held_out_whatever_their_order_and_with_their_copies(tmp_path):
    every = [f"document\n{i:03}" for i in range(200)] + ["long " * 30 + "one"]
    held = []
    for name, values in {"a.jsonl": every * 2, "b.jsonl": every[::-1]}.items():
        parts = corpus_of(tmp_path, {name: json_lines(values)}).split(70)
        train, valid, test = map(texts, parts.values())
        assert len(valid) == len(test) == 70 // 13
        assert sorted([*{*train}, *valid, *test]) == sorted(every)
        held.append((valid, test))
    assert held[0] == held[1]


def test_neither_a_note_among_books_nor_most_of_the_text_is_held_out(tmp_path):
    notes, books = [f"note {i}" for i in range(6)], [f"book {i} " * 1000 for i in range(9)]
    corpus = corpus_of(tmp_path, {"a.jsonl": json_lines(notes + books)})
    for most, size in {1000: pytest.approx(1000, abs=9), 10_000: 7001}.items():
        assert [x.size for x in corpus.split(most).values()][1:] == [size, size]
    for i in range(4):
        corpus = corpus_of(tmp_path, {f"{i}.jsonl": json_lines([books[i], *notes[:2]])})
        assert corpus.split(0)["train"].size > 0.8 * corpus.size


def test_an_accent_does_not_join_an_escape(tmp_path):
    row = json.dumps({"text": "e\u0301\n\u0301"}, ensure_ascii=False)
    assert texts(corpus_of(tmp_path, {"a.jsonl": row.encode()})) == ["é\n\u0301"]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_the_end_of_one_long_document_is_held_out(tmp_path, separator):
    whole = separator.join(f"{'é' if i < 99_000 else ''}{i}" for i in range(200_000))
    corpus = corpus_of(tmp_path, {"text8": whole.encode()})
    for most, size in {
        0: pytest.approx(len(whole) / 20, abs=15),
        100: pytest.approx(100, abs=15),
    }.items():
        parts = corpus.split(most)
        (train,), (valid,), (test,) = map(texts, parts.values())
        assert separator.join([train, valid, test]) == whole and len(valid) == size == len(test)
    assert not {*parts["test"].examples(slice(1))} & {*parts["train"].examples(slice(1))}
    assert {*parts["test"].examples(slice(1))} < {*corpus.examples(slice(1))}
    passages = list(corpus.texts(corpus.passages))
    assert "".join(passages) == whole and max(map(len, passages)) <= 2**16


def test_an_interrupted_build_goes_on_and_a_damaged_one_starts_again(tmp_path):
    taken = []

    def step(index):
        taken.append(index)
        yield 1, {"a": b"<"}
        if taken == [0, 1, 2]:
            raise KeyboardInterrupt
        yield 1, {"a": b"%d>" % index}

    with pytest.raises(KeyboardInterrupt):
        cache.built("Test", str(tmp_path), step, 4)
    for _ in range(2):
        file = cache.built("Test", str(tmp_path), step, 4) / "a"
        assert (file.read_text(), taken) == ("<0><1><2><3>", [0, 1, 2, 2, 3])
    file.write_text("<0")
    assert (cache.built("Test", str(tmp_path), step, 4) / "a").read_text() == "<0><1><2><3>"


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the Hugging Face hub does for the data set me/corpus."""

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        files, status, body = self.server.files, 200, b'{"id": "me/corpus", "sha": "0"}'
        if "/me/corpus" not in path:
            status = 404
        elif "/resolve/main/" in path:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, files[path.partition("/main/")[2]][first : last + 1]
        elif "/tree/main" in path:
            listed = [
                {"type": "file", "path": name, "size": len(x), "oid": str(hash(x))}
                for name, x in files.items()
            ]
            top = (
                [] if path.endswith("data") else [{"type": "directory", "path": "data", "oid": ""}]
            )
            is_deep = not top or "recursive=true" in self.path.lower()
            body = json.dumps(top + listed * is_deep).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Error-Code", "RepoNotFound" if status == 404 else "")
        self.end_headers()
        self.wfile.write(body)


def test_a_data_set_on_a_stand_in_for_the_hub(tmp_path, monkeypatch, request):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {"data/0.parquet": parquet(TEXTS[:2]), "data/1.parquet": parquet(TEXTS[2:])}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    request.addfinalizer(server.shutdown)
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    request.addfinalizer(forget := huggingface_hub.HfFileSystem.clear_instance_cache)
    for name in ("me/corpus", "me/corpus/data", "me/corpus/data/*.parquet"):
        assert texts(corpus_of(tmp_path, {}, f"hf://datasets/{name}")) == TEXTS
    server.files = {"data/0.jsonl.gz": gzip.compress(json_lines(TEXTS[::-1]))}
    forget()
    assert texts(corpus_of(tmp_path, {}, "hf://datasets/me/corpus")) == TEXTS[::-1]
    with pytest.raises(InputError, match="hf://datasets/me/other does not exist"):
        documents.find("hf://datasets/me/other")
