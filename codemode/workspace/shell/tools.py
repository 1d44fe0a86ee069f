"""The two tools, as the model sees them."""

import os
import shutil
import time
from pathlib import Path
from typing import Annotated, Any, NotRequired

import anyio
from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from codemode import Tool, ToolContext, ToolError
from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.tools.function import tool
from codemode._core.tools.tool import scope_of
from codemode._core.tools.values import well_formed
from codemode._core.util.processes import why_not_started
from codemode.workspace.paths import unaliased
from codemode.workspace.shell.capture import Capture
from codemode.workspace.shell.environment import Environment
from codemode.workspace.shell.hints import hint_for
from codemode.workspace.shell.jobs import Job, JobTables
from codemode.workspace.shell.patching import with_apply_patch
from codemode.workspace.shell.profile import read_profile
from codemode.workspace.shell.settings import BOURNE_SHELLS, Settings
from codemode.workspace.shell.supervisor import Order

MAX_COMMAND_BYTES = 128_000  # Linux takes 128 KiB in one argument.
_DEFAULT_TOKENS, _MAX_SHOWN_BYTES, _EXCERPT_CHARACTERS = 10_000, 1 << 20, 4000
# In milliseconds: the least, the default and the most.
_START_WAIT = (250, 10_000, 30_000)
_WRITE_WAIT = (250, 250, 30_000)
_POLL_WAIT = (5_000, 5_000, 300_000)
# What a command can read of the profiles may complain of the read-only home, set PATH afresh as
# Debian's does, or export a secret.
_AFTER_PROFILE = 'exec 2>&1; PATH=${2:-$PATH}; eval "unset _cmd $3"; _cmd=$1; set --; eval "$_cmd"'

_Tokens = Annotated[int, Field(ge=0)] | None


@with_config(ConfigDict(use_attribute_docstrings=True))
class CommandResult(TypedDict):
    output: str
    """What it wrote to stdout and stderr since the last call."""
    wall_time_seconds: float
    exit_code: NotRequired[int]
    """Present once it has ended."""
    session_id: NotRequired[int]
    """Present while it runs. Pass it to write_stdin."""
    original_token_count: NotRequired[int]
    """Present if the middle of the output was cut, which it never is in a script."""
    hint: NotRequired[str]
    """Present if confinement seems to have refused something."""
    chunk_id: NotRequired[str]


