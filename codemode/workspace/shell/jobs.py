"""The commands of each session, under the ids by which the model knows them."""

import itertools
import os
import random
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import anyio

from codemode import ToolContext, ToolError
from codemode._core.tools.preview import preview
from codemode._core.tools.resources import BackgroundResources, ResourceScope
from codemode._core.tools.tool import scope_of
from codemode._core.util.processes import STORAGE_WATCHERS
from codemode._core.util.tasks import Tasks
from codemode.workspace.private import storage_files
from codemode.workspace.shell.access import new_temporary_folder, policy_for
from codemode.workspace.shell.capture import Capture
from codemode.workspace.shell.command import CLOSE_SECONDS, Command, Supervisor
from codemode.workspace.shell.git import GitSettings
from codemode.workspace.shell.policy import HIDDEN, WRITE, Policy
from codemode.workspace.shell.settings import Settings
from codemode.workspace.shell.supervisor import Order, ShellConfig, remove_folder

MAX_JOBS = 64
_POLL_SECONDS = 0.005
_COULD_READ_STORAGE = (
    "The command was ended, since the host opened a storage that it could have read. It may have "
    "taken effect. A command that starts now cannot read that, and is not ended."
)

# Not from 1: an id from before a restart must not lead to another command.
_ids = itertools.count(random.SystemRandom().randrange(1000, 900_000))
_tables: set["JobTable"] = set()  # Those of every workspace, until they have ended.


@dataclass(eq=False, slots=True)
class Job:
    id: int
    cmd: str
    command: Command
    resources: ResourceScope
    table: "JobTable"
    _exit_is_reported: bool = False

    def report_exit(self) -> int | None:
        """Give the shell's exit code, once its output has been captured."""
        code = self.command.exit_code if self.command.exited.is_set() else None
        self._exit_is_reported = code is not None
        return code

    @property
    def is_spent(self) -> bool:
        """Whether it has ended, and has nothing left to tell."""
        is_read = self._exit_is_reported and not self.command.capture.size
        return is_read and self.command.gone.is_set() and not self.command.callers

    async def wait(self) -> None:
        """Wait for the shell's exit or, once that is reported, for its background processes'."""
        await (self.command.gone if self._exit_is_reported else self.command.exited).wait()

    def reminder(self) -> str:
        label = preview(self.cmd)
        call = f"tools.write_stdin({{session_id: {self.id}}})"
        if not self.command.exited.is_set():
            state = "is still running"
        elif self.command.gone.is_set():
            return f"the command {label} has ended. Read the rest with {call}."
        else:
            state = "left processes in the background"
        stop = 'add chars: "\\u0003" to stop it'
        return f"the command {label} {state}. Read on with {call}, or {stop}."

    def forget(self) -> None:
        self.table.jobs.pop(self.id, None)
        self.resources.release(self)

    def kill(self) -> None:
        self.command.kill()

    async def aclose(self) -> None:
        self.forget()
        await self.command.aclose()


