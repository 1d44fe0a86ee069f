"""The flags for how tools are found and what is known of their results."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from codemode import Runtime, Tool
from codemode._core.interface import Host
from codemode._core.schema.typescript.declare import declares_result
from codemode.cli.terminal import Terminal, UsageError


def add_finding_arguments(parser: argparse.ArgumentParser, *, with_storage: bool = False) -> None:
    parser.add_argument(
        "--search",
        choices=["bm25", "semantic"],
        help="rank tools by their words (the default), or by meaning too, with a local model",
    )
    parser.add_argument(
        "--search-model",
        metavar="MODEL",
        help="for semantic search, which it implies: a name on Hugging Face, or a folder",
    )
    parser.add_argument(
        "--learn-types",
        action="store_true",
        help="infer result types from real results, for tools that declare none",
    )
    if with_storage:
        parser.add_argument(
            "--storage", metavar="URL", help="where learned types are kept: sqlite:///types.db"
        )


def finding_options(
    options: argparse.Namespace, *, waits: bool = False, is_one_user: bool = True
) -> dict[str, Any]:
    """Give the options for `Runtime`. With `waits`, a search waits until its vectors are ready."""
    found: dict[str, Any] = {"storage": options.storage}
    if options.learn_types:
        found["learn_types"] = "shared" if is_one_user else True
    if options.search_model and options.search == "bm25":
        raise UsageError("--search-model is for --search semantic. Leave one of them out.")
    if options.search_model or options.search == "semantic":
        from codemode.search.semantic import DEFAULT_MODEL, Semantic  # Optional, and slow to load.

        patience: dict[str, Any] = {"wait_seconds": None} if waits else {}
        model = options.search_model or DEFAULT_MODEL
        found["search"] = Semantic(model, on_progress=_show_progress, **patience)
    return found


def reading_options(options: argparse.Namespace) -> dict[str, Any]:
    """Give the options of a command that calls no tool, and so has only the types in storage."""
    if options.learn_types and not options.storage:
        raise UsageError("--learn-types needs the --storage that the types were learned in.")
    found = finding_options(options, waits=True)
    return found | {"learn_types": "shared"} if options.storage else found


def with_unknown_results(runtime: Runtime, tools: Iterable[Tool]) -> list[str]:
    """Name the tools whose result is neither declared nor learned."""
    observed = Host(runtime).shared_types
    undeclared = (tool for tool in tools if not declares_result(tool))
    return [tool.name for tool in undeclared if not observed or observed.shown(tool) is tool]


def _show_progress(done: int, total: int) -> None:
    line = f"Preparing search by meaning: {done:,} of {total:,} tools"
    Terminal(sys.stdout, sys.stderr).status(line if done < total else "")
