"""Dependency trees in CoNLL-U (universaldependencies.org/format.html), read and written.

The package `conllu` accepts rows that are cut short and sentences that have run together, so every
check here would still be needed beside it.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from etils import epath

from relpos_jax.data import text
from relpos_jax.errors import InputError

_COLUMNS = 10
_ID, _FORM, _HEAD, _DEPREL, _DEPS = 0, 1, 6, 7, 8
_NUMBER = re.compile(r"[0-9]{1,9}")
_MULTIWORD_TOKEN = re.compile(r"[0-9]+-[0-9]+")
_EMPTY_NODE = re.compile(r"[0-9]+\.[1-9][0-9]*")
_RELATION = re.compile(r"[^\W_]\S*")


@dataclasses.dataclass(frozen=True)
class Sentence:
    """A basic tree. `heads` counts words from 1, and 0 is the root.

    `lines` also holds the comments and multiword tokens. `line` is that of the first word.
    """

    words: list[str]
    heads: list[int]
    relations: list[str]
    lines: list[str]
    line: int

    def relabelled(self, relations: Sequence[str]) -> str:
        """Returns CoNLL-U with these relations, and without DEPS, which repeats the old ones."""
        lines = list(self.lines)
        places = [i for i, line in enumerate(lines) if line.partition("\t")[0].isdigit()]
        for place, relation in zip(places, relations, strict=True):
            fields = lines[place].split("\t")
            fields[_DEPREL], fields[_DEPS] = relation, "_"
            lines[place] = "\t".join(fields)
        return "\n".join(lines) + "\n\n"


def read(path: epath.PathLike, encoding: str = "utf-8") -> list[Sentence]:
    """Returns a file's sentences. Multiword tokens and empty nodes are not words of the tree.

    Raises:
        InputError: A row is malformed or the heads are not a tree, with the file and line.
    """
    numbered = enumerate(text.read_lines(path, encoding), 1)
    blocks = itertools.groupby(numbered, lambda item: bool(item[1].strip()))
    parsed = (_parse(str(path), list(block)) for is_filled, block in blocks if is_filled)
    sentences = list(filter(None, parsed))
    if not sentences:
        raise InputError(f"{path} holds only comments. Give a CoNLL-U file with a sentence in it.")
    for sentence in sentences:
        # A real sentence may be a line of underscores, but that has no relation but `punct`.
        if set(sentence.words) == {"_"} and set(sentence.relations) - {"root", "punct"}:
            raise InputError(
                f"{path}, line {sentence.line}: every FORM (column 2) of this sentence is _, as in "
                "a treebank that is published without its text. Restore the words as its README "
                "says, or delete such sentences."
            )
    return sentences


def _parse(name: str, block: list[tuple[int, str]]) -> Sentence | None:
    rows: list[list[str]] = []
    lines, numbers, has_rows = [], [], False
    for number, line in block:
        if line.lstrip().startswith("#"):
            lines.append(line.strip())
            continue
        has_rows = True
        fields = [field.strip() for field in line.split("\t")]
        while len(fields) > _COLUMNS and not fields[-1]:
            fields.pop()
        if problem := _problem(fields, len(rows) + 1):
            raise InputError(f"{name}, line {number}: {problem}")
        if not _EMPTY_NODE.fullmatch(fields[_ID]):
            lines.append("\t".join(fields))
        if _NUMBER.fullmatch(fields[_ID]):
            rows.append(fields)
            numbers.append(number)
    if not rows:
        if has_rows:
            raise InputError(f"{name}, line {block[0][0]}: this sentence has no words. Remove it.")
        return None
    heads = [int(row[_HEAD]) for row in rows]
    _check_tree(name, heads, numbers)
    words, relations = [row[_FORM] for row in rows], [row[_DEPREL] for row in rows]
    return Sentence(words, heads, relations, lines, numbers[0])


def _problem(fields: list[str], expected_id: int) -> str | None:
    if len(fields) != _COLUMNS:
        return (
            f"CoNLL-U has {_COLUMNS} columns, but this row has {len(fields)}. Separate columns "
            "with tabs, and begin a comment with #."
        )
    identifier = fields[_ID]
    if _MULTIWORD_TOKEN.fullmatch(identifier) or _EMPTY_NODE.fullmatch(identifier):
        return None
    if not _NUMBER.fullmatch(identifier) or int(identifier) != expected_id:
        return (
            f"the ID is {identifier!r}, where {expected_id} is due. Number each sentence's words "
            "from 1, and put blank lines between sentences only."
        )
    if not fields[_FORM]:
        return "the FORM (column 2) is empty. Give the word."
    if not _NUMBER.fullmatch(fields[_HEAD]):
        return f"the HEAD (column 7) is {fields[_HEAD]!r}. Give a word's ID, or 0 for the root."
    if not _RELATION.fullmatch(fields[_DEPREL]):
        return f"the DEPREL (column 8) is {fields[_DEPREL]!r}. Give the word's relation."
    return None


def _check_tree(name: str, heads: list[int], numbers: list[int]) -> None:
    for head, number in zip(heads, numbers, strict=True):
        if head > len(heads):
            raise InputError(
                f"{name}, line {number}: the HEAD is {head}, but the sentence ends at word "
                f"{len(heads)}. Correct it, or restore the rest of the sentence."
            )
    rooted = {0}
    for word in range(1, len(heads) + 1):
        path = set()
        while word not in rooted:
            if word in path:
                raise InputError(
                    f"{name}, line {numbers[word - 1]}: the heads lead from word {word} back to "
                    "itself. They must form a tree, whose root has the HEAD 0."
                )
            path.add(word)
            word = heads[word - 1]
        rooted |= path
