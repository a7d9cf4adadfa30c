"""Routes that no router would choose, and transformers' model made to follow them."""

import contextlib
from unittest import mock

import torch

from tests import tiny as t


def random_routes(batch, layers=2, experts=4, k=2, seed=0):
    """As from a sampler, rows with a common prefix have the same routes there, but in any order. A tenth are -1."""
    routes = torch.full((*batch["input_ids"].shape, layers, k), -1)
    generator, drawn = torch.Generator().manual_seed(seed), {}
    for row, (ids, length) in enumerate(zip(batch["input_ids"].tolist(), batch["input_lengths"].tolist())):
        for token in range(length - 1):
            chosen = torch.rand(layers, experts, generator=generator).argsort()[:, :k]
            chosen[torch.rand(layers, generator=generator) < 0.1] = -1
            chosen = drawn.setdefault(tuple(ids[: token + 1]), chosen)
            routes[row, token] = chosen[:, torch.randperm(k, generator=generator)]
    return routes


@contextlib.contextmanager
def forced(model, routes, router=None):
    """Yields a list that gains each MoE layer's experts [B, S, k], in rising order.

    `router` replaces the family's own. From the logits, it gives the experts' weights, and the scores that choose.
    """
    used = []

    def forward_of(gate, given):
        def forward(hidden):
            logits, _, experts = type(gate).forward(gate, hidden)
            wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
            weights = wide.sigmoid() if hasattr(gate, "e_score_correction_bias") else wide.softmax(1)
            if router is not None:
                weights, scores = router(wide)
                experts = scores.topk(gate.top_k).indices
            experts = experts.where(given < 0, given)
            used.append(experts.sort().values.view(*routes.shape[:2], -1))
            weights = weights.gather(1, experts)
            weights = weights / weights.sum(1, keepdim=True) if getattr(gate, "norm_topk_prob", True) else weights
            return logits, weights.to(logits.dtype) * getattr(gate, "routed_scaling_factor", 1), experts

        return forward

    gates = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    with contextlib.ExitStack() as stack:
        for gate, given in zip(gates, routes.flatten(0, 1).unbind(1), strict=True):
            stack.enter_context(mock.patch.object(gate, "forward", forward_of(gate, given)))
        yield used


def expected(folder, batch, routes, router=None, model=None):
    """`tiny.expected` under these routes, and as "routes" the experts that all tokens went to."""
    model = model or t.transformers_model(folder)
    with forced(model, routes, router) as used:
        return t.expected(folder, batch, model=model) | {"routes": torch.stack(used, 2)}
