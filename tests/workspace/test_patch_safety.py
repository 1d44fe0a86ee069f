"""A patch stays inside the root, keeps what it does not mention, and is all or nothing."""

import errno
import itertools
import os
import shutil
import stat
import threading
from contextlib import suppress
from functools import partial

import anyio
import pytest
from patching import folder_in, snapshot, wrap

from codemode import Runtime, sync
from codemode.workspace import Workspace, writing
from codemode.workspace import patch as patch_module

FILES = {"a": "1\n", "d/b": "2\n", "c": "3\n"}
EVERYTHING = (
    "*** Update File: a\n-1\n+one\n*** Delete File: c\n*** Add File: new/deep/e\n+e\n"
    "*** Update File: d/b\n*** Move to: moved/b\n-2\n+two"
)
AFTER = {"a": b"one\n", "new/deep/e": b"e\n", "moved/b": b"two\n"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/b").write_text("2\n")
    with folder_in(tmp_path) as folder:
        folder.write(FILES)
        yield folder


def failing_from(monkeypatch, name, first, *, lasting=False):
    real, count = getattr(os, name), itertools.count(1)

    def failing(*arguments, **options):
        if (number := next(count)) == first or (lasting and number > first):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, failing)


@pytest.mark.parametrize(
    "path",
    ["../outside/b", "d/../../outside/b", "{}/outside/b", "{}/root2/b", "up/b", "to_b", "~/b"],
)
def test_no_path_leaves_the_root(folder, tmp_path, path):
    (folder.root / "up").symlink_to("../outside")
    (folder.root / "to_b").symlink_to(tmp_path / "outside/b")
    bodies = ["*** Add File: {}\n+x", "*** Update File: {}\n-2"]
    if path != "to_b":
        bodies += ["*** Delete File: {}", "*** Update File: a\n*** Move to: {}"]
    for body in bodies:
        assert "outside the workspace" in folder.refusal(wrap(body.format(path.format(tmp_path))))


def test_links_that_lead_nowhere(folder):
    (folder.root / "dangling").symlink_to("../outside/new")
    (folder.root / "loop").symlink_to("loop")
    assert "through a link" in folder.refusal(wrap("*** Add File: dangling\n+x"))
    assert "loop of links" in folder.refusal(wrap("*** Add File: loop\n+x"))


def test_paths_and_links_that_stay_inside_work(folder, tmp_path):
    (tmp_path / "alias").symlink_to("root")
    (folder.root / "link").symlink_to("d/b")
    folder.apply(
        f"*** Update File: {folder.root}/a\n+x\n*** Update File: {tmp_path}/alias/d/../c\n+y\n"
        "*** Update File: link\n+z"
    )
    link = (folder.root / "link").readlink()
    assert folder.files() == {"a": b"1\nx\n", "c": b"3\ny\n", "d/b": b"2\nz\n", "link": link}
    assert "It is a link" in folder.refusal(wrap("*** Update File: link\n*** Move to: d/link"))


def test_a_link_may_lead_to_a_name_that_is_not_utf8(folder):
    folder.write({"caf\udce9": "1\n"})
    (folder.root / "link").symlink_to("caf\udce9")
    folder.apply("*** Update File: link\n+2")
    assert folder.files()["caf\udce9"] == b"1\n2\n"


def test_paths_may_start_with_the_name_that_the_model_knows_the_root_by(folder):
    with sync.Runtime(Workspace(folder.root, shown_directory="/repo").tools()) as runtime:
        folder.session = runtime.session()
        folder.apply("*** Delete File: /repo/a\n*** Add File: /repo/a\n+x")
        assert folder.files()["a"] == b"x\n"
        assert "outside the" in folder.refusal(wrap("*** Add File: /repo/../outside/b"))


def test_deleting_a_link_deletes_the_link(folder, tmp_path):
    for name, target in {"up": "../outside", "to_b": "../outside/b", "to_a": "a"}.items():
        (folder.root / name).symlink_to(target)
    outside = snapshot(tmp_path / "outside")
    deletions = "*** Delete File: up\n*** Delete File: to_b\n*** Delete File: to_a\n"
    folder.apply(f"{deletions}*** Add File: to_a\n+x\n*** Add File: up/b\n+y")
    kept = {name: text.encode() for name, text in FILES.items()}
    assert folder.files() == {**kept, "to_a": b"x\n", "up/b": b"y\n"}
    assert snapshot(tmp_path / "outside") == outside


