"""Runs the same JavaScript in a cell and in Node."""

import json
import os
import shutil
import subprocess

import pytest

_OUTCOMES = """
const outcomes = JSON.stringify(%s.map((source) => {
  try { return JSON.stringify([(0, eval)(source)], (_, v) =>
    typeof v === "number" || typeof v === "bigint" ? `${typeof v} ${v}` : v) }
  catch (error) { return `throws ${error.name}` }
})).replace(/[^ -~]/g, (c) => "\\\\u" + c.charCodeAt(0).toString(16).padStart(4, "0"));
"""


def node_output(source):
    if not (node := shutil.which("node")):
        pytest.skip("needs node")
    options = {"env": {**os.environ, "TZ": "UTC"}, "encoding": "utf-8", "check": True}
    return subprocess.run([node], input=source, stdout=subprocess.PIPE, **options).stdout


def differences(run, expressions):
    """The expressions whose value, or kind of error, is not Node's, each with ours and Node's."""
    expressions = list(expressions)
    program = _OUTCOMES % json.dumps(expressions)
    expected = json.loads(node_output(program + "console.log(outcomes)"))
    result = run(program + "return outcomes")
    assert result.error is None, result.text
    outcomes = zip(expressions, json.loads(result.value), expected, strict=True)
    return [(source, ours, theirs) for source, ours, theirs in outcomes if ours != theirs]
