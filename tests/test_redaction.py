import html
import json
from urllib.parse import quote, quote_plus

import pytest

from codemode._util.redaction import Redactor

SECRET = "k3y/a+b&c \"é'😀\nend"


@pytest.mark.parametrize(
    "spell",
    [
        str,
        quote,
        quote_plus,
        html.escape,
        lambda text: quote(text, safe="").replace("%2F", "%2f"),
        lambda text: repr(text)[1:-1],
        lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
        lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("+", "\\u002B"),
        lambda text: text.replace("\n", "\r\n").encode().decode("latin-1"),
    ],
)
def test_a_secret_is_masked_however_it_is_escaped(spell):
    data = {spell(SECRET): [f"<{spell(SECRET)}>", 1, "k3y/a"]}
    assert Redactor([SECRET]).data(data) == {"[redacted]": ["<[redacted]>", 1, "k3y/a"]}


def test_secrets_that_overlap_leave_no_part_showing():
    assert Redactor(["abcdef", "defghi", "acte"]).text("-abcdefghi-") == "-[redacted]-"


@pytest.mark.parametrize(
    ("secret", "given", "shown"),
    [
        ("password", {"password": 1, "columns": ["password", "password_hash"]}, None),
        ("postgres", {"owner": "postgres", "url": "postgres://postgres@db/postgres"}, None),
        ("1234", {"id": "1234", "note": "order 1234"}, None),
        ("password", {"DB_PASSWORD": "password"}, {"DB_PASSWORD": "[redacted]"}),
        (
            "password",
            "PASSWORD=password x://me:password@db",
            "PASSWORD=[redacted] x://me:[redacted]@db",
        ),
        ("orchid", {"orchid": "orchids", "text": '{"orchid": 1}'}, None),
        (
            "orchid",
            "It is orchid.\\norchid%3Dorchid",
            "It is [redacted].\\n[redacted]%3D[redacted]",
        ),
        ("a1B2", "base64a1B2data a1B2", "base64a1B2data [redacted]"),
    ],
)
def test_a_secret_that_is_a_word_leaves_names_and_data_whole(secret, given, shown):
    assert Redactor([secret], spare_words=True).data(given) == (shown or given)
