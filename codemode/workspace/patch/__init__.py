"""`apply_patch`: read the patch, work out every file in memory, then write them all."""

from pathlib import Path

from codemode.tools.tool import Tool, ToolContext, ToolError
from codemode.workspace.patch.drafts import Drafts
from codemode.workspace.patch.syntax import parse
from codemode.workspace.paths import failing_as
from codemode.workspace.writing import PartlyWritten, locked, write_all

_DESCRIPTION = """\
Add, change, move and delete files in the workspace. If any part fails, nothing changes.
Pass the patch as one string:

*** Begin Patch
*** Add File: notes.txt
+each line of a new file starts with a plus
*** Update File: src/old.py
*** Move to: src/new.py
@@ def total(items):
     a line that stays, after one space
-    a line to remove
+    a line to add
*** Delete File: unused.py
*** End Patch

`*** Move to:` is optional. `@@` starts a chunk, and may name a line above it. Give chunks in the
file's order, each with about three lines that stay on either side: the first match is changed.
A chunk of only `+` lines goes to the end of the file. `*** End of File` pins any chunk there.
In a template literal, escape each backslash, backtick and `${`."""

_RESULT = {"type": "string", "description": "Lists the files: A added, M modified, D deleted."}


def patch_tool(root: Path, alias: str) -> Tool:
    def apply_patch(patch: str, ctx: ToolContext) -> str:
        try:
            sections = parse(patch)
            with failing_as("open", "the workspace"), locked(root):
                drafts = Drafts(root, alias)
                for section in sections:
                    drafts.apply(section)
                write_all(root, drafts.changes())
        except PartlyWritten:
            raise
        except ToolError as error:
            raise ToolError(f"{error}\nNo file was changed.") from error
        return drafts.summary()

    return Tool.freeform(
        "apply_patch",
        _DESCRIPTION,
        apply_patch,
        output_schema=_RESULT,
        concurrency="exclusive",
        cancellable=False,  # Its thread would go on, and the record would not say how it ended.
        destructive=True,
    )
