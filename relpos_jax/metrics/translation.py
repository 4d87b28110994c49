"""sacreBLEU, chrF, exact match and significance, on text that no vocabulary has changed."""

import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest, Result

from relpos_jax.errors import InputError
from relpos_jax.metrics import languages

# sacreBLEU's other tokenisers would download a model in the middle of a run.
TOKENIZERS = ("13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab")
# On bytes, as Perl reads them: in "a-ä-b" the halves of the ä let both hyphens match.
_INNER_HYPHEN = re.compile(rb"(\S)-(\S)")
_BY_LANGUAGE = {"zh": "zh", "yue": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}
_LONGEST_WORDS = 20
LENGTH_GROUPS = 4


def tokenizer_for(language: str) -> str:
    """Returns the tokeniser that sacreBLEU uses for a target language.

    >>> tokenizer_for("zh_CN"), tokenizer_for("de")
    ('zh', '13a')
    """
    return _BY_LANGUAGE.get(languages.code(re.split(r"[-_.]", language)[0]) or "", "13a")


def needs_spaces(tokenizer: str, references: Sequence[str]) -> bool:
    """Says whether the tokeniser would take whole phrases of these references for words."""
    words = [word for line in references for word in line.split()]
    unspaced = sum(len(line.split()) == 1 and len(line) > 3 for line in references)
    return tokenizer in ("13a", "none", "intl") and (
        2 * unspaced > len(references) or sum(map(len, words)) > _LONGEST_WORDS * len(words)
    )


def bleu_metric(tokenizer: str) -> BLEU:
    """Returns sacreBLEU's BLEU with its default settings and the given tokeniser."""
    if tokenizer not in TOKENIZERS:
        raise InputError(
            f"decode.bleu_tokenizer is {tokenizer!r}. Choose from auto, {', '.join(TOKENIZERS)}."
        )
    try:
        # `force` only silences the warning about text that is already tokenised.
        return BLEU(tokenize=tokenizer, force=tokenizer == "none")
    except RuntimeError as error:  # It names the package to install.
        raise InputError(
            f"BLEU is to be tokenised with {tokenizer}. {str(error).strip()}\n"
            "Or set decode.bleu_tokenizer=char, which needs no package."
        ) from None


def score(
    hypotheses: Sequence[str], *references: Sequence[str], tokenizer: str = "13a"
) -> dict[str, Any]:
    """Scores hypotheses against one or more whole sets of references.

    BLEU and chrF run from 0 to 100. `exact_match` is a share, and ignores spacing.

    >>> scores = score(["a b c d", "e"], ["a b c d", "f"])
    >>> round(scores["bleu"], 1), scores["exact_match"]
    (94.6, 0.5)
    """
    _check_counts(hypotheses, references)
    bleu, chrf = bleu_metric(tokenizer), CHRF()
    bleu_score = bleu.corpus_score(hypotheses, references)
    matches = sum(
        hypothesis.split() in map(str.split, answers)
        for hypothesis, *answers in zip(hypotheses, *references, strict=True)
    )
    return {
        "bleu": bleu_score.score,
        "chrf": chrf.corpus_score(hypotheses, references).score,
        "exact_match": matches / len(hypotheses),
        "signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
        "sentences": len(hypotheses),
        "hypothesis_length": bleu_score.sys_len,
        "reference_length": bleu_score.ref_len,
    }


def compound_split_bleu(
    hypotheses: Sequence[str], references: Sequence[str], language: str
) -> float:
    """BLEU as tensor2tensor's get_ende_bleu.sh computes it, which is not sacreBLEU's."""
    _check_counts(hypotheses, [references])
    ours, theirs = (split_compounds(lines, language) for lines in (hypotheses, references))
    return multi_bleu().corpus_score(ours, [theirs]).score


def split_compounds(lines: Sequence[str], language: str) -> list[str]:
    """Applies Moses's tokeniser, and makes three tokens of "Nord-Ost"."""
    import sacremoses  # Only the extra `wmt` has it.

    tokenizer = sacremoses.MosesTokenizer(language)
    tokenised = (tokenizer.tokenize(line, return_str=True).encode() for line in lines)
    return [_INNER_HYPHEN.sub(rb"\1 ##AT##-##AT## \2", line).decode() for line in tokenised]


def multi_bleu() -> BLEU:
    """Returns the BLEU of Moses's multi-bleu.perl, for text that is already tokenised."""
    return BLEU(tokenize="none", smooth_method="none", force=True)


def _check_counts(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    counts = [len(one_set) for one_set in references]
    # sacreBLEU would score the shorter list and say nothing.
    if not hypotheses or set(counts) != {len(hypotheses)}:
        raise InputError(
            f"There are {len(hypotheses)} hypotheses, but the reference sets have {counts} lines. "
            "Each set needs one line per hypothesis, and there must be at least one."
        )


def bleu_of(signature: str) -> BLEU:
    """The metric that a run was scored with."""
    tokenizer = dict(part.split(":") for part in signature.split("|"))["tok"]
    # The MeCab tokenisers add their version to their name.
    return bleu_metric("-".join(tokenizer.split("-")[:2]))


def paired_bootstrap(
    hypotheses: list[str], baseline: list[str], references: list[str], bleu: BLEU
) -> float:
    """The p-value of `sacrebleu --paired-bs`, with 1,000 resamples."""
    systems: list[tuple[str, Sequence[str]]] = [("baseline", baseline), ("system", hypotheses)]
    _, scores = PairedTest(systems, {"BLEU": bleu}, [references], "bs", n_samples=1000)()
    theirs, ours = cast(list[Result], scores["BLEU"])
    if ours.score == theirs.score:
        return 1.0  # sacreBLEU may find a difference of zero highly significant.
    return float(cast(float, ours.p_value))


def bleu_by_length(
    sources: list[str], hypotheses: list[str], references: list[str], bleu: BLEU
) -> dict[str, float]:
    """BLEU in groups of about equal size, by the source's number of words."""
    lengths = np.array([len(line.split()) for line in sources])
    bounds = np.quantile(lengths, np.arange(1, LENGTH_GROUPS) / LENGTH_GROUPS)
    groups, scores = np.searchsorted(bounds, lengths), {}
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        score = bleu.corpus_score(
            [hypotheses[i] for i in members], [[references[i] for i in members]]
        )
        scores[f"{lengths[members].min()}-{lengths[members].max()}"] = score.score
    return scores
