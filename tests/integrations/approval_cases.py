"""What every adapter does with `pay`, which the framework gates when `amount` is over 10."""

CELL = """
    await tools.pay({amount: 1});
    const both = [20, 25].map(amount => tools.pay({amount}).catch(error => error.message));
    text(await Promise.all(both));
    await tools.pay({amount: 2});
    await tools.pay({amount: 50});
"""


async def check_inline(make_mode, run, user_of):
    paid, asked = [], []

    def approver(approval, ctx):
        asked.append((approval.tool, approval.input["amount"], user_of(ctx.deps)))
        return approval.input["amount"] != 25 or "too odd"

    async with make_mode(paid, approver=approver) as mode:
        text = await run(mode, CELL)
    assert "Script completed" in text and "did not run: too odd" in text
    assert sorted(asked) == [("pay", amount, "ann") for amount in (20, 25, 50)]
    assert paid == [1, 20, 2, 50]


async def check_pause(make_mode, run):
    paid = []
    async with make_mode(paid, conversation=lambda ctx: "chat") as mode:
        assert "Script paused" in await run(mode, CELL)
        yes, no = await mode.pending(conversation="chat")
        assert (yes.tool, yes.input, paid) == ("pay", {"amount": 20}, [1])

        for stranger in ("other", None):
            assert await mode.pending(conversation=stranger) == []
            refused = await mode.resume(yes.cell_id, approve=[yes.id], conversation=stranger)
            assert not refused.success and paid == [1]

        second = await mode.resume(yes.cell_id, approve=[yes.id], deny={no.id: "too odd"})
        assert second.status == "paused" and "did not run: too odd" in second.output
        again = await mode.resume(yes.cell_id, approve=[yes.id])
        assert again.text == second.text and paid == [1, 20, 2]

        (last,) = await mode.pending()
        for _ in range(2):
            assert (await mode.resume(last.cell_id, approve=[last.id])).status == "completed"
        assert await mode.pending() == []
    assert paid == [1, 20, 2, 50]


async def check_always(mode, run, paid):
    async with mode:
        assert "Script paused" in await run(mode, "tools.pay({amount: 1})")
        (approval,) = await mode.pending()
        assert paid == []
        assert (await mode.resume(approval.cell_id, approve=[approval.id])).success
    assert paid == [1]
