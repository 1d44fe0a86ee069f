"""Turns one entry of a config into a server."""

import glob
import io
import json
import math
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from codemode._util.extras import needs_extra
from codemode._util.files import UnreadableFile, read_text
from codemode.mcp.config.document import Document, Variables
from codemode.mcp.config.errors import Malformed, Omitted, Unusable
from codemode.mcp.config.loops import TRAIL_VARIABLE, starts_gateway, trail_through
from codemode.mcp.secrets import find_secrets
from codemode.mcp.servers import HttpServer, Server, StdioServer

_HTTP_TYPES = ("http", "streamablehttp")
_OLD_TYPES = ("sse", "ws", "websocket")


class Entry:
    def __init__(self, name: str, document: Document, config: Path) -> None:
        self._name, self._document, self._config = name, document, config
        self._fields = _Fields(document.entries[name])
        self._variables = Variables(document)

    def server(self) -> Server:
        fields = self._fields
        is_off = fields.flag("disabled") or fields.flag("enabled") is False
        if is_off or self._name in self._document.disabled:
            raise Omitted("it is disabled")

        command, url = fields.text("command"), fields.text("url", "serverUrl", "httpUrl")
        kind = re.sub("[-_]", "", fields.text("type", "transportType") or "").lower()
        if kind in _OLD_TYPES:
            raise Unusable(
                f'the "{kind}" transport is not supported. Most such servers also speak streamable '
                'HTTP: set "type" to "http", and "url" to that address, which often ends in /mcp'
            )
        if kind not in ("", "stdio", *_HTTP_TYPES):
            raise Unusable('its "type" is not supported. Use "stdio" or "http"')
        if command and url and not kind:
            raise Malformed('it has both a "command" and a "url". Keep one')
        if command and kind not in _HTTP_TYPES:
            return self._stdio(command)
        if url and kind != "stdio":
            return self._http(url)
        wanted = {"": 'a "command" or a "url"', "stdio": 'a "command"'}.get(kind, 'a "url"')
        raise Malformed(f"it needs {wanted}")

    def _stdio(self, command: str) -> StdioServer:
        fields, expand = self._fields, self._variables.expand
        options, env = self._options(), fields.table("env")
        command = os.path.expanduser(expand(command).strip())  # noqa: PTH111 (Path's drops a "./")
        args = [expand(arg, passed_on=env) for arg in fields.texts("args") or ()]
        cwd = self._path("cwd") or (
            self._document.workspace if self._document.is_of_project else None
        )
        if starts_gateway([command, *args], cwd or Path.cwd(), self._config):
            raise Omitted("it would start this gateway itself")

        forwarded = [name for name in fields.texts("env_vars") or () if name in os.environ]
        env = {
            **{name: self._variables.require(name) for name in forwarded},
            **self._env_file(),
            **{name: expand(value) for name, value in env.items()},
        }
        if any("\0" in text for text in (command, *args, *env.values())):
            raise Malformed('"command", "args" and "env" cannot hold a NUL character')
        return StdioServer(
            command=command,
            args=args,
            env={**env, TRAIL_VARIABLE: trail_through(self._config)},
            cwd=cwd,
            secrets=find_secrets(named=env, words=args, variables=self._variables.taken),
            **options,
        )

    def _http(self, url: str) -> HttpServer:
        fields, variables = self._fields, self._variables
        options, url = self._options(), variables.expand(url).strip()
        if not _is_http(url):
            raise Malformed('"url" must be an address that starts with http:// or https://')
        written = fields.table("headers", "http_headers")
        headers = {name: variables.expand(value).strip() for name, value in written.items()}
        for name, variable in fields.table("env_http_headers").items():
            if value := variables.get(variable):
                headers[name] = value.strip()
        if bearer := fields.text("bearer_token_env_var"):
            if not re.fullmatch(r"[A-Z_][A-Z\d_]*", bearer) and bearer not in os.environ:
                # Not quoted: people paste the token itself here.
                raise Unusable('"bearer_token_env_var" must be the name of a variable that is set')
            headers["Authorization"] = f"Bearer {variables.require(bearer)}".strip()
        for name, value in headers.items():
            if not re.fullmatch(r"[\t -~]*", name + value):
                raise Malformed(f"the header {name!r} must be one line of ASCII")
        secrets = find_secrets(named=headers, words=[url], variables=variables.taken)
        return HttpServer(url=url, headers=headers, secrets=secrets, **options)

    def _options(self) -> dict[str, Any]:
        fields = self._fields
        options = {
            "startup_seconds": fields.seconds(startup_timeout_sec=1, startup_timeout_ms=1000),
            "call_seconds": fields.seconds(tool_timeout_sec=1) or self._timeout(),
            "include": _patterns(fields.texts("enabled_tools", "includeTools")),
            "exclude": _patterns(fields.texts("disabled_tools", "disabledTools", "excludeTools")),
        }
        return {name: value for name, value in options.items() if value is not None}

    def _timeout(self) -> float | None:
        """Claude Code counts milliseconds and Cline seconds. Nobody means under a second."""
        seconds = self._fields.seconds(timeout=1000)
        return seconds * 1000 if seconds and seconds < 1 else seconds

    def _path(self, key: str) -> Path | None:
        if (text := self._fields.text(key)) is None:
            return None
        return self._document.workspace / os.path.expanduser(self._variables.expand(text))  # noqa: PTH111

    def _env_file(self) -> dict[str, str]:
        if (path := self._path("envFile")) is None:
            return {}
        with needs_extra("mcp"):
            from dotenv import dotenv_values
        try:
            values = dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False)
        except UnreadableFile as error:
            raise Unusable(f'"envFile": {str(error).removesuffix(".")}') from error
        return {name: value for name, value in values.items() if value is not None}


