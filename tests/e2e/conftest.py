"""The fixtures that all end-to-end tests share."""

from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("harness", "nvme_host")

import vhost_guest  # noqa: E402
from harness import Lab  # noqa: E402


@pytest.fixture
def lab() -> Iterator[Lab]:
    """A scratch folder to run farblock in. A daemon that crashed in it fails the test."""
    with Lab() as made:
        yield made


@pytest.fixture(scope="module", autouse=True)
def guests_closed() -> Iterator[None]:
    """The whole suite would otherwise pass the 1,024 descriptors that select() can take."""
    yield
    vhost_guest.close_all()
