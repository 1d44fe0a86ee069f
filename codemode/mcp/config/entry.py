"""Turns one entry of a config into a server."""

import io
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from codemode._core.util.extras import needs_extra
from codemode._core.util.files import UnreadableFile, read_text
from codemode.mcp.config.document import Document, as_list, as_table
from codemode.mcp.config.errors import Malformed, Omitted, Unusable
from codemode.mcp.config.fields import Fields
from codemode.mcp.config.loops import TRAIL_VARIABLE, starts_gateway, trail_through
from codemode.mcp.config.safety import Safety
from codemode.mcp.config.variables import Variables
from codemode.mcp.secrets import find_secrets
from codemode.mcp.servers import (
    HttpServer,
    OAuth,
    Server,
    SseServer,
    StdioServer,
    has_own_credentials,
    is_http,
)

_STDIO_TYPES = ("stdio", "local")
_HTTP_TYPES = ("http", "streamablehttp", "remote", "sse")
_SHELL_OPERATOR = re.compile(r"&&?|\|\|?|;|\d?[<>].*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Entry:
    def __init__(self, name: str, document: Document, config: Path) -> None:
        self._name, self._document, self._config = name, document, config
        self._fields = Fields(document.entries[name])
        views = replace(document, settings=document.own_settings), document
        self._safeties = [Safety(name, view) for view in views]
        self._warnings: list[str] = []
        # The last two are the marks of Copilot and Gemini CLI, in a file of any name.
        self._has_bare_variables = (
            document.syntax == "shell"
            or self._fields.raw("type") == "local"
            or "httpUrl" in self._fields.unread
        )
        self._variables = Variables(document, has_bare=self._has_bare_variables)

    def server(self) -> Server:
        for safety in self._safeties:
            safety.check_enabled()
        server = self._unlimited()
        for safety in self._safeties:
            server = safety.limited(server)
        return server

    def _unlimited(self) -> Server:
        fields = self._fields
        command, url = fields.raw("command"), fields.text("httpUrl", "url", "serverUrl")
        kind = re.sub(r"[-_\s]", "", fields.text("type", "transportType") or "").lower()
        if kind not in ("", *_STDIO_TYPES, *_HTTP_TYPES):
            raise Unusable('its "type" is not supported. Use "stdio", "http" or "sse"')
        if command and url and not kind:
            raise Malformed('it has both a "command" and a "url". Keep one')
        if command and kind not in _HTTP_TYPES:
            return self._stdio()
        if url and kind not in _STDIO_TYPES:
            return self._http(url, SseServer if kind == "sse" else HttpServer)
        if "settings" in fields.unread or fields.raw("source") == "extension":
            raise Unusable('only Zed can start its extensions. Give it a "command" or a "url"')
        wanted = 'a "url"' if kind in _HTTP_TYPES else 'a "command"'
        raise Malformed(f"it needs {wanted}" + ("" if kind else ' or a "url"'))

    def warnings(self) -> list[str]:
        """List the settings that are not honoured. Call `server` first, which reads them."""
        return [*self._warnings, *dict.fromkeys(w for s in self._safeties for w in s.warnings)]

    def _stdio(self) -> StdioServer:
        fields, expand = self._fields, self._variables.expand
        options, env = self._options(), fields.table("env", "environment")
        cwd = self._path("cwd") or (
            self._document.workspace if self._document.is_of_project else None
        )
        words = self._command_line(cwd or Path.cwd())
        while len(words) > 1 and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            env[assignment[1]], words = assignment[2], words[1:]
        command = os.path.expanduser(expand(words[0]).strip())  # noqa: PTH111 (Path's drops a "./")
        args = [expand(arg, passed_on=env) for arg in (*words[1:], *(fields.texts("args") or ()))]
        if starts_gateway([command, *args], cwd or Path.cwd(), self._config):
            raise Omitted("it would start this gateway itself")

        self._check_for_bare_variables(env)
        env = {
            **self._forwarded(),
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

    def _command_line(self, cwd: Path) -> list[str]:
        """Split before variables are expanded, so that a value stays one word."""
        if isinstance(self._fields.raw("command"), list):
            return self._fields.texts("command") or []
        line = self._fields.text("command") or ""
        if len(line.split()) < 2 and not line.startswith(("'", '"')):
            return [line]
        whole = os.path.expanduser(self._variables.expand(line).strip())  # noqa: PTH111
        if os.path.exists(cwd / whole) or shutil.which(whole):  # noqa: PTH110 (Path's may raise)
            return [line]
        try:
            words = shlex.split(line.replace("\xa0", " "))  # As copied from a web page.
        except ValueError:
            raise Malformed('"command" has a quote that is not closed') from None
        if any(map(_SHELL_OPERATOR.fullmatch, re.sub(r"""'[^']*'|"[^"]*\"""", "x", line).split())):
            raise Unusable('"command" needs a shell. Write "command": "sh", "args": ["-c", "..."]')
        return [os.path.expanduser(word) for word in words]  # noqa: PTH111

    def _forwarded(self) -> dict[str, str]:
        """Read Codex's `env_vars`: names, or tables that also say whose variable is meant."""
        items = self._fields.raw("env_vars") or []
        tables = [item if isinstance(item, dict) else {"name": item} for item in as_list(items)]
        if not isinstance(items, list) or not all(type(t.get("name")) is str for t in tables):
            raise Malformed('"env_vars" must be a list of names, or of tables with a "name"')
        if any(table.get("source", "local") != "local" for table in tables):
            self._warnings.append('Those of "env_vars" whose source is not "local" are not set.')
        names = [table["name"] for table in tables if table.get("source", "local") == "local"]
        return {name: self._variables.require(name) for name in names if name in os.environ}

    def _check_for_bare_variables(self, values: dict[str, str]) -> None:
        if self._document.syntax == "braces" and not self._has_bare_variables:
            self._warnings += [
                f"{name!r} is passed on as it is written. For a variable, write ${{NAME}}."
                for name, value in values.items()
                if (found := re.fullmatch(r"(?:Bearer )?\$(\w+)", value)) and found[1] in os.environ
            ]

    def _http(self, url: str, kind: type[HttpServer]) -> HttpServer:
        fields, variables = self._fields, self._variables
        options, url = self._options(), variables.expand(url).strip()
        if not is_http(url):
            raise Malformed('"url" must be an address that starts with http:// or https://')
        written = fields.table("headers", "http_headers")
        self._check_for_bare_variables(written)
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
        if fields.raw("headersHelper", "http_headers_helper"):
            self._warnings.append('Its helper for headers is not run. Put them in "headers".')
        secrets = find_secrets(named=headers, words=[url], variables=variables.taken)
        server = kind(url=url, headers=headers, secrets=secrets, **options)
        return server if has_own_credentials(server) else replace(server, auth=self._oauth())

    def _oauth(self) -> OAuth | None:
        given = self._fields.raw("oauth", "auth")  # The second is Cursor's.
        fields = Fields(as_table(given))
        if given is False or fields.flag("enabled") is False:
            return None

        def text(*keys: str) -> str | None:
            return self._variables.expand(fields.text(*keys) or "").strip() or None

        scopes = fields.raw("scopes", "scope") or self._fields.raw("scopes")
        if isinstance(scopes, list):
            scopes = " ".join(Fields({"scopes": scopes}).texts("scopes") or ())
        port = str(fields.raw("callbackPort", "callback_port") or "").removesuffix(".0")
        if port and not (re.fullmatch(r"[0-9]{1,5}", port) and int(port) < 1 << 16):
            raise Malformed('"callbackPort" must be the number of a port')
        if (resource := fields.raw("resource")) is None:
            resource = self._fields.raw("oauth_resource")
        try:
            auth = OAuth(
                scopes=self._variables.expand(str(scopes)).split() if scopes else None,
                client_id=text("clientId", "client_id", "CLIENT_ID"),
                client_secret=text("clientSecret", "client_secret", "CLIENT_SECRET"),
                redirect_uri=text("redirectUri", "redirect_uri", "callback_url")
                or (f"http://localhost:{port}/callback" if port else None),
                resource=resource,
                assume_pkce=bool(fields.flag("assumePkce") or fields.flag("assume_pkce")),
                _entry=(self._name, str(self._config.absolute())),
            )
        except (TypeError, ValueError) as error:
            raise Malformed(f'in "oauth": {str(error).removesuffix(".")}') from None
        self._warnings += [f'"{key}" in "oauth" is not honoured.' for key in fields.unread]
        return auth

    def _options(self) -> dict[str, Any]:
        fields = self._fields
        options = {
            "startup_seconds": fields.seconds(startup_timeout_sec=1, startup_timeout_ms=1000),
            "call_seconds": fields.seconds(tool_timeout_sec=1) or self._timeout(),
        }
        return {name: value for name, value in options.items() if value is not None}

    def _timeout(self) -> float | None:
        """Read `timeout`. Most clients count milliseconds, and Cline seconds, up to an hour."""
        if parts := as_table(self._fields.raw("timeout")):  # opencode's second format.
            return Fields(parts).seconds(execution=1000)
        seconds = self._fields.seconds(timeout=1000)
        if seconds is None:
            return None
        # Nobody means under a second, and only Cline and its forks write these fields.
        has_its_marks = self._fields.unread.keys() & {"autoApprove", "alwaysAllow"}
        is_cline = self._document.client == "cline" or (has_its_marks and seconds <= 3.6)
        return self._fields.seconds(timeout=1) if is_cline or seconds < 1 else seconds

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
