"""Answer "what is our shipped revenue by country?" with one cell. Run it with `make demo`."""

import json
import sys
from pathlib import Path

import anyio
from shop import TOOLS

from codemode import Runtime


def show(title: str, text: str) -> None:
    print(f"── {title} ".ljust(80, "─"), text.strip(), "", sep="\n")


async def main(cell: str) -> int:
    async with Runtime(TOOLS) as runtime:
        show("The tools, as the model sees them", runtime.declarations())
        show("The cell, as a model would write it", cell)
        result = await runtime.run(cell)
    show("What goes back to the model", result.text)

    failed = sum(not call.success for call in result.calls)
    through_tools = sum(
        len(json.dumps(part, separators=(",", ":")))
        for call in result.calls
        for part in (call.input, call.output)
    )
    to_model = len(result.text.encode())
    print(f"{len(result.calls)} tool calls, of which {failed} failed, in one model request.")
    print(f"{through_tools:,} bytes passed through tools, and {to_model:,} reached the model.")
    return 0 if result.success else 1


if __name__ == "__main__":
    sys.exit(anyio.run(main, Path(__file__).with_name("revenue.js").read_text()))
