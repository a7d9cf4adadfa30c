"""Generation with the training model's own weights."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _storage
from .._checks import check_choice, check_int, check_type
from .._distributed import gather_objects, group_rank, run_or_raise
from .._megatron import backward_calls, check_decodable, gather_parameters, scoring, view_or_raise
from ..ops import Sampling
from ._checksum import checksums
from ._decoder import Decoder, LastToken, NotFiniteError
from ._kv_cache import Prefill
from ._lockstep import Intent, Lockstep
from ._requests import Queue, Request
from ._types import STATE_FORMAT, Rollout, check_format


class MegatronGeneration:
    """`model.generate`, with continuous batching, on any layout that the model trains on.

    The ranks of one model replica make the same calls with the same prompts. Replicas work alone, except under expert
    parallelism or `overlap_param_gather`: there all make the same calls, each with its own prompts or with none.
    `submit` concerns only the replica, and `sleep` only the rank. A refusal arrives on all ranks of the call.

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
        view = self._view = view_or_raise(model, vocab_size=vocab_size, all_replicas=False)
        run_or_raise(lambda: None, view.replica)  # meets a rank that has no model

        def check() -> Intent:
            check_type("sampling", sampling, Sampling, optional=True)
            check_int("max_new_tokens", max_new_tokens)
            check_int("seed", seed, 0)
            check_int("max_batch", max_batch)
            check_choice("kv_cache", kv_cache, ("recompute", "keep", "offload"))
            check_decodable(view)
            self._stop_ids = frozenset(self._read_ids("stop_token_ids", stop_token_ids))
            settings = sampling, max_new_tokens, self._stop_ids, seed, kv_cache, bool(greedy), max_batch
            return Intent({"settings": settings, "vocabulary sizes": view.vocab_size})

        self._ranks = Lockstep(view)
        self._ranks.begin("MegatronGeneration", check, self._ranks.weight_peers)
        self._max_new_tokens, self._seed, self._max_batch = int(max_new_tokens), int(seed), int(max_batch)
        self._kv_cache, self._greedy = kv_cache, bool(greedy)
        self._decoder, self._queue = Decoder(view, sampling), Queue()
        self._awake, self._version = True, 0
        self._backward_calls: int | None = None
        self._checksums: list[int] | None = None  # of the weights that a "recompute" cache was made with

    @property
    def version(self) -> int:
        """The weight version that new tokens are stamped with."""
        return self._version

    @property
    def unfinished(self) -> int:
        return len(self._queue.running) + sum(map(len, self._queue.waiting))

    def generate(self, prompts: Sequence[Sequence[int]], n: int = 1) -> list[Rollout]:
        """`n` rollouts for each prompt, in prompt order. Other requests that finish meanwhile wait for `step`.

        If it raises, its own requests are gone and all others remain.
        """
        queue = self._queue
        lists: list[list[int]] = []

        def check() -> Intent:
            lists.extend(self._read_prompts(prompts, n))
            return self._check_ready(prompts=(lists, int(n)))

        self._gather_weights(self._ranks.begin("generate", check, self._ranks.weight_peers))
        first = queue.next_id
        try:
            count = len(queue.add(lists, int(n)))
            self._advance_while(lambda: sum(request.request_id >= first for request in queue.finished) < count)
        except BaseException:
            queue.withdraw_from(first)
            self._drop_cache()
            raise
        own = sorted((r for r in queue.finished if r.request_id >= first), key=lambda request: request.request_id)
        queue.finished = [request for request in queue.finished if request.request_id < first]
        return [request.rollout() for request in own]

    def submit(self, prompts: Sequence[Sequence[int]], n: int = 1) -> list[int]:
        """Queues `n` samples of each prompt, which share one prefill. Returns an id per sample, in prompt order."""
        lists: list[list[int]] = []

        def check() -> Intent:
            lists.extend(self._read_prompts(prompts, n))
            return Intent({"prompts": (lists, int(n))})

        self._ranks.begin("submit", check, peers=[])
        return self._queue.add(lists, int(n))

    def step(self) -> list[Rollout]:
        """Adds one token to each running sequence, starts waiting ones, and returns those that have finished."""
        ranks, trained = self._ranks, self._backward_calls != backward_calls(self._view)
        busy = ranks.begin("step", self._check_ready, ranks.weight_peers if trained else ranks.expert_peers)
        if trained:
            self._gather_weights(busy)
        if busy:
            if self._checksums is None:
                self._checksums = self._checksum_weights()
            ranks.anyone(busy, failure=self._advance())
        return self._hand_out()

    def drain(self) -> list[Rollout]:
        """Finishes every request."""
        self._gather_weights(self._ranks.begin("drain", self._check_ready, self._ranks.weight_peers))
        self._advance_while(lambda: self.unfinished > 0)
        return self._hand_out()

    def sleep(self) -> None:
        """Pauses. Unfinished requests go on after `wake`."""
        self._awake = False
        if self._kv_cache == "recompute":
            self._drop_cache()
            self._checksums = None  # so that at `wake`, ranks that did not sleep drop their caches too
        elif self._kv_cache == "offload":
            for storage in _storage.storages_of(self._decoder.cache.layers.values()):
                _storage.release(storage)
        _storage.return_memory(self._view.device)

    def wake(self, version: int | None = None) -> None:
        """Resumes with weights of `version`, by default the last. If nothing is new and it is awake, does nothing."""
        version = self._version if version is None else version

        def check() -> Intent:
            check_int("version", version, self._version)
            self._view.check_resident(training=False)
            for storage in _storage.storages_of(self._decoder.cache.layers.values()):
                _storage.restore(storage)
            return Intent({}, int(version), busy=self.unfinished > 0)

        busy = self._ranks.begin("wake", check, self._ranks.weight_peers)
        if version != self._version:
            self._checksums = None
        self._gather_weights(busy)
        self._awake, self._version = True, int(version)

    def state_dict(self) -> dict[str, Any]:
        """The version and all requests not yet handed out, as plain data. Their cache is recomputed after loading."""
        return {"format": STATE_FORMAT, "version": self._version, "queue": self._queue.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The ranks of a replica load the same state. Changes nothing if it raises."""
        queue = Queue()

        def check() -> Intent:
            nonlocal queue
            check_format(state, "version", "queue")
            check_int("version", state["version"], 0)
            queue = Queue.from_state(state["queue"])
            for request in (request for group in queue.waiting for request in group):
                self._read_prompt(f"request {request.request_id}", request.prompt_ids)
                self._read_ids(f"request {request.request_id}", request.token_ids)
            return Intent({"states": queue}, int(state["version"]))

        self._ranks.begin("load_state_dict", check, self._ranks.weight_peers)
        self._drop_cache()
        self._version, self._queue, self._checksums = int(state["version"]), queue, None

    def _check_ready(self, **inputs: Any) -> Intent:
        if not self._awake:
            raise RuntimeError("the engine is asleep; call wake(version) first")
        self._view.check_resident(training=False)
        unfinished = self.unfinished
        return Intent(inputs | {"requests": (self._queue.next_id, unfinished)}, busy=unfinished > 0)

    def _gather_weights(self, busy: bool) -> None:
        """Also drops a "recompute" cache if they have changed, however that happened. Only a busy engine has one."""
        gather_parameters(self._view.chunks)
        self._backward_calls = backward_calls(self._view)
        before, self._checksums = self._checksums, self._checksum_weights() if busy else None
        sharing_weights = [*self._ranks.replica, *self._ranks.expert_peers]
        changed = busy and any(gather_objects(self._checksums != before, sharing_weights))
        if changed and self._kv_cache == "recompute":
            self._drop_cache()

    def _checksum_weights(self) -> list[int] | None:
        if self._kv_cache != "recompute":
            return None
        weights = (tensor for core in self._view.cores for tensor in (*core.parameters(), *core.buffers()))
        return checksums(weights, self._view.device)

    def _drop_cache(self) -> None:
        self._queue.restart_running()
        self._decoder.cache.layers.clear()

    def _advance_while(self, busy: Callable[[], bool]) -> None:
        failure = None
        while self._ranks.anyone(busy(), failure):
            failure = self._advance()

    def _advance(self) -> Exception | None:
        """One pass. Returns the one failure after which the ranks are still in step, and so can tell other replicas."""
        try:
            self._decode()
        except BaseException as error:
            self._drop_cache()  # half written, but no request is lost
            if not isinstance(error, NotFiniteError):
                raise
            return RuntimeError("the model's logits are not finite, so there is nothing to sample from")
        if not self.unfinished:
            self._drop_cache()
        return None

    def _decode(self) -> None:
        queue = self._queue
        running = [LastToken(request.token_ids[-1], request.length - 1) for request in queue.running]
        groups = queue.admit(self._max_batch)
        queue.running += [request for group in groups for request in group]
        prefills = [Prefill(group[0].prompt_ids + group[0].token_ids, len(group)) for group in groups]
        uniforms = None if self._greedy else list(map(self._uniform, queue.running))
        with scoring(self._view, gather=False):
            tokens, logprobs = self._decoder.advance(running, prefills, uniforms)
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
        check_int("n", n)
        return [self._read_prompt(f"prompt {index}", prompt) for index, prompt in enumerate(prompts)]

    def _read_prompt(self, name: str, prompt: Any) -> list[int]:
        ids, core = self._read_ids(name, prompt), self._view.cores[0]
        if not ids:
            raise ValueError(f"{name} is empty")
        has_limit = core.position_embedding_type == "learned_absolute"
        if has_limit and len(ids) + self._max_new_tokens > core.max_sequence_length:
            raise ValueError(f"{name} and max_new_tokens exceed the model's {core.max_sequence_length} positions")
        return ids
