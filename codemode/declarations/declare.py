"""Declarations of tools, with the named types that they need."""

from collections.abc import Mapping

from codemode.declarations.method import Method, method_of
from codemode.declarations.names import Namespace
from codemode.declarations.nodes import Named
from codemode.declarations.printer import Printer
from codemode.declarations.text import comment
from codemode.tools.tool import Tool


def declare(tools: Mapping[str, Tool]) -> str:
    """One `.d.ts` text for `tools`, whose keys are the names that a cell uses."""
    if len(tools) == 1:
        [(name, tool)] = tools.items()
        return declare_tool(name, tool) + "\n"
    namespace = Namespace()
    printer = Printer(namespace.name_of)
    definitions: list[str] = []
    members = []
    for name in sorted(tools):
        method = method_of(tools[name])
        definitions += map(printer.definition, namespace.add([method.input, method.output]))
        members.append(f"{_doc_line(method)}{method.text(name, printer)};")
    return "\n".join([*definitions, "declare const tools: {", *members, "};\n"])


def declare_tool(name: str, tool: Tool) -> str:
    """The doc comment and declaration of one tool, after the types that it needs."""
    return declare_in(Namespace(), name, tool)[0]


def declare_in(namespace: Namespace, name: str, tool: Tool) -> tuple[str, list[Named]]:
    """Like `declare_tool`, less the types that `namespace` has. Also gives those that it added."""
    method, printer = method_of(tool), Printer(namespace.name_of)
    added = namespace.add([method.input, method.output])
    declaration = f"{_doc_line(method)}declare const tools: {{ {method.text(name, printer)}; }};"
    return "\n".join([*map(printer.definition, added), declaration]), added


def _doc_line(method: Method) -> str:
    return comment(method.doc) + "\n" if method.doc else ""
