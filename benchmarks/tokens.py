"""What exec's description costs in o200k tokens, against the tools' compact JSON.

It reads `catalogs/*.json` in the folder that CODEMODE_CORPUS names.
"""

import json
import os
from pathlib import Path
from typing import Any

import bpe_openai
from harness import header, row

from codemode import Limits, Runtime, Tool

count = bpe_openai.get_encoding("o200k_base").encode


def tools_in(listed: list[dict[str, Any]], prefix: str = "") -> list[Tool]:
    return [
        Tool(prefix + each["name"], each.get("description") or "", each["inputSchema"], print)
        for each in listed
    ]


async def measure() -> None:
    guide = len(count(Runtime().description))
    print(f"The guide takes {guide} tokens.")
    header("Server", "Tools", "JSON", "In full, less the guide", "Named by default")
    everything = []
    for path in sorted(Path(os.environ["CODEMODE_CORPUS"], "catalogs").glob("*.json")):
        listed = json.loads(path.read_bytes())["tools"]
        plain = [
            {key: each.get(key) for key in ("name", "description", "inputSchema")}
            for each in listed
        ]
        size = len(count(json.dumps(plain, separators=(",", ":"), ensure_ascii=False)))
        whole = Runtime(tools_in(listed), limits=Limits(max_description_tokens=10**6)).description
        everything += (tools := tools_in(listed, f"{path.stem.replace('-', '_')}__"))
        row(
            path.stem,
            str(len(listed)),
            f"{size:,}",
            f"{(len(count(whole)) - guide) / size:.2f}",
            named(tools),
        )
    row("All at once", str(len(everything)), "", "", named(everything))


def named(tools: list[Tool]) -> str:
    text = Runtime(tools).description
    return str(sum(tool.name.replace("-", "_") in text for tool in tools))
