"""A plain agent loop on Anthropic's Messages API.

Set ANTHROPIC_API_KEY, then: python examples/loop_anthropic.py MODEL QUESTION [--stream]
"""

from argparse import ArgumentParser
from typing import Any

import anyio
from anthropic import AsyncAnthropic
from shop import TOOLS

from codemode import Runtime, Session
from codemode.formats import repair_anthropic_history

MAX_TURNS = 20


async def answer(
    client: AsyncAnthropic, model: str, session: Session, question: str, *, stream: bool = False
) -> str:
    history: list[Any] = [{"role": "user", "content": question}]
    request = {"model": model, "max_tokens": 4096, "tools": session.specs("anthropic")}
    for _ in range(MAX_TURNS):
        history = await repair_anthropic_history(history)
        if stream:
            async with client.messages.stream(messages=history, **request) as events:
                message = await events.get_final_message()
        else:
            message = await client.messages.create(messages=history, **request)
        reply = await session.respond("anthropic", message)
        history += [{"role": "assistant", "content": message.content}, *reply.items]
        if not reply.items:
            return "".join(block.text for block in message.content if block.type == "text")
    raise RuntimeError(f"The model gave no answer in {MAX_TURNS} turns.")


async def main(model: str, question: str, stream: bool) -> None:
    async with AsyncAnthropic() as client, Runtime(TOOLS) as runtime, runtime.session() as session:
        print(await answer(client, model, session, question, stream=stream))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("question")
    parser.add_argument("--stream", action="store_true")
    options = parser.parse_args()
    anyio.run(main, options.model, options.question, options.stream)
