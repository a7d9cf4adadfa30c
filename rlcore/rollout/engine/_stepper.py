"""One pass of an engine: plan it, run it, and give each request its token."""

from __future__ import annotations

from collections.abc import Callable

from ..._checks import warn_once
from ..._distributed import group_rank
from ..._hashing import digest
from ._cache import fills_the_device, rank_budget
from ._draw import Draw, Drawn, NotFiniteError
from ._lockstep import Intent, Lockstep
from ._requests import Request
from ._runner import ModelRunner
from ._scheduler import EMPTY_PASS, CacheSize, CacheTooSmallError, Scheduler
from ._settings import EngineSettings


class _StopError(RuntimeError):
    """A stop function has failed, and every rank of the replica knows."""

    def __init__(self, named: Exception) -> None:
        self.named = named  # an error that says on which rank


class Stepper:
    def __init__(self, settings: EngineSettings, ranks: Lockstep) -> None:
        self._settings, self._ranks = settings, ranks
        self.scheduler = Scheduler(
            settings.max_batch,
            settings.reuse_prefixes,
            settings.records_routes,
            # Pages that only wait for reuse should not crowd out the caller's other work.
            reuse_share=0.5 if fills_the_device(settings, settings.view.device.type) else 1,
        )
        self.runner = ModelRunner(settings)
        self._replica_number = group_rank(settings.view.dp)
        self._longest = 0  # of the sequences so far

        # Another pipeline stage may have recurrent layers where this one has none.
        state_bytes = ranks.most(self.runner.cache.state_bytes)
        self._is_recurrent = state_bytes > 0
        # What `cache_bytes` holds, or None if that follows the free memory.
        self._fixed_limit: CacheSize | None = None
        if settings.cache_bytes is not None:
            if settings.cache_bytes < state_bytes:
                raise ValueError(
                    f"cache_bytes={settings.cache_bytes} is less than one sequence's "
                    f"recurrent state, which takes {state_bytes} bytes"
                )
            self._fixed_limit = self._cache_limit()
        self.fixed_page_limit = None if self._fixed_limit is None else self._fixed_limit.pages

    def drop_cache(self) -> None:
        """No request is lost: the running ones start again."""
        self.scheduler.drop_pages()
        self.runner.clear()

    def drop_cache_if_idle(self) -> None:
        if not self.scheduler.unfinished and not self._settings.reuse_prefixes:
            self.drop_cache()

    def advance_while(self, busy: Callable[[], bool], version: int) -> None:
        failure = None
        with self.runner.decoding():
            while self._ranks.anyone(busy(), failure):
                failure = self._advance(version)
        self._warn_past_context()

    def advance_once(self, version: int) -> None:
        with self.runner.decoding():
            failure = self._advance(version)
        self._ranks.anyone(True, failure)
        self._warn_past_context()

    def _advance(self, version: int) -> Exception | None:
        """Returns a failure after which the replica's ranks are still in step, and so can tell
        other replicas.
        """
        try:
            self._run_pass(version)
        except BaseException as error:
            self.drop_cache()  # it may be half written
            if isinstance(error, _StopError):
                return error.named
            if isinstance(error, NotFiniteError | CacheTooSmallError):
                return RuntimeError(str(error))
            raise
        self.drop_cache_if_idle()
        return None

    def _run_pass(self, version: int) -> None:
        step = EMPTY_PASS
        try:
            if self.scheduler.unfinished:
                step = self.scheduler.plan(self._cache_limit)
        except CacheTooSmallError:
            # Other replicas may be waiting for this one's experts.
            self.runner.run(EMPTY_PASS, [])
            raise
        drawing = [(request, work.span) for work in step.work for request in work.drawing]
        requests = [request for request, _ in drawing]
        drawn = self.runner.run(step, list(map(self._draw_for, requests)))
        reasons = self._finish_reasons(requests, drawn)

        for (request, span), result, reason in zip(drawing, drawn, reasons):
            if result.kept_ids is not None:
                request.add_kept_ids(result.kept_ids)
            if self.runner.routes is not None:
                request.add_routes(self.runner.routes.read(span, request.routed))
            request.token_ids.append(result.token)
            request.logprobs.append(result.logprob)
            request.versions.append(version)
            request.finish_reason = reason
        if step.work:
            self.scheduler.end_pass()
        lengths = [span.stop + 1 for _, span in drawing]  # with the new token
        self._longest = max([self._longest, *lengths])

    def _cache_limit(self) -> CacheSize:
        """What fits on every rank of the replica. The states take their part first."""
        if self._fixed_limit is not None:
            return self._fixed_limit
        cache, budget = self.runner.cache, rank_budget(self._settings)
        states = self._ranks.least(cache.states_within(budget)) if self._is_recurrent else 0
        return CacheSize(self._ranks.least(cache.pages_within(budget, states)), states)

    def _draw_for(self, request: Request) -> Draw:
        settings, uniform = self._settings, None
        if not settings.greedy:
            key = (
                f"{settings.seed} {self._replica_number} {request.request_id} "
                f"{len(request.token_ids)}"
            )
            uniform = (digest(key) >> 11) / 2**53  # the 53 of its 64 bits that a float can hold
        return Draw(request.rules.sampling or settings.sampling, uniform)

    def _finish_reasons(self, requests: list[Request], drawn: list[Drawn]) -> list[str]:
        """As they will be once each request has its token."""
        reasons: list[str] = []

        def decide() -> Intent:
            tokens = [result.token for result in drawn]
            reasons.extend(map(self._finish_reason, requests, tokens))
            return Intent({"stop functions' answers": reasons})

        with_stop_function = [request for request in requests if request.rules.stop is not None]
        if not with_stop_function:
            decide()
            return reasons
        try:  # the caller's code may fail, or answer differently, on one rank
            self._ranks.begin("stop", decide, peers=[])
        except Exception as error:
            raise _StopError(error) from None
        return reasons

    def _finish_reason(self, request: Request, token: int) -> str:
        """Empty if the request goes on."""
        settings, rules = self._settings, request.rules
        stop_ids = settings.stop_token_ids if rules.stop_token_ids is None else rules.stop_token_ids
        if token in stop_ids:
            return "stop"
        try:
            if rules.stop is not None and rules.stop([*request.token_ids, token]):
                return "stop"
        except Exception as error:
            raise RuntimeError(
                f"the stop function of request {request.request_id} raised {error!r}"
            ) from error
        final_length = settings.final_length(len(request.prompt_ids), rules)
        return "length" if request.length + 1 >= final_length else ""

    def _warn_past_context(self) -> None:
        """After a call's last collective, since a warning may be turned into an error."""
        context = self._settings.view.cores[0].max_sequence_length
        if self._longest > context:
            warn_once(
                f"a sequence is longer than the model's context of {context} tokens; "
                "max_length= can end it"
            )
