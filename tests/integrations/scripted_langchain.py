"""A LangChain model that gives the responses it is told to."""

import itertools

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage


class Scripted(GenericFakeChatModel):
    disable_streaming: bool = True  # Its own streaming drops tool calls.

    def bind_tools(self, tools, **options):
        return self


def model_of(responses):
    """Each response is a list of `(name, arguments)`. An empty one, and the end, say "done"."""
    ids = map("c{}".format, itertools.count())
    messages = (
        AIMessage(
            "" if calls else "done",
            tool_calls=[{"name": name, "args": input, "id": next(ids)} for name, input in calls],
        )
        for calls in [*responses, []]
    )
    return Scripted(messages=messages)
