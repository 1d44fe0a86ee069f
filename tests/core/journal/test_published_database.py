import pytest

from codemode import Runtime

pytestmark = pytest.mark.anyio


async def test_a_database_that_publishes_all_its_tables_can_be_used(cluster):
    """PostgreSQL then refuses to change a row that a replica could not identify."""
    cluster.rows(url := cluster.new_url(), "CREATE PUBLICATION changes FOR ALL TABLES")
    async with Runtime(storage=url) as runtime:
        assert (await runtime.session("s").exec("store('a', 1); load('a')")).value == 1
    unidentified = """
        SELECT relname FROM pg_class WHERE relname LIKE 'codemode%' AND relkind = 'r'
        AND relreplident <> 'f'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)
    """
    assert cluster.rows(url, unidentified) == []
