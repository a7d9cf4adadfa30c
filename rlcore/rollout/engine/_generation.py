"""Generation with the training model's own weights."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._checks import check_int
from ..._distributed import Group, collectively
from ..._entry import entry_point, lasting_tensors
from ..._megatron import view_or_raise
from ...offload import return_memory
from ...ops import Sampling
from .._types import Rollout, check_format
from ._lockstep import Intent, Lockstep, Status
from ._requests import Queue, Request, StopFunction, StopFunctions
from ._settings import EngineSettings, Order, StopTokens
from ._stepper import Stepper
from ._validity import CacheValidity

_STATE_FORMAT = 2  # 1 lacks a request's own options, its metadata and what was recorded


class Usage(NamedTuple):
    computed_tokens: int  # that have gone through the model so far
    cache_bytes: int  # that this rank's cache has now
    set_backs: int  # preemptions: how often a request has lost its pages to older ones


class MegatronGeneration:
    """`model.generate`, with continuous batching and a paged cache, on any layout that the model
    trains on.

    The ranks of one model replica make the same calls with the same prompts. Replicas work alone,
    except under expert parallelism or `overlap_param_gather`: there all make the same calls, each
    with its own prompts or with none. `submit` and `abort` concern only the replica, and `sleep`
    only the rank. A refusal reaches all ranks of the call.

    `greedy` takes the likeliest token, and reports its logprob under `sampling`. `stop_token_ids`
    may be or include "eos", the checkpoint's end tokens. `max_length` ends a sequence, prompt
    included. `record` names "kept_ids" or "routed_experts", for each `Rollout` to carry. `softcap`
    caps the logits before `sampling`, as in the trainer.

    At most `max_batch` sequences run at once, within `cache_bytes` on each rank. The default is a
    GPU's free memory less a reserve for a pass, and half of the free memory on a CPU or under
    "keep" or "offload". With `reuse_prefixes`, requests find the pages of earlier prompts and
    completions, until the weights change. `kv_cache` says what `sleep` does with the cache:
    "recompute" it with the new weights, "keep" it, or "offload" it.

    A token depends on `seed`, the data-parallel rank, the request and the weights, but not on what
    else is running.
    """

    can_share_devices = True

    @entry_point
    def __init__(
        self,
        model: Any,
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int,
        stop_token_ids: StopTokens = (),
        seed: int = 0,
        kv_cache: str = "recompute",
        greedy: bool = False,
        max_batch: int = 256,
        vocab_size: int | None = None,
        cache_bytes: int | None = None,
        reuse_prefixes: bool = False,
        max_length: int | None = None,
        record: Iterable[str] = (),
        softcap: float | None = None,
    ) -> None:
        view = self._view = view_or_raise(model, vocab_size=vocab_size, all_replicas=False)
        # On a rank that passed no model, `view_or_raise` enters this block with its error.
        with collectively(view.replica):
            pass

        def check() -> Intent:
            self._settings = EngineSettings(
                view,
                sampling=sampling,
                max_new_tokens=max_new_tokens,
                stop_token_ids=stop_token_ids,
                seed=seed,
                kv_cache=kv_cache,
                greedy=greedy,
                max_batch=max_batch,
                cache_bytes=cache_bytes,
                reuse_prefixes=reuse_prefixes,
                max_length=max_length,
                record=record,
                softcap=softcap,
            )
            return Intent(self._settings.outline())

        self._ranks = Lockstep(view)
        self._ranks.begin("MegatronGeneration", check, self._ranks.weight_peers)
        view.record.samplers.add((vocab_size, self._settings.softcap))
        self._stepper = Stepper(self._settings, self._ranks)
        self._scheduler = self._stepper.scheduler
        self._awake, self._version = True, 0
        self._validity = CacheValidity(self._settings, self._ranks, self._stepper)

    @property
    def version(self) -> int:
        """The weight version that new tokens are stamped with."""
        return self._version

    @property
    def unfinished(self) -> int:
        """Of this replica's requests."""
        return self._scheduler.unfinished

    @property
    def usage(self) -> Usage:
        runner = self._stepper.runner
        return Usage(runner.computed_tokens, runner.cache.nbytes, self._scheduler.preemptions)

    @entry_point
    @lasting_tensors()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        n: int = 1,
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int | None = None,
        stop_token_ids: StopTokens | None = None,
        stop: StopFunction | None = None,
        metadata: Sequence[Any] | None = None,
    ) -> list[Rollout]:
        """`n` rollouts for each prompt, in prompt order.

        Other requests that finish meanwhile wait for `step`.

        It takes the options of `submit`. If it raises, its own requests are gone and all others
        remain.
        """
        options = {
            "sampling": sampling,
            "max_new_tokens": max_new_tokens,
            "stop_token_ids": stop_token_ids,
        }
        order, status = self._begin_order(
            "generate", prompts, n, stop=stop, metadata=metadata, **options
        )
        self._validity.take_weights(status.busy)
        scheduler, first = self._scheduler, self._scheduler.queue.next_id

        # Requests only ever join the end of the finished ones, so each is looked at once.
        own: list[Request] = []
        seen = len(scheduler.queue.finished)

        def is_busy() -> bool:
            nonlocal seen
            finished = scheduler.queue.finished
            own.extend(request for request in finished[seen:] if request.request_id >= first)
            seen = len(finished)
            return len(own) < count

        try:
            count = len(scheduler.queue.add(*order))
            self._stepper.advance_while(is_busy, self._version)
        except BaseException:
            self._stepper.drop_cache()
            scheduler.queue.withdraw_from(first)
            raise
        own.sort(key=lambda request: request.request_id)
        scheduler.queue.finished = [
            request for request in scheduler.queue.finished if request.request_id < first
        ]
        return self._rollouts(own)

    @entry_point
    def submit(
        self,
        prompts: Sequence[Sequence[int]],
        n: int = 1,
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int | None = None,
        stop_token_ids: StopTokens | None = None,
        stop: StopFunction | None = None,
        metadata: Sequence[Any] | None = None,
    ) -> list[int]:
        """Queues `n` samples of each prompt, which share its pages.

        Returns an id per sample, in prompt order.

        `sampling`, `max_new_tokens` and `stop_token_ids` replace the engine's for these requests.
        `stop` gets the generated ids after each token, and ends the request by returning true.
        `metadata` is plain data, one item per prompt, which comes back in its rollouts.
        """
        options = {
            "sampling": sampling,
            "max_new_tokens": max_new_tokens,
            "stop_token_ids": stop_token_ids,
        }
        order, _ = self._begin_order("submit", prompts, n, stop=stop, metadata=metadata, **options)
        return self._scheduler.queue.add(*order)

    @entry_point
    def abort(self, request_ids: Iterable[int]) -> None:
        """They finish with "abort" and the tokens that they have.

        One that has finished already stays as it is.
        """
        ids: set[int] = set()

        def check() -> Intent:
            if not isinstance(request_ids, Iterable):
                raise TypeError(
                    f"request_ids must be a list of ids, not {type(request_ids).__name__}"
                )
            ids.update(map(operator.index, request_ids))
            if unknown := [own for own in ids if not 0 <= own < self._scheduler.queue.next_id]:
                raise ValueError(f"no request has the id {min(unknown)}")
            return Intent({"request ids": sorted(ids)})

        self._ranks.begin("abort", check, peers=[])
        self._scheduler.abort(ids)
        self._stepper.drop_cache_if_idle()

    @entry_point
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to return, on any of the ranks that must step
        together.
        """
        own = bool(self.unfinished or self._scheduler.queue.finished)
        return self._ranks.begin(
            "busy", lambda: Intent({}, busy=own), self._ranks.weight_peers
        ).anyone_busy

    @entry_point
    @lasting_tensors()
    def step(self) -> list[Rollout]:
        """Adds one token to each running sequence, starts waiting ones, and returns those that have
        finished.
        """
        ranks, validity = self._ranks, self._validity
        announced = validity.change_was_announced

        def check() -> Intent:
            self._check_ready()
            return self._intent()._replace(new_weights=validity.look_for_other_changes())

        status = ranks.begin("step", check, ranks.expert_peers, announced=announced)
        if status.announced:
            validity.take_weights(status.busy)
        elif status.new_weights:
            validity.outdate_cache()
        if status.busy:
            validity.before_pass()
            self._stepper.advance_once(self._version)
        return self._hand_out()

    @entry_point
    @lasting_tensors()
    def drain(self) -> list[Rollout]:
        """Finishes every request."""

        def check() -> Intent:
            self._check_ready()
            return self._intent(or_reusing=True)

        self._validity.take_weights(
            self._ranks.begin("drain", check, self._ranks.weight_peers).busy
        )
        self._stepper.advance_while(lambda: self.unfinished > 0, self._version)
        return self._hand_out()

    @entry_point
    @lasting_tensors()
    def sleep(self) -> None:
        """Pauses. Unfinished requests go on after `wake`."""
        self._awake = False
        self._stepper.runner.forget_model()
        mode = self._settings.kv_cache
        # New weights are likely, so pages that only wait for reuse are not worth two copies.
        only_unused_pages = self._settings.reuse_prefixes and not self._scheduler.running
        if mode == "recompute" or (mode == "offload" and only_unused_pages):
            self._validity.drop_cache()
        elif mode == "offload":
            self._stepper.runner.cache.offload()
        return_memory(self._view.device)

    @entry_point
    @lasting_tensors()
    def wake(self, version: int | None = None) -> None:
        """Resumes with weights of `version`, by default the last.

        If nothing is new and it is awake, does nothing.
        """
        version = self._version if version is None else version

        def check() -> Intent:
            check_int("version", version, self._version)
            self._stepper.runner.check_model()
            self._stepper.runner.cache.restore()
            return Intent(
                {}, int(version), busy=self.unfinished > 0 or self._settings.reuse_prefixes
            )

        status = self._ranks.begin("wake", check, self._ranks.weight_peers)
        if version != self._version:
            self._validity.outdate_cache()
        self._validity.take_weights(status.busy)
        self._awake, self._version = True, int(version)

    def state_dict(self) -> dict[str, Any]:
        """The version and all requests not yet handed out, as plain data.

        Their cache is recomputed after loading.
        """
        return {
            "format": _STATE_FORMAT,
            "version": self._version,
            "queue": self._scheduler.paused_queue().state(),
        }

    @entry_point
    def load_state_dict(self, state: Mapping[str, Any], *, stop: StopFunctions = None) -> None:
        """The ranks of a replica load the same state. Changes nothing if it raises.

        A state holds no code. `stop` is the function for the requests that had one, or a dict of
        them by request id.
        """
        queue = Queue()

        def check() -> Intent:
            nonlocal queue
            check_format(state, "version", "queue", newest=_STATE_FORMAT)
            check_int("version", state["version"], 0)
            queue = Queue.from_state(state["queue"], stop)
            for request in queue:
                self._settings.check_request(request, self._stepper.fixed_page_limit)
            return Intent({"states": queue.outline()}, int(state["version"]))

        self._ranks.begin("load_state_dict", check, self._ranks.weight_peers)
        self._validity.drop_cache()
        self._version, self._scheduler.queue = int(state["version"]), queue

    def _begin_order(self, call: str, prompts: Any, n: int, **options: Any) -> tuple[Order, Status]:
        orders: list[Order] = []

        def check() -> Intent:
            orders.append(
                self._settings.read_order(prompts, n, self._stepper.fixed_page_limit, **options)
            )
            if call == "submit":
                return Intent(orders[0].outline())
            self._check_ready()
            return self._intent(orders[0].outline(), or_reusing=True)

        peers: Sequence[Group] = [] if call == "submit" else self._ranks.weight_peers
        status = self._ranks.begin(call, check, peers)
        return orders[0], status

    def _check_ready(self) -> None:
        if not self._awake:
            raise RuntimeError("the engine is asleep; call wake(version) first")
        self._stepper.runner.check_model()

    def _intent(self, inputs: dict[str, Any] | None = None, *, or_reusing: bool = False) -> Intent:
        """With `or_reusing`, an idle engine counts as busy if it keeps pages."""
        unfinished = self.unfinished
        busy = unfinished > 0 or (or_reusing and self._settings.reuse_prefixes)
        state = {
            "requests": (self._scheduler.queue.next_id, unfinished),
            "uses of without_lora": self._view.weights.adapters_off,
            "vocabulary sizes": self._view.vocab_size,
        }
        return Intent((inputs or {}) | state, busy=busy)

    def _hand_out(self) -> list[Rollout]:
        queue = self._scheduler.queue
        finished, queue.finished = queue.finished, []
        return self._rollouts(finished)

    def _rollouts(self, requests: list[Request]) -> list[Rollout]:
        return self._settings.hand_out(requests)
