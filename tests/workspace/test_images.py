import base64
import os

import pytest

from codemode import Runtime
from codemode.workspace import Workspace

pytestmark = pytest.mark.anyio

HEADS = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff\xe0",
    "image/gif": b"GIF89a",
    "image/webp": b"RIFF\n\0\0\0WEBPVP8 ",
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
async def session(root):
    async with (
        Workspace(root) as workspace,
        Runtime(workspace.tools()) as runtime,
        runtime.session() as session,
    ):
        yield session


async def test_the_media_type_comes_from_the_bytes(root, session):
    for media_type, data in HEADS.items():
        (root / "shot.png").write_bytes(data)
        result = await session.exec("image(await tools.view_image({path: 'shot.png'}))")
        block = result.content[-1]
        assert (block.mime_type, base64.b64decode(block.data)) == (media_type, data)
        assert block.detail == "high"


async def test_a_direct_call_shows_the_image(root, session):
    (root / "shot").write_bytes(HEADS["image/gif"])
    arguments = {"path": str(root / "shot"), "detail": "original"}
    call = {"type": "tool_use", "id": "t1", "name": "view_image", "input": arguments}
    reply = await session.respond("anthropic", [call])
    assert reply.results[0].output["detail"] == "original"
    [block] = reply.items[0]["content"][0]["content"]
    assert block["source"] == {"type": "base64", "media_type": "image/gif", "data": "R0lGODlh"}


async def test_the_largest_image_fits_in_a_cell_and_a_larger_one_is_refused(root, session):
    cell = "image(await tools.view_image({path: 'large'}))"
    (root / "large").write_bytes(HEADS["image/png"].ljust(10 << 20))
    assert len(base64.b64decode((await session.exec(cell)).content[-1].data)) == 10 << 20
    (root / "large").write_bytes(HEADS["image/png"].ljust((10 << 20) + 1))
    assert "over the limit of 10 MiB" in (await session.exec(cell)).text


async def test_what_is_no_image_inside_the_root_is_refused(root, session):
    (root.parent / "secret.png").write_bytes(HEADS["image/png"])
    (root / "link.png").symlink_to("../secret.png")
    (root / "drawing.svg").write_text("<svg/>")
    (root / "empty.png").touch()
    (root / "folder").mkdir()
    os.mkfifo(root / "pipe.png")
    faults = {
        "../secret.png": "outside the workspace",
        str(root.parent / "secret.png"): "outside the workspace",
        "link.png": "through a link",
        "drawing.svg": "is no PNG, JPEG, GIF or WebP image",
        "empty.png": "is no PNG",
        "folder": "It is a folder",
        "pipe.png": "not a regular file",
        "missing.png": "Cannot read missing.png: No such file",
        "": "is no path",
    }
    for path, fault in faults.items():
        call = await session.call("view_image", {"path": path})
        assert call.status == "failed"
        assert fault in call.output