class JobTable:
    """One session's commands, supervisor and temporary folder."""

    def __init__(self, settings: Settings) -> None:
        self.temporary = new_temporary_folder()
        self.is_closed = False
        self.policy: Policy | None = None
        self.reading_profile = anyio.Lock()
        self.settings, self._host = settings, os.getpid()
        self._foreseen: set[object] = set()  # What the policy has taken into account.
        self._git: GitSettings | None = None
        self._supervisor: Supervisor | None = None
        self.jobs: dict[int, Job] = {}
        self._tasks = Tasks()
        _tables.add(self)

    @property
    def is_ours(self) -> bool:
        """False in a forked copy of the host."""
        return self._host == os.getpid()

    def prepare(self, environment: dict[str, str]) -> None:
        """Settle what the next command may reach, and give it its git settings."""
        settings = self.settings
        if self._supervisor is None or self._supervisor.has_exited:
            if self._supervisor:
                self._supervisor.stop()
            config = ShellConfig(self._host, self.temporary, list(settings.namespaces))
            self._supervisor, self.policy, self._foreseen = Supervisor(config), None, set()
            if not settings.landlock_version:
                self._supervisor.confine(None)
        if not settings.landlock_version:
            return
        if not self._git:
            plain = policy_for(settings, self.temporary, {})
            self._git = GitSettings(self.temporary, environment, plain)
        if self._git.path:
            environment["GIT_CONFIG_GLOBAL"] = self._git.path
        folders = environment.get("PATH", "").split(os.pathsep)
        # Another thread may open a storage meanwhile.
        while not (facts := {*storage_files(), *folders}) <= self._foreseen:
            policy = policy_for(settings, self.temporary, environment, self._git.needed)
            _require_enforceable(policy)
            if policy != self.policy:  # Commands that are running keep theirs.
                self.policy = policy
                self._supervisor.confine(policy)
            self._foreseen = facts

    def start(
        self,
        cmd: str,
        order: Order,
        capture: Capture,
        resources: ResourceScope,
        cell_id: str | None,
    ) -> Job:
        """Start a command. Call `prepare` first."""
        assert self._supervisor
        self._make_room()
        command = Command(order, capture, self._supervisor.spawn)
        self._tasks.spawn(command.run)
        job = Job(next(_ids), cmd, command, resources, self)
        self.jobs[job.id] = job
        resources.keep(job, cell_id)
        return job

    def hide_storage(self, files: list[str]) -> None:
        """Hide files from the commands that are running, or else end those. Any thread may call."""
        if self.is_closed or not (self.is_ours and (policy := self.policy) and self._supervisor):
            return
        if policy.has_mounts and self._supervisor.cover(files):
            return
        if policy.has_mounts or any(policy.access(file) != HIDDEN for file in files):
            for job in list(self.jobs.values()):
                job.command.kill(because=_COULD_READ_STORAGE)

    def reminder(self) -> None:
        """Give none: each job has a reminder of its own."""

    def kill(self) -> None:
        """End every command of the session. Any thread may call this."""
        self.is_closed = True
        for job in list(self.jobs.values()):
            job.kill()
        if self._supervisor:
            self._supervisor.stop()

    async def aclose(self) -> None:
        await self.ended()
        with anyio.move_on_after(1, shield=True):
            await self._tasks.join()  # They have exit codes to read, for calls that still wait.
        await self._tasks.aclose()

    async def ended(self) -> None:
        """Kill and wait, on any event loop."""
        self.kill()
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            while not self._has_ended():
                await anyio.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Kill and wait, with no event loop."""
        self.kill()
        deadline = time.monotonic() + CLOSE_SECONDS
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _has_ended(self) -> bool:
        if has_ended := not self._supervisor or self._supervisor.has_exited:
            remove_folder(self.temporary)  # A supervisor does that too, unless it was killed.
            _tables.discard(self)
        return has_ended

    def _make_room(self) -> None:
        if len(self.jobs) >= MAX_JOBS:
            for job in [job for job in self.jobs.values() if job.is_spent]:
                job.forget()
        if len(self.jobs) >= MAX_JOBS:
            raise ToolError(
                f"Nothing was run, since {MAX_JOBS} commands are running or unread. With "
                'write_stdin, read one to its end, or stop it with chars: "\\u0003". '
                + self.listing()
            )

    def listing(self) -> str:
        return f"Commands to read: {', '.join(map(str, self.jobs)) or 'none'}."


def _hide_storage() -> None:
    for table in list(_tables):
        table.hide_storage([str(file) for file in storage_files()])


STORAGE_WATCHERS.append(_hide_storage)


def _require_enforceable(policy: Policy) -> None:
    for path in policy.paths(HIDDEN):
        if not policy.has_mounts and policy.around(path) == WRITE:
            advice = "Move the storage out of it" if path in policy.storage else "Use another root"
            raise ToolError(
                f"No command can run: {path} is private, but {Path(path).parent} is writable, and "
                f"this system refuses the mount namespace that would hide it. {advice}."
            )


class JobTables:
    """The tables of one workspace, which may serve several runtimes, in several threads."""

    def __init__(self, settings: Settings) -> None:
        self._is_closed = False
        self._settings = settings
        self._current: WeakValueDictionary[Hashable, JobTable] = WeakValueDictionary()
        self._without_runtime: BackgroundResources = {}

    def resources(self, ctx: ToolContext) -> ResourceScope:
        """Give a call's scope. A handler that is called by hand gets the workspace's own."""
        return scope_of(ctx).resources or ResourceScope(self._without_runtime, ctx.session_id)

    def find(self, ctx: ToolContext) -> JobTable | None:
        if self._is_closed:
            raise ToolError("The workspace has been closed, so it runs no more commands.")
        table = self._current.get(self.resources(ctx).session)
        return table if table and table.is_ours and not table.is_closed else None

    def open(self, ctx: ToolContext) -> JobTable:
        resources = self.resources(ctx)
        if not (table := self.find(ctx)):
            table = self._current[resources.session] = JobTable(self._settings)
        resources.keep(table, None)
        return table

    def reopen(self) -> None:
        self._is_closed = False

    def kill(self) -> list[JobTable]:
        """Begin to end every session's commands, and give what there is to wait for."""
        self._is_closed = True
        tables = [
            each for each in list(_tables) if each.settings is self._settings and each.is_ours
        ]
        for table in tables:
            table.kill()
        return tables