@pytest.mark.parametrize("swapped", ["d", "d/b"])
@pytest.mark.parametrize("step", [(patch_module, "read_file"), (writing._Transaction, "_apply")])
def test_a_link_that_is_swapped_in_is_not_followed(folder, tmp_path, monkeypatch, step, swapped):
    real, outside = getattr(*step), snapshot(tmp_path / "outside")

    def swap_first(*arguments):
        (folder.root / swapped).rename(folder.root / "aside")
        (folder.root / swapped).symlink_to(tmp_path / swapped.replace("d", "outside"))
        return real(*arguments)

    monkeypatch.setattr(*step, swap_first)
    assert folder.send(wrap("*** Update File: d/b\n-2\n+x")).status == "failed"
    assert snapshot(tmp_path / "outside") == outside


def test_a_hard_link_is_not_written_through(folder, tmp_path):
    (folder.root / "hard").hardlink_to(tmp_path / "outside/b")
    folder.apply("*** Update File: hard\n-2\n+x")
    assert (folder.files()["hard"], (tmp_path / "outside/b").read_text()) == (b"x\n", "2\n")


@pytest.mark.parametrize("body", ["Add File: pipe", "Update File: pipe\n+x", "Delete File: pipe"])
def test_a_fifo_is_refused_without_blocking(folder, body):
    os.mkfifo(folder.root / "pipe")
    assert "not a regular file" in folder.refusal(wrap(f"*** {body}"))


def test_modes_and_owners_are_kept(folder):
    owner = (1234, 2345) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for name, mode in {"a": 0o444, "d/b": 0o751, "c": 0o700}.items():
        os.chown(folder.root / name, *owner)
        (folder.root / name).chmod(mode)
    folder.write({"usual": ""})
    folder.apply(f"{EVERYTHING}\n*** Add File: c\n+again")
    found = [(folder.root / name).stat() for name in ("a", "moved/b", "c")]
    assert [stat.S_IMODE(status.st_mode) for status in found] == [0o444, 0o751, 0o700]
    assert {(status.st_uid, status.st_gid) for status in found} == {owner}
    assert (folder.root / "new/deep/e").stat().st_mode == (folder.root / "usual").stat().st_mode


@pytest.mark.parametrize(("name", "calls"), [("fsync", 5), ("mkdir", 3), ("rename", 5)])
def test_a_failure_at_any_step_changes_nothing(folder, monkeypatch, name, calls):
    for number in range(1, calls + 1):
        with monkeypatch.context() as patch:
            failing_from(patch, name, number)
            assert "No space left on device" in folder.refusal(wrap(EVERYTHING))
    failing_from(monkeypatch, name, calls + 1)
    folder.apply(EVERYTHING)
    assert folder.files() == AFTER


def test_a_file_system_without_hard_links(folder, monkeypatch):
    failing_from(monkeypatch, "link", 1, lasting=True)
    failing_from(monkeypatch, "rename", 4)
    assert "Cannot delete c:" in folder.refusal(wrap(EVERYTHING))
    folder.apply(EVERYTHING)
    assert folder.files() == AFTER


def test_what_cannot_be_undone_is_told_and_kept(folder, monkeypatch):
    failing_from(monkeypatch, "rename", 4, lasting=True)
    said = folder.send(wrap(EVERYTHING)).output
    [spare] = folder.root.glob(".codemode-*")
    assert f"a (No space left on device, its old content is in {spare.name})" in said
    assert "No file was changed" not in said
    assert spare.read_text() == "1\n"


class Killed(BaseException):
    pass


