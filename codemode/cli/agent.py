"""Give a model a task and your tools. Exits with 0 if it finished, and with 1 if it did not."""

import argparse
import json
import os
from typing import Any

from codemode._core.tools.values import to_json_data
from codemode._core.util.extras import needs_extra
from codemode.agent import (
    Agent,
    AgentEvent,
    AnthropicModel,
    ChatModel,
    ModelError,
    ResponsesModel,
    Turn,
)
from codemode.agent.streams import Stream
from codemode.cli.asking import approver, ask_about
from codemode.cli.finding import add_finding_arguments, finding_options
from codemode.cli.loading import add_tool_arguments, open_runtime
from codemode.cli.terminal import Terminal, UsageError, as_usage_error, call_line

_APIS = ("openai", "anthropic", "chat")
_UNFINISHED = {
    "step_limit": "The turn reached --max-steps.",
    "cut_off": "The model's answer was cut off.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", nargs="?", metavar="TASK", help="leave it out to go on with --session's last turn")
    add("--model", required=True, help="openai:NAME, anthropic:NAME or chat:NAME")
    add("--base-url", metavar="URL", help="another server, such as a local one")
    add_tool_arguments(parser)
    add_finding_arguments(parser)
    add("--mode", choices=["code", "direct"], default="code", help="offer exec, or the tools")
    add("--discovery", choices=["rebuild", "native"], help="how direct mode loads deferred tools")
    add("--instructions", default="", metavar="TEXT", help="the system prompt")
    add("--keep-variables", action="store_true", help="variables last from cell to cell")
    add("--max-steps", type=int, default=50, metavar="N", help="requests in one turn")
    add("--compact-tokens", type=int, default=100_000, metavar="N", help="compact past this size")
    add("--storage", metavar="URL", help="keep the conversation, as in sqlite:///agent.db")
    add("--session", metavar="ID", help="the conversation to begin or carry on; needs --storage")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    if options.session and not options.storage:
        raise UsageError("--session needs --storage, as in --storage sqlite:///agent.db.")
    if not (options.task.strip() if options.task is not None else options.session):
        raise UsageError("Give a task, or a --session to go on with.")
    model, view = _model(options.model, options.base_url), _LiveView(terminal)
    can_ask = (denier := approver()) is None
    opening = open_runtime(options, approver=denier, **finding_options(options))
    async with model.client, opening as runtime:
        with as_usage_error():
            agent = Agent(
                model,
                runtime,
                mode=options.mode,
                discovery=options.discovery,
                instructions=options.instructions,
                session_id=options.session or None,
                keep_variables=options.keep_variables,
                max_steps=options.max_steps,
                compact_tokens=options.compact_tokens,
            )
        if options.task is None and not await agent.history():
            raise UsageError(f"There is no session {options.session!r} to go on with. Give a task.")
        if options.storage:
            terminal.note(f"session {agent.session.id}", "dim")
        try:
            async with agent:
                await view.follow(agent.stream(options.task))
                while can_ask and view.turn and view.turn.approvals:
                    decisions = await ask_about(agent.session, str(view.turn.approvals[0].cell_id))
                    await view.follow(agent.stream(**decisions))
                if view.turn and view.turn.approvals:
                    terminal.note("The turn awaits approval. A new task denies it.", "red")
        except ModelError as error:
            view.end_line()
            terminal.note(f"codemode: {error}", "red")
    return 0 if view.turn and view.turn.status == "completed" else 1


def _model(given: str, base_url: str | None) -> AnthropicModel | ChatModel | ResponsesModel:
    api, _, name = given.partition(":")
    if api not in _APIS:  # A local model's own name may hold a colon.
        name, is_openai = given, given.startswith("gpt-") and not base_url
        api = "anthropic" if given.startswith("claude") else "openai" if is_openai else "chat"
    variable = "ANTHROPIC_API_KEY" if api == "anthropic" else "OPENAI_API_KEY"
    settings: dict[str, Any] = {"base_url": base_url}
    if not os.environ.get(variable):
        if base_url:
            settings["api_key"] = "none"
        elif not (api == "anthropic" and os.environ.get("ANTHROPIC_AUTH_TOKEN")):
            raise UsageError(f"Set {variable}, or name a local server with --base-url.")
    with as_usage_error(f"--model {given}: "):
        if api == "anthropic":
            with needs_extra("anthropic"):
                from anthropic import AsyncAnthropic
            return AnthropicModel(name, client=AsyncAnthropic(**settings))
        with needs_extra("openai"):
            from openai import AsyncOpenAI
        return (ChatModel if api == "chat" else ResponsesModel)(
            name, client=AsyncOpenAI(**settings)
        )


class _LiveView:
    """The model's text goes to standard output, and its calls to standard error."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._is_mid_line = False
        self.turn: Turn | None = None

    async def follow(self, stream: Stream) -> None:
        async with stream as events:
            async for event in events:
                self.show(event)

    def show(self, event: AgentEvent) -> None:
        note, indent = self._terminal.note, "  " if event.parent_id else ""
        if event.kind == "text" and event.text:
            self._terminal.result(event.text, end="")
            self._is_mid_line = not event.text.endswith("\n")
            return
        self.end_line()
        if call := event.call:
            line, style = call_line(call, call.name, has_ended=event.kind == "call_ended")
            note(indent + line, style)
        elif event.kind == "notify":
            note(f"{indent}notify: {event.text}", "yellow")
        elif event.kind == "compacted":
            note("The history was compacted.", "dim")
        elif turn := event.turn:
            self.turn, usage = turn, turn.usage
            if turn.value is not None:  # A final tool's answer.
                value = to_json_data(turn.value)
                self._terminal.result(value if isinstance(value, str) else json.dumps(value))
            if turn.status in _UNFINISHED:
                note(_UNFINISHED[turn.status], "red")
            tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
            note(f"{turn.steps} request(s), {tokens}", "dim")

    def end_line(self) -> None:
        if self._is_mid_line:
            self._terminal.result("")
            self._is_mid_line = False
