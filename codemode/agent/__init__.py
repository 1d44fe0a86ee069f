"""A small agent loop, for those who have none."""

from codemode.agent.agent import Agent
from codemode.agent.asking import model_tool
from codemode.agent.events import AgentEvent, Turn
from codemode.agent.model import Model, ModelError, Request, Response, ToolSpec, Usage
from codemode.agent.vendors.anthropic import AnthropicModel
from codemode.agent.vendors.chat import ChatModel
from codemode.agent.vendors.responses import ResponsesModel

__all__ = [
    "Agent",
    "AgentEvent",
    "AnthropicModel",
    "ChatModel",
    "Model",
    "ModelError",
    "Request",
    "Response",
    "ResponsesModel",
    "ToolSpec",
    "Turn",
    "Usage",
    "model_tool",
]