def dies_at(step, work, *, has_links=True):
    """From its nth change to the disk on, the process changes nothing more."""
    count = itertools.count(1)
    last = 0

    def mortal(real):
        def call(*arguments, **options):
            nonlocal last
            if (last := next(count)) >= step:
                raise Killed
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        if not has_links:
            failing_from(patch, "link", 1, lasting=True)
        for name in ("write", "fsync", "rename", "link", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        work()
    return last >= step


def patch_in(root, body=EVERYTHING):
    return patch_module.apply(root, str(root), wrap(body), root)


def killed_between_renames(root):
    """Leave the patch half applied."""
    for step in itertools.count(1):
        assert dies_at(step, lambda: patch_in(root))
        if (root / "a").read_text() == "one\n":
            return
        Workspace(root)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_patch_that_is_killed_at_any_step_ends_up_whole_or_undone(tmp_path, has_links):
    outcomes = []
    for step in itertools.count(1):
        (root := tmp_path / str(step)).mkdir()
        (root / "d").mkdir()
        for name, text in FILES.items():
            (root / name).write_text(text)
        before = snapshot(root)
        was_killed = dies_at(step, partial(patch_in, root), has_links=has_links)
        for attempt in itertools.count(1):  # The recovery is killed too, later each time.
            assert (root / "a").exists()
            assert (root / "d/b").exists() or (root / "moved/b").exists()
            if not dies_at(attempt, partial(Workspace, root)):
                break
        outcomes.append("undone" if snapshot(root) == before else snapshot(root))
        if not was_killed:
            break
    whole = outcomes[-1]
    assert {name: whole[name][1] for name in AFTER} == AFTER
    assert not list(root.rglob(".codemode-*"))
    undone = outcomes.count("undone")
    assert undone > 10
    assert outcomes[undone:] == [whole] * (len(outcomes) - undone)


def test_the_next_patch_undoes_a_killed_one_but_keeps_later_edits(folder):
    killed_between_renames(folder.root)
    folder.write({"a": "mine\n"})
    said = folder.send(wrap("*** Add File: z\n+z")).output
    [spare] = folder.root.glob(".codemode-*")
    assert "An interrupted patch has been undone" in said
    assert f"a (Something else has changed it since, its old content is in {spare.name})" in said
    kept = {"a": b"mine\n", spare.name: b"1\n", "c": b"3\n", "d/b": b"2\n", "z": b"z\n"}
    assert folder.files() == kept


def test_a_journal_that_came_with_a_copy_is_not_obeyed(folder, tmp_path, caplog):
    killed_between_renames(folder.root)
    before = snapshot(copy := shutil.copytree(folder.root, tmp_path / "copy"))
    Workspace(copy)
    assert snapshot(copy) == before
    assert "cannot be used to undo a patch" in caplog.text


def test_a_file_that_changes_meanwhile_is_left_as_it_became(folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: folder.write({"a": "theirs\n"}))
    assert "Cannot write a: Something else changed it" in folder.send(wrap(EVERYTHING)).output
    assert folder.files() == {"a": b"theirs\n", "d/b": b"2\n", "c": b"3\n"}


def test_the_wait_for_the_lock_has_a_limit(folder, monkeypatch):
    monkeypatch.setattr(writing, "LOCK_SECONDS", 0)
    with writing.locked(folder.root):
        assert "has been locked" in folder.refusal(wrap(EVERYTHING))


@pytest.mark.anyio
async def test_sessions_that_patch_one_file_at_once_lose_nothing(tmp_path):
    (tmp_path / "log").write_text("")

    async def append(number):
        async with Workspace(tmp_path) as workspace, Runtime(workspace.tools()) as runtime:
            patch = wrap(f"*** Update File: log\n+{number}")
            async with runtime.session() as session:
                for _ in range(5):
                    assert (await session.call("apply_patch", patch)).success

    async with anyio.create_task_group() as group:
        for number in range(4):
            group.start_soon(append, number)
    assert sorted((tmp_path / "log").read_text().split()) == sorted("0123" * 5)


@pytest.mark.anyio
async def test_a_cancelled_patch_is_finished_and_recorded(tmp_path, monkeypatch):
    entered, release, events = threading.Event(), threading.Event(), []
    monkeypatch.setattr(os, "fsync", lambda file: (entered.set(), release.wait(20)))
    async with (
        Workspace(tmp_path) as workspace,
        Runtime(workspace.tools()) as runtime,
        runtime.session(on_event=events.append) as session,
        anyio.create_task_group() as group,
    ):
        group.start_soon(session.call, "apply_patch", wrap("*** Add File: a\n*** Add File: b"))
        await anyio.to_thread.run_sync(entered.wait, 20)
        group.cancel_scope.cancel()
        release.set()
    assert sorted(snapshot(tmp_path)) == ["a", "b"]
    assert events[-1].call.status == "ok"
