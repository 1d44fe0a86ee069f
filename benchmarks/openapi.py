"""Large OpenAPI documents: the time until they are ready, beside that of parsing the file alone."""

import json
import os
import statistics
import time
from pathlib import Path

import yaml
from harness import header, row

from codemode import Limits, Runtime
from codemode._core.limits import BYTES_PER_TOKEN
from codemode.openapi import OpenAPIProvider

DOCUMENTS = {"Stripe": "stripe.yaml", "Kubernetes": "kubernetes.json"}
ROUNDS = 3
EVERY = 50


def parsing_seconds(path: Path) -> float:
    began, text = time.process_time(), path.read_text("utf-8")
    assert json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    return time.process_time() - began


def runtime_for(path: Path) -> Runtime:
    # The documents name their makers' hosts. No operation is called.
    return Runtime(providers=[OpenAPIProvider(path, name="api", base_url="http://127.0.0.1:9")])


async def ready_seconds(path: Path) -> float:
    began = time.process_time()
    async with runtime_for(path) as runtime:
        assert "api__" in runtime.description
        return time.process_time() - began


async def largest_search(path: Path) -> int:
    async with runtime_for(path) as runtime, runtime.session() as session:
        names = list(session.tools())[::EVERY]
        calls = [await session.call("tool_search", {"query": name}) for name in names]
    assert all(call.success for call in calls)
    return max(len(json.dumps(call.output)) for call in calls)


async def measure() -> None:
    if not (corpus := os.environ.get("CODEMODE_CORPUS")):
        print("\nOpenAPI: skipped. It needs CODEMODE_CORPUS, with openapi/stripe.yaml and others.")
        return
    budget = Limits().max_output_tokens * BYTES_PER_TOKEN
    header("OpenAPI", "Ready", "Parsing alone", "Ready / (1.5 x parsing + 1 s)", "Largest search")
    for title, name in DOCUMENTS.items():
        path = Path(corpus, "openapi", name)
        rounds = [(await ready_seconds(path), parsing_seconds(path)) for _ in range(ROUNDS)]
        ready, parsing = map(statistics.median, zip(*rounds, strict=True))
        ratio, largest = ready / (1.5 * parsing + 1), await largest_search(path)
        share = f"{largest / budget:.0%} of the output"
        row(title, f"{ready:.2f} s", f"{parsing:.2f} s", f"{ratio:.2f}", share)
