import io

import pytest

import widelimit as wl


@pytest.fixture(scope="session")
def read():
    """read_table for the contents of a file."""

    def read(content, **options):
        content = content.encode() if isinstance(content, str) else content
        return wl.read_table(io.BytesIO(content), **options)

    return read
