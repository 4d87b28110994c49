"""A sentencepiece vocabulary that depends on nothing but its text and settings."""

import contextlib
import hashlib
import io
import itertools
import logging
import re
from collections.abc import Iterable, Sequence

import sentencepiece
from etils import epath

from relpos_jax.data.ragged import Ragged, chunks
from relpos_jax.errors import InputError, checks
from relpos_jax.storage import atomic, paths

logger = logging.getLogger(__name__)

PAD, UNKNOWN, BOS, EOS = range(4)
KINDS = ("bpe", "unigram", "word", "char")

_MOST_TRAINING_LINES = 2_000_000
# sentencepiece aborts the process on a word of 65,536 characters, so it learns from less.
_MOST_TRAINING_CHARACTERS = 10_000


class Vocabulary:
    """Text to ids and back. Runs of white space become one space; nothing else is normalised.

    >>> vocabulary = Vocabulary.train(["a cat", "a dog"], size=7, kind="word")
    >>> vocabulary.decode(vocabulary.encode(["a  dog"])[0])
    'a dog'
    """

    def __init__(self, model: bytes) -> None:
        """Takes the content of a sentencepiece model file."""
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    @classmethod
    def train(cls, lines: Sequence[str], size: int, kind: str = "bpe") -> "Vocabulary":
        """Learns `size` pieces, special ones included. On too little text it warns of fewer."""
        checks.choice("data.vocab_kind", kind, KINDS)
        sample = lines[:: 1 + len(lines) // _MOST_TRAINING_LINES]
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(_tidy(line)[:_MOST_TRAINING_CHARACTERS] for line in sample),
                model_writer=model,
                model_type=kind,
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                # NFKC would leave the model unable to write what references hold, such as "…".
                normalization_rule_name="identity",
                max_sentence_length=4 * _MOST_TRAINING_CHARACTERS,
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=BOS,
                eos_id=EOS,
                # sentencepiece does not learn from text that spells one of these. Ours has no tab.
                pad_piece="<pad\t>",
                unk_piece="<unk\t>",
                bos_piece="<bos\t>",
                eos_piece="<eos\t>",
                num_threads=1,  # Sums over threads would make the pieces depend on the machine.
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            cause = f"Its characters alone need {needed[1]}" if needed else str(error).strip()
            raise InputError(
                f"No vocabulary of data.vocab_size={size} fits the training text. {cause}."
            ) from None
        vocabulary = cls(model.getvalue())
        if len(vocabulary) < size:
            logger.warning(
                "The training text is too small for %d pieces: the vocabulary is shrunk to %d.",
                size,
                len(vocabulary),
            )
        return vocabulary

    @classmethod
    def train_once(cls, lines: Sequence[str], size: int, kind: str = "bpe") -> "Vocabulary":
        """Like `train`, but keeps the result in the user's cache for the other runs of a sweep."""
        digest = hashlib.sha256(epath.Path(__file__).read_bytes())  # It holds the other settings.
        for line in (f"{sentencepiece.__version__} {size} {kind}", *lines):
            digest.update(f"{line}\n".encode())
        with paths.in_cache("vocabularies", f"{digest.hexdigest()}.model") as path:
            with contextlib.suppress(InputError):
                return cls.load(path)
            logger.info("Learning the vocabulary, once for all runs on this machine.")
            vocabulary = cls.train(lines, size, kind)
            atomic.write(path, vocabulary.model)
        return vocabulary

    @classmethod
    def load(cls, path: epath.Path) -> "Vocabulary":
        """Opens a file that holds a vocabulary's `model`."""
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            if model := path.read_bytes():
                return cls(model)
        raise InputError(f"The vocabulary {path} is missing or damaged. Restore it from a copy.")

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, lines: Sequence[str]) -> Ragged:
        """Returns each line's ids, ending in EOS. A blank line is EOS alone."""
        ids = (
            self._processor.encode(list(map(_tidy, chunk)), add_eos=True) for chunk in chunks(lines)
        )
        return Ragged.of(itertools.chain.from_iterable(ids))

    def is_unknown(self, ids: Iterable[int]) -> bool:
        """Says whether a line has unknown pieces, and no known letter or digit."""
        pieces = list(map(int, ids))
        if UNKNOWN not in pieces:
            return False
        return not any(map(str.isalnum, self.decode(x for x in pieces if x != UNKNOWN)))

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text up to the first EOS."""
        pieces = itertools.takewhile(lambda piece: piece != EOS, map(int, ids))
        return _tidy(self._processor.decode(list(pieces)))


def _tidy(line: str) -> str:
    return " ".join(line.split())
