"""Remote atomics against ucx_perftest's, on one word that nobody else changes.

A latency is the mean time from one post to the next, each after the last one's result. For a rate,
several are in flight. Both tools get every old value.
"""

from itertools import product

from model import Case

from cases.fabric import ADDRESSES, MODES, Contest, level_with

UCX_ATOMICS = {"fetch-add": "ucp_fadd", "compare-swap": "ucp_cswap"}


class AtomicContest(Contest):
    @property
    def trips(self) -> int:
        return 1

    @property
    def ucx_test(self) -> str:
        return UCX_ATOMICS[self.operation]


def against_ucx(operation: str, provider: str, mode: str) -> Case:
    contest = AtomicContest(provider, operation, mode, 8)
    return Case(f"atomic-{provider}-{operation}-{mode}", f"{provider}, {operation}, {mode}",
                contest.ours, {"ucx_perftest": contest.ucx}, level_with("ucx_perftest", mode),
                on_request=operation != "fetch-add")


CASES = [against_ucx(*case) for case in product(UCX_ATOMICS, ADDRESSES, MODES)]
