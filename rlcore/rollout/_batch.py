"""Episodes of one or more turns, as the rows of a training batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching import pad_kept_ids
from ._types import Rollout


class _Turn(NamedTuple):
    """A rollout whose fields are checked arrays."""

    name: str  # for errors
    row: int
    ids: np.ndarray  # prompt and completion
    start: int  # of the completion
    logprobs: np.ndarray
    kept_ids: np.ndarray | None
    routed_experts: np.ndarray | None

    @property
    def completion(self) -> slice:
        return slice(self.start, len(self.ids))


def rollouts_to_batch(episodes: Iterable[Rollout | Iterable[Rollout]]) -> dict[str, Tensor]:
    """One row per episode, padded on the right, as CPU tensors.

    Add the advantages, and train on it.

    An episode is a `Rollout`, or a list of turns: rollouts whose prompts each begin with the prompt
    and the tokens of the one before. Entry t of a field is about token t.

    - `input_ids` [B, S] and `input_lengths` [B].
    - `token_mask` [B, S]: the generated tokens of all turns.
    - `sampler_logprobs` [B, S]: 0 where masked.
    - `kept_ids` [B, S, K] and `routed_experts` [B, S, layers, k], padded with -1, if the rollouts
      have them. Where turns overlap, a position's routes are those of the earliest turn that has
      them.
    """
    if not isinstance(episodes, Iterable):
        raise TypeError(
            f"episodes must be a list, with a Rollout or a list of them each, not {_kind(episodes)}"
        )
    rows = [_read_episode(episode, row) for row, episode in enumerate(episodes)]
    turns = [turn for row in rows for turn in row]
    lengths = np.array([len(row[-1].ids) for row in rows], np.int64)
    shape = len(rows), int(lengths.max(initial=0))

    ids, mask, logprobs = (np.zeros(shape, dtype) for dtype in (np.int64, np.bool_, np.float32))
    for turn in turns:
        ids[turn.row, : len(turn.ids)] = turn.ids
        mask[turn.row, turn.completion] = True
        logprobs[turn.row, turn.completion] = turn.logprobs
    batch = {
        "input_ids": ids,
        "input_lengths": lengths,
        "token_mask": mask,
        "sampler_logprobs": logprobs,
    }
    if kept_sets := _recorded(turns, "kept_ids"):
        batch["kept_ids"] = _join_kept_sets(kept_sets, shape)
    if routes := _recorded(turns, "routed_experts"):
        batch["routed_experts"] = _join_routes(routes, shape)
    return {name: torch.from_numpy(field) for name, field in batch.items()}


def _recorded(turns: list[_Turn], field: str) -> list[tuple[_Turn, np.ndarray]]:
    """The turns that have `field`, with its value.

    One that was aborted before its first token may lack it.
    """
    found = [(turn, value) for turn in turns if (value := getattr(turn, field)) is not None]
    lacking = [turn for turn in turns if getattr(turn, field) is None and len(turn.logprobs)]
    if found and lacking:
        raise ValueError(
            f"{found[0][0].name} has {field}, but {lacking[0].name} has none; "
            "record them for all or none"
        )
    return found


def _join_kept_sets(
    kept_sets: list[tuple[_Turn, np.ndarray]], shape: tuple[int, int]
) -> np.ndarray:
    largest = max(1, *(sets.shape[1] for _, sets in kept_sets))
    field = np.full((*shape, largest), -1, np.int32)
    for turn, sets in kept_sets:
        field[turn.row, turn.completion, : sets.shape[1]] = sets
    return field


def _join_routes(routes: list[tuple[_Turn, np.ndarray]], shape: tuple[int, int]) -> np.ndarray:
    first_turn, first = routes[0]
    field = np.full((*shape, *first.shape[1:]), -1, np.int16)
    for turn, experts in routes:
        if experts.shape[1:] != first.shape[1:]:
            sizes = (
                f"{list(first.shape[1:])} in {first_turn.name}, "
                f"but {list(experts.shape[1:])} in {turn.name}"
            )
            raise ValueError(f"the layers and k of routed_experts are {sizes}")
        # An earlier turn's routes are those under which its tokens were drawn, so later turns only
        # fill gaps.
        known = field[turn.row, : len(experts)]
        np.copyto(known, experts, where=(known < 0).all(axis=2, keepdims=True))
    return field


def _read_episode(episode: Any, row: int) -> list[_Turn]:
    if isinstance(episode, Rollout):
        return [_read_turn(episode, row, f"episode {row}")]
    if not isinstance(episode, Iterable):
        raise TypeError(f"episode {row} must be a Rollout or a list of them, not {_kind(episode)}")
    turns = [
        _read_turn(rollout, row, f"episode {row}, turn {index}")
        for index, rollout in enumerate(episode)
    ]
    if not turns:
        raise ValueError(f"episode {row} has no turn")
    for before, turn in itertools.pairwise(turns):
        _check_extends(before.ids, turn)
    return turns


def _check_extends(history: np.ndarray, turn: _Turn) -> None:
    shared = min(len(history), turn.start)
    if len(differing := np.flatnonzero(history[:shared] != turn.ids[:shared])):
        at = differing[0]
        difference = f"token {at} of its prompt is {turn.ids[at]}, and was {history[at]}"
    elif shared < len(history):
        difference = f"its prompt ends before token {shared}, which was {history[shared]}"
    else:
        return
    raise ValueError(
        f"{turn.name} does not extend the turn before: {difference}. Re-tokenizing the history, "
        "or a chat template "
        "that rewrites it, often causes this. Append to the earlier turn's ids, "
        "or pass this turn as its own episode"
    )


def _read_turn(rollout: Any, row: int, name: str) -> _Turn:
    if not isinstance(rollout, Rollout):
        raise TypeError(f"{name} must be a Rollout, not {_kind(rollout)}")
    try:
        prompt = _read_array("prompt_ids", rollout.prompt_ids, np.int64)
        tokens = _read_array("token_ids", rollout.token_ids, np.int64)
        logprobs = _read_array("logprobs", rollout.logprobs, np.float32)
        if prompt.ndim != 1 or tokens.ndim != 1:
            raise ValueError("prompt_ids and token_ids must have one dimension")
        if logprobs.shape != tokens.shape:
            raise ValueError(
                f"logprobs must be [{len(tokens)}], one per token, not {list(logprobs.shape)}"
            )
        kept_ids = _read_kept_sets(rollout.kept_ids, len(tokens))
        routes = _read_routes(rollout.routed_experts, len(prompt), len(tokens))
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{name}: {error}"
        ) from None
    return _Turn(
        name, row, np.concatenate([prompt, tokens]), len(prompt), logprobs, kept_ids, routes
    )


def _read_kept_sets(value: Any, tokens: int) -> np.ndarray | None:
    if value is None:
        return None
    sets = pad_kept_ids([value], 0)[0].numpy()
    if len(sets) != tokens:
        raise ValueError(f"kept_ids has {len(sets)} sets for {tokens} tokens")
    return sets


def _read_routes(value: Any, prompt: int, tokens: int) -> np.ndarray | None:
    if value is None:
        return None
    routes, inputs = _read_array("routed_experts", value, np.int16), prompt + tokens - 1
    if not tokens and not routes.size and (routes.ndim != 3 or 0 in routes.shape[1:]):
        return None  # an empty list tells nothing about the layers
    # A rollout without a token may have been aborted anywhere in its prompt.
    fewest = inputs if tokens else 0
    if routes.ndim != 3 or not fewest <= len(routes) <= inputs + 1:
        wanted = f"[{inputs}, layers, k], for prompt and completion less the last token"
        raise ValueError(
            f"routed_experts must be {wanted}, or have one row more, not {list(routes.shape)}"
        )
    # Nothing was drawn under the last token's routes, so a later turn's are the ones that count.
    return routes[:inputs] if tokens else routes


def _read_array(name: str, value: Any, dtype: type[np.number]) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # numpy has no bfloat16
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be rectangular") from None
    integers = np.issubdtype(dtype, np.integer)
    if array.size and array.dtype.kind not in ("iu" if integers else "iuf"):
        raise TypeError(
            f"{name} must hold {'integers' if integers else 'numbers'}, not {value!r:.60}"
        )
    converted = array.astype(dtype, copy=False)
    if integers and converted is not array and len(wrapped := array[converted != array]):
        raise ValueError(f"{name} has {wrapped[0]}, which does not fit {dtype.__name__}")
    return converted


def _kind(value: Any) -> str:
    return type(value).__name__
