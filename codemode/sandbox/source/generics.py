"""Tells `f<T>(x)` from `a < b > (c)`, which the parser reads alike.

It is a comparison if it could run as one: if every name between the brackets is a variable.
"""

import re
from functools import cached_property

from tree_sitter import Node

from codemode.sandbox.source.syntax import descendants, text_of

_BUILT_IN_VALUES = {"undefined", "NaN", "Infinity", "Math", "Number", "arguments", "this"}
_BINDS = {
    **dict.fromkeys(("variable_declarator", "function_declaration", "function_expression"), "name"),
    **dict.fromkeys(("required_parameter", "optional_parameter"), "pattern"),
    **dict.fromkeys(("arrow_function", "catch_clause"), "parameter"),
    **dict.fromkeys(("assignment_expression", "for_in_statement"), "left"),
}
_DECLARES_TYPE = {"interface_declaration", "type_alias_declaration", "type_parameter"}
_NAMES = {"identifier", "shorthand_property_identifier_pattern"}
_NEVER_VALUES = {"array_type", "function_type", "readonly_type", "object_type"}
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
            or (
                _ODD_TO_COMPARE.match(self._source, brackets.start_byte)
                and text_of(call.children[0], self._source) not in self._scalars
            )
        ):
            return False
        pending = [brackets]
        while pending:
            node = pending.pop()
            if node.type in _NEVER_VALUES:
                return False
            if node.type not in ("type_identifier", "predefined_type", "nested_type_identifier"):
                pending += node.named_children
                continue
            root, _, member = text_of(node, self._source).partition(".")
            is_property = member[:1].islower() or (member.isupper() and not is_tight)
            if not is_property and root.strip() not in self._variables:
                return False
        return True

    @cached_property
    def _scalars(self) -> set[str]:
        """The variables that plainly cannot be called."""
        return {
            text_of(node.children[0], self._source)
            for node in descendants(self._root)
            if node.type == "variable_declarator" and node.children[-1].type in ("number", "string")
        }

    @cached_property
    def _variables(self) -> set[str]:
        variables, types = set(_BUILT_IN_VALUES), set()
        for node in descendants(self._root):
            if node.type in _DECLARES_TYPE:
                types.add(text_of(node.child_by_field_name("name"), self._source))
            elif node.type in _BINDS and (target := node.child_by_field_name(_BINDS[node.type])):
                names = (each for each in descendants(target) if each.type in _NAMES)
                variables.update(text_of(name, self._source) for name in names)
                if target.type == "member_expression":
                    variables.add(text_of(target, self._source).removeprefix("globalThis."))
        return variables - types
