"""Tells `f<T>(x)` from `a < b > (c)`, which the parser reads alike.

It is a comparison if it could run as one: if every name between the brackets is a variable.
"""

import re
from functools import cached_property

from tree_sitter import Node

from codemode.sandbox.source.syntax import descendants, text_of

_BUILT_IN_VALUES = {
    "undefined",
    "NaN",
    "Infinity",
    "Math",
    "Number",
    "globalThis",
    "arguments",
    "this",
    "ALL_TOOLS",
}
_BINDS = {
    **dict.fromkeys(("variable_declarator", "function_declaration", "function_expression"), "name"),
    **dict.fromkeys(("required_parameter", "optional_parameter"), "pattern"),
    **dict.fromkeys(("arrow_function", "catch_clause"), "parameter"),
    **dict.fromkeys(("assignment_expression", "for_in_statement"), "left"),
}
_DECLARES_TYPE = {"interface_declaration", "type_alias_declaration", "type_parameter"}
_NAMES = {"identifier", "shorthand_property_identifier_pattern", "property_identifier"}
_NEVER_VALUES = {"array_type", "function_type", "generic_type", "readonly_type", "object_type"}
_ODD_TO_COMPARE = re.compile(r"<(?:[\"']|typeof |(?:string|number|boolean|object|any|null)\b)")
_OPERAND = re.compile(r"\(\s*[^\s)]")


class Generics:
    def __init__(self, source: str, root: Node) -> None:
        self._source = source
        self._root = root

    def is_comparison(self, call: Node, brackets: Node) -> bool:
        arguments = call.child_by_field_name("arguments")
        if not arguments or not _OPERAND.match(self._source, arguments.start_byte):
            return False
        is_tight = brackets.end_byte == arguments.start_byte and brackets.named_child_count == 1
        if is_tight and (
            call.type == "new_expression"
            or _ODD_TO_COMPARE.match(self._source, brackets.start_byte)
        ):
            return False
        pending = [brackets]
        while pending:
            node = pending.pop()
            if node.type in _NEVER_VALUES:
                return False
            if node.type not in ("type_identifier", "predefined_type", "nested_type_identifier"):
                pending += node.named_children
            elif text_of(node, self._source).partition(".")[0].strip() not in self._variables:
                return False
        return True

    @cached_property
    def _variables(self) -> set[str]:
        variables, types = set(_BUILT_IN_VALUES), set()
        for node in descendants(self._root):
            if node.type in _DECLARES_TYPE:
                types.add(text_of(node.child_by_field_name("name"), self._source))
            elif node.type in _BINDS and (target := node.child_by_field_name(_BINDS[node.type])):
                names = (each for each in descendants(target) if each.type in _NAMES)
                variables.update(text_of(name, self._source) for name in names)
        return variables - types
