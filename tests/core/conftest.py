import pytest


@pytest.fixture(params=["memory", "sqlite_url", "postgres_url"])
def storage(request):
    return None if request.param == "memory" else request.getfixturevalue(request.param)
