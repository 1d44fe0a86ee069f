"""Fixtures that give a new, empty database of each kind."""

import os
import secrets

import pytest


@pytest.fixture
def postgres_url():
    if not (server := os.environ.get("CODEMODE_POSTGRES")):
        pytest.skip("needs CODEMODE_POSTGRES, the URL of a PostgreSQL database to test in")
    import psycopg

    schema = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {schema}")
        yield f"{server}{'&' if '?' in server else '?'}options=-csearch_path%3D{schema}"
        admin.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/codemode.db"


@pytest.fixture(params=["sqlite_url", "postgres_url"])
def database_url(request):
    return request.getfixturevalue(request.param)
