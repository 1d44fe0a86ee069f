"""Temporal's development server, on loopback."""

import socket
import subprocess

import anyio
from temporalio.client import Client


class Server:
    def __init__(self, folder, *, is_durable=False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._folder, self._is_durable = folder, is_durable

    def start(self):
        flags = [
            "--headless",
            "--ip",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--log-level",
            "never",
        ]
        flags += ["--db-filename", str(self._folder / "temporal.db")] if self._is_durable else []
        self._process = subprocess.Popen(
            ["temporal", "server", "start-dev", "--disable-config-file", *flags],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def kill(self):
        self._process.kill()
        self._process.wait()

    async def client(self):
        with anyio.fail_after(60):
            while True:
                try:
                    return await Client.connect(self.address)
                except RuntimeError:
                    await anyio.sleep(0.1)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
