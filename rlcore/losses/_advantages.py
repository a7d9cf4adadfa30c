"""From rewards to advantages.

Inputs are tensors, arrays or lists, and results are tensors. Masked places may hold anything, and
come back as 0. Any other value that is not finite is an error, which costs one wait for the device
per call.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._checks import check_int
from .._distributed import Group, all_reduce_sum, collectively, group_size, wire_device

Numbers = Tensor | np.ndarray | Sequence[Any]


class _Masked(NamedTuple):
    values: Tensor  # float64, and 0 where masked
    live: Tensor  # bool
    dtype: torch.dtype  # of a result


def _as_tensor(name: str, data: Numbers) -> Tensor:
    """What is not made of tensors becomes float64, in which None is NaN."""
    if isinstance(data, Tensor):
        return data
    wanted = f"{name} must be a tensor, an array or a rectangular list of numbers"
    try:
        if (
            isinstance(data, list | tuple)
            and data
            and all(isinstance(item, Tensor) for item in data)
        ):
            return torch.stack(list(data))
        array = np.array(data, dtype=np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{wanted}: {error}") from None
    if array.ndim == 0:
        raise TypeError(f"{wanted}, not {data!r}")
    return torch.from_numpy(array)


def _read(name: str, data: Numbers, mask: Numbers | None) -> _Masked:
    values = _as_tensor(name, data)
    live = (
        torch.ones_like(values, dtype=torch.bool) if mask is None else _as_tensor("mask", mask) != 0
    )
    # An empty list has no width to compare.
    if live.shape != values.shape and (live.numel() or values.numel()):
        raise ValueError(f"mask must be {list(values.shape)}, not {list(live.shape)}")
    live = live.to(values.device).reshape(values.shape)
    double = (
        data.dtype == np.float64
        if isinstance(data, np.ndarray)
        else getattr(data, "dtype", None) is torch.float64
    )
    return _Masked(
        torch.where(live, values.detach().double(), 0),
        live,
        torch.float64 if double else torch.float32,
    )


def _check_finite(**tensors: Tensor) -> None:
    if torch.stack([values.isfinite().all() for values in tensors.values()]).all():
        return
    for name, values in tensors.items():
        values = torch.atleast_1d(values)
        for place in (~values.isfinite()).nonzero()[:1].tolist():
            where = f"row {place[0]}" + (f", column {place[1]}" if len(place) > 1 else "")
            raise ValueError(
                f"{name} has {values[tuple(place)].item()} at {where}; replace it, "
                "or mask it with mask="
            )


def group_advantages(
    rewards: Numbers,
    group_size: int | None = None,
    *,
    mask: Numbers | None = None,
    leave_one_out: bool = False,
    normalize: bool = True,
    eps: float = 1e-6,
) -> Tensor:
    """Each reward less its group's mean, over the group's sample standard deviation if `normalize`.

    A group is `group_size` adjacent rewards, by default the last dimension. With `leave_one_out`,
    the mean is that of the others. Masked episodes count in no statistic. A group whose rewards are
    all equal gets exact zeros.
    """
    check_int("group_size", group_size, optional=True)
    values, live, dtype = _read("rewards", rewards, mask)
    _check_finite(rewards=values)
    shape = values.shape
    size = group_size or max(1, shape[-1])
    if values.numel() % size:
        raise ValueError(f"{values.numel()} rewards do not divide into groups of {size}")
    values, live = values.reshape(-1, size), live.reshape(-1, size)
    values = torch.where(
        live, values - torch.where(live, values, -math.inf).amax(1, keepdim=True), 0
    )
    count = live.sum(1, keepdim=True)
    centred = (values - values.sum(1, keepdim=True) / count.clamp(min=1)) * live
    others = (count - 1).clamp(min=1)
    advantages = centred * count / others if leave_one_out else centred
    if normalize:
        advantages = advantages / (
            (centred.square().sum(1, keepdim=True) / others).sqrt() + eps
        ).clamp(min=1e-300)
    return advantages.view(shape).to(dtype)


def gae(
    rewards: Numbers,
    values: Numbers,
    mask: Numbers | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation: advantages and returns, [B, S].

    `values[:, t]` is the value before token t and `rewards[:, t]` the reward for it; rewards of
    shape [B] go to each row's last live token. Masked tokens, such as tool output, take no time. An
    episode ends at its last live token.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"gamma and lam must be in [0, 1], not {gamma} and {lam}")
    values, live, dtype = _read("values", values, mask)
    if values.shape == (0,):  # an empty list, on a rank with no rows
        values, live = values.view(0, 0), live.view(0, 0)
    rewards = _as_tensor("rewards", rewards).to(values.device)
    if values.ndim != 2 or rewards.shape not in (values.shape, values.shape[:1]):
        shapes = f"{list(values.shape)} and {list(rewards.shape)}"
        raise ValueError(f"values must be [B, S] and rewards that or [B], not {shapes}")
    rewards = _read("rewards", rewards, live if rewards.ndim == 2 else live.any(1)).values
    _check_finite(rewards=rewards, values=values)
    if rewards.ndim == 1:
        is_last = live & (live.cumsum(1) == live.sum(1, keepdim=True))
        rewards = torch.where(is_last, rewards[:, None], 0)
    # With the live tokens moved to the front, the recurrence is a scan that takes log2(S) steps.
    order = (~live).to(torch.uint8).argsort(dim=1, stable=True)
    front = values.gather(1, order)
    advantages = rewards.gather(1, order) - front
    advantages[:, :-1] += gamma * front[:, 1:]
    step = 1
    while step < values.shape[1]:
        advantages[:, :-step] += (gamma * lam) ** step * advantages[:, step:]
        step *= 2
    advantages = torch.zeros_like(advantages).scatter_(1, order, advantages)
    return advantages.to(dtype), (advantages + values).to(dtype)


def whiten(
    values: Numbers, mask: Numbers | None = None, *, group: Group = None, eps: float = 1e-8
) -> Tensor:
    """(values - mean) / sqrt(sample variance + eps), with statistics over all ranks of `group`.

    With a group it is a collective, and bad input on one rank raises the same error on all.
    """
    with collectively([group]) if group_size(group) > 1 else contextlib.nullcontext():
        values, live, dtype = _read("values", values, mask)
        _check_finite(values=values)
        eps = float(eps)

    def total(*parts: Tensor) -> Tensor:
        sums = torch.stack([part.sum(dtype=torch.float64) for part in parts])
        if group_size(group) > 1:
            sums = all_reduce_sum(sums.to(wire_device(group, sums.device)), group).to(sums.device)
        return sums

    count, summed = total(live, values)
    centred = (values - summed / count.clamp(min=1)) * live
    return (centred / (total(centred.square())[0] / (count - 1).clamp(min=1) + eps).sqrt()).to(
        dtype
    )
