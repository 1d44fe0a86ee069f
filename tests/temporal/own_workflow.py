"""A user's workflow. Temporal's sandbox imports this file afresh."""

from temporalio import workflow

from codemode.temporal import exec_in_workflow


@workflow.defn
class Report:
    @workflow.run
    async def run(self, source: str) -> str:
        return (await exec_in_workflow(source, session_id="s")).output
