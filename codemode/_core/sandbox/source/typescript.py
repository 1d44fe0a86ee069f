"""From TypeScript to JavaScript, line for line. Types are erased and never checked."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from importlib.machinery import PathFinder

from tree_sitter import Language, Node, Parser

from codemode._core.sandbox.source.draft import Draft, Edit
from codemode._core.sandbox.source.statements import outline

_TYPES = {
    *("type_annotation", "type_predicate_annotation", "asserts_annotation", "type_parameters"),
    *("implements_clause", "accessibility_modifier", "override_modifier"),
}
_TYPE_STATEMENTS = {
    *("interface_declaration", "type_alias_declaration", "ambient_declaration"),
    *("function_signature", "method_signature", "abstract_method_signature", "index_signature"),
}
_NAMESPACES = {"internal_module", "module"}
_PARAMETERS = {"required_parameter", "optional_parameter"}
_HAS_MARKERS = {
    *("public_field_definition", "method_definition", "abstract_class_declaration"),
    *("variable_declarator", "non_null_expression", *_PARAMETERS),
}
_MARKERS = {"?", "!", "readonly", "abstract"}
_MAKES_PROPERTY = {"accessibility_modifier", "override_modifier", "readonly"}
_LOOKS_LIKE_CODE = re.compile(r"\b(?:await|return|const|let|tools)\b|=(?!>)|[\w$]\([^:)]")
_WOULD_RUN_ON = re.compile(r"[ \t]*(?://.*)?\n\s*[(\[`]")


def erase_types(draft: Draft) -> Draft:
    """Whatever is not understood stays, for the engine to report."""
    draft, root = _parse_leniently(draft)
    return draft.edited(_Eraser(draft.text, root).edits())


class _Eraser:
    def __init__(self, source: str, root: Node) -> None:
        self._source = source
        self._root = root
        self._generics = _Generics(source, root)
        self._edits: list[Edit] = []
        self._enums: set[tuple[int, str]] = set()

    def edits(self) -> list[Edit]:
        # No recursion, and no `Node.parent`, which searches from the root: trees can be deep.
        pending = [(child, self._root) for child in reversed(self._root.children)]
        while pending:
            node, parent = pending.pop()
            pending += ((child, node) for child in reversed(self._visit(node, parent)))
        return self._edits

    def _visit(self, node: Node, parent: Node) -> list[Node]:
        """Edit one node, and give the children that are still to be visited."""
        kind, children = node.type, node.children
        if kind == "type_arguments":
            if not self._generics.is_comparison(parent, node):
                self._erase(node)
        elif kind in _TYPES or (kind in _MARKERS and parent.type in _HAS_MARKERS):
            self._erase(node)
        elif _is_only_types(node):
            self._erase(node, ";")
        elif kind in ("as_expression", "satisfies_expression"):
            ends_statement = _WOULD_RUN_ON.match(self._source, node.end_byte)
            if not any(map(self._may_hide_code, children[1:])):
                self._edits.append(
                    (children[0].end_byte, node.end_byte, ";" * bool(ends_statement))
                )
            return children[:1]
        elif kind in _PARAMETERS and children[0].type == "this":
            comma = node.next_sibling
            self._edits.append(
                (node.start_byte, (comma if comma and comma.type == "," else node).end_byte, "")
            )
        elif kind == "type_assertion":
            if self._source[children[-1].start_byte] == "{" or "\n" in self._text(children[0]):
                self._erase(children[0], "(")
                self._insert(node.end_byte, ")")
                return children[1:]
            return children
        elif kind == "enum_declaration" and not node.has_error:
            return self._enum(node, parent)
        else:
            if kind == "arrow_function":
                self._keep_arrow_together(node)
            elif kind == "public_field_definition":
                # Its type may be all that parted it from the next.
                self._insert(node.end_byte, ";")
            elif kind == "method_definition":
                self._assign_parameter_properties(node)
            return children
        return []

    def _keep_arrow_together(self, arrow: Node) -> None:
        """No line may break before `=>`, nor after `async` or `return`, so the parentheses move."""
        parameters = arrow.child_by_field_name("parameters")
        if not parameters or parameters.has_error:
            return
        start, end = parameters.start_byte, parameters.end_byte
        generics = arrow.child_by_field_name("type_parameters")
        if generics and "\n" in self._source[generics.start_byte : start]:
            self._edits += (generics.start_byte, generics.start_byte, "("), (start, start + 1, "")
        result = arrow.child_by_field_name("return_type")
        if result and "\n" in self._source[end : result.end_byte]:
            self._edits += (end - 1, end, ""), (result.end_byte, result.end_byte, ")")

    def _assign_parameter_properties(self, method: Node) -> None:
        parameters, body = map(method.child_by_field_name, ("parameters", "body"))
        if not parameters or not body:
            return
        names = [
            self._text(parameter.child_by_field_name("pattern"))
            for parameter in parameters.named_children
            if any(child.type in _MAKES_PROPERTY for child in parameter.children)
        ]
        if names:
            calls = (each for each in body.named_children if _is_super_call(each))
            offset = next((call.end_byte for call in calls), body.start_byte + 1)
            self._insert(offset, "".join(f";this.{name} = {name};" for name in names))

    def _enum(self, node: Node, scope: Node) -> list[Node]:
        name, body = self._text(node.child_by_field_name("name")), node.children[-1]
        declaration = "" if (scope.id, name) in self._enums else f"let {name} = {{}}; "
        self._enums.add((scope.id, name))
        self._edits.append(
            (node.start_byte, body.start_byte + 1, declaration + "{ let __value__ = -1; ")
        )
        mentioned = {self._text(each) for each in descendants(body) if each.type == "identifier"}
        values = []
        for member in body.children[1:-1]:
            if member.type in (",", "comment"):
                self._erase(member)
                continue
            label = self._text(member.child_by_field_name("name") or member)
            key = label if label[0] in "\"'" else json.dumps(label)
            if value := member.child_by_field_name("value"):
                self._edits.append((member.start_byte, value.start_byte, "__value__ = "))
                values.append(value)
            else:
                self._erase(member, "__value__++")
            self._insert(
                member.end_byte,
                f"; {name}[{key}] = __value__; "
                f'if (typeof __value__ !== "string") {name}[__value__] = {key}; '
                + (f"const {label} = __value__; " if label in mentioned and label != name else ""),
            )
        return values

    def _may_hide_code(self, node: Node) -> bool:
        """Whether the parser, to get past an error, may have taken code for part of a type."""
        if not node.has_error:
            return False
        text = self._text(node)
        is_unclosed = not outline(text + "\n;").endswith(";")
        return is_unclosed or bool(_LOOKS_LIKE_CODE.search(text))

    def _erase(self, node: Node, replacement: str = " ") -> None:
        if not self._may_hide_code(node):
            self._edits.append((node.start_byte, node.end_byte, replacement))

    def _insert(self, offset: int, text: str) -> None:
        self._edits.append((offset, offset, text))

    def _text(self, node: Node | None) -> str:
        return _text_of(node, self._source)


def _is_only_types(statement: Node) -> bool:
    pending = [statement]
    while pending:
        node = pending.pop()
        kind = node.type
        if kind in _TYPE_STATEMENTS or (kind == "comment" and node is not statement):
            continue
        if kind == "public_field_definition":
            return any(child.type in ("declare", "abstract") for child in node.children)
        if kind in _NAMESPACES and (body := node.child_by_field_name("body")):
            pending += body.named_children
        elif kind == "expression_statement" and node.children[0].type in _NAMESPACES:
            pending.append(node.children[0])
        elif kind == "export_statement" and (inner := node.child_by_field_name("declaration")):
            pending.append(inner)
        elif kind not in ("import_statement", "export_statement") or not _moves_types(node):
            return False
    return True


def _moves_types(statement: Node) -> bool:
    """Whether this is `import type`, `export type` or `import { type A, type B }`."""
    clause = statement.children[1]
    if clause.type != "import_clause":
        return clause.type == "type"
    names = clause.children[0].named_children if clause.children[0].type == "named_imports" else []
    return bool(names) and all(
        name.child_count > 1 and name.children[0].type == "type" for name in names
    )


def _is_super_call(statement: Node) -> bool:
    call = statement.child(0) if statement.child_count else None
    return bool(call and call.type == "call_expression" and call.children[0].type == "super")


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


class _Generics:
    """Tells `f<T>(x)` from `a < b > (c)`, which the parser reads alike.

    It is a comparison if it could run as one: if every name between the brackets is a variable.
    """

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
                and _text_of(call.children[0], self._source) not in self._scalars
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
            root, _, member = _text_of(node, self._source).partition(".")
            is_property = member[:1].islower() or (member.isupper() and not is_tight)
            if not is_property and root.strip() not in self._variables:
                return False
        return True

    @cached_property
    def _scalars(self) -> set[str]:
        """The variables that plainly cannot be called."""
        return {
            _text_of(node.children[0], self._source)
            for node in descendants(self._root)
            if node.type == "variable_declarator" and node.children[-1].type in ("number", "string")
        }

    @cached_property
    def _variables(self) -> set[str]:
        variables, types = set(_BUILT_IN_VALUES), set()
        for node in descendants(self._root):
            if node.type in _DECLARES_TYPE:
                types.add(_text_of(node.child_by_field_name("name"), self._source))
            elif node.type in _BINDS and (target := node.child_by_field_name(_BINDS[node.type])):
                names = (each for each in descendants(target) if each.type in _NAMES)
                variables.update(_text_of(name, self._source) for name in names)
                if target.type == "member_expression":
                    variables.add(_text_of(target, self._source).removeprefix("globalThis."))
        return variables - types


_NOT_ASCII = re.compile(r"[^\x01-\x7f]")
_TEXT = {"string_fragment", "comment", "regex_pattern", "template_string", "string"}

# Types that the grammar lacks, or that models get slightly wrong.
_UNPARSABLE_TYPES = re.compile(
    r"\bfor\s*(?:await\s*)?\(\s*(?:const|let|var)\s+(?:[\w$]+|\[[^\]\n]*\]|\{[^}\n]*\})"
    r"(\s*:[^=\n]{1,200}?)\s(?:of|in)\s"
    r"|[:<|&,]\s*(import\([\"'][^\"'\n]*[\"']\)\.)(?=[A-Z])"
    r"|[<,]\s*((?:in\s+out|in|out)\s+)(?=[A-Z]\w*\s*(?:[,>=]|extends\b))"
    r"|\b(accessor[ \t]+)(?=[\w$#]+\s*[:=;])(?!(?:in|of|as|instanceof)\b)"
    r"|:\s*(?:string|number|boolean)(?:\[\])?(\?)(?=\s*[=,;)])"
    r"|(\bexport\s+type\s*\*.*?from\s*[\"'][^\"'\n]*[\"'])"
)
# This reads an outline.
_TYPE_WITH_BRACES = re.compile(
    r"(?<![\w$.])(?:export\s+)?(?:(?:declare\s+)?interface[ \t]+[\w$]+[\w$\s<>,.=]*+\{_*+\}"
    r"|(?:type[ \t]+[\w$]+\s*=|declare\s+(?:const|let|var)\s+[\w$]+\s*:)\s*\{_*+\}"
    r"(?=[ \t]*(?:;|\Z|\n(?!\s*[|&]))))"
)


def _load_grammar() -> Language:
    """Skip the package's `__init__`, whose imports would slow every start of the launcher.

    `_binding` is private to that package, so pyproject.toml caps its version.
    """
    name = "tree_sitter_typescript"
    package = PathFinder.find_spec(name)
    spec = package and PathFinder.find_spec(f"{name}._binding", package.submodule_search_locations)
    if not (spec and spec.loader and (module := spec.loader.create_module(spec))):
        raise ImportError("codemode needs tree-sitter-typescript 0.23. Install that version.")
    spec.loader.exec_module(module)
    return Language(module.language_typescript())


_GRAMMAR = _load_grammar()


def _parse_leniently(draft: Draft) -> tuple[Draft, Node]:
    """Give the tree, and the draft that it is of: types that derail the parser are left out."""
    root = parse(draft.text)
    for repair in (_unparsable_types, _types_with_braces):
        if root.has_error and (edits := repair(draft.text, root)):
            draft = draft.edited(edits)
            root = parse(draft.text)
    return draft, root


def descendants(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.named_children)


def _text_of(node: Node | None, source: str) -> str:
    return source[node.start_byte : node.end_byte] if node else ""


def parse(source: str) -> Node:
    """Every character becomes one byte, so that offsets in the tree count characters."""
    narrow = _NOT_ASCII.sub(lambda match: " " if match[0].isspace() else "_", source)
    narrow = re.sub(r"\?\.(?=\d)", "? ", narrow)  # It would read `a ?.5 : b` as an optional chain.
    return Parser(_GRAMMAR).parse(narrow.encode()).root_node


def _unparsable_types(source: str, root: Node) -> list[Edit]:
    spans = (match.span(match.lastindex or 0) for match in _UNPARSABLE_TYPES.finditer(source))
    return [
        (start, end, "")
        for start, end in spans
        if (node := root.descendant_for_byte_range(start, start + 1)) and node.type not in _TEXT
    ]


def _types_with_braces(source: str, _: Node) -> list[Edit]:
    return [(*match.span(), ";") for match in _TYPE_WITH_BRACES.finditer(outline(source))]
