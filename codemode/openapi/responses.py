"""Turns a response into what a cell gets, or into an error that keeps the API's reason."""

import re
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio
import httpx2

from codemode._core.tools.values import Encoded, Unserialisable, encode_result
from codemode._core.util.caller import LARGE_BYTES, MAX_ERROR_BYTES, Caller, answered, error_text
from codemode._core.util.parsing import TooManyValues, exact_number, parse_json
from codemode._core.util.steps import in_steps
from codemode.openapi.exchange import leads_to_refusal
from codemode.openapi.media import Kind, encoding_of, essence_of, kind_of
from codemode.openapi.operations import SAFE_METHODS

MAX_LARGE_BODIES = 4

_PAGES = ("text/html", "application/xhtml+xml")
_PAGE_TAG = re.compile(rb"<(!doctype html|html|head|body|h1|form|script|meta)\b")
_PASSWORD_FIELD = re.compile(rb"""(?i)<input\b[^<>]*\btype=["']?password""")
_MARKUP = re.compile(r"(?is)<(script|style)\b.*?(?:</\1>|\Z)|<[^<>]*>")
_HEADERS_WITH_REASONS = ("retry-after", "location", "www-authenticate")


class Turns:
    """Lets one session hold a few large bodies at once, and parse one. The rest wait unread."""

    def __init__(self) -> None:
        self._bodies = anyio.CapacityLimiter(MAX_LARGE_BODIES)
        self.parsing = anyio.Lock()

    async def take(self, call: AsyncExitStack) -> None:
        """Wait for a turn, which lasts until `call` ends."""
        if call not in self._bodies.statistics().borrowers:  # It may be a second attempt.
            await self._bodies.acquire_on_behalf_of(call)
            call.callback(self._bodies.release_on_behalf_of, call)


