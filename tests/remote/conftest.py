import pytest

from tests.remote.site import Site


@pytest.fixture
def site(bed):
    """A desk and three hosts with sshd, which share no disk."""
    return Site(bed, 3)
