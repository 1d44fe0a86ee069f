"""What earlier versions stored must still be read. Add a folder for each format; never edit one."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from codemode import Tool, sync
from codemode.testing import replay

FORMAT_1 = Path(__file__).with_name("format_1")
VALUE = [{"total": 250.5, "scan": b"\0\xff", "serial": 2**70}, "Zoë", "refunded", "denied"]


def shop(done):
    def handler(name, output):
        def handle(args, ctx):
            done.append((name, args, ctx.call_id))
            return output

        return handle

    return [
        Tool("look_up", "", {"type": "object"}, handler("look_up", VALUE[0])),
        Tool("refund", "", {"type": "object"}, handler("refund", "refunded"), approval=True),
    ]


def restore(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.executescript(script)
    else:
        with pytest.importorskip("psycopg").connect(url) as database:
            database.execute(re.sub(r"\bX'(\w*)'", r"decode('\1', 'hex')", script))


def test_a_database_of_format_1_gives_its_values_and_resumes_its_paused_cell(database_url):
    restore(database_url, (FORMAT_1 / "database.sql").read_text(encoding="utf-8"))
    done = []
    with sync.Runtime(shop(done), storage=database_url) as runtime, runtime.session("s") as session:
        assert session.exec("load('customer')").value == "Zoë"
        first, second = session.pending()
        result = session.resume(first.cell_id, approve=[first.id], deny={second.id: "no"})
    assert result.value == VALUE and "asking" not in result.output
    assert done == [("refund", first.input, "x/code-2")]
    assert first.input["amount"] == 250.5


def test_a_journal_file_of_format_1_replays():
    assert replay(FORMAT_1 / "journal.jsonl").value == VALUE
