"""The fixtures that all end-to-end tests share, and which tests run, in what order."""

from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import pytest

pytest.register_assert_rewrite("harness", "nvme_host")

import vhost_guest  # noqa: E402
from harness import BUILD, Lab, skip_required  # noqa: E402

# Each keeps one core busy for minutes and uses little of the host, so they start first and the
# quick tests run beside them.
LONG_GUESTS = ("test_rdma.py", "test_nvme_linux.py", "test_nfs.py")

_cache = BUILD / "CMakeCache.txt"
if _cache.exists() and "FARBLOCK_PYTHON:BOOL=OFF" in _cache.read_text():
    collect_ignore_glob = ["test_python*.py"]


class WithoutPython(pytest.Module):
    def collect(self) -> NoReturn:
        skip_required("this build has no Python package; install python3-dev and pybind11-dev")


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Session) -> pytest.Module | None:
    if module_path.match("test_python*") and not any(BUILD.glob("python/farblock/_native*.so")):
        return WithoutPython.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(tryfirst=True)  # Before -m looks at the markers.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The other slow tests and guests depend on timeouts, or load the machine."""
    for item in items:
        if item.path.name not in LONG_GUESTS and any(
            item.get_closest_marker(name) for name in ("slow", "guest")
        ):
            item.add_marker("alone")
    order = {name: index for index, name in enumerate(LONG_GUESTS)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))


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
