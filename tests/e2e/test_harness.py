"""A sanitizer's report fails a test, even one that ignores the exit status."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Lab

FAULTY = """
#include <climits>
int main(int count, char** words) {
  int* numbers = new int[1]{INT_MAX};
  switch (words[1][0]) {
    case 'o': return numbers[count];
    case 'u': return numbers[0] + count;
    case 'l': for (int i = 0; i < 100; ++i) numbers = new int[1];
  }
  delete[] numbers;
}
"""


@pytest.fixture(scope="module")
def faulty() -> Iterator[Path]:
    with Lab() as lab:
        lab.run_program(os.environ.get("CXX", "c++"), "-fsanitize=address,undefined",
                        "-fno-sanitize-recover=all", "-xc++", "-", "-o", "faulty", input=FAULTY)
        lab.run_program("./faulty", "none")
        yield lab.path("faulty")


@pytest.mark.parametrize("fault, words", [
    ("overflow", "heap-buffer-overflow"), ("undefined", "undefined-behavior"), ("leak", "leaked"),
])
def test_a_report_fails_the_test(faulty: Path, fault: str, words: str) -> None:
    with pytest.raises(pytest.fail.Exception, match=words), Lab() as lab:
        lab.run_program(faulty, fault, status=None)
