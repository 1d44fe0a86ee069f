"""The dispatcher's verdicts against the JSON Schema Test Suite. Run with `-s` for the figures."""

import json
import os
from pathlib import Path

import pytest

from codemode import Tool, sync

DIALECTS = {
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}


@pytest.mark.parametrize("draft", DIALECTS)
def test_verdicts_agree_with_the_suite(draft, caplog):
    if not (corpus := os.environ.get("CODEMODE_CORPUS")):
        pytest.skip("needs CODEMODE_CORPUS, a folder with json-schema-suite/")
    groups = {
        f"{path.stem}.{number}": group
        for path in sorted(Path(corpus, "json-schema-suite", draft).glob("*.json"))
        for number, group in enumerate(json.loads(path.read_bytes()))
    }

    def tool_of(name, schema):
        schema = {"$schema": DIALECTS[draft], **schema} if isinstance(schema, dict) else schema
        return Tool(name, "", schema, lambda args, ctx: None)

    wrong, remote, judged = [], 0, 0
    with sync.Runtime([tool_of(name, g["schema"]) for name, g in groups.items()]) as runtime:
        for name, group in groups.items():
            caplog.clear()
            # A cell can send null, which a direct call takes for no argument.
            cell = ";".join(
                f"await tools[{name!r}](JSON.parse({json.dumps(json.dumps(case['data']))}))"
                ".catch(() => {})"
                for case in group["tests"]
            )
            calls = runtime.run(cell).calls
            if caplog.messages and "localhost:1234" in json.dumps(group["schema"]):
                remote += len(calls)  # The schema needs a document that is never fetched.
                continue
            judged += len(calls)
            wrong += [
                (name, case["description"], call.output)
                for case, call in zip(group["tests"], calls, strict=True)
                if call.status != ("ok" if case["valid"] else "failed")
                or not (call.success or call.output.startswith("Invalid arguments for"))
            ]
    print(f"\n{draft}: {judged - len(wrong)} of {judged} agree; {remote} need a remote document")
    assert wrong == []
    assert judged > 30 * remote
