"""Guesses which values are secrets, and masks them in text, however it escapes or cuts them."""

import base64
import html
import json
import os
import re
from collections.abc import Container, Hashable, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any
from urllib.parse import unquote

from codemode._core.util.steps import step, stepwise
from codemode._core.util.text import MASKS

MIN_SECRET_LENGTH = 4  # Masking anything shorter would garble ordinary text.
MIN_GUESSED_LENGTH = 8
"""For a value that only its name marks as a secret."""
_MAX_ROTATED = 8

_PLAIN_RUN = re.compile(r"[A-Za-z\d]+", re.ASCII)  # No escaping changes these.
_WORD = re.compile(r"[A-Z]?[a-z]{1,15}|[A-Z]{1,16}|\d{1,10}")
_STOCK = re.compile(
    r"""(?ix) (?: (?: pass(?:word|wd)? | secret | token | key | api | access | admin(?:istrator)?
        | root | user(?:name)? | guest | default | example | test(?:ing)? | demo | dev(?:elopment)?
        | local(?:host)? | change(?:me|it) | dummy | none | null | my | db | database | app | public
        | postgres(?:ql)? | mysql | mariadb | mongo(?:db)? | redis | neo4j | elastic | oracle
        | minio | grafana | rabbitmq | clickhouse | docker | text | image ) [_-]? ){1,3}
    | 1234(?:5(?:6(?:7(?:89?)?)?)?)? | 0+ | 1+"""
)
"""Passwords of development set-ups, which are also everyday words in data."""
_WORD_START = r"(?:(?<!\w)|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2}))"
_WORD_END = r'(?!\w|\\?":)'  # Before `":` it is a key in JSON.
_LABEL = r"(?i:pass(?:word|wd)?|pwd|secret|token|key)"
_ASSIGNED = rf"""(?:{_LABEL}\\?["']?[ ]?[=:][ ]?\\?["']?|://[^/\s:]{{0,64}}:|Bearer[ ])"""
_ENDS_IN_LABEL = re.compile(r"(?i:pass(?:word|wd)?|pwd|secret|token|api_?key)$")

