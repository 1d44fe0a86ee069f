"""The program `apply_patch` of a command: `ROOT ALIAS [PATCH]`, or the patch as its input."""

import sys
from pathlib import Path

from codemode._core.tools.tool import ToolError
from codemode.workspace.patch import MAX_TOTAL_BYTES, apply


def main(root: str, alias: str, *given: str) -> None:
    if len(given) > 1:
        sys.exit("apply_patch takes the patch as one argument, or in a heredoc.")
    try:
        patch = given[0] if given else sys.stdin.buffer.read(MAX_TOTAL_BYTES).decode()
        sys.stdout.write(apply(Path(root), alias, patch, Path.cwd()) + "\n")
    except UnicodeDecodeError:
        sys.exit("The patch is not UTF-8. No file was changed.")
    except ToolError as error:
        sys.exit(str(error))
