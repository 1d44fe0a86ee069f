"""What the tests of `apply_patch` share."""

import os
import stat
from contextlib import contextmanager

from codemode import sync
from codemode.workspace import Workspace


def wrap(body):
    return f"*** Begin Patch\n{body}\n*** End Patch\n"


def snapshot(folder):
    """The kind, mode and content of everything below it."""
    found = {}
    for path in folder.rglob("*"):
        mode = path.lstat().st_mode
        content = path.read_bytes() if stat.S_ISREG(mode) else None
        found[str(path.relative_to(folder))] = (
            mode,
            path.readlink() if path.is_symlink() else content,
        )
    return found


class Folder:
    def __init__(self, root, session):
        self.root, self.session = root, session

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )

    def files(self):
        found = snapshot(self.root).items()
        return {name: content for name, (mode, content) in found if not stat.S_ISDIR(mode)}

    def send(self, patch):
        return self.session.call("apply_patch", patch)

    def apply(self, body):
        call = self.send(wrap(body))
        assert call.status == "ok", call.output
        return call.output

    def updated(self, content, chunks):
        self.write({"f": content})
        self.apply(f"*** Update File: f\n{chunks}")
        data = (self.root / "f").read_bytes()
        return data.decode() if isinstance(content, str) else data

    def refusal(self, patch):
        """Also checks that nothing has changed, in the root or beside it."""
        before, descriptors = snapshot(self.root.parent), len(os.listdir("/dev/fd"))  # noqa: PTH208
        call = self.send(patch)
        assert call.status == "failed", call.output
        assert call.output.endswith("\nNo file was changed.")
        assert snapshot(self.root.parent) == before
        assert len(os.listdir("/dev/fd")) <= descriptors  # noqa: PTH208
        return call.output


@contextmanager
def folder_in(parent):
    (root := parent / "root").mkdir()
    with (
        Workspace(root) as workspace,
        sync.Runtime(workspace.tools()) as runtime,
        runtime.session() as session,
    ):
        yield Folder(root, session)