# These read a name in lower case, with `_` between its words.
_SURE_NAME = re.compile(
    r"""(?x) (?: token | secrets? | pass(?:word|wd|phrase)s? | credentials? | cookies?
        | authorization | (?:api|access|private|secret)_?keys? ) (?![a-z])
    | (?<![a-z]) (?: bearer | jwt | pass | pat | pw ) (?![a-z]) | _pwd$"""
)
_LIKELY_NAME = re.compile(
    r"(?:keys?|tokens|signature)(?![a-z])|(?<![a-z])(?:auth|dsn|sig|webhook)(?![a-z])"
    r"|(?<![a-z])(?<!desktop_)session(?:_?id)?$"
)
_SETTING_NAME = re.compile(
    r"""(?x) _ (?: algorithm | audience | dir | domain | enabled | endpoint | env | expiry | file
        | host | issuer | length | limit | method | mode | name | path | port | prefix | provider
        | region | scheme | scopes? | timeout | ttl | type | user(?:name)? | version
        | (?<!session_) id | (?<!webhook_) ur[il] ) $
    | (?<![a-z]) (?: board | cache | config | foreign | idempotency | issue | object | partition
        | project | public | repo | routing | row | sort | space | team ) _?keys?
        (?:_\d+)? $
    | (?<![a-z]) max_"""
)
"""What is about a secret, such as `TOKEN_URL`, and the keys that identify things."""
_SWITCH = re.compile(
    r"(?i)true|false|none|null|(?:en|dis)abled?|required|optional|(?:x-[\w-]+|authorization)"
)
_SCHEME = re.compile(r"""(?i)\b(?:bearer|basic|token) +([^\s"']+)""")
_USER_INFO = re.compile(r"://([^/\s]*)@")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]++)"?\s*+[=:]\s*+["']?(?=([^"'&;\s]{1,4096}))""")


def is_secret_name(name: str) -> bool:
    """Whether a variable, header, flag or parameter of this name may well hold a credential."""
    words = _words(name)
    return not is_setting_name(name) and any(p.search(words) for p in (_SURE_NAME, _LIKELY_NAME))


def is_setting_name(name: str) -> bool:
    """Whether the name is that of something public, such as `TENANT_ID` or `PROJECT_KEY`."""
    return bool(_SETTING_NAME.search("_" + _words(name)))


def secrets_in(name: str, value: str) -> set[str]:
    """Guess what to mask of a named value: all of it, or a password or token inside it.

    A mask changes data, so a switch, a path that exists, or a plain word under a name as
    vague as `KEY` is no secret. The caller may want only those of `MIN_GUESSED_LENGTH`.
    """
    found = [unquote(text) for text in _inside(value)] + [*_inside(value)]
    if _is_secret(name, value := value.strip()):
        found.append(bare[1] if (bare := _SCHEME.fullmatch(value)) else value)
        if "cookie" in name.lower():
            parts = (part.partition("=")[2] for part in value.split(";"))
            found += [part for part in parts if _is_secret("key", part)]
    return {text for text in found if len(text) >= MIN_SECRET_LENGTH}


def _is_secret(name: str, value: str) -> bool:
    if not is_secret_name(name) or _SWITCH.fullmatch(value):
        return False
    if os.sep in value and os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (Path's may raise)
        return False
    is_plain = len(value) < MIN_GUESSED_LENGTH or _WORD.fullmatch(value)
    return not is_plain or bool(_SURE_NAME.search(_words(name)))


def _inside(text: str) -> Iterator[str]:
    """The credentials in a URL, a connection string, a header or JSON."""
    yield from (token for token in _SCHEME.findall(text) if _is_secret("key", token))
    for name, value in _ASSIGNMENT.findall(_SCHEME.sub(r"\1", text)):
        if _is_secret(name, value):
            yield value
    for user_info in _USER_INFO.findall(text):
        user, _, password = user_info.partition(":")
        if password or looks_random(user):
            # As in postgres:postgres, the password may be a common word in results.
            yield user_info if password == user else password or user
            yield base64.b64encode(_utf8(unquote(f"{user}:{password}"))).decode()


def looks_random(run: str) -> bool:
    """Letters and digits take turns in a key, and hardly ever in a name."""
    return len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", run)) >= 4


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()


class Redactor:
    """Text may also be bytes that were decoded as Latin-1, which keeps their offsets.

    With `spare_words`, a secret that is short or reads as a word is masked only as a whole word,
    and never in a key. A stock password is masked only where it is given as a password.
    """

    def __init__(
        self, secrets: Iterable[str], mask: str = MASKS[0], *, spare_words: bool = False
    ) -> None:
        self._secrets = [
            _Secret(each, spare_words) for each in set(secrets) if len(each) >= MIN_SECRET_LENGTH
        ]
        self._fixed = self._secrets
        self._rotating: dict[Hashable, list[_Secret]] = {}
        self._spare_words = spare_words
        self._stock = {secret.text for secret in self._secrets if secret.is_stock}
        self._mask = mask
        self._has_masked = False

    @property
    def reach(self) -> int:
        """How many characters beyond a cut may belong to a secret that it splits."""
        return max((secret.max_length for secret in self._secrets), default=1) - 1

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def rotate(self, slot: Hashable, secret: str) -> None:
        """Also mask a secret that is replaced over time. Each slot keeps its latest few."""
        kept = self._rotating.get(slot, [])
        if all(secret != each.text for each in kept):
            self._rotating[slot] = [_Secret(secret, self._spare_words), *kept][:_MAX_ROTATED]
            self._secrets = [*self._fixed, *chain.from_iterable(self._rotating.values())]

    def may_be_in(self, text: str) -> bool:
        """A quick test that holds however many times the text has been escaped."""
        return any(secret.plain_run in text for secret in self._secrets)

    def text(self, text: str, start: int = 0, stop: int | None = None) -> str:
        """Give `text[start:stop]`. The rest is read only to recognise secrets across the edges."""
        return self._masked(text, start, stop, is_name=False)

    def _masked(self, text: str, start: int = 0, stop: int | None = None, *, is_name: bool) -> str:
        # Looking for a part that no escaping changes is far quicker than the pattern.
        likely = [s for s in self._secrets if s.plain_run in text and not (is_name and s.is_word)]
        if not likely:
            return text[start:stop]
        spans = [span for secret in likely for span in secret.spans(text)]
        pieces: list[str] = []
        at = start
        for begin, end in stepwise(sorted(spans)):
            if end > at and (stop is None or begin < stop):
                if begin >= at or not pieces:  # Secrets that overlap share a mask.
                    pieces += text[at:begin], self._mask
                at = end
        self._has_masked |= bool(pieces)
        return "".join([*pieces, text[at:stop]])

    def data(self, value: Any, *, names: Container[str] = (), under: str = "") -> Any:
        """Redact the strings and keys of JSON data. Strings under the keys `names` are as keys."""
        if not self._secrets:
            return value
        if isinstance(value, dict):
            return {
                self._masked(key, is_name=True): self.data(item, names=names, under=key)
                for key, item in stepwise(value.items())
            }
        if isinstance(value, list):
            return [self.data(item, names=names, under=under) for item in stepwise(value)]
        if not isinstance(value, str):
            return value
        if value in self._stock and _ENDS_IN_LABEL.search(under):
            self._has_masked = True
            return self._mask
        return self._masked(value, is_name=under in names)

    def used_mask(self) -> str:
        """For `Tool._mask`."""
        return self._mask if self._has_masked else ""

    def unfinished(self, text: str) -> int:
        """How many characters at the end of a stream may be the start of a secret."""
        return max((secret.unfinished(text) for secret in self._secrets), default=0)


class _Secret:
    def __init__(self, secret: str, spare_words: bool) -> None:
        self.text = secret
        self.is_stock = spare_words and bool(_STOCK.fullmatch(secret))
        is_weak = len(secret) < MIN_GUESSED_LENGTH or bool(_WORD.fullmatch(secret))
        self.is_word = self.is_stock or (spare_words and is_weak)
        self.plain_run = max(_PLAIN_RUN.findall(secret), key=len, default="")
        as_bytes = _utf8(secret).decode("latin-1")
        self._streamed = {as_bytes, as_bytes.replace("\n", "\r\n")}

    @cached_property
    def max_length(self) -> int:
        return sum(len(each[0]) for each in map(_spellings, self.text))

    @cached_property
    def _pattern(self) -> str:
        """Most calls never need it."""
        choices = ("|".join(map(re.escape, each)) for each in map(_spellings, self.text))
        spelt = "".join(f"(?:{each})" for each in choices)
        before = _ASSIGNED if self.is_stock else _WORD_START
        return f"{before}({spelt}){_WORD_END}" if self.is_word else f"({spelt})"

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        for match in re.finditer(self._pattern, text):
            step()
            yield match.span(1)

    def unfinished(self, text: str) -> int:
        longest = 0
        for secret in self._streamed:
            # Holding back a shorter start would delay the last letters of ordinary prompts.
            opening, ending = secret[:MIN_SECRET_LENGTH], text[-len(secret) + 1 :]
            at = ending.find(opening)
            while at >= 0 and not secret.startswith(ending[at:]):
                at = ending.find(opening, at + 1)
            longest = max(longest, len(ending) - at if at >= 0 else 0)
        return longest


@lru_cache(256)
def _spellings(character: str) -> list[str]:
    """As JSON, URLs, HTML, shells and terminals write it, longest first.

    Encoders differ in which characters they escape, so each is matched on its own.
    """
    if _PLAIN_RUN.match(character):
        return [character]
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    found = {character, "\\" + character, json.dumps(character)[1:-1], html.escape(character)}
    found.add(_utf8(character).decode("latin-1"))
    found.add({" ": "+", "\n": "\r\n"}.get(character, character))
    for case in (str.lower, str.upper):
        found.add("".join(f"\\u{case(unit)}" for unit in units))
        found.add(case("%" + _utf8(character).hex("%")))
    return sorted(found, key=lambda spelling: (-len(spelling), spelling))


def _utf8(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")  # As `os.environ` decoded it.
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
