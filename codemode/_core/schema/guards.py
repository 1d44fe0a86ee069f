"""A validator that can be interrupted, with a budget for each keyword that can be made slow."""

import hashlib
import json
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from codemode._core.schema.compiling import MAX_BACKTRACKS, validator_options
from codemode._core.schema.document import Document, subschemas
from codemode._core.schema.faults import explain, quote
from codemode._core.schema.places import Walker
from codemode._core.tools import values
from codemode._core.tools.tool import InvalidArguments, RegexSyntax
from codemode._core.util.steps import step, stepwise

if TYPE_CHECKING:
    from jsonschema_rs import Registry, Validator

T = TypeVar("T")

MAX_BACKTRACKED_LENGTH = 10_000
MAX_PATTERN_SECONDS = 1

_MAX_CHARACTERS_SCANNED = 1 << 27  # In one match. Each backtrack may scan the whole string.
_MAX_STATES_VISITED = 1 << 24  # In one match of a pattern with a large count, as in `.*a.{200}`.
_MAX_KEY_PATTERN_SECONDS = 0.05
_MAX_CANONICAL_LENGTH = 200
_ROOT = "json-schema:///arguments"  # A relative `$id` resolves against it as against the default.
_STEP = "x-codemode-step"
_SCALARS = ("string", "integer", "number", "boolean")
_ESCAPE_OR_CLASS = re.compile(r"\\[^1-9k]|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_BACKTRACKING = re.compile(r"\(\?(?:<?[=!]|>|P=|\()|\\[1-9k]|[*+?}]\+")
_INNERMOST_GROUP = re.compile(r"\((\?[=!])?[^()]*\)")
_COUNT = re.compile(r"(\d{1,9}),?\}")


class GuardedValidator:
    """Takes a step at each subschema, and has bounded forms of `pattern` and `uniqueItems`."""

    def __init__(self, schema: Any, syntax: RegexSyntax, *, has_stand_ins: bool = False) -> None:
        import jsonschema_rs

        self.schema, self.syntax, self._has_stand_ins = schema, syntax, has_stand_ins
        draft: Callable[..., Validator] = jsonschema_rs.validator_cls_for(schema)
        self._draft = partial(draft, **validator_options(syntax))
        self._whole = self._draft(_with_steps(schema), keywords=_GUARDS)
        self._parts: dict[int | str, Validator] = {}
        self._document = Document(schema)

    def check(self, data: Any) -> None:
        token = _run.set(run := _Run(self, MAX_PATTERN_SECONDS))
        try:
            is_valid = self._whole.is_valid(data)
            faults = "" if is_valid or run.refusal else explain(self, data)
        finally:
            _run.reset(token)
        step()  # The validator takes whatever a keyword raises, even to stop it, for a mismatch.
        if faults and self._has_stand_ins:
            where = faults.partition(": ")[0]
            faults = f"{where}: got a Uint8Array where a string is expected"
        if run.refusal or faults:
            raise InvalidArguments(run.refusal or faults)

    def walk(self, read: Callable[[Walker], T]) -> T:
        token = _run.set(_Run(self, MAX_PATTERN_SECONDS))
        try:
            return read(Walker(self))
        finally:
            _run.reset(token)

    def check_keys(self, data: Any, patterns: list[str]) -> None:
        """The validator takes no guard for `patternProperties`, so each key is tried beforehand."""
        if not patterns:
            return
        run = _Run(self, _MAX_KEY_PATTERN_SECONDS)
        for value in values.walk(data):
            for key in stepwise(value) if type(value) is dict else ():
                for pattern in patterns:
                    run.matches(pattern, key)

    def fits(self, part: Any, value: Any) -> bool:
        step()
        if not (validator := self._parts.get(id(part))):
            alone = _with_steps(part)
            for node in subschemas(alone):
                if isinstance(ref := node.get("$ref"), str) and ref.startswith("#"):
                    node["$ref"] = _ROOT + ref
            keywords = _GUARDS | {"$ref": _RememberedRef}
            validator = self._draft(alone, registry=self._registry, keywords=keywords)
            self._parts[id(part)] = validator
        return validator.is_valid(value)

    def target(self, part: dict[str, Any]) -> Any:
        """What a part's `$ref` names."""
        found = self._document.target(part)
        return found[0] if found else True

    def of_keywords(self, keywords: dict[str, Any]) -> "Validator":
        if not (validator := self._parts.get(text := json.dumps(keywords))):
            validator = self._parts[text] = self._draft(keywords, keywords=_GUARDS)
        return validator

    @cached_property
    def _registry(self) -> "Registry":
        import jsonschema_rs

        return jsonschema_rs.Registry([(_ROOT, self.schema)], retriever=_never_fetch)


def _with_steps(schema: Any) -> Any:
    marked = values.to_plain(schema)
    nodes = list(subschemas(marked))
    # An object has only so many named fields, so the step of the object covers the simple ones.
    covered = {
        id(field)
        for node in nodes
        if isinstance(node.get("properties"), dict)
        for field in node["properties"].values()
        if isinstance(field, dict) and field.get("type") in _SCALARS
    }
    for node in nodes:
        if id(node) not in covered:
            node[_STEP] = []
    return marked


def _never_fetch(uri: str) -> NoReturn:
    raise LookupError(uri)


class _Run:
    """What the guards remember while one call's arguments are checked."""

    def __init__(self, validator: GuardedValidator, pattern_seconds: float) -> None:
        self._validator, self._pattern_seconds = validator, pattern_seconds
        self._verdicts: dict[tuple[str, int], bool] = {}
        self._digests: dict[int, str] = {}
        self.refusal = ""

    def fits_target(self, ref: str, value: Any) -> bool:
        """The search for a fault asks at every level, and would judge the lower ones each time."""
        target = self._validator.target({"$ref": ref.removeprefix(_ROOT)})
        if type(value) not in (dict, list):
            return self._validator.fits(target, value)
        if (key := (ref, id(value))) not in self._verdicts:
            self._verdicts[key] = True  # The reference may lead back here.
            self._verdicts[key] = self._validator.fits(target, value)
        return self._verdicts[key]

    def canonical(self, value: Any) -> str:
        """The same text for values that JSON Schema holds equal. Text has a salted hash."""
        if type(value) is int or (type(value) is float and value.is_integer()):
            return hex(int(value))
        if type(value) not in (dict, list):
            return repr(value)
        if digest := self._digests.get(id(value)):
            return digest
        if type(value) is list:
            text = f"[{','.join(map(self.canonical, stepwise(value)))}]"
        else:
            fields = [f"{key!r}:{self.canonical(value[key])}" for key in stepwise(value)]
            text = f"{{{','.join(sorted(fields))}}}"
        if len(text) > _MAX_CANONICAL_LENGTH:  # Or each outer array would go through it again.
            text = self._digests[id(value)] = "#" + hashlib.sha256(text.encode()).hexdigest()
        return text

    def matches(self, pattern: str, text: str) -> bool:
        from jsonschema_rs import ValidationErrorKind

        if self.refusal:
            raise InvalidArguments(self.refusal)
        step()
        syntax = self._validator.syntax
        if len(text) > (limit := _longest_for(pattern)):
            self._refuse(pattern, text, f"it has over {limit:,} characters")
        if not can_backtrack(pattern):
            return _matcher(pattern, syntax, MAX_BACKTRACKS).is_valid(text)
        backtracks = min(MAX_BACKTRACKS, 2 * _MAX_CHARACTERS_SCANNED >> len(text).bit_length())
        matcher, began = _matcher(pattern, syntax, backtracks), time.thread_time()
        error = next(matcher.iter_errors(text), None)
        self._pattern_seconds -= time.thread_time() - began
        if error and isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
            self._refuse(pattern, text, f"it took over {backtracks:,} backtracks")
        if self._pattern_seconds < 0:
            self._refuse(pattern, text, "the strings before it took too long")
        return error is None

    def _refuse(self, pattern: str, text: str, reason: str) -> NoReturn:
        self.refusal = (
            f"{quote(text[:100])} cannot be checked against the pattern {quote(pattern)}, "
            f"since {reason}. Send shorter or fewer strings"
        )
        raise InvalidArguments(self.refusal)


_run: ContextVar[_Run] = ContextVar("run")


class _Keyword:
    def __init__(self, parent: Any, setting: Any, path: Any) -> None:
        self._setting = setting


class _Step(_Keyword):
    def validate(self, value: Any) -> None:
        step()


class _Pattern(_Keyword):
    def validate(self, value: Any) -> None:
        if type(value) is str and not _run.get().matches(self._setting, value):
            raise ValueError(f'{quote(value[:100])} does not match "{self._setting}"')


class _UniqueItems(_Keyword):
    def validate(self, value: Any) -> None:
        applies = self._setting is True and type(value) is list
        if applies and len(set(map(_run.get().canonical, stepwise(value)))) < len(value):
            raise ValueError(f"{quote(value)} has non-unique elements")


class _RememberedRef(_Keyword):
    def validate(self, value: Any) -> None:
        if not _run.get().fits_target(self._setting, value):
            raise ValueError


_GUARDS: dict[str, Any] = {_STEP: _Step, "pattern": _Pattern, "uniqueItems": _UniqueItems}


@lru_cache(maxsize=1024)
def can_backtrack(pattern: str) -> bool:
    """Whether matching may take more than linear time.

    Only lookarounds and backreferences can cause that. Lookaheads that follow a leading `^` run
    once each, so they do not count.
    """
    bare = _ESCAPE_OR_CLASS.sub("x", pattern)
    outline, changes = bare, 1
    while changes:  # Each outermost group becomes one character: NUL for a lookahead.
        outline, changes = _INNERMOST_GROUP.subn(lambda m: "\0" if m[1] else "x", outline)
    leading = re.match(r"\^(\0*)[^|]*\Z", outline)
    harmless = len(leading[1]) if leading else 0
    return len(_BACKTRACKING.findall(bare)) > harmless


@lru_cache(maxsize=1024)
def _longest_for(pattern: str) -> float:
    """The length of the longest string that is matched against `pattern`."""
    if can_backtrack(pattern):
        return MAX_BACKTRACKED_LENGTH
    bare = _ESCAPE_OR_CLASS.sub("x", pattern)
    count = max(map(int, _COUNT.findall(bare)), default=0)
    # A count that may begin at any place is followed from all of them at once.
    can_overlap = not bare.startswith("^") or "*" in bare or "+" in bare
    if count > 8 and can_overlap:
        return max(MAX_BACKTRACKED_LENGTH, _MAX_STATES_VISITED // count)
    return float("inf")


@lru_cache(maxsize=1024)
def _matcher(pattern: str, syntax: RegexSyntax, backtracks: int) -> "Validator":
    import jsonschema_rs

    return jsonschema_rs.validator_for(
        {"pattern": pattern}, **validator_options(syntax, backtracks)
    )
