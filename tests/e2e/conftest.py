"""The fixtures that all end-to-end tests share."""

from collections.abc import Iterator

import pytest

pytest.register_assert_rewrite("harness")

from harness import Lab  # noqa: E402


@pytest.fixture
def lab() -> Iterator[Lab]:
    """A scratch folder to run farblock in. A daemon that crashed in it fails the test."""
    with Lab() as made:
        yield made
