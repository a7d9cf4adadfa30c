"""Each loss against its paper's formula, written out in scalars."""

import math
import random
import statistics

import pytest
import torch
from torch.testing import assert_close

import rlcore
from rlcore import ClippedPolicyLoss, Sampling, Scores, Totals

MASK = torch.tensor([[0, 1, 1, 1, 0], [0, 0, 1, 0, 0], [0, 1, 1, 0, 1], [0, 0, 0, 0, 0]]).bool()
ROWS = [row.nonzero()[:, 0].tolist() for row in MASK[:3]]
TOTALS = Totals(10, 4)  # other microbatches hold the rest


def field(seed, spread=0.6):
    """Not finite wherever it is masked."""
    values = -1 + spread * torch.randn(MASK.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.masked_fill(~MASK, math.inf if seed % 2 else math.nan)


def clip(x, low, high):
    return min(max(x, low), high)


def by_the_papers(loss, new, untruncated, entropy, batch):
    total = 0
    for row, tokens in enumerate(ROWS):
        advantage = batch["advantages"][row]
        for t in tokens:
            ratio = (new[row, t] - batch["old_logprobs"][row, t]).exp()
            if loss.ratio == "sequence":  # GSPO: the geometric mean of the tokens' ratios
                ratio = math.prod((new[row, u] - batch["old_logprobs"][row, u]).exp() for u in tokens) ** (
                    1 / len(tokens)
                )
            bounded = clip(ratio, 1 - loss.clip_low, 1 + loss.clip_high)
            gain = (
                torch.as_tensor(bounded, dtype=torch.float64).item() * advantage * new[row, t]
                if loss.cispo
                else min(ratio * advantage, bounded * advantage)
            )
            if loss.dual_clip and advantage < 0:
                gain = max(gain, loss.dual_clip * advantage)
            if loss.importance_cap:
                gain = gain * min(
                    math.exp(batch["old_logprobs"][row, t] - batch["sampler_logprobs"][row, t]), loss.importance_cap
                )
            r = (batch["reference_logprobs"][row, t] - untruncated[row, t]).exp()
            kl = {"k1": -r.log(), "k2": r.log() ** 2 / 2, "k3": r - 1 - r.log()}[loss.kl_estimator]
            term = -gain + loss.kl_coef * kl - loss.entropy_coef * entropy[row, t]
            total = total + (term / TOTALS.tokens if loss.average == "token" else term / len(tokens) / TOTALS.sequences)
    return total


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_low": 0.1, "clip_high": 0.9, "average": "sequence"},
        {"dual_clip": 1.3},
        {"ratio": "sequence", "average": "sequence", "clip_low": 0.4},
        {"cispo": True, "clip_low": 1.0},
        {"importance_cap": 1.1},
        *({"kl_coef": 0.3, "kl_estimator": name} for name in ("k1", "k2", "k3")),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", [0, 10, 20])
def test_policy_loss(options, seed):
    loss = ClippedPolicyLoss(**{"kl_coef": 0.01, "entropy_coef": 0.05} | options)
    inputs = [field(seed + index).requires_grad_() for index in range(3)]
    batch = {
        name: field(seed + index)
        for index, name in enumerate(["old_logprobs", "sampler_logprobs", "reference_logprobs"], 3)
    }
    batch["advantages"] = torch.tensor([1.5, -1.0, -0.5, math.nan], dtype=torch.float64)
    (got, metrics), wanted = loss(Scores(MASK, *inputs), batch, TOTALS), by_the_papers(loss, *inputs, batch)
    assert_close((got, *torch.autograd.grad(got, inputs)), (wanted, *torch.autograd.grad(wanted, inputs)))
    assert all(getattr(value, "value", value).isfinite() for value in metrics.values())


def test_policy_metrics():
    mask, ratios = torch.ones(1, 4, dtype=torch.bool), torch.tensor([[2.0, 2.0, 0.5, 1.0]])
    old = torch.full((1, 4), -3.0)
    batch = {"old_logprobs": old, "advantages": torch.tensor([[1.0, -1, -1, 1]]), "reference_logprobs": old}
    batch["sampler_logprobs"] = old + torch.tensor([0.1, -0.3, 0, 0])
    loss, metrics = ClippedPolicyLoss(kl_estimator="k1")(
        Scores(mask, old + ratios.log(), entropy=-old), batch, Totals(4, 1)
    )
    assert loss.item() == pytest.approx((-1.2 + 2 + 0.8 - 1) / 4)
    wanted = {
        "clip_fraction": 0.5,
        "ratio_min": 0.5,
        "ratio_max": 2,
        "kl": math.log(2) / 4,
        "entropy": 3,
        "unreachable_tokens": 0,
    }
    wanted |= {"sampler_mismatch": 0.1, "sampler_mismatch_max": 0.3, "approx_kl": (1.5 - math.log(2)) / 4}
    assert {name: float(getattr(value, "value", value)) for name, value in metrics.items()} == pytest.approx(
        wanted, abs=1e-6
    )


@pytest.mark.parametrize(
    "loss", [rlcore.NLLLoss(), ClippedPolicyLoss(kl_coef=0.1), ClippedPolicyLoss(on_policy=True, cispo=True)]
)
def test_a_truncated_token_adds_nothing_but_stays_in_the_denominator(loss):
    results = []
    for mask in (torch.tensor([[True, True]]), torch.tensor([[False, True]])):
        logits = torch.tensor([[[3.0, 2, 1, 0]] * 2], requires_grad=True)
        scores = rlcore.token_logprobs(logits, torch.tensor([[3, 0]]), mask=mask, sampling=Sampling(top_k=2))
        batch = {
            "advantages": torch.ones(1),
            "old_logprobs": scores.logprobs.detach(),
            "reference_logprobs": scores.logprobs.detach() - 1,
        }
        value, metrics = loss(Scores(mask, scores.logprobs, scores.untruncated_logprobs), batch, Totals(2, 1))
        assert metrics["unreachable_tokens"] == mask[0, 0] and all(
            getattr(x, "value", x).isfinite() for x in metrics.values()
        )
        results.append((value, torch.autograd.grad(value, logits)[0]))
    assert_close(*results)
    assert results[0][1].any()


@pytest.mark.parametrize(("mask", "mean", "gradient"), [([True, False], 2, [1, 0]), ([False, False], 0, [0, 0])])
def test_nan_in_a_masked_place(mask, mean, gradient):
    values = torch.tensor([[2.0, math.nan]], requires_grad=True)
    totals = rlcore.count_totals([{"input_ids": [[0, 0, 0]], "token_mask": [[False, *mask]]}])
    loss, _ = rlcore.NLLLoss()(Scores(torch.tensor([mask]), -values), {}, totals)
    assert loss.item() == mean and torch.autograd.grad(loss, values)[0].tolist() == [gradient]


def test_value_loss():
    values, old, returns = field(0).requires_grad_(), field(1), field(2)
    got, metrics = rlcore.ClippedValueLoss(0.3)(
        Scores(MASK, values=values), {"old_values": old, "returns": returns}, TOTALS
    )
    errors = [
        ((v - r) ** 2, (o + clip(v - o, -0.3, 0.3) - r) ** 2) for v, o, r in zip(values[MASK], old[MASK], returns[MASK])
    ]
    wanted = sum(map(max, errors)) / 2 / TOTALS.tokens
    assert_close((got, *torch.autograd.grad(got, values)), (wanted, *torch.autograd.grad(wanted, values)))
    assert 0 < metrics["value_clip_fraction"] == sum(b > a + 1e-12 for a, b in errors) / TOTALS.tokens


def test_dpo_loss():
    new, reference = field(0), field(1)
    got, metrics = rlcore.DPOLoss(0.5, label_smoothing=0.1)(
        Scores(MASK, new), {"reference_logprobs": reference}, TOTALS
    )
    margin = 0.5 * ((new - reference)[0, ROWS[0]].sum() - (new - reference)[1, ROWS[1]].sum()).item()
    preferred = 1 / (1 + math.exp(-margin))  # the second pair has an empty row
    assert got.item() == pytest.approx(-(0.9 * math.log(preferred) + 0.1 * math.log(1 - preferred)) / 2)
    assert metrics["reward_margin"].item() == pytest.approx(margin / 2) and metrics["accuracy"] == (margin > 0) / 2


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize(
    ("renormalize", "p", "q"), [(False, [0.5, 0.3, 0.2], [0.1, 0.3, 0.6]), (True, [5 / 8, 3 / 8], [1 / 4, 3 / 4])]
)
def test_distillation_loss(direction, renormalize, p, q):
    teacher = torch.tensor([[[0.5, 0.3, 0.0], [math.nan] * 3]]).log()
    student = torch.tensor([[[0.1, 0.3, 0.2], [math.nan] * 3]]).log().requires_grad_()
    scores = Scores(torch.tensor([[True, False]]), candidate_logprobs=student)
    got, _ = rlcore.DistillationLoss(direction, renormalize)(scores, {"topk_logprobs": teacher}, Totals(2, 1))
    p, q = (p, q) if direction == "forward" else (q, p)
    assert got.item() == pytest.approx(sum(a * math.log(a / b) for a, b in zip(p, q)) / 2, abs=1e-6)
    assert torch.autograd.grad(got, student)[0].isfinite().all()


def test_group_advantages():
    rewards = torch.tensor([1, 0, math.nan, 5, 5, 5, 0.1, 0.1, 0.1, 3, 1, 8])
    mask = torch.tensor([1, 1, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1])
    last = [(reward - 4) / statistics.stdev([3, 1, 8]) for reward in (3, 1, 8)]
    advantages = rlcore.group_advantages(rewards, 3, mask=mask)
    assert (
        advantages.tolist() == pytest.approx([0.5**0.5, -(0.5**0.5), *[0] * 7, *last], abs=1e-5)
        and not advantages[2:9].any()
    )
    left_out = rlcore.group_advantages(rewards.view(4, 3), mask=mask.view(4, 3), leave_one_out=True, normalize=False)
    assert left_out.tolist() == [[1, -1, 0], [0, 0, 0], [0, 0, 0], [3 - 4.5, 1 - 5.5, 8 - 2]]


@pytest.mark.parametrize("seed", range(10))
def test_gae(seed):
    draw = random.Random(seed)
    gamma, lam, rewards, values = draw.choice([1, 0.9]), draw.choice([0, 0.7, 1]), field(seed), field(seed + 1)
    given = rewards
    if seed % 2:
        given, rewards = torch.tensor([1.0, 2, 3, math.nan]), torch.zeros_like(rewards)
        rewards[[0, 1, 2], [tokens[-1] for tokens in ROWS]] = given[:3].double()
    wanted = torch.zeros_like(values)
    for row, tokens in enumerate(ROWS):
        following = [*values[row, tokens[1:]], 0]
        deltas = [rewards[row, t] + gamma * after - values[row, t] for t, after in zip(tokens, following)]
        for index, t in enumerate(tokens):
            wanted[row, t] = sum((gamma * lam) ** step * delta for step, delta in enumerate(deltas[index:]))
    assert_close(rlcore.gae(given, values, MASK, gamma=gamma, lam=lam), (wanted, wanted + values.masked_fill(~MASK, 0)))
