"""`python` and `codemode` commands that skip their imports, which take up to two seconds.

Each command is a small client. A server that has done the imports forks the real process, which
gets the client's arguments, folder, environment, standard streams and signals. The client then
exits as that process did. Tests of start-up, terminals or process trees use the real commands.
"""

import secrets
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import support

_HERE = Path(__file__).parent
_FOLDER = Path("/tmp", f"codemode-{secrets.token_hex(6)}")  # A socket's path must be short.
PYTHON, CODEMODE = str(_FOLDER / "python"), str(_FOLDER / "codemode")


@pytest.fixture(scope="session", autouse=True)
def warm_server():
    _FOLDER.mkdir(0o700)
    address = str(_FOLDER / "socket")
    client = [sys.executable, "-IS", str(_HERE / "client.py"), address]
    for path, words in (PYTHON, client), (CODEMODE, [*client, support.CODEMODE]):
        Path(path).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        Path(path).chmod(0o700)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, _HERE / "server.py", str(listener.fileno())]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], **pipes)
    with server:
        server.wait()  # It goes on as a grandchild, so that tests can count their own children.
        yield
    for path in _FOLDER.iterdir():
        path.unlink()
    _FOLDER.rmdir()
