import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relpos_jax.data import conllu
from relpos_jax.errors import InputError

SAMPLE = """\
# text = We can't.
1|We|we|PRON|_|_|2|nsubj|2:nsubj|_
2-3|can't|_|_|_|_|_|_|_|_
2|ca|can|AUX|_|_|0|root|0:root|_
3|n't|not|PART|_|_|2|advmod|2:advmod|_
3.1|go|go|VERB|_|_|_|_|2:xcomp|_

1|#|#|SYM|_|_|2|nmod:desc|_|_
2|10 000|_|NUM|_|_|0|root|_|_

""".replace("|", "\t")


def read(tmp_path, content):
    path = tmp_path / "trees.conllu"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return conllu.read(path)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.rstrip(),
        gzip.compress(SAMPLE.replace("\n", "\r\n").encode("utf-16")),
        SAMPLE.replace("\n", "\t\t\n"),
        SAMPLE.replace("\t", " \t "),
        "# newdoc\n\n" + SAMPLE.replace("\n\n", "\n \n\n"),
    ],
)
def test_only_words_are_in_the_tree(tmp_path, content):
    assert [(s.words, s.heads, s.relations) for s in read(tmp_path, content)] == [
        (["We", "ca", "n't"], [2, 0, 2], ["nsubj", "root", "advmod"]),
        (["#", "10 000"], [2, 0], ["nmod:desc", "root"]),
    ]


@st.composite
def trees(draw):
    words = draw(st.lists(st.text('a#"é_-.1', min_size=1, max_size=3), min_size=1, max_size=6))
    # Each word hangs from one that comes earlier in a random order.
    order, heads = draw(st.permutations(range(1, len(words) + 1))), [0] * len(words)
    for count, word in enumerate(order[1:], 1):
        heads[word - 1] = draw(st.sampled_from(order[:count]))
    return words, heads


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(trees(), min_size=1, max_size=3), st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_tree_is_read_back(tmp_path_factory, sentences, line_end):
    lines = []
    for sentence in sentences:
        for number, (word, head) in enumerate(zip(*sentence, strict=True), 1):
            lines.append(f"{number}\t{word}\t_\tX\t_\t_\t{head}\tdep\t_\t_")
        lines.append("")
    found = read(tmp_path_factory.getbasetemp(), line_end.join(lines))
    assert [(s.words, s.heads) for s in found] == sentences


def test_relabelling_keeps_the_tokens_and_drops_the_enhanced_graph(tmp_path):
    assert read(tmp_path, SAMPLE)[0].relabelled("abc").replace("\t", "|") == (
        "# text = We can't.\n1|We|we|PRON|_|_|2|a|_|_\n2-3|can't|_|_|_|_|_|_|_|_\n"
        "2|ca|can|AUX|_|_|0|b|_|_\n3|n't|not|PART|_|_|2|c|_|_\n\n"
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("We\twe", "We we", "line 2: CoNLL-U has 10 columns, but this row has 9"),
        ("# text", "text", "line 1: CoNLL-U has 10 columns"),
        ("\n\n1", "\n1", "line 7: the ID is '1', where 4 is due"),
        ("\n3\t", "\n\n3\t", "line 6: the ID is '3', where 1 is due"),
        ("2-3", "3-Feb", "line 3: the ID is '3-Feb'"),
        ("\tWe\t", "\t\t", "line 2: the FORM"),
        ("2\tnsubj", "_\tnsubj", "line 2: the HEAD .* is '_'"),
        ("2\tnsubj", "-1\tnsubj", "line 2: the HEAD .* is '-1'"),
        ("2\tadvmod", "4\tadvmod", "line 5: the HEAD is 4, but the sentence ends at word 3"),
        ("2\tadvmod", "3\tadvmod", "line 5: the heads lead from word 3 back"),
        ("0\troot", "3\troot", "line 4: the heads lead from word 2 back"),
        ("\tadvmod\t", "\t_\t", "line 5: the DEPREL .* is '_'"),
        ("\n3.1", "\n\n3.1", "line 7: this sentence has no words"),
        (SAMPLE, "# nothing", "holds only comments"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"trees.conllu.*{message}"):
        read(tmp_path, SAMPLE.replace(old, new, 1))


def test_a_treebank_without_its_text_is_refused(tmp_path):
    hidden = SAMPLE.replace("\t#\t#", "\t_\t_").replace("10 000", "_")
    with pytest.raises(InputError, match=r"line 8: every FORM .* published without its text"):
        read(tmp_path, hidden)
    assert read(tmp_path, hidden.replace("nmod:desc", "punct"))[1].words == ["_", "_"]


def test_the_english_web_treebank_has_its_published_size(data_dir):
    sentences = conllu.read(data_dir / "ud_ewt/en_ewt-ud-test.conllu.gz")
    assert (len(sentences), sum(len(s.words) for s in sentences)) == (2077, 25094)
