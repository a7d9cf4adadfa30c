"""Keeps an engine from reading pages that other weights have computed."""

from __future__ import annotations

from ..._distributed import gather_objects
from ..._megatron import first_bytes
from ..._megatron.step import gather_parameters
from ._lockstep import Lockstep
from ._settings import EngineSettings
from ._stepper import Stepper


class CacheValidity:
    """Remembers which weights the cache was made with, and outdates it when the model's
    `WeightState` has others.
    """

    def __init__(self, settings: EngineSettings, ranks: Lockstep, stepper: Stepper) -> None:
        self._settings, self._ranks, self._stepper = settings, ranks, stepper
        self._weights = settings.view.weights
        # Under "keep" and "offload", a running request keeps its pages whatever the weights. So
        # unless later requests reuse pages, nothing depends on whether the weights really differ.
        self._takes_checksums = settings.kv_cache == "recompute" or settings.reuse_prefixes

        # The weights of the cache. None is unknown, and so differs from any.
        self._changes: int | None = None
        self._checksums: list[int] | None = None
        self._first_bytes = b""
        self._adapters_off = self._weights.adapters_off
        self._count_writes = self._weights.count_writes()
        self._writes = self._count_writes()
        self._weights.watch_optimizers(settings.view.chunks)

    @property
    def change_was_announced(self) -> bool:
        """Then some rank of every replica knows of it, and `take_weights` is due."""
        return self._changes != self._weights.changes

    def look_for_other_changes(self) -> bool:
        """Whether this rank sees one that was not announced: a switch of the adapters, or a write
        from outside.
        """
        changed = self._adapters_off != self._weights.adapters_off
        changed = changed or self._writes != self._count_writes()
        scheduler = self._stepper.scheduler
        may_find_pages = self._settings.reuse_prefixes and scheduler.queue.waiting
        if may_find_pages and not changed and not self.change_was_announced:
            if self._checksums is None:
                changed = True
            elif scheduler.running:  # they would all wait for the checksums
                changed = first_bytes(self._stepper.runner.tensors()) != self._first_bytes
            else:
                changed = self._weights.checksums() != self._checksums
        if changed:  # so that the next call finds it again, should another rank refuse this one
            self._forget()
        return changed

    def take_weights(self, has_cache: bool) -> None:
        """Gathers them, and outdates the cache if they have changed, however that happened.

        A collective.
        """
        gather_parameters(self._settings.view.chunks)
        self._changes = self._weights.changes
        if not has_cache:
            self.drop_cache()
        elif any(
            gather_objects(
                self._update_checksums(), [*self._ranks.replica, *self._ranks.expert_peers]
            )
        ):
            self._outdate_pages()
        # The weights may have changed, so a sample that starts later must not share pages.
        elif not self._takes_checksums:
            self._stepper.scheduler.forget_prefixes()

    def before_pass(self) -> None:
        """Takes note of the weights that are about to fill the cache."""
        if self._checksums is None:
            self._update_checksums()

    def outdate_cache(self) -> None:
        self._forget()
        self._outdate_pages()

    def drop_cache(self) -> None:
        """Ranks that have not dropped theirs will at the next `take_weights`."""
        self._forget()
        self._stepper.drop_cache()

    def _forget(self) -> None:
        self._checksums = None

    def _update_checksums(self) -> bool:
        """Returns whether they differ from the cache's."""
        switched = self._adapters_off != self._weights.adapters_off
        self._adapters_off = self._weights.adapters_off
        self._count_writes = self._weights.count_writes()  # a weight may have been replaced
        self._writes = self._count_writes()
        if not self._takes_checksums:
            return False
        before, self._checksums = self._checksums, self._weights.checksums()
        self._first_bytes = first_bytes(self._stepper.runner.tensors())
        return switched or self._checksums != before

    def _outdate_pages(self) -> None:
        if self._settings.kv_cache == "recompute" or not self._stepper.scheduler.running:
            self._stepper.drop_cache()
        else:
            self._stepper.scheduler.forget_prefixes()
