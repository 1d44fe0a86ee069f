"""Turns names and prose into the terms that search compares."""

import re
import unicodedata
from functools import lru_cache

import Stemmer

_MAX_WORD = 40
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Scripts that write no spaces, and Korean, whose words take endings, are read in pairs.
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\s!-/:-@\[-`{{-~\u2000-\u2bff\u3000-\u303f{_UNSPACED}]+")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

_STOP_WORDS = frozenset(
    """
    a about also am an and any are as at be been but by can could did do does for from had has have
    how i if in into is it its just m me my need of on or our please s should so some t than that
    the their them then there these they this those to us ve want was we were what when where which
    who why will with would you your
    """.split()  # noqa: SIM905
)
# What people say for what tools are called. Each word stands for the others in its group.
_ALIKE = """
    create add new make, delete remove, update edit modify change, get read fetch retrieve show,
    search find, directory folder, issue ticket bug, configuration settings, image picture photo,
    execute run
"""
_SHORT_FOR = {
    "config": "configuration",
    "db": "database",
    "dir": "directory",
    "doc": "document",
    "env": "environment",
    "info": "information",
    "mr": "merge request",
    "msg": "message",
    "org": "organization",
    "pr": "pull request",
    "repo": "repository",
}


def terms(text: str) -> list[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    return [term for word in _WORD.findall(text) for term in _terms_of(word[:500])]


def alike(term: str) -> list[str]:
    return _groups().get(term, [])


@lru_cache(maxsize=1 << 16)
def _terms_of(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED.match(word):
        return (*word, *(word[at : at + 2] for at in range(len(word) - 1)))
    parts = _HUMP.split(word)
    if len(parts) > 1:
        parts.append(word)  # "GitHub" is also "github".
    spelt_out = " ".join(_SHORT_FOR.get(part.removesuffix("s"), part) for part in map(_fold, parts))
    return tuple(_stem(part) for part in spelt_out.split() if part not in _STOP_WORDS)


def _fold(word: str) -> str:
    """Without case, accents or stray punctuation."""
    word = word[:_MAX_WORD].casefold()
    if word.isascii():
        return word
    letters = unicodedata.normalize("NFD", word)
    return "".join(c for c in letters if unicodedata.category(c) in ("Ll", "Lo", "Lm", "Mc", "Nd"))


def _stem(word: str) -> str:
    # A stemmer may not be shared between threads, and is cheap to make.
    stemmer = Stemmer.Stemmer("russian" if "\u0400" <= word[0] <= "\u04ff" else "english", 0)
    return stemmer.stemWord(word)


@lru_cache(maxsize=1)
def _groups() -> dict[str, list[str]]:
    groups = [terms(group) for group in _ALIKE.split(",")]
    return {term: [other for other in group if other != term] for group in groups for term in group}