def _patterns(names: list[str] | None) -> list[str] | None:
    return None if names is None else [glob.escape(name) for name in names]


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class _Fields:
    """Reads each field of an entry under any of the names that clients give it."""

    def __init__(self, entry: object) -> None:
        if not isinstance(entry, dict):
            raise Malformed('it must be an object with a "command" or a "url"')
        self._entry = {key: value for key, value in entry.items() if value is not None}

    def text(self, *keys: str) -> str | None:
        key, value = self._find(keys)
        if value is not None and not isinstance(value, str):
            raise Malformed(f'"{key}" must be a string')
        return value or None

    def flag(self, key: str) -> bool | None:
        value = self._entry.get(key)
        if value is not None and not isinstance(value, bool):
            raise Malformed(f'"{key}" must be true or false, without quotes')
        return value

    def seconds(self, **units_per_second: int) -> float | None:
        key, value = self._find(tuple(units_per_second))
        if value is None:
            return None
        if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value):
            value = float(value)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise Malformed(f'"{key}" must be a positive number')
        return float(min(value, 10**12) / units_per_second[key])

    def texts(self, *keys: str) -> list[str] | None:
        key, value = self._find(keys)
        if value is None:
            return None
        if not isinstance(value, list):
            raise Malformed(f'"{key}" must be a list of strings, as in ["a", "b"]')
        return [_as_text(item, f'item {at} of "{key}"') for at, item in enumerate(value, start=1)]

    def table(self, *keys: str) -> dict[str, str]:
        key, value = self._find(keys)
        if value is None:
            return {}
        if not isinstance(value, dict):
            raise Malformed(f'"{key}" must map names to strings')
        if any(not name or set(name) & set("=: \0\n") for name in value):
            raise Malformed(f'a name in "{key}" is empty, or holds "=", ":" or a space')
        return {
            name: _as_text(item, f'{name!r} in "{key}"')
            for name, item in value.items()
            if item is not None
        }

    def _find(self, keys: tuple[str, ...]) -> tuple[str, Any]:
        key = next((key for key in keys if key in self._entry), keys[0])
        return key, self._entry.get(key)


def _as_text(value: object, place: str) -> str:
    if isinstance(value, int | float):  # People leave the quotes off a port, and off `true`.
        return json.dumps(value)
    if not isinstance(value, str):
        raise Malformed(f"{place} must be a string")
    return value
