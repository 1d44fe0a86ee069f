"""The plans and undo of examples/service.py."""

import runpy
from pathlib import Path

from fastapi.testclient import TestClient
from loopback_models import Call, LoopbackModel

OPERATOR, EDITOR = ({"Authorization": f"Bearer demo-{who}"} for who in ("operator", "editor"))


def test_an_operator_approves_a_plan_and_takes_it_back(monkeypatch, sqlite_url):
    service = runpy.run_path(str(Path(__file__).parents[1] / "examples/service.py"))
    code = "for (const text of 'abc') { await tools.list_notes({}); await tools.publish({text}) }"
    with LoopbackModel() as model:
        for name, value in (model.environment | {"MODEL": "m", "STORAGE": sqlite_url}).items():
            monkeypatch.setenv(name, value)
        model.steps += [[Call("exec", code)], ["Asked."], ["Done."]]
        with TestClient(service["app"], headers=OPERATOR) as client:
            client.post("/chats/1", json={"text": "Hi"}, headers=EDITOR)
            (asked,) = client.get("/inbox").json()["items"]
            cell = {key: asked[key] for key in ("session_id", "cell_id")}
            for path in "/plans", "/undos":
                assert client.post(path, json=cell, headers=EDITOR).status_code == 401
            for path in "/plans", "/undos", "/decisions":
                assert client.post(path, json=cell | {"session_id": "x/1"}).status_code == 404
            assert client.post("/undos", json=cell).status_code == 409

            ids = [each["id"] for each in client.post("/plans", json=cell).json()["approvals"]]
            assert "Done." in client.post("/decisions", json=cell | {"approve": ids}).text
            assert service["PUBLISHED"] == ["a", "b", "c"]
            assert client.post("/undos", json=cell).json()["value"]["standing"] == []
            assert service["PUBLISHED"] == []
