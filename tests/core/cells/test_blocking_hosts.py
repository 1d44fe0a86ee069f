import contextvars
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import TOOLS, children

import codemode
from codemode import sync

PRELUDE = """
import asyncio, os, signal, sys, threading, warnings
import codemode
from codemode import sync
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
async def hang() -> None:
    await asyncio.Event().wait()
"""


def host(script):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=30
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.anyio
async def test_run_works_inside_a_running_loop_with_the_callers_context():
    variable, before = contextvars.ContextVar("variable"), children()

    async def read() -> int:
        return variable.get()

    variable.set(7)
    assert codemode.run("tools.read()", [read]).value == 7
    assert children() == before


def test_threads_share_a_runtime_that_starts_on_first_use():
    runtime = sync.Runtime(TOOLS)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(runtime.run, [f"tools.add({{a: {n}, b: 0}})" for n in range(32)]))
    runtime.close()
    assert [result.value for result in results] == list(range(32))
    with pytest.raises(RuntimeError, match="closed"):
        runtime.run("1")


def test_a_plain_handler_may_run_a_cell_and_an_async_one_is_told_why_not():
    def plain() -> int:
        return runtime.run("1").value

    async def on_loop() -> int:
        return plain()

    with sync.Runtime([plain, on_loop]) as runtime, runtime.session() as session:
        assert session.exec("tools.plain()").value == 1
        assert "plain function" in str(session.call("on_loop").exception)


def test_ctrl_c_unwinds_the_handler_and_the_runtime_lives_on():
    assert host("""
async def interrupt() -> None:
    try:
        await asyncio.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await hang()
    finally:
        print("unwound")
signal.signal(signal.SIGINT, signal.default_int_handler)
with sync.Runtime([interrupt]) as runtime:
    try:
        runtime.run("await tools.interrupt()")
    except KeyboardInterrupt:
        print(runtime.run("1").value)
""") == ["unwound", "1"]


def test_a_runtime_that_is_never_closed_lets_the_host_exit():
    assert host("""
session = sync.Runtime([hang]).session()
print(session.exec("tools.hang(); yield_control(); await tools.hang()").status)
""") == ["running"]


def test_an_async_runtime_may_move_from_loop_to_loop():
    assert host("""
runtime = codemode.Runtime([hang])
session = runtime.session()
id = asyncio.run(session.exec("yield_control(); await tools.hang()")).cell_id
print(asyncio.run(session.wait(id)).status, asyncio.run(runtime.run("1")).value)
asyncio.run(runtime.aclose())
""") == ["terminated", "1"]


def test_a_loop_may_end_at_any_step_of_a_cell():
    assert host("""
async def leave_after(steps):
    await runtime.run("1")
    task = asyncio.create_task(runtime.run("await tools.hang()"))
    for _ in range(steps):
        await asyncio.sleep(0)

runtime = codemode.Runtime([hang])
for steps in range(6):
    asyncio.run(leave_after(steps))
print(asyncio.run(runtime.run("1")).value)
asyncio.run(runtime.aclose())
""") == ["1"]


@pytest.mark.parametrize("counted_from", ["start", "call_started", "output"])
def test_a_loop_may_end_at_any_step_of_a_resume_and_no_call_is_repeated(counted_from):
    assert (
        host(f"""
@codemode.tool(approval=True)
async def pay() -> int:
    payments.append(7)
    return 7

def resume(on_event=None):
    session = runtime.session("s", on_event=on_event)
    return session.resume(paused.cell_id, approve=[paused.approvals[0].id])

async def leave_after(steps):
    heard = ["start"]
    task = asyncio.create_task(resume(lambda event: heard.append(event.kind)))
    while {counted_from!r} not in heard:
        await asyncio.sleep(0)
    for _ in range(steps):
        await asyncio.sleep(0)

runtime = codemode.Runtime([pay])
for steps in range(5):
    payments = []
    paused = asyncio.run(runtime.session("s").exec("await tools.pay()"))
    asyncio.run(leave_after(steps))
    print(asyncio.run(resume()).value, len(payments))
asyncio.run(runtime.aclose())
""")
        == ["7", "1"] * 5
    )


def test_the_result_of_a_cell_that_ended_with_its_loop_expires():
    assert host("""
import codemode._core.cells.supervisor
codemode._core.cells.supervisor.MAX_UNREAD = 0
runtime = codemode.Runtime([hang])
session = runtime.session()
id = asyncio.run(session.exec("yield_control(); await tools.hang()")).cell_id
print(asyncio.run(session.wait(id)).error.message.split()[0])
asyncio.run(runtime.aclose())
""") == ["Unknown"]


def test_a_blocking_host_forks():
    assert host("""
with sync.Runtime([hang]) as runtime, runtime.session("s") as session:
    id = session.exec("store('k', 1); yield_control(); await tools.hang()").cell_id
    if not os.fork():
        print(session.exec("load('k')").value, session.wait(id).status)
        sys.exit()
    os.wait()
    print(session.wait(id, yield_seconds=0).status, runtime.run("2").value)
""") == ["1", "failed", "running", "2"]


def test_an_async_host_forks():
    assert host("""
async def child(runtime, session, id):
    print((await session.exec("1")).value, (await session.wait(id)).status, flush=True)
    await runtime.aclose()
async def main():
    async with codemode.Runtime([hang]) as runtime, runtime.session() as session:
        id = (await session.exec("yield_control(); await tools.hang()")).cell_id
        if not (pid := os.fork()):
            thread = threading.Thread(target=asyncio.run, args=[child(runtime, session, id)])
            thread.start()
            thread.join()
            os._exit(0)
        os.waitpid(pid, 0)
        print((await session.wait(id, yield_seconds=0)).status, (await runtime.run("2")).value)
asyncio.run(main())
""") == ["1", "failed", "running", "2"]


def test_a_start_that_fails_raises_in_the_caller():
    class Broken(codemode.Provider):
        async def start(self):
            raise KeyError("down")

    before = children()
    with pytest.raises(KeyError, match="down"):
        codemode.run("1", providers=[Broken()])
    assert children() == before


def test_a_plain_with_on_the_async_runtime_says_what_to_write():
    with pytest.raises(TypeError, match=r"async with.*codemode\.sync"), codemode.Runtime():
        pass


def test_a_blocking_sessions_description_has_its_providers_tools():
    class Late(codemode.Provider):
        tools = ()

        async def start(self):
            self.tools = [codemode.tool(lambda: 1, name="found_at_start")]

        def described_tools(self):
            return self.tools

    with sync.Runtime() as runtime:
        assert "found_at_start" in runtime.session(providers=[Late()]).description


@pytest.mark.anyio
@pytest.mark.parametrize("other", ["asyncio", "trio"])
async def test_a_runtime_refuses_a_second_loop_that_runs_at_the_same_time(other):
    async with codemode.Runtime() as runtime:
        with pytest.raises(RuntimeError, match="in use on another event loop"):
            await anyio.to_thread.run_sync(lambda: anyio.run(runtime.run, "1", backend=other))
        assert (await runtime.run("2")).value == 2
