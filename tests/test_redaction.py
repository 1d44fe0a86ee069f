import html
import json
from urllib.parse import quote, quote_plus

import pytest

from codemode._core.util.redaction import Redactor, is_secret_name, secrets_in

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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "opensesame") for name in ("GH_TOKEN", "PGPASSWORD", "--apiKey", "MYSQL_PWD")),
        ("Authorization", "Bearer opensesame"),
        ("DB", "postgres://me:open%73esame@localhost/db"),
        ("DB", "Server=a;Password=opensesame;"),
        ("HEADERS", '{"Authorization": "Bearer opensesame"}'),
        ("TOKEN_URL", "http://localhost/?a=b&api_key=opensesame"),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_place(name, value):
    assert "opensesame" in secrets_in(name, value)


@pytest.mark.parametrize("name", ["STRIPE_KEY", "X-Auth", "SLACK_WEBHOOK_URL", "SESSION_ID"])
def test_under_a_vague_name_only_a_plain_word_is_no_secret(name):
    assert is_secret_name(name)
    assert secrets_in(name, "made-up-0123") == {"made-up-0123"}
    assert not secrets_in(name, "PLATFORM")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AUTH_MODE", "oauth-proxy"),
        ("AUTHOR", "Ada Lovelace"),
        ("JIRA_PROJECT_KEY", "PLAT-2024"),
        ("Idempotency-Key", "order-12345"),
        ("GIT_CONFIG_KEY_0", "user.name"),
        ("MAX_TOKENS", "4096"),
        ("USE_TOKEN", "disabled"),
        ("PWD", "/no/such/folder"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("DB", "postgres://me@localhost/db?sslmode=require"),
        ("PROMPT", "a basic question"),
    ],
)
def test_a_setting_is_no_secret(name, value):
    assert not secrets_in(name, value)