class Reply:
    """The last response of a call.

    Args:
        expected: The media types that were asked for, each with the kind of its declared result.
    """

    def __init__(
        self,
        caller: Caller,
        response: httpx2.Response,
        data: bytes,
        expected: Mapping[str, Kind | None],
    ) -> None:
        self._caller, self._response, self._data = caller, response, data
        self._type = response.headers.get("content-type") or _type_of_unlabelled(data)
        self._expected, kinds = expected, set(expected.values())
        self._kind = kinds.pop() if len(kinds) == 1 else None
        self._wants_json = self._kind == "json" or (
            self._kind is None and {*map(kind_of, expected)} == {"json"}
        )

    async def result(self, turns: Turns, *, with_headers: bool) -> Any:
        if len(self._data) <= LARGE_BYTES:
            return await self._result(with_headers)
        # As objects, JSON is ten times its size. So it is also copied for the cell in this turn.
        async with turns.parsing:
            result = await self._result(with_headers)
            with suppress(Unserialisable):  # The dispatcher reports it.
                return Encoded(*await encode_result(result))
            return result

    async def failure(self, fault: str = "", *, with_headers: bool = False) -> Exception:
        """Make the error. A `fault` says why a response is of no use in spite of its status."""
        redactor, headers = self._caller.redactor, self._response.headers
        data = self._data[: 2 * MAX_ERROR_BYTES]
        text = data.decode(encoding_of(data, self._type), "replace")
        body: Any = redactor.text(text, 0, MAX_ERROR_BYTES) or None
        with suppress(ValueError):
            body = redactor.data(await parse_json(text.encode(), parse_float=exact_number))
        said = body
        if isinstance(body, str) and essence_of(self._type) in _PAGES:
            said = " ".join(_MARKUP.sub(" ", body).split())
        elif kind_of(self._type) == "bytes" and "\ufffd" in text:
            said, body = "", self._bytes()
        shown = (f" ({name}: {headers[name]})" for name in _HEADERS_WITH_REASONS if name in headers)
        what = f"{answered(self._response)}{''.join(shown)}{fault}: {error_text(said or '')}"
        return self._caller.error(what.rstrip(": "), self._whole(body, with_headers))

    async def _result(self, with_headers: bool) -> Any:
        if not self._response.is_success:
            raise await self.failure(with_headers=with_headers)
        try:
            body = await self._body()
        except TooManyValues as excess:
            what = f"{answered(self._response)}, with {excess}. Ask it for less"
            raise self._caller.error(what) from None
        except UnicodeDecodeError as error:
            what = f", but its text is not valid {error.encoding}. `data.body` has its bytes"
            data = self._whole(self._bytes(), with_headers)
            raise self._caller.error(answered(self._response) + what, data) from None
        except ValueError as error:
            raise await self.failure(f", but {error}", with_headers=with_headers) from None
        return self._whole(body, with_headers) if with_headers else body

    def _whole(self, body: Any, with_headers: bool) -> dict[str, Any]:
        whole: dict[str, Any] = {"status": self._response.status_code}
        if with_headers:
            shown = {k: v for k, v in self._response.headers.items() if "cookie" not in k}
            whole["headers"] = self._caller.redactor.data(shown)
        return whole | {"body": body}

    async def _body(self) -> Any:
        """Read the body, or raise `ValueError`, which says what is wrong with it."""
        data, kind, sent = self._data, self._kind, kind_of(self._type)
        if self._response.status_code in (204, 205) or self._response.request.method == "HEAD":
            return None
        if self._is_stray_page():
            raise ValueError("with a web page, as after a lapsed sign-in or at a wrong base URL")
        if kind == "bytes":
            return self._download()
        if not data:
            return "" if kind == "text" else None
        # Servers mislabel JSON, but a file that happens to hold some is still a file.
        is_nested = re.match(rb"(\xef\xbb\xbf)?\s*[{[]", data)
        may_be_json = self._wants_json and not self._is_file() and (is_nested or kind == "json")
        if sent in ("bytes", "multipart") and not (may_be_json and is_nested and kind == "json"):
            return self._download()
        body = text = data.decode(encoding_of(data, self._type))
        if sent == "json" or may_be_json:
            try:
                body = await parse_json(text.encode(), parse_float=exact_number)
            except ValueError:
                if sent == "json" and kind != "text":
                    raise ValueError("its JSON is not valid") from None
                if sent == "bytes":
                    return self._download()
        if not self._caller.redactor.may_be_in(text):  # Far quicker than a walk of the values.
            return body
        return await in_steps(lambda: self._caller.redactor.data(body))

    def _download(self) -> bytes:
        """Give the body as a file. A text can take a mask, which would break a binary format."""
        if (masked := self._bytes()) != self._data and b"\0" in self._data:
            what = ", but its file holds one of the host's secrets, so it is withheld"
            raise self._caller.error(answered(self._response) + what, self._whole(None, False))
        return masked

    def _bytes(self) -> bytes:
        return self._caller.redactor.text(self._data.decode("latin-1")).encode("latin-1")

    def _is_file(self) -> bool:
        return "content-disposition" in self._response.headers

    def _is_stray_page(self) -> bool:
        """Say whether a web page has come in place of the API's answer."""
        response, start = self._response, self._data[:1000].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
        is_labelled = essence_of(self._type) in _PAGES and not start.startswith((b"{", b"["))
        if self._is_file() or not (is_labelled or start.startswith((b"<!doctype html", b"<html"))):
            return False
        first = [*response.history, response][0].request
        if leads_to_refusal(first.url, response.url):
            return True
        if not {*map(essence_of, self._expected)}.isdisjoint(_PAGES):
            return False
        if response.history and first.method not in SAFE_METHODS:
            return True  # Only the page could tell whether the write was made.
        if self._kind != "bytes" and _PASSWORD_FIELD.search(self._data):
            return True
        if self._wants_json:  # Servers also label `true`, a number and an empty body so.
            return not re.fullmatch(rb'|true|false|null|[-\d.]+|".*', start.rstrip(), re.DOTALL)
        is_open = any("*" in each or "octet-stream" in each for each in self._expected)
        return is_labelled and bool(_PAGE_TAG.search(start)) and not is_open


def _type_of_unlabelled(data: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if "\0" not in data.decode():
            return "text/plain"
    return "application/octet-stream"
