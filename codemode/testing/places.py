"""Tells the user's own code from that of codemode, frameworks and Python."""

import inspect
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import codemode
from codemode import Tool
from codemode._core.tools.signature import innermost

_NOT_THE_USERS = Path(codemode.__file__).parent, Path(sysconfig.get_path("stdlib"))


def is_users(filename: str) -> bool:
    path = Path(filename)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (is_installed or any(map(path.is_relative_to, _NOT_THE_USERS)))


def raised_at(error: BaseException, tool: Tool | None = None) -> str:
    """The last line that the error passed in the tool's own file, or else in any of the user's."""
    frames = traceback.extract_tb(error.__traceback__)
    # A framework hides the function, but most often names the tool after it.
    homes = {f.filename for f in frames if tool and f.name == tool.name and is_users(f.filename)}
    if not homes and tool and (code := _code_of(tool)):
        homes = {code.co_filename}
    own = [f for f in frames if f.filename in homes] or [f for f in frames if is_users(f.filename)]
    return _shown(own[-1].filename, own[-1].lineno) if own else ""


def defined_at(tool: Tool) -> str:
    code = _code_of(tool)
    return _shown(code.co_filename, code.co_firstlineno) if code else ""


def _code_of(tool: Tool) -> Any:
    """That of the function under all decorators, unless it is one of ours."""
    function = inspect.unwrap(innermost(getattr(tool, "__wrapped__", tool.handler)))
    code = getattr(function, "__code__", None)
    return (
        None if code is None or Path(code.co_filename).is_relative_to(_NOT_THE_USERS[0]) else code
    )


def _shown(filename: str, line: int | None) -> str:
    return f" ({Path(filename).name}, line {line})"