class ShellTools:
    def __init__(self, settings: Settings, tables: JobTables, environment: Environment) -> None:
        self._environment = environment
        self._settings = settings
        self._tables = tables

    def tools(self) -> list[Tool]:
        is_guarded = self._settings.needs_approval
        return [
            tool(
                self.exec_command,
                description=_describe(self._settings),
                concurrency="parallel",
                destructive=True,
                approval=is_guarded,
            ),
            tool(
                self.write_stdin,
                concurrency="parallel",
                destructive=True,
                approval=_types_something if is_guarded else False,
            ),
        ]

    async def exec_command(
        self,
        ctx: ToolContext,
        cmd: str,
        workdir: str | None = None,
        shell: str | None = None,
        login: bool = True,
        tty: bool = False,
        yield_time_ms: float | None = None,
        max_output_tokens: _Tokens = None,
        sandbox_permissions: str | None = None,
        justification: str | None = None,
        prefix_rule: list[str] | None = None,
    ) -> CommandResult:
        """Run a shell command.

        Args:
            workdir: Absolute, or relative to the working directory.
            shell: Another shell to run it with.
            login: Whether the shell reads its login profile.
            tty: Give it a terminal, for a program that prompts.
            yield_time_ms: How long to wait for its end: 250 to 30000, by default 10000.
            max_output_tokens: For a direct call, by default 10000. A script gets all the output.
            sandbox_permissions: Ignored, like the next two: no command gets more rights.
        """
        began, settings, tables = time.monotonic(), self._settings, self._tables
        _check(cmd := well_formed(cmd))
        directory = self._directory(workdir)
        try:
            if login and Path(settings.shell).name in BOURNE_SHELLS:
                async with tables.open(ctx).reading_profile:
                    if self._environment.profile is None:
                        self._environment.profile = await read_profile(settings, self._environment)
            table = tables.open(ctx)
            environment = self._environment.variables(table.temporary, login=login)
            withheld = self._environment.withheld_from_profile(environment)
            environment |= {"PWD": directory, "CODEX_THREAD_ID": ctx.session_id}
            table.prepare(environment)
            program = self._program(shell, directory, environment)
            script = with_apply_patch(cmd, environment, settings)
            order = _order(program, script, directory, environment, withheld, login=login, tty=tty)
            capture = Capture(self._environment.redactor(), scope_of(ctx).max_value_bytes)
            job = table.start(cmd, order, capture, tables.resources(ctx), ctx.cell_id)
        except OSError as error:
            raise ToolError(f"The command did not start: {why_not_started(error)}.") from error
        try:
            with job.command.in_use():
                await _wait(job, yield_time_ms, _START_WAIT)
        except BaseException:
            await job.aclose()  # Nobody has its id, so nobody could get back to it.
            raise
        return _result(job, ctx, began, max_output_tokens)

    async def write_stdin(
        self,
        ctx: ToolContext,
        session_id: int,
        chars: str = "",
        yield_time_ms: float | None = None,
        max_output_tokens: _Tokens = None,
    ) -> CommandResult:
        """Send input to a command that exec_command left running, and read its new output.

        Args:
            chars: End a line with "\\n". Leave it out to only read. On its own, "\\u0003"
                interrupts the command and "\\u0004" ends its input.
            yield_time_ms: How long to wait for its end. With chars, 250 (the default) to 30000;
                without, 5000 (the default) to 300000.
            max_output_tokens: As for exec_command.
        """
        began, table = time.monotonic(), self._tables.find(ctx)
        if not (table and (job := table.jobs.get(session_id))):
            message = (
                f"Unknown session_id {session_id}: no such command was found. It may have been "
                f"read to its end. {table.listing() if table else 'Commands to read: none.'}"
            )
            if ctx.cell_id:  # A script would take it for the command's own output.
                raise ToolError(message)
            return {"output": message, "wall_time_seconds": 0.0, "exit_code": 1}
        if job.command.would_cut(data := well_formed(chars).encode()):
            raise ToolError(
                "A terminal cuts a line at 4,095 bytes, so nothing was sent. "
                "Send shorter lines, or start the command without tty."
            )
        with job.command.in_use():
            taken = await job.command.write(data) if data else 0
            await _wait(job, yield_time_ms, _WRITE_WAIT if data else _POLL_WAIT)
        if taken < len(data) and not job.command.exited.is_set():
            raise ToolError(
                f"The command took {taken:,} of {len(data):,} bytes, and is not reading its input. "
                "The rest was not sent. It is still running: call again without chars to read on.",
                {"bytes_written": taken},
            )
        return _result(job, ctx, began, max_output_tokens)

    def _directory(self, workdir: str | None) -> str:
        root, shown = self._settings.root, self._settings.shown_directory
        directory = str(root / unaliased(workdir or "", root, shown))
        if not os.path.isdir(directory):  # noqa: PTH112 - Path raises for a name that is too long.
            raise ToolError(
                f"The workdir {str(workdir or shown)[:200]!r} is not a folder. "
                f"A relative one starts from {shown}."
            )
        return directory

    def _program(self, shell: str | None, directory: str, environment: dict[str, str]) -> str:
        if not shell or shell == self._settings.shown_shell:
            return self._settings.shell
        name = str(Path(directory, shell)) if "/" in shell else shell
        if found := shutil.which(name, path=environment.get("PATH")):
            return found
        raise ToolError(
            f"There is no shell {shell[:200]!r}. Leave it out to use {self._settings.shown_shell}."
        )


