import json

import pytest


@pytest.fixture
def call(run):
    """Call a parser in a cell, and give its value or its complaint."""

    def call(function, *arguments):
        result = run(f"{function}(...{json.dumps(arguments)})")
        return result.error.message if result.error else result.value

    return call
