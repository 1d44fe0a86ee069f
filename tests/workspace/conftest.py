import os

import pytest

from codemode.workspace import workspace as workspace_module


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No command reads the real one's profile or settings."""
    monkeypatch.setenv("HOME", str(folder := tmp_path_factory.mktemp("home")))
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture(params=["mounts", "no mounts"])
def has_mounts(request, monkeypatch):
    """Run the test with namespaces, and as on a system that refuses them."""
    if request.param == "no mounts":
        monkeypatch.setattr(workspace_module, "allowed_namespaces", lambda user: frozenset())
    elif "processes" not in workspace_module.allowed_namespaces(os.geteuid()):
        pytest.skip("needs mount and PID namespaces")
    return request.param == "mounts"