def _describe(settings: Settings) -> str:
    text = (
        f"Run a command with {settings.shown_shell}. The working directory is "
        f"{settings.shown_directory}; `cd` and variables do not carry over to the next command. "
        "A non-zero exit_code is a result, not an error. A command that outlasts yield_time_ms "
        "keeps running, and gives a session_id for write_stdin."
    )
    if "files" in settings.protections:
        places = ", ".join(["the working directory", *map(str, settings.writable[1:])])
        text += f" Commands can write only in {places} and $TMPDIR (use that, not /tmp)."
        text += " The home folder is hidden, but for its toolchains."
    if "tcp" in settings.protections:
        text += " They have no TCP or other network, not even to localhost."
    return text


def _types_something(arguments: Any, ctx: ToolContext) -> bool:
    """Say whether a call types a line, which in a shell is a command too."""
    return arguments.get("chars", "") not in ("", "\x03")


def _check(cmd: str) -> None:
    if not cmd.strip():
        raise ToolError("cmd is blank. Give the command to run.")
    if "\0" in cmd:
        raise ToolError("cmd holds a NUL character, which no shell takes. Use printf '\\0'.")
    if (size := len(cmd.encode())) > MAX_COMMAND_BYTES:
        raise ToolError(
            f"cmd has {size:,} bytes, over the limit of {MAX_COMMAND_BYTES:,}. "
            "Send long text with write_stdin, or write it to a file in parts."
        )


def _order(
    shell: str,
    cmd: str,
    directory: str,
    environment: dict[str, str],
    withheld: list[str],
    *,
    login: bool,
    tty: bool,
) -> Order:
    mutes_profile = login and Path(shell).name in BOURNE_SHELLS
    path = environment.get("PATH", "")
    script = [_AFTER_PROFILE, shell, cmd, path, " ".join(withheld)] if mutes_profile else [cmd]
    flags = ["-l", "-c"] if login else ["-c"]
    return Order([shell, *flags, *script], directory, environment, tty, mutes_profile)


async def _wait(job: Job, milliseconds: float | None, bounds: tuple[int, int, int]) -> None:
    least, default, most = bounds
    milliseconds = default if milliseconds is None else min(max(milliseconds, least), most)
    with anyio.move_on_after(milliseconds / 1000):
        await job.wait()


def _result(job: Job, ctx: ToolContext, began: float, max_tokens: int | None) -> CommandResult:
    command, budget = job.command, scope_of(ctx).max_value_bytes
    if is_gone := command.gone.is_set():
        job.forget()
    if not ctx.cell_id:  # Only what a model reads is cut.
        tokens = _DEFAULT_TOKENS if max_tokens is None else max_tokens
        budget = min(tokens * BYTES_PER_TOKEN, _MAX_SHOWN_BYTES)
    output, original_tokens, is_utf8 = command.capture.take(budget, is_last=is_gone)
    hint = _hint(job, ctx, command.failure or output)
    if command.failure:
        raise ToolError(f"{command.failure} {hint}".strip(), _ending(output) if output else None)
    result: CommandResult = {
        "output": output,
        "wall_time_seconds": round(time.monotonic() - began, 3),
    }
    if (exit_code := job.report_exit()) is not None:
        result["exit_code"] = exit_code
    else:
        result["session_id"] = job.id
    if hint:
        result["hint"] = hint
    if ctx.cell_id and (original_tokens or not is_utf8):
        fault = (
            f"is over max_value_bytes ({budget:,}). Filter it, or send it to a file and read parts"
            if original_tokens
            else "is not UTF-8. Pass it through base64, or iconv (-c drops the odd bytes)"
        )
        raise ToolError(
            f"The command ran, but its output {fault}. error.data has the result, with only the "
            "end of the output.",
            {**result, **_ending(output)},
        )
    if original_tokens is not None:
        result["original_token_count"] = original_tokens
    result["chunk_id"] = os.urandom(3).hex()
    return result


def _ending(output: str) -> dict[str, str]:
    return {"output": output[-_EXCERPT_CHARACTERS:]}


def _hint(job: Job, ctx: ToolContext, said: str) -> str:
    if not (policy := job.table.policy):
        return ""
    directory, failed = job.command.order.directory, job.command.exit_code != 0
    if (hint := hint_for(job.cmd, said, directory, policy, failed=failed)) and ctx.cell_id:
        job.resources.note(ctx.cell_id, hint)  # The cell may not print the result.
    return hint
