"""Many small checks on one set of ranks, each with its own outcome, since starting ranks takes longer than they do.

A module-scoped fixture returns `checks.run(...)`, and a test parametrized over `checks` calls `assert_passed`.
"""

import functools
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.ranks import run_ranks


class Checks(dict):
    """Functions by name. Each takes what the set-up returned, and must leave it fit for any of the others."""

    def add(self, check):
        self[check.__name__] = check
        return check

    def each(self, cases):
        """Like `add`, once per case, which becomes the check's second argument."""

        def add(check):
            for case in cases:
                self[f"{check.__name__}-{case}"] = functools.partial(_with_case, check, case)
            return check

        return add

    def run(self, size, set_up, *args, **options):
        """Calls `set_up(*args)` on `size` ranks, then every check. After one fails, the rest get fresh ranks."""
        outcomes = Outcomes()
        while pending := [name for name in self if name not in outcomes]:
            with tempfile.TemporaryDirectory() as folder:
                failure = None
                try:
                    checks = [self[name] for name in pending]
                    run_ranks(size, _run_in_turn, set_up, args, checks, Path(folder), **options)
                except AssertionError as error:
                    failure = str(error)
                reached = max((int(marker.name) for marker in Path(folder).iterdir()), default=None)
            if failure is not None and reached in (None, len(pending)):
                pytest.fail(f"outside the checks, {failure}", pytrace=False)
            outcomes |= dict.fromkeys(pending[:reached])
            if failure is not None:
                outcomes[pending[reached]] = failure
        return outcomes


class Outcomes(dict):
    """For each check, None or what went wrong."""

    def assert_passed(self, name):
        if self[name] is not None:
            pytest.fail(self[name], pytrace=False)


def _with_case(check, case, state):
    check(state, case)


def _run_in_turn(set_up, args, checks, folder):
    def mark(passed):
        dist.barrier()
        (folder / str(passed)).touch()  # on every rank, since the first to fail ends the others

    state = set_up(*args)
    mark(0)
    for passed, check in enumerate(checks, 1):
        check(state)
        mark(passed)
