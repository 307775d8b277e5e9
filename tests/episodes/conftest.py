from functools import cache

import pytest

from tests.episodes.support import write_agent


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """The folder of a family's model."""
    root = tmp_path_factory.mktemp("agents")
    written = cache(lambda family: write_agent(root / family, family))
    return lambda family="sdar": written(family)
