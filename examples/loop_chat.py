"""A plain agent loop on Chat Completions.

Set OPENAI_API_KEY, then: python examples/loop_chat.py MODEL QUESTION [--stream]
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
    completions, tools = client.chat.completions, session.specs("openai-chat")
    for _ in range(MAX_TURNS):
        if stream:
            async with completions.stream(model=model, messages=history, tools=tools) as events:
                completion = await events.get_final_completion()
        else:
            completion = await completions.create(model=model, messages=history, tools=tools)
        message = completion.choices[0].message
        reply = await session.respond("openai-chat", completion)
        if not reply.items:
            return message.content or ""
        # Send back what the server added, such as Gemini's thought signatures, but not the fields
        # that only a response or the streaming helper has.
        of_calls = {"__all__": {"index": True, "function": {"parsed_arguments"}}}
        omitted = {"annotations": True, "parsed": True, "tool_calls": of_calls}
        if stream:  # The helper garbles this field as it joins the pieces.
            omitted["reasoning_details"] = True
        history.append(message.model_dump(exclude=omitted, exclude_none=True))
        history += reply.items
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
