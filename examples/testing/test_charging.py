from codemode.testing import assert_calls


def test_a_busy_bank_fails_the_cell(run_cell, flaky_charge):
    result = run_cell("await tools.charge({order: 7, cents: 4200})", [flaky_charge])

    assert "the bank is busy" in result.error.message
    assert_calls(result, [("charge", {"order": 7, "cents": 4200})])


def test_bad_arguments_never_reach_the_bank(run_cell, flaky_charge):
    result = run_cell("await tools.charge({order: 7, cents: 'all'})", [flaky_charge])

    assert "Invalid arguments" in result.error.message
    assert flaky_charge.calls == []
