"""Each piece of a session's state has one owner, so that replicas cannot disagree on it."""

import subprocess
import sys

import pytest

from codemode import Runtime

pytestmark = pytest.mark.anyio

DYING_HOST = """
import os, sys, codemode
def pay() -> str: return "paid"
def crash() -> None: os._exit(1)
runtime = codemode.sync.Runtime([pay, crash], storage=sys.argv[1], history=True)
runtime.session("s").exec("await tools.pay(); await tools.crash()")
"""


async def test_a_deleted_session_is_recalled_by_no_replica(sqlite_url):
    async with Runtime(storage=sqlite_url) as here, Runtime(storage=sqlite_url) as there:
        await here.session("s").exec("'private'")
        assert (await there.session("s").exec("recall().value")).value == "private"
        await there.session("s").delete()
        assert "private" not in (await here.session("s").exec("recall().value")).text


@pytest.mark.parametrize(("history", "output"), [(True, "paid"), (False, None)])
async def test_a_dead_hosts_cell_is_on_record_as_interrupted(sqlite_url, history, output):
    subprocess.run([sys.executable, "-c", DYING_HOST, sqlite_url], check=False)
    async with Runtime(storage=sqlite_url, history=history) as runtime:
        (record,) = await runtime.history(status="interrupted")
        assert not await runtime.history(status="running")
    assert [(call.name, call.status) for call in record.calls] == [
        ("pay", "ok"),
        ("crash", "unknown"),
    ]
    assert record.calls[0].output == output


async def test_no_session_id_reaches_our_own_data():
    async with Runtime(learn_types=True) as runtime:
        with pytest.raises(ValueError, match="codemode's own"):
            runtime.session("codemode:learned types:session chat-1")
