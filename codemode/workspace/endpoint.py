"""Where a tool that needs a service finds it."""

import re
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import urlsplit

from codemode._core.util.redaction import MIN_GUESSED_LENGTH

_KEY = re.compile(r"[!-~]{1,8192}")
_URL = re.compile(r"[^\x00-\x20\x7f#]{1,2048}")


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An HTTP service, and the key that is sent to it as a bearer token.

    Args:
        url: The base to which a tool adds its own path, such as "https://example.com/v1".
        model: The model that requests name, in place of the tool's default.
    """

    url: str
    _: KW_ONLY
    key: str = field(repr=False)
    model: str | None = None

    def __post_init__(self) -> None:
        # No value is quoted, since any of them may be the key in the wrong place.
        if not (isinstance(self.key, str) and _KEY.fullmatch(self.key)):
            raise ValueError(
                "The key of an Endpoint is a string of printable ASCII that is not empty, with no "
                "spaces or line ends. Leave out `Bearer`, and strip a key that comes from a file."
            )
        if not _is_base_url(self.url):
            raise ValueError(
                "The url of an Endpoint is like https://example.com/v1: http or https and a host, "
                "with no user, password, fragment or spaces."
            )
        if len(self.key) >= MIN_GUESSED_LENGTH and self.key in urlsplit(self.url).query:
            raise ValueError("The url of an Endpoint is shown in logs. Leave the key out of it.")
        if not (self.model is None or (isinstance(self.model, str) and self.model.strip())):
            raise ValueError("The model of an Endpoint is a name that is not blank, or None.")


def _is_base_url(url: object) -> bool:
    if not (isinstance(url, str) and _URL.fullmatch(url)):
        return False
    try:
        parts = urlsplit(url)
        has_host = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_host and "@" not in parts.netloc
