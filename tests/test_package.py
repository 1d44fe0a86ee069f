import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.iterdir()
    with zipfile.ZipFile(wheel) as archive:
        shipped = set(archive.namelist())
    files = [path for path in (ROOT / "codemode").rglob("*.*") if "__pycache__" not in path.parts]
    assert {str(path.relative_to(ROOT)) for path in files} <= shipped
    assert {"codemode/py.typed", "codemode/_core/sandbox/guest/main.js"} <= shipped


def test_importing_the_package_loads_nothing_until_a_name_is_used():
    program = """
import sys, codemode
assert not {"pydantic", "asyncio"} & set(sys.modules) and "Runtime" in dir(codemode)
assert codemode.run("1").value == 1
assert not {"codemode.formats", "codemode.library"} & set(sys.modules)
assert all(getattr(codemode, name) for name in codemode.__all__) and not hasattr(codemode, "Runtim")
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)
