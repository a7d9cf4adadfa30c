"""From rewards to advantages. Masked places may hold anything, and come back as 0."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._checks import check_int
from .._distributed import Group, all_reduce_sum, group_size, wire_device


def _prepare(values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, torch.dtype]:
    """The values in float64 with zeros where masked, the mask, and the dtype of the result."""
    if mask is not None and mask.shape != values.shape:
        raise ValueError(f"mask must be {list(values.shape)}, not {list(mask.shape)}")
    mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask.to(values.device) != 0
    return torch.where(mask, values.detach().double(), 0), mask, torch.promote_types(values.dtype, torch.float32)


def group_advantages(
    rewards: Tensor,
    group_size: int | None = None,
    *,
    mask: Tensor | None = None,
    leave_one_out: bool = False,
    normalize: bool = True,
    eps: float = 1e-6,
) -> Tensor:
    """Each reward less its group's mean, over the group's sample standard deviation if `normalize`.

    A group is `group_size` adjacent rewards, by default the last dimension. With `leave_one_out`, the mean is that of
    the others. Masked episodes count in no statistic. A group whose rewards are all equal gets exact zeros.
    """
    check_int("group_size", group_size, optional=True)
    values, live, dtype = _prepare(rewards, mask)
    size = group_size or max(1, rewards.shape[-1])
    if rewards.numel() % size:
        raise ValueError(f"{rewards.numel()} rewards do not divide into groups of {size}")
    values, live = values.reshape(-1, size), live.reshape(-1, size)
    values = torch.where(live, values - torch.where(live, values, -math.inf).amax(1, keepdim=True), 0)
    count = live.sum(1, keepdim=True)
    centred = (values - values.sum(1, keepdim=True) / count.clamp(min=1)) * live
    others = (count - 1).clamp(min=1)
    advantages = centred * count / others if leave_one_out else centred
    if normalize:
        advantages = advantages / ((centred.square().sum(1, keepdim=True) / others).sqrt() + eps).clamp(min=1e-300)
    return advantages.view(rewards.shape).to(dtype)


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor | None = None, *, gamma: float = 1.0, lam: float = 0.95
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation: advantages and returns, [B, S].

    `values[:, t]` is the value before token t and `rewards[:, t]` the reward for it; rewards of shape [B] go to each
    row's last live token. Masked tokens, such as tool output, take no time. An episode ends at its last live token.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"gamma and lam must be in [0, 1], not {gamma} and {lam}")
    if values.ndim != 2 or rewards.shape not in (values.shape, values.shape[:1]):
        shapes = f"{list(values.shape)} and {list(rewards.shape)}"
        raise ValueError(f"values must be [B, S] and rewards that or [B], not {shapes}")
    values, live, dtype = _prepare(values, mask)
    if rewards.ndim == 1:
        rewards = torch.where(live.cumsum(1) == live.sum(1, keepdim=True), rewards[:, None], 0)
    # With the live tokens moved to the front, the recurrence is a scan that takes log2(S) steps.
    order = (~live).to(torch.uint8).argsort(dim=1, stable=True)
    front = values.gather(1, order)
    advantages = _prepare(rewards, live)[0].gather(1, order) - front
    advantages[:, :-1] += gamma * front[:, 1:]
    step = 1
    while step < values.shape[1]:
        advantages[:, :-step] += (gamma * lam) ** step * advantages[:, step:]
        step *= 2
    advantages = torch.zeros_like(advantages).scatter_(1, order, advantages)
    return advantages.to(dtype), (advantages + values).to(dtype)


def whiten(values: Tensor, mask: Tensor | None = None, *, group: Group = None, eps: float = 1e-8) -> Tensor:
    """(values - mean) / sqrt(sample variance + eps), with statistics over all ranks of `group` (two all-reduces)."""
    values, live, dtype = _prepare(values, mask)

    def total(*parts: Tensor) -> Tensor:
        sums = torch.stack([part.sum(dtype=torch.float64) for part in parts])
        if group_size(group) > 1:
            sums = all_reduce_sum(sums.to(wire_device(group, sums.device)), group).to(sums.device)
        return sums

    count, summed = total(live, values)
    centred = (values - summed / count.clamp(min=1)) * live
    return (centred / (total(centred.square())[0] / (count - 1).clamp(min=1) + eps).sqrt()).to(dtype)
