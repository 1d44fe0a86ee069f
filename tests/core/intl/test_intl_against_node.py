"""Each generated case gives Node's answer or throws a RangeError, and few throw."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from codemode import Limits, sync

CASES = Path(__file__).with_name("generated_cases.js").read_text(encoding="utf-8")
BATCH = 1000
BATCHES = int(os.environ.get("CODEMODE_INTL_BATCHES", "1"))
VERSIONS = "[process.versions.node.split('.')[0], process.versions.cldr].join()"


@pytest.fixture(scope="module")
def node():
    program = shutil.which("node") or pytest.skip("node is not installed")

    def evaluate(source):
        environment = {"TZ": "UTC", "LC_ALL": "en_US.UTF-8"}
        return subprocess.check_output([program, "-p"], input=source.encode(), env=environment)

    if evaluate(VERSIONS).strip() != b"20,48.0":
        pytest.skip("the tables are those of Node 20 with CLDR 48")
    return evaluate


@pytest.mark.parametrize(
    ("kind", "most_refused"), [("numbers", 0.15), ("dates", 0.1), ("strings", 0.1), ("phrases", 0)]
)
def test_an_answer_is_nodes_or_is_refused(node, kind, most_refused):
    pairs = []
    with sync.Runtime([], limits=Limits(cpu_seconds=30)) as runtime:
        for seed in range(100, 100 + BATCHES):
            call = f"answers('{kind}', {seed}, {BATCH})"
            result = runtime.run(f"{CASES}\nreturn {call}")
            assert result.error is None
            expected = json.loads(node(f"{CASES}\nJSON.stringify({call})"))
            pairs += zip(result.value, expected, strict=True)
    unequal = [(ours, nodes) for ours, nodes in pairs if ours != nodes]
    refused = len(unequal) / len(pairs)
    assert [(ours, nodes) for ours, nodes in unequal if ours[1] != "RangeError"] == []
    print(f"{kind}: {1 - refused:.1%} of {len(pairs)} equal, {refused:.1%} refused")
    assert refused <= most_refused
