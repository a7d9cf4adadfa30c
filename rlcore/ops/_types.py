"""Options and results of the ops."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .._checks import check_int, check_positive
from .._distributed import Group


@dataclass(frozen=True)
class Sampling:
    """The distribution that tokens are drawn from: temperature, then top-k, then top-p on what
    top-k left.

    Top-p keeps the smallest set whose mass reaches p. Ties at either threshold are all kept.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.temperature == 0:
            raise ValueError(
                "temperature 0 defines no logprobs; to decode greedily, "
                "use MegatronGeneration(greedy=True)"
            )
        check_positive("temperature", self.temperature)
        check_int("top_k", self.top_k, optional=True)
        check_positive("top_p", self.top_p)
        if self.top_p > 1:
            raise ValueError(f"top_p must be at most 1, not {self.top_p}")


@dataclass(frozen=True)
class VocabShard:
    """Which columns of the vocabulary this rank holds.

    `group` is the tensor-parallel group; None means unsharded, never the world. Columns at or past
    `vocab_size` are padding. `start` is the id of the first local column, by default rank x local
    width.
    """

    group: Group = None
    vocab_size: int | None = None
    start: int | None = None

    def __post_init__(self) -> None:
        if self.group is not None and not hasattr(self.group, "rank"):
            raise TypeError(
                f"group must be a process group that holds this rank, not {self.group!r}"
            )
        check_int("vocab_size", self.vocab_size, optional=True)
        check_int("start", self.start, 0, optional=True)


@dataclass(frozen=True)
class TokenScores:
    """float32, and 0 where masked.

    Logprobs have the targets' shape. The other fields have one value per position, if asked for.
    """

    logprobs: Tensor
    # Over the whole vocabulary; with `support`, only if asked for.
    untruncated_logprobs: Tensor | None
    entropy: Tensor | None = None
    # An old pickle lacks these two, and reads the class's defaults.
    rest_logprobs: Tensor | None = None
    teacher_kl: Tensor | None = None


@dataclass(frozen=True)
class TopK:
    """[..., k] in falling order, the lower id first among ties, and 0 where masked."""

    logits: Tensor  # float32, after soft cap and temperature
    logprobs: Tensor  # float32; -inf outside the top-k and top-p set of `sampling`
    indices: Tensor  # int64 global ids
