"""Reads YAML into JSON data, with bounds on its depth and its aliases."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from codemode._util.steps import step
from codemode._util.tasks import log

MAX_DEPTH = 200
MAX_ALIASED_VALUES = 1_000_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# OpenAPI asks for YAML 1.2, in which dates, `no`, `=` and `1:30` are text. So is `007`, here.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,99})(\.\d*)?|(\.\d+))([eE][-+]?\d{1,2})?", re.ASCII)
_WORDS = {"": None, "~": None} | {
    spell(word): value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spell in (str.lower, str.title, str.upper)
}


class InvalidYAML(Exception):
    def __init__(self, line: int, column: int, problem: str) -> None:
        super().__init__(line, column, problem)
        self.line, self.column, self.problem = line, column, problem


def load_yaml(text: str) -> Any:
    """Give the value of a text that holds one document. Raises `InvalidYAML`."""
    try:
        return _from_yaml(text)
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        line, column = error.problem_mark.line + 1, error.problem_mark.column + 1
        problem = f"not usable YAML: {error.problem}"
    except yaml.reader.ReaderError as error:
        before = text[: text.find(chr(error.character))]
        line, column = before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1
        problem = f"YAML does not allow the character U+{error.character:04X}. Remove it"
    raise InvalidYAML(line, column, problem)


@dataclass(slots=True)
class _Collection:
    value: Any
    anchor: str | None = None
    count_before: int = 0
    key: str | None = None
    own_keys: set[str] = field(default_factory=set)

    def add(self, value: Any) -> str:
        """Take the next item, key or value. Give what is wrong with it, if anything is."""
        if type(self.value) is list:
            self.value.append(value)
        elif self.key is None:
            if isinstance(value, dict | list):
                return "a key must be text. Put it in quotes"
            self.key = str(value)
            if self.key in self.own_keys:
                log.warning("An OpenAPI document repeats the key %.80r. The last counts.", self.key)
            self.own_keys.add(self.key)
        elif self.key == "<<":
            for merged in value if type(value) is list else [value]:
                for key, item in merged.items() if type(merged) is dict else ():
                    self.value.setdefault(key, item)
            self.key = None
        else:
            self.value[self.key], self.key = value, None
        return ""


def _from_yaml(text: str) -> Any:
    """Built from the parser's events, as the library's own builder bounds no depth or alias."""
    stack = [_Collection([])]
    anchors: dict[str, tuple[Any, int]] = {}
    count = aliased = 0
    value: Any
    event: Any
    for event in yaml.parse(text, _LOADER):
        step()
        kind, parent, problem = type(event), stack[-1], ""
        is_key = parent.key is None and type(parent.value) is dict
        if kind is yaml.ScalarEvent:
            is_plain = event.implicit[0] or str(event.tag).endswith((":int", ":float", ":bool"))
            value, count = (
                _scalar(event.value) if is_plain and not is_key else event.value,
                count + 1,
            )
            if event.anchor:
                anchors[event.anchor] = value, 1
        elif kind is yaml.AliasEvent:
            value, size = anchors.get(event.anchor, (None, 0))
            count, aliased = count + size, aliased + size
            if not size:
                problem = f"*{event.anchor} is not defined before it, or contains itself"
            elif aliased > MAX_ALIASED_VALUES:
                problem = f"its aliases stand for over {MAX_ALIASED_VALUES:,} values"
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            stack.append(
                _Collection({} if kind is yaml.MappingStartEvent else [], event.anchor, count)
            )
            if len(stack) <= MAX_DEPTH:
                continue
            problem = f"it is nested over {MAX_DEPTH} deep"
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            value, count = stack.pop().value, count + 1
            if parent.anchor:
                anchors[parent.anchor] = value, count - parent.count_before
        else:
            continue
        if problem := problem or stack[-1].add(value):
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
    documents = [each for each in stack[0].value if each is not None]
    if len(documents) > 1:
        raise yaml.MarkedYAMLError(
            problem="`---` parts it into several documents. Keep one", problem_mark=event.start_mark
        )
    return documents[0] if documents else None


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    return text
