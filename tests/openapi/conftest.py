import pytest
from rest_apis import Server


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("codemode._core.util.caller._BACKOFF_SECONDS", 0)
