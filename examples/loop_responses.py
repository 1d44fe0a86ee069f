"""A plain agent loop on OpenAI's Responses API.

Set OPENAI_API_KEY, then: python examples/loop_responses.py MODEL QUESTION [--stream]
"""

from argparse import ArgumentParser
from typing import Any

import anyio
from openai import AsyncOpenAI
from shop import TOOLS

from codemode import Runtime, Session

MAX_TURNS = 20


async def answer(
    client: AsyncOpenAI, model: str, session: Session, question: str, *, stream: bool = False
) -> str:
    history: list[Any] = [{"role": "user", "content": question}]
    tools = session.specs("openai-responses")
    for _ in range(MAX_TURNS):
        if stream:
            async with client.responses.stream(model=model, input=history, tools=tools) as events:
                response = await events.get_final_response()
        else:
            response = await client.responses.create(model=model, input=history, tools=tools)
        reply = await session.respond("openai-responses", response)
        history += [*response.output, *reply.items]
        if not reply.items:
            return response.output_text
    raise RuntimeError(f"The model gave no answer in {MAX_TURNS} turns.")


async def main(model: str, question: str, stream: bool) -> None:
    async with AsyncOpenAI() as client, Runtime(TOOLS) as runtime, runtime.session() as session:
        print(await answer(client, model, session, question, stream=stream))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("question")
    parser.add_argument("--stream", action="store_true")
    options = parser.parse_args()
    anyio.run(main, options.model, options.question, options.stream)
