"""Which language a code or a name stands for, by Babel's copy of Unicode's tables."""

import functools
import re

import babel
from babel.core import get_global

_TAG = re.compile(r"([a-z]{2,3})(?:[-_.][a-z0-9]+)*")
# In corpora, jp is Japanese and src is not Sardinian.
_IN_CORPORA = {"jp": "ja", "src": ""}


def code(text: str, spoken: tuple[str, ...] = ()) -> str | None:
    """Returns the language's shortest code. A name is in English, or in one of `spoken`.

    >>> code("deu"), code("de_DE"), code("German"), code("Deutsch", ("de",)), code("tgt")
    ('de', 'de', 'de', 'de', None)
    """
    text = text.strip().casefold()
    if tag := _TAG.fullmatch(text):
        usual = _IN_CORPORA.get(tag[1], get_global("language_aliases").get(tag[1], tag[1]))
        if (found := usual.partition("_")[0]) in _english().languages:
            return found
    return _names(spoken).get(text)


@functools.cache
def _english() -> babel.Locale:
    return babel.Locale("en")


@functools.cache
def _names(spoken: tuple[str, ...]) -> dict[str, str]:
    locales = [babel.Locale(name) for name in spoken if babel.localedata.exists(name)]
    return {
        name.casefold(): tag.partition("_")[0]
        for locale in [*locales, _english()]
        for tag, name in locale.languages.items()
    }
