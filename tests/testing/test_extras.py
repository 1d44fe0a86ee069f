import subprocess
import sys

HOST = """
import importlib, pkgutil, sys

for name in ("hypothesis hypothesis_jsonschema jsonschema referencing pytest psycopg httpx2 trio "
             "openai anthropic mcp opentelemetry").split():
    sys.modules[name] = None

def visit(name):
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        return print(name, str(error).rpartition("run: ")[2])
    for inner in pkgutil.iter_modules(getattr(module, "__path__", []), name + "."):
        visit(inner.name)

for name in ("cli", "_core.storage", "testing", "workspace"):
    visit("codemode." + name)
visit("pytest_codemode")
"""


def test_a_module_loads_with_no_extra_or_says_what_to_install():
    assert subprocess.check_output([sys.executable, "-c", HOST], text=True).splitlines() == [
        'codemode._core.storage.postgres pip install ".[postgres]"',
        'codemode.testing.cell_files pip install ".[testing]"',
        'codemode.testing.fuzzer pip install ".[testing]"',
        'codemode.testing.runner pip install ".[testing]"',
        'codemode.testing.runtimes pip install ".[testing]"',
        'codemode.testing.strategies pip install ".[testing]"',
        'codemode.workspace.http pip install ".[web]"',
        'pytest_codemode pip install ".[testing]"',
    ]
