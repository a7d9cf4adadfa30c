"""Generation with the training model's own weights."""

from __future__ import annotations

import copy
import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import _storage
from .._checks import check_choice, check_int, check_type
from .._distributed import (
    all_reduce_sum,
    gather_objects,
    gather_or_raise,
    group_rank,
    own_rank,
    run_or_raise,
    same_on_all_ranks,
    wire_device,
)
from .._megatron import ModelView, backward_calls, check_decodable, experts_span_batches, gather_parameters, scoring
from ..ops import Sampling
from ._decoder import Decoder, LastToken
from ._kv_cache import Prefill
from ._requests import Queue, Request
from ._types import STATE_FORMAT, Rollout, check_format


class MegatronGeneration:
    """`model.generate`, with continuous batching, on any layout that the model trains on.

    The ranks of one model replica make the same calls with the same prompts. Replicas work alone, except under expert
    parallelism or `overlap_param_gather`: there all make the same calls, each with its own prompts or with none.

    `greedy` takes the likeliest token, and reports its logprob under `sampling`. `kv_cache` says what `sleep` does with
    the cache of unfinished requests: "recompute" it with the new weights, "keep" it, or "offload" it to the host.
    At most `max_batch` sequences run at once. A token depends on `seed`, the data-parallel rank, the request's id and
    the weights, but not on what else is running.
    """

    can_share_devices = True

    def __init__(
        self,
        model: Any,
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int,
        stop_token_ids: Iterable[int] = (),
        seed: int = 0,
        kv_cache: str = "recompute",
        greedy: bool = False,
        max_batch: int = 256,
        vocab_size: int | None = None,
    ) -> None:
        view = self._view = ModelView(model, vocab_size=vocab_size)

        def check() -> tuple[Any, ...]:
            check_type("sampling", sampling, Sampling, optional=True)
            check_int("max_new_tokens", max_new_tokens)
            check_int("seed", seed, 0)
            check_int("max_batch", max_batch)
            check_choice("kv_cache", kv_cache, ("recompute", "keep", "offload"))
            check_decodable(view)
            self._stop_ids = frozenset(self._read_ids("stop_token_ids", stop_token_ids))
            return sampling, max_new_tokens, self._stop_ids, seed, kv_cache, greedy, max_batch

        _check_same("settings", gather_or_raise(lambda: (own_rank(), check()), view.replica))
        self._max_new_tokens, self._seed, self._max_batch = max_new_tokens, seed, max_batch
        self._kv_cache, self._greedy = kv_cache, greedy
        self._decoder, self._queue = Decoder(view, sampling), Queue()
        self._peers = [view.dp] if experts_span_batches(view) else []
        self._awake, self._version = True, 0
        self._backward_calls: int | None = None
        self._checksums: list[int] = []

    @property
    def version(self) -> int:
        """The weight version that new tokens are stamped with."""
        return self._version

    @property
    def unfinished(self) -> int:
        return len(self._queue.running) + sum(map(len, self._queue.waiting))

    def generate(self, prompts: Sequence[Sequence[int]], n: int = 1) -> list[Rollout]:
        """`n` rollouts for each prompt, in prompt order. Other requests that finish meanwhile wait for `step`."""
        run_or_raise(lambda: run_or_raise(self._check_ready, self._view.replica), self._peers)
        ids = set(self._queue.add(run_or_raise(lambda: self._read_prompts(prompts, n), self._peers), n))
        queue = self._queue
        self._gather_weights()
        while self._anyone(sum(request.request_id in ids for request in queue.finished) < len(ids)):
            self._advance()
        own = sorted((r for r in queue.finished if r.request_id in ids), key=lambda request: request.request_id)
        queue.finished = [request for request in queue.finished if request.request_id not in ids]
        return [request.rollout() for request in own]

    def submit(self, prompts: Sequence[Sequence[int]], n: int = 1) -> list[int]:
        """Queues `n` samples of each prompt, which share one prefill. Returns an id per sample, in prompt order."""
        return self._queue.add(self._read_prompts(prompts, n), n)

    def step(self) -> list[Rollout]:
        """Adds one token to each running sequence, starts waiting ones, and returns those that have finished."""
        self._check_ready()
        if self._backward_calls != backward_calls(self._view):
            self._gather_weights()
        if self._anyone(self.unfinished > 0):
            self._advance()
        return self._hand_out()

    def drain(self) -> list[Rollout]:
        """Finishes every request."""
        self._check_ready()
        self._gather_weights()
        while self._anyone(self.unfinished > 0):
            self._advance()
        return self._hand_out()

    def sleep(self) -> None:
        """Pauses. Unfinished requests go on after `wake`."""
        self._awake = False
        if self._kv_cache == "recompute":
            self._drop_cache()
        elif self._kv_cache == "offload":
            for storage in _storage.storages_of(self._decoder.cache.layers.values()):
                _storage.release(storage)
        _storage.return_memory(self._view.device)

    def wake(self, version: int | None = None) -> None:
        """Resumes with weights of `version`, by default the last. Awake and with the same weights, changes nothing."""
        version = self._version if version is None else version
        check_int("version", version, self._version)
        self._view.check_resident(training=False)
        for storage in _storage.storages_of(self._decoder.cache.layers.values()):
            _storage.restore(storage)
        self._awake, self._version = True, version
        self._gather_weights()

    def state_dict(self) -> dict[str, Any]:
        """The version and all requests not yet handed out, as plain data. Their cache is recomputed after loading."""
        return {"format": STATE_FORMAT, "version": self._version, "queue": self._queue.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state)
        self._drop_cache()
        self._version, self._queue = state["version"], Queue.from_state(copy.deepcopy(state["queue"]))

    def _check_ready(self) -> None:
        if not self._awake:
            raise RuntimeError("the engine is asleep; call wake(version) first")
        self._view.check_resident(training=False)

    def _gather_weights(self) -> None:
        """Also finds out whether they have changed, however that happened."""
        view = self._view
        gather_parameters(view.chunks)
        self._backward_calls = backward_calls(view)
        if self._kv_cache == "recompute":
            words = (p.detach().flatten().view(torch.int16) for core in view.cores for p in core.parameters())
            checksums = torch.stack([each.sum(dtype=torch.int16) for each in words]).tolist()
            if any(gather_objects(checksums != self._checksums, view.replica)):
                self._drop_cache()
            self._checksums = checksums

    def _drop_cache(self) -> None:
        self._queue.restart_running()
        self._decoder.cache.layers.clear()

    def _anyone(self, busy: bool) -> bool:
        """Experts serve the other replicas too, so an idle one keeps stepping while any is busy."""
        for group in self._peers:
            busy = bool(all_reduce_sum(torch.tensor([int(busy)], device=wire_device(group)), group))
        return busy

    def _advance(self) -> None:
        queue = self._queue
        running = [LastToken(request.token_ids[-1], request.length - 1) for request in queue.running]
        groups = queue.admit(self._max_batch)
        prefills = [Prefill(group[0].prompt_ids + group[0].token_ids, len(group)) for group in groups]
        queue.running += [request for group in groups for request in group]
        uniforms = None if self._greedy else list(map(self._uniform, queue.running))
        try:
            with scoring(self._view, gather=False):
                tokens, logprobs = self._decoder.advance(running, prefills, uniforms)
        except BaseException:
            self._drop_cache()  # half written, but no request is lost
            raise
        for request, token, logprob in zip(queue.running, tokens, logprobs):
            request.token_ids.append(token)
            request.logprobs.append(logprob)
            request.versions.append(self._version)
            if token in self._stop_ids:
                request.finish_reason = "stop"
            elif len(request.token_ids) >= self._max_new_tokens:
                request.finish_reason = "length"
        movers, gaps = queue.retire()
        self._decoder.cache.move(movers, gaps, max((queue.running[gap].length for gap in gaps), default=0))
        if not self.unfinished:
            self._drop_cache()

    def _uniform(self, request: Request) -> float:
        key = f"{self._seed} {group_rank(self._view.dp)} {request.request_id} {len(request.token_ids)}"
        return (int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 11) / 2**53

    def _hand_out(self) -> list[Rollout]:
        finished, self._queue.finished = self._queue.finished, []
        return [request.rollout() for request in finished]

    def _read_ids(self, name: str, ids: Any) -> list[int]:
        try:
            values = [operator.index(value) for value in (ids.tolist() if hasattr(ids, "tolist") else ids)]
        except TypeError:
            raise TypeError(f"{name} must be a list of token ids, not {ids!r:.60}") from None
        size = self._view.vocab_size
        if bad := [value for value in values if not 0 <= value < size]:
            raise ValueError(f"{name} has the id {bad[0]}, outside the vocabulary of {size}")
        return values

    def _read_prompts(self, prompts: Sequence[Sequence[int]], n: int) -> list[list[int]]:
        lists: list[list[int]] = []

        def read() -> tuple[int, Any]:
            check_int("n", n)
            lists.extend(self._read_prompt(f"prompt {index}", prompt) for index, prompt in enumerate(prompts))
            return own_rank(), hashlib.sha256(repr((lists, int(n))).encode()).digest()

        _check_same("prompts", gather_or_raise(read, self._view.replica))
        return lists

    def _read_prompt(self, name: str, prompt: Any) -> list[int]:
        ids, core = self._read_ids(name, prompt), self._view.cores[0]
        if not ids:
            raise ValueError(f"{name} is empty")
        has_limit = core.position_embedding_type == "learned_absolute"
        if has_limit and len(ids) + self._max_new_tokens > core.max_sequence_length:
            raise ValueError(f"{name} and max_new_tokens exceed the model's {core.max_sequence_length} positions")
        return ids


def _check_same(what: str, values: list[tuple[int, Any]]) -> None:
    (first_rank, first), *others = values
    for rank, value in others:
        if value != first:
            message = f"ranks {first_rank} and {rank} hold one model replica, but their {what} differ"
            raise same_on_all_ranks(ValueError(message))
