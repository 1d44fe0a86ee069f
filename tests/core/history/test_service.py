"""examples/service.py under uvicorn, with the official client and the loopback model."""

import json
import runpy
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import uvicorn
from loopback_models import Call, LoopbackModel

SERVICE = Path(__file__).parents[3] / "examples/service.py"


@pytest.fixture
def model(monkeypatch, sqlite_url):
    with LoopbackModel() as model:
        settings = {"MODEL": "scripted", "STORAGE": sqlite_url}
        for name, value in (model.environment | settings).items():
            monkeypatch.setenv(name, value)
        yield model
    assert model.refusals == []


class Replica:
    def __init__(self, stack):
        self.names = runpy.run_path(str(SERVICE))
        server = uvicorn.Server(uvicorn.Config(self.names["app"], log_config=None, ws="none"))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        self.client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=30))

    def send(self, who, method, path, **options):
        headers = {"Authorization": f"Bearer demo-{who}"}
        return self.client.send(
            self.client.build_request(method, path, headers=headers, **options), stream=True
        )

    def lines(self, who, method, path, **options):
        return list(map(json.loads, self.send(who, method, path, **options).read().splitlines()))

    def say(self, who, chat=1):
        return self.lines(who, "POST", f"/chats/{chat}", json={"text": "Hi"})

    def items(self, path):
        return self.lines("operator", "GET", path)[0]["items"]


@pytest.fixture
def start(model):
    with ExitStack() as stack:
        yield lambda: Replica(stack)


def test_calls_are_streamed_before_the_answer_exists(model, start):
    seen, one, other = threading.Event(), start(), start()
    model.steps += [
        [Call("exec", "await tools.add_note({text: 'milk'})")],
        lambda request: ["Noted." if seen.wait(20) else "Nothing was streamed."],
    ]
    lines = map(
        json.loads, one.send("editor", "POST", "/chats/1", json={"text": "Hi"}).iter_lines()
    )
    kinds = [next(lines)["event"] for _ in range(4)]
    assert kinds == ["cell_started", "call_started", "call_ended", "cell_ended"]
    assert "under way" in other.say("editor", chat=2)[0]["detail"]
    assert "not known" in one.say("stranger")[0]["detail"]
    seen.set()
    assert list(lines) == [{"event": "answer", "text": "Noted."}]


def test_tenants_are_kept_apart_and_calls_are_remembered_after_a_failure(model, start):
    service = start()
    look = Call("exec", "[await tools.list_notes({}), load('k') ?? 'unset'].join()")
    model.steps += [[Call("exec", "store('k', 'set'); await tools.add_note({text: 'milk'})")], 403]
    assert service.say("editor")[-1]["event"] == "error"

    forbidden = [Call("exec", "await tools.add_note({text: 'x'})"), Call("add_note", {"text": "x"})]
    model.steps += [[*forbidden, look], ["Read."], [look], ["Read again."]]
    assert service.say("reader")[-1] == {"event": "answer", "text": "Read."}
    assert service.say("editor")[-1] == {"event": "answer", "text": "Read again."}
    reader, editor = model.requests[3], model.requests[5]
    assert reader["input"][-1]["output"].endswith("\nWelcome!,unset")
    assert editor["input"][-1]["output"].endswith("\nmilk,set")
    assert "add_note" not in json.dumps(reader["tools"]) and "milk" not in json.dumps(reader)
    assert "add_note" in json.dumps(editor["tools"]) and "milk" in editor["input"][1]["input"]
    for path in "/inbox", "/interrupted", "/history", "/history/editor/1":
        assert "not known" in service.lines("reader", "GET", path)[0]["detail"]

    assert [each["session_id"] for each in service.items("/history?status=failed")] == ["reader/1"]
    service.lines("reader", "DELETE", "/chats/1")
    assert {each["session_id"] for each in service.items("/history")} == {"editor/1"}


def test_an_operator_edits_a_call_on_another_replica_and_it_is_charged_once(model, start):
    one, other = start(), start()
    other.names["TENANTS"]["editor"].calls_a_day = 2
    model.steps += [[Call("exec", "await tools.publish({text: 'Helo'})")], ["Asked."], ["Done."]]
    assert "call_paused" in [line["event"] for line in one.say("editor")]
    (asked,) = other.items("/inbox")

    def decide(text):
        decision = {key: asked[key] for key in ("session_id", "cell_id")}
        decision["edit"] = {asked["id"]: {"text": text}}
        return other.lines("operator", "POST", "/decisions", json=decision)[-1]["text"]

    assert "invalid arguments" in decide(None)
    assert [decide("Hello"), decide("Hello")] == ["Done.", "That is not waiting for a decision."]
    assert (other.names["PUBLISHED"], one.items("/inbox")) == (["Hello"], [])
    assert "a person changed" in json.dumps(model.requests[-1]["input"][-1])
    assert "<b>Edited</b> by operator" in str(
        one.send("operator", "GET", "/history/editor/1").read()
    )
    assert "earlier page" in one.lines("operator", "GET", "/inbox?after=x")[0]["detail"]


def test_a_quota_ends_a_cell_that_catches_errors_and_holds_on_every_replica(model, start):
    one, other = start(), start()
    model.steps.append([Call("exec", "for (;;) await tools.list_notes({}).catch(text)")])
    *_, cell, end = lines = one.say("reader")
    assert [line.get("status") for line in lines].count("ok") == 20
    assert (cell["status"], cell["usage"]["calls"]) == ("failed", 21)
    assert other.say("reader", chat=2) == [end] and "quota of calls" in end["text"]

    one.names["TENANTS"]["editor"].cpu_seconds_a_day = 1e-6
    model.steps.append([Call("exec", "1")])
    assert "quota of CPU time" in one.say("editor")[-1]["text"]
