"""Run cells and their calls for a Temporal task queue."""

import argparse
import signal
from datetime import timedelta

import anyio

from codemode.cli.loading import add_tool_arguments, open_runtime
from codemode.cli.modules import load_attribute
from codemode.cli.terminal import Terminal, UsageError

_API_KEY = "TEMPORAL_API_KEY"
_STOP_SECONDS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tool_arguments(parser)
    parser.add_argument(
        "--temporal",
        required=True,
        metavar="ADDRESS",
        help=f"the server, as in localhost:7233; ${_API_KEY} and $TEMPORAL_TLS_* are honoured",
    )
    parser.add_argument("--task-queue", required=True, metavar="NAME", help="the queue to serve")
    parser.add_argument("--namespace", metavar="NAME", help="by default $TEMPORAL_NAMESPACE")
    parser.add_argument(
        "--deps",
        metavar="SOURCE",
        help="module:function or file.py:function, which builds deps from a session's deps_key",
    )
    parser.add_argument(
        "--route",
        action="append",
        default=[],
        metavar="TOOL=QUEUE",
        help="send a tool's calls to a task queue of its own; may be repeated",
    )
    parser.add_argument("--storage", metavar="URL", help="a shared database, for large values")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.temporal import CodeModePlugin  # Optional, and slow to load.

    # isort: split
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig
    from temporalio.worker import Worker

    routes = dict(route.partition("=")[::2] for route in options.route)
    if not all([*routes, *routes.values()]):
        raise UsageError("Write --route TOOL=QUEUE.")
    deps = load_attribute(options.deps) if options.deps else None
    if options.deps and not callable(deps):
        raise UsageError(f"--deps {options.deps} is no function.")
    config = ClientConfig.load_client_connect_config(disable_file=True)
    config["target_host"] = options.temporal
    config["namespace"] = options.namespace or config.get("namespace", "default")
    try:
        client = await Client.connect(**config)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"Cannot reach Temporal at {options.temporal}: {error}") from error
    async with open_runtime(options, storage=options.storage) as runtime:
        worker = Worker(
            client,
            task_queue=options.task_queue,
            plugins=[CodeModePlugin(runtime, deps=deps, task_queues=routes)],
            graceful_shutdown_timeout=timedelta(seconds=_STOP_SECONDS),
        )
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with worker:
                terminal.note(f"Serving {options.task_queue!r}. Ctrl-C stops it.", "dim")
                await anext(signals)
    return 0
