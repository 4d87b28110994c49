"""From a config to each split's documents, and from those to tokens. Each is done only once."""

import dataclasses
import hashlib
import itertools
import tempfile
from collections.abc import Collection, Iterator

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax.data import cache, documents
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.ragged import Ragged
from relpos_jax.errors import InputError
from relpos_jax.pretrained import vocabularies
from relpos_jax.pretrained.tokenizer import HubCodec, Tokenizer, WordCodec
from relpos_jax.runs import examples, provenance
from relpos_jax.tasks.language_model import named
from relpos_jax.tasks.sources import Source

_RECURRING_LINES = 0.01
_LEARNING_BYTES, _BYTES_PER_STEP, _EXAMPLES_PER_CALL = 2**24, 2**21, 256


def by_line(data: ConfigDict) -> bool:
    return data.by_line or data.corpus in named.BY_LINE


def read(data: ConfigDict, wanted: Collection[str]) -> dict[str, Corpus]:
    """Reads the `wanted` splits. A file takes the place of the corpus's."""

    def of(name: str, files: list[documents.File], squeeze: bool = False) -> Corpus:
        corpus = Corpus.read(name, files, squeeze and by_line(data))
        if by_line(data) and corpus.kind == documents.IDS:
            raise InputError(
                f"{name} holds token ids, which have no lines. Set data.by_line=false."
            )
        return corpus.joined() if by_line(data) else corpus

    def given(split: str) -> list[documents.File]:
        return documents.find(data[split], data.encoding, data.text_column)

    if all(data[split] for split in wanted):
        return {split: of(data[split], given(split)) for split in wanted}
    if data.corpus == "files" and not data.train:
        raise InputError("Set --config.data.train to a file, a folder or a glob.")
    files = {"train": given("train")} if data.corpus == "files" else named.CORPORA[data.corpus]()
    name = data.train if data.corpus == "files" else data.corpus
    if len(files) == 1:
        found = of(name, files["train"], squeeze=True).split(data.held_out_bytes)
    else:
        found = {split: of(f"{name} ({split})", files[split]) for split in SPLITS}
    # What is held out is unseen only if the rest is what was trained on, so that stays.
    if "train" not in wanted and data.corpus != "files":
        del found["train"]
    return found | {x: of(data[x], given(x)) for x in SPLITS[1:] if data[x]}


def source(corpus: Corpus, is_by_line: bool) -> Source:
    """Returns what the trainer records of a split."""
    steps = _steps(np.diff(corpus.spans)[:, 0])

    def hashed(index: int) -> cache.Output:
        texts = corpus.examples(steps[index])
        while some := list(itertools.islice(texts, _EXAMPLES_PER_CALL)):
            yield sum(map(len, some)), {"hashes": examples.hashes(some).tobytes()}

    key, title = ["examples", corpus.key], f"Listing the examples of {corpus.name}"
    folder = cache.built(title, key, hashed, len(steps), corpus.size)
    return Source(
        provenance.fingerprint([], corpus.name) | {"sha256": _sha256(corpus, is_by_line)},
        cache.mapped(folder / "hashes", "<u8"),
        corpus.is_held_out,
        _RECURRING_LINES * (corpus.kind == documents.LINES),
    )


def _sha256(corpus: Corpus, is_by_line: bool) -> str:
    """Hashes the documents as they were read, so their format has no say."""

    def hashed(_: int) -> cache.Output:
        digest, passages = hashlib.sha256(), corpus.passages
        for text, is_last in zip(corpus.texts(passages), passages["is_last"], strict=True):
            # No text has the byte 255, so the end of a document is told from that of a line.
            digest.update(text.encode() + (b"\n" if is_by_line else b"\xff") * bool(is_last))
            yield len(text), {}
        yield 0, {"sha256": digest.hexdigest().encode()}

    key = ["sha256", corpus.key, is_by_line]
    return (
        cache.built(f"Hashing {corpus.name}", key, hashed, 1, corpus.size) / "sha256"
    ).read_text()


