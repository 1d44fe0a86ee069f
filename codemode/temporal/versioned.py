"""The workflows under Worker Versioning, which needs a behaviour that other workers may not state.

They upgrade, since every release replays them, and a session would pin its version for a month.
"""

from functools import partial

from temporalio import workflow
from temporalio.common import VersioningBehavior

from codemode.temporal import workflows

_upgrading = partial(
    workflow.defn, sandboxed=False, versioning_behavior=VersioningBehavior.AUTO_UPGRADE
)


@_upgrading(name=workflows.CELL)
class _Cell(workflows.CellWorkflow):
    @workflow.run
    async def run(self, start: workflows.CellStart) -> str:
        return await super().run(start)


@_upgrading(name=workflows.SESSION)
class _Session(workflows.SessionWorkflow):
    @workflow.run
    async def run(self, start: workflows.SessionStart) -> None:
        await super().run(start)


@_upgrading(name=workflows.DESCRIBE)
class _Describe(workflows.DescribeWorkflow):
    @workflow.run
    async def run(self, options: workflows.Options) -> str:
        return await super().run(options)


VARIANTS: dict[type, type] = {
    workflows.CellWorkflow: _Cell,
    workflows.SessionWorkflow: _Session,
    workflows.DescribeWorkflow: _Describe,
}
