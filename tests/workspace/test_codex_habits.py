import pytest
from shells import needs_landlock, once, shell_in

pytestmark = [pytest.mark.anyio, once]

LINE = r"echo `id` $HOME \d é"


def heredoc(section, tag="'EOF'"):
    return f"apply_patch <<{tag}\n*** Begin Patch\n{section}\n*** End Patch\nEOF\n"


async def test_a_patch_may_come_as_a_shell_command(tmp_path):
    async with shell_in(tmp_path) as shell:
        add = heredoc(f"*** Add File: a.txt\n+{LINE}", tag="EOF")
        output = await shell.output(f"mkdir sub && cd sub && {add}cat a.txt", login=True)
        assert output.endswith(f"Success. Updated the following files:\nA a.txt\n{LINE}\n")

        update = f"*** Begin Patch\n*** Update File: ../sub/a.txt\n-{LINE}\n+new\n*** End Patch"
        await shell.output(f"apply_patch '{update}'", workdir="sub")
    assert (tmp_path / "sub/a.txt").read_text() == "new\n"


async def test_such_a_patch_cannot_leave_the_root(tmp_path):
    (root := tmp_path / "root").mkdir()
    async with shell_in(root, confine=False) as shell:
        result = await shell.run("cd .. && " + heredoc("*** Add File: out.txt\n+x"))
    assert result["exit_code"] == 1 and "No file was changed." in result["output"]
    assert not (tmp_path / "out.txt").exists()


@needs_landlock
async def test_asking_for_more_rights_grants_none(tmp_path):
    (root := tmp_path / "root").mkdir()
    asks = {"justification": "Please.", "prefix_rule": ["touch"]}
    async with shell_in(root) as shell:
        result = await shell.run("touch in ../out", sandbox_permissions="require_escalated", **asks)
    assert result["exit_code"] == 1
    assert (root / "in").exists() and not (tmp_path / "out").exists()