def new_tokenizer(data: ConfigDict, corpora: dict[str, Corpus]) -> Tokenizer:
    train, kind = corpora["train"], data.vocab_kind
    if data.tokenizer:
        return vocabularies.published(data.tokenizer, by_line(data))
    if train.kind == documents.IDS:
        if (count := max(x.largest_id for x in corpora.values()) + 1) >= data.vocab_size:
            raise InputError(
                f"{train.name} has token ids up to {count - 1}. Name their tokenizer with "
                f"--config.data.tokenizer, or raise data.vocab_size to {count + 1}."
            )
        return vocabularies.of_ids(count)

    def learn(_: int) -> cache.Output:
        # Counting takes little memory, and would miss rare symbols in a sample.
        counts = kind == "word" or (kind == "char" and not by_line(data))
        sample = train.passages[:: 1 if counts else 1 + train.size // _LEARNING_BYTES]
        found = vocabularies.learn(train.texts(sample), data.vocab_size, kind, by_line(data))
        yield 0, _files(found)

    key = ["vocabulary", _sha256(train, by_line(data)), data.vocab_size, kind]
    return vocabularies.load(epath.Path(cache.built("Learning the vocabulary", key, learn)))


def tokens(corpus: Corpus, tokenizer: Tokenizer, is_by_line: bool) -> Ragged:
    """Returns each document's ids, which end in `eos`, mapped from a file in the cache."""
    _check(corpus, tokenizer)
    tokenizer = dataclasses.replace(tokenizer, by_line=tokenizer.by_line or is_by_line)
    passages, dtype = corpus.passages, "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    sizes = passages["stop"] - passages["start"]
    steps = _steps(sizes)

    def encode(index: int) -> cache.Output:
        encoded = list(_encoded(corpus, passages[steps[index]], tokenizer))
        ids = np.fromiter(itertools.chain.from_iterable(encoded), dtype)
        counts = np.array(list(map(len, encoded)), "<i8")
        yield int(sizes[steps[index]].sum()), {"ids": ids.tobytes(), "counts": counts.tobytes()}

    files = {name: hashlib.sha256(x).hexdigest() for name, x in _files(tokenizer).items()}
    facts = [tokenizer.eos, opening(tokenizer), tokenizer.by_line, corpus.kind == documents.IDS]
    key = ["tokens", _sha256(corpus, is_by_line), files, facts, dtype]
    folder = cache.built(f"Tokenising {corpus.name}", key, encode, len(steps), int(sizes.sum()))
    ends = np.cumsum(cache.mapped(folder / "counts", "<i8"))[passages["is_last"]]
    lengths = np.diff(ends, prepend=0)
    return Ragged(cache.mapped(folder / "ids", dtype), ends - lengths, lengths)


def counts(corpus: Corpus, tokenizer: Tokenizer, ids: Ragged) -> dict[str, int | None]:
    """Returns the sizes of a split that is scored. Ids without a tokenizer have no text."""
    scored = int(np.sum(~np.isin(ids.values, opening(tokenizer))))
    found: dict[str, int | None] = {"tokens": scored, "words": None, "bytes": None}
    found["unknown_tokens"] = int(np.sum(ids.values == tokenizer.unknown))
    if corpus.kind != documents.IDS:
        texts, ends = corpus.texts(corpus.passages), len(ids)
    elif isinstance(codec := tokenizer.codec, HubCodec):
        # The spelling of a special token, such as an end within a row, is no part of the text.
        texts = (codec.table.decode(ids[i].tolist(), True) for i in range(len(ids)))
        ends = int(np.sum(ids.values == tokenizer.eos))
    else:
        return found
    sizes = [(len(text.split()) + text.count("\n"), len(text.encode())) for text in texts]
    words, size = (np.sum(sizes, 0) + ends).tolist()
    if tokenizer.by_line and corpus.kind != documents.IDS and not found["unknown_tokens"]:
        # The white space that it drops is not predicted, so it must not spread the loss thinner.
        size = len(tokenizer.decode(ids.values).encode())
    return found | {"words": words, "bytes": size}


def _check(corpus: Corpus, tokenizer: Tokenizer) -> None:
    if tokenizer.eos is None:
        raise InputError("The model's tokenizer has no end-of-text token to end documents with.")
    has_ids = corpus.kind == documents.IDS
    takes_ids = isinstance(tokenizer.codec, WordCodec) and tokenizer.unknown is None
    if has_ids != takes_ids and not isinstance(tokenizer.codec, HubCodec):
        held, wanted = ("token ids", "text") if has_ids else ("text", "token ids")
        raise InputError(f"{corpus.name} holds {held}, but the model's corpus is of {wanted}.")
    if corpus.largest_id >= (size := tokenizer.vocab_size - takes_ids):
        raise InputError(
            f"{corpus.name} has the token id {corpus.largest_id}, but the vocabulary has only "
            f"{size}. Were its ids made with this tokenizer?"
        )


def opening(tokenizer: Tokenizer) -> list[int]:
    """A model's own start token opens a document, as it does a prompt. It is never a target."""
    return [] if tokenizer.by_line or tokenizer.bos == tokenizer.eos else tokenizer.opening


def _encoded(corpus: Corpus, passages: np.ndarray, tokenizer: Tokenizer) -> Iterator[list]:
    texts, end = list(corpus.texts(passages)), tokenizer.eos
    places = list(zip(texts, passages["is_first"], passages["is_last"], strict=True))
    if corpus.kind == documents.IDS:
        for text, _, is_last in places:
            ids = list(map(int, text.split()))
            yield [*ids, end] if is_last and ids[-1:] != [end] else ids
        return
    # A passage follows a line's end or a word, so that it is encoded as in the midst of the text.
    edge = "\n" * tokenizer.by_line
    leads = [edge if is_first else "a" * text[:1].isspace() for text, is_first, _ in places]
    skipped = {lead: len(tokenizer.encode([lead])[0]) for lead in set(leads)}
    framed = [
        x + text + edge * bool(last) for x, (text, _, last) in zip(leads, places, strict=True)
    ]
    for lead, (_, is_first, is_last), ids in zip(
        leads, places, tokenizer.encode(framed), strict=True
    ):
        first = [x for x in opening(tokenizer) if is_first and ids[:1] != [x]]
        yield first + ids[skipped[lead] :] + [end] * bool(is_last and not edge)


def _steps(sizes: np.ndarray) -> list[slice]:
    """Groups neighbours, so that each group is a moment's work."""
    firsts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BYTES_PER_STEP, prepend=-1))
    return list(itertools.starmap(slice, itertools.pairwise([*firsts, len(sizes)])))


def _files(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        vocabularies.save(tokenizer, epath.Path(folder))
        return {file.name: file.read_bytes() for file in sorted(epath.Path(folder).iterdir())}
