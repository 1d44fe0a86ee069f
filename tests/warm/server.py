"""Forks a process for each client, until its own input ends: server.py DESCRIPTOR"""

import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
from importlib import import_module

PRELOADED = """
    codemode._core.runtime codemode.cli.run codemode.cli.serve codemode.mcp.gateway.server
    codemode.mcp.gateway.http anyio._backends._asyncio mcp.server.mcpserver uvicorn
"""


def next_client(listener):
    """Return in a new process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def watch(pid, client):
    """Tell the client how the process ends, and kill it if the client goes first."""

    def kill_when_alone():
        try:
            client.recv(1)
        finally:
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_alone).start()
    client.sendall(b"%d\n" % pid)
    client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def become(client):
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as request:
        sys.argv, folder, environment = marshal.load(request)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        watch(pid, client)
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if sys.argv[0] == "-c":
        sys.path[0] = ""
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    else:
        sys.path[0] = os.path.realpath(f"{sys.argv[0]}/..")
        runpy.run_path(sys.argv[0], run_name="__main__")


if os.fork():
    os._exit(0)
listener = socket.socket(fileno=int(sys.argv[1]))
if listener in select.select([listener, sys.stdin], [], [])[0]:  # With no client, no imports.
    for name in PRELOADED.split():
        import_module(name)
    gc.freeze()
    become(next_client(listener))
