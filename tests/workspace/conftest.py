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
    """Run the test with a mount namespace, and as on a system that refuses one."""
    if request.param == "no mounts":
        monkeypatch.setattr(workspace_module, "allows_mounts", lambda user: False)
    elif not workspace_module.allows_mounts(os.geteuid()):
        pytest.skip("needs a mount namespace")
    return request.param == "mounts"
