"""A tokenizer's own files decide its special tokens, and what it puts around a text."""

import json
import shutil

import pytest
import tokenizers
from tokenizers import normalizers, processors

from relpos_jax import pretrained
from relpos_jax.errors import InputError

PIECES = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "A", "é", "e"]
BERT = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
BERTS_NAMES = {f"{x.lower()}_token": f"[{x}]" for x in ("UNK", "PAD", "CLS", "SEP", "MASK")}
TUNED = {"bos_token": "<go>", "eos_token": "<end>", "pad_token": "<gap>"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}


def word_pieces(processor=BERT, normalizer=None):
    vocabulary = {piece: i for i, piece in enumerate(PIECES)}
    table = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    table.normalizer = normalizer or normalizers.BertNormalizer(lowercase=True)
    table.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    table.post_processor = processor
    table.add_special_tokens(PIECES[:5])
    return table


def template(single, pair=None, **ids):
    special = [(x, ids.get(x.strip("[]"), i)) for i, x in enumerate(PIECES[:5])]
    return processors.TemplateProcessing(single, pair, special)


@pytest.fixture
def make(folders, tmp_path):
    """Gives a family's folder with these tokenizer settings, table and changes to the config."""

    def write(family, settings, table=None, **changes):
        folder = shutil.copytree(folders(family), tmp_path / family)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        if table is not None:
            table.save(str(folder / "tokenizer.json"))
        return folder

    return write


def ids_of(tokenizer):
    return tokenizer.bos, tokenizer.eos, tokenizer.pad, tokenizer.mask


OF_BERT = (2, 3, 1, 4)
# The family, its tokenizer's settings and table; the special ids, and the ids of the text "A é".
AS_TRANSFORMERS = {
    "tuned gpt2": ("gpt2", TUNED, None, (257, 258, 259, None), [33, 221, 128, 103]),
    "roberta with word pieces": (
        *("roberta", BERTS_NAMES | {"tokenizer_class": "BertTokenizer"}, word_pieces()),
        *(OF_BERT, [2, 5, 9, 3]),
    ),
    "cased": ("bert", {"do_lower_case": False}, word_pieces(), OF_BERT, [2, 7, 8, 3]),
    "accents": ("bert", {"strip_accents": False}, word_pieces(), OF_BERT, [2, 5, 8, 3]),
    "no template": ("bert", {}, word_pieces(None), OF_BERT, [2, 5, 9, 3]),
    "tokenizer.json alone": (
        *("bert", GENERIC | BERTS_NAMES | {"do_lower_case": False}, word_pieces(None)),
        *((None, 3, 1, 4), [5, 9]),
    ),
}


@pytest.mark.parametrize("case", AS_TRANSFORMERS)
class TestAsTransformers:
    def test_the_ids(self, make, case):
        *files, special, ids = AS_TRANSFORMERS[case]
        tokenizer = pretrained.load(make(*files)).tokenizer
        assert (ids_of(tokenizer), tokenizer.frame(["A é"])[0]) == (special, [ids])

    @pytest.mark.slow
    def test_transformers_agrees(self, make, case):
        folder = make(*AS_TRANSFORMERS[case][:3])
        ours = pretrained.load(folder).tokenizer
        theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
        assert ours.frame(["A é"], ["b"])[0] == theirs(["A é"], ["b"]).input_ids
        end = theirs.eos_token_id or theirs.sep_token_id
        assert ids_of(ours)[1:] == (end, theirs.pad_token_id, theirs.mask_token_id)


@pytest.mark.parametrize(
    ("family", "settings", "before", "after"),
    [
        ("gpt2", TUNED | {"add_bos_token": True}, [257], []),
        ("llama", {"add_bos_token": True, "add_eos_token": True}, [0], [1]),
        ("opt", {}, [0], []),
        ("opt", {"add_bos_token": False}, [], []),
    ],
)
def test_settings_may_ask_for_a_start_or_an_end(make, family, settings, before, after):
    tokenizer = pretrained.load(make(family, settings)).tokenizer
    assert tokenizer.frame(["a"])[0] == [before + tokenizer.encode(["a"])[0] + after]


def test_the_config_counts_only_where_the_tokenizer_is_silent(make):
    stated = {"bos_token_id": 9, "eos_token_id": [7, 8], "pad_token_id": 1}
    llama = pretrained.load(make("llama", {}, word_pieces(template("[CLS] $A")), **stated))
    assert ids_of(llama.tokenizer) == (2, 7, 1, None)
    assert llama.tokenizer.frame(["a"], ["b"])[0] == [[2, 5, 2, 6]]

    roberta = pretrained.load(make("roberta", {}, word_pieces(), bos_token_id=0, eos_token_id=2))
    assert ids_of(roberta.tokenizer) == OF_BERT
    # It has one token type, whatever the tokenizer would give the second text.
    assert roberta.tokenizer.frame(["a"], ["b"]) == ([[2, 5, 3, 6, 3]], [[0] * 5])


def test_an_end_token_is_never_counted_as_unknown(make):
    settings = dict.fromkeys(("eos_token", "unk_token"), "<|endoftext|>")
    assert pretrained.load(make("gpt_neox", settings)).tokenizer.unknown is None


@pytest.mark.parametrize(
    ("settings", "table", "message"),
    [
        ({"cls_token": "[PAD]"}, word_pieces(), r"adds '\[CLS\]' .* its bos_token is another"),
        ({}, word_pieces(template("[CLS] $A", CLS=101)), r"'\[CLS\]' as the id 101"),
        ({}, word_pieces(template("$A [SEP] [CLS]")), "Only one start and one end"),
        ({}, word_pieces(template("[CLS] $A [SEP]", "[CLS] $A $B [SEP]")), "Only one start"),
        ({"do_lower_case": False}, word_pieces(BERT, normalizers.Lowercase()), "the opposite"),
    ],
)
def test_files_that_disagree_or_frame_otherwise_are_refused(make, settings, table, message):
    with pytest.raises(InputError, match=message):
        pretrained.load(make("bert", settings, table))
