"""How the ranks of a collective call go on together or raise together, and compare what they were
given.

    with collectively(groups) as ranks:
        check_int("step", step)  # if this raises on one rank, the block raises on all
        ranks.compare({"step": step})  # and so it does if the ranks differ here
        sizes = ranks.gather(size)
    total = sum(sizes)

The ranks meet once, where the block ends. Blocks nest: an inner one's error goes on to the outer
one's ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from ._collectives import gather_objects
from ._groups import Group, own_rank

Settings = dict[str, Any]  # plain values, by the name that an error gives them

_T = TypeVar("_T")
_KEPT_ERROR_TYPES = (TypeError, ValueError, OSError, RuntimeError)


class RankPair(NamedTuple):
    """A setting on the first rank that has it, and on another."""

    name: str
    first_rank: int
    first: Any
    rank: int
    value: Any


Rule = Callable[[RankPair], str | None]  # says how the two values differ, if they do


def must_be_equal(pair: RankPair) -> str | None:
    if pair.first == pair.value or _as_lists(pair.first) == _as_lists(pair.value):
        return None
    return (
        f"{pair.name} is {pair.first} on rank {pair.first_rank}, "
        f"but {pair.value} on rank {pair.rank}"
    )


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


class _Claim(NamedTuple):
    team: Hashable
    settings: Mapping[str, Any]


class _Failure(NamedTuple):
    """An error in a form that always pickles."""

    kind: type[Exception]
    message: str


class _Report(NamedTuple):
    """What a rank brings to the end of a block."""

    rank: int
    failure: _Failure | None
    claims: list[_Claim]
    values: list[Any]


class collectively:
    """A block that all ranks in the product of orthogonal `groups` run.

    Each must make the same calls of `compare` and `gather` in it, in the same order. Send only
    small values.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._rank = own_rank()
        self._first_rank = self._rank
        self._claims: list[_Claim] = []
        self._rules: list[tuple[Rule, Callable[[str], None] | None]] = []
        self._values: list[Any] = []
        self._gathered: list[list[Any]] = []

    def compare(
        self,
        settings: Mapping[str, Any],
        *,
        team: Hashable = None,
        rule: Rule = must_be_equal,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        """A difference among the ranks that name the same `team` is a ValueError, or else goes to
        `warn`.

        A rank may leave a setting out.
        """
        self._claims.append(_Claim(team, settings))
        self._rules.append((rule, warn))

    def gather(self, value: _T) -> list[_T]:
        """Returns a list that has every rank's value once the block has ended, with the last group
        outermost.
        """
        self._values.append(value)
        self._gathered.append([])
        return self._gathered[-1]

    def speak_for(self, inner: collectively) -> None:
        """From here on, messages name the first rank of an inner block, so that all its ranks get
        the same one.
        """
        self._rank = inner._first_rank

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            own = _Report(self._rank, None, self._claims, self._values)
        elif isinstance(error, Exception):
            own = _Report(self._rank, _as_failure(error, self._rank), [], [])
        else:
            return  # an interrupt must not wait for other ranks
        reports: list[_Report] = gather_objects(own, self._groups)
        self._first_rank = reports[0].rank

        for report in reports:
            if report.failure is not None:
                raise _on_all_ranks(*report.failure) from error
        if len({(len(report.claims), len(report.values)) for report in reports}) > 1:
            raise _on_all_ranks(
                ValueError, f"ranks {[report.rank for report in reports]} make different calls"
            )
        for index, (rule, warn) in enumerate(self._rules):
            if difference := _find_difference(
                [(report.rank, report.claims[index]) for report in reports], rule
            ):
                if warn is None:
                    raise _on_all_ranks(ValueError, difference)
                warn(difference)
        for index, gathered in enumerate(self._gathered):
            gathered.extend(report.values[index] for report in reports)


def raise_on_all(failure: Exception | None, groups: Sequence[Group]) -> None:
    """For an error that a rank has held back, because others were waiting for it in a
    collective.
    """
    with collectively(groups):
        if failure is not None:
            raise failure


def _find_difference(claims: list[tuple[int, _Claim]], rule: Rule) -> str | None:
    firsts: dict[tuple[Hashable, str], tuple[int, Any]] = {}
    for rank, (team, settings) in sorted(claims, key=lambda claim: claim[0]):
        for name, value in settings.items():
            first_rank, first = firsts.setdefault((team, name), (rank, value))
            if rank != first_rank and (
                difference := rule(RankPair(name, first_rank, first, rank, value))
            ):
                return difference
    return None


def _as_failure(error: Exception, rank: int) -> _Failure:
    if hasattr(error, "names_its_ranks"):
        return _Failure(type(error), str(error))
    kind = next((kind for kind in _KEPT_ERROR_TYPES if isinstance(error, kind)), RuntimeError)
    cause = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
    return _Failure(kind, f"rank {rank}: {cause}")


def _on_all_ranks(kind: type[Exception], message: str) -> Exception:
    """It is marked, so that an outer block passes it on unchanged."""
    error = kind(message)
    error.names_its_ranks = True  # type: ignore[attr-defined]
    return error
