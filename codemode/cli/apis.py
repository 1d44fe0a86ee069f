"""`--openapi`, and the flags that go with it."""

import argparse
import os
import re
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any

from codemode.cli.terminal import UsageError, as_usage_error

if TYPE_CHECKING:
    from codemode.openapi import OpenAPIProvider

_FLAGS = {
    "--openapi": ("[NAME=]SPEC", "an OpenAPI document's path or URL; may be repeated"),
    "--openapi-url": ("URL", "its base URL (default $CODEMODE_<NAME>_URL, or the document's)"),
    "--openapi-auth": (
        "[SCHEME=]VARIABLE",
        "the environment variable that holds its key (default CODEMODE_<NAME>_AUTH)",
    ),
    "--openapi-header": ("'NAME: VALUE'", "a header for it, in which ${VARIABLE} is filled in"),
    "--openapi-ask": (None, "its writes need approval"),
    "--openapi-writes": ("PATTERN", "its operations that are not read-only, as 'GET /logout'"),
}


class _InOrder(argparse.Action):
    """Each setting belongs to the `--openapi` before it."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        options.openapi = [*options.openapi, (self.option_strings[0], value)]


def add_openapi_arguments(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, action=_InOrder, dest="openapi", default=[])
    for flag, (metavar, meaning) in _FLAGS.items():
        add(flag, nargs=None if metavar else 0, metavar=metavar, help=meaning)


def load_apis(options: argparse.Namespace) -> list["OpenAPIProvider"]:
    apis: list[defaultdict[str, list[str]]] = []
    for flag, value in options.openapi:
        if not apis or (flag == "--openapi" and flag in apis[-1]):
            apis.append(defaultdict(list))
        apis[-1][flag].append(value)
    providers = list(map(_provider, apis))
    if len({provider.name for provider in providers}) < len(providers):
        raise UsageError("Give each API a name of its own, as in --openapi shop=shop.yaml.")
    return providers


def _provider(given: defaultdict[str, list[str]]) -> "OpenAPIProvider":
    from codemode.openapi import OpenAPIProvider  # Optional, and slow to load.

    if not given["--openapi"]:
        raise UsageError(f"{next(iter(given))} needs --openapi SPEC.")
    name, spec = _named(given["--openapi"][0])
    prefix = re.sub(r"\W", "_", f"CODEMODE_{name}_".upper()) if name else "CODEMODE_OPENAPI_"
    keys = {scheme: _variable(each) for scheme, each in map(_named, given["--openapi-auth"])}
    if None in keys and len(keys) > 1:
        raise UsageError("With more than one --openapi-auth, write each as SCHEME=VARIABLE.")
    auth: Any = keys.get(None) or keys or os.environ.get(f"{prefix}AUTH")
    asks = bool(given["--openapi-ask"])
    with as_usage_error("--openapi: "):
        return OpenAPIProvider(
            spec,
            name=name,
            base_url=[os.environ.get(f"{prefix}URL") or None, *given["--openapi-url"]][-1],
            auth=auth,
            headers=dict(map(_header, given["--openapi-header"])),
            approve_writes=asks,
            overrides={pattern: {"read_only": False} for pattern in given["--openapi-writes"]},
        )


def _named(text: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([\w -]+)=(.+)", text)
    return (match[1], match[2]) if match else (None, text)


def _variable(name: str) -> str:
    if value := os.environ.get(name):
        return value
    # Anything else may be the key itself, so it is not shown.
    shown = name if re.fullmatch("[A-Z_]+", name) else "The one given"
    raise UsageError(f"Credentials are read from environment variables. {shown} is not set.")


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise UsageError("--openapi-header takes a name, a colon and a value.")
    return name.strip(), re.sub(r"\$\{(\w+)\}", lambda match: _variable(match[1]), value)
