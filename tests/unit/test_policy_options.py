"""The policy losses with the options that they share, against the papers' formulas written out in scalars."""

import math
import warnings

import pytest
import torch
from torch.testing import assert_close

from rlcore import ClippedPolicyLoss, DPPOLoss, ReinforceLoss, SamplerCorrection, SAPOLoss, Scores, Totals
from tests.unit.loss_cases import MASK, ROWS, TOTALS, assert_finite, assert_same_value_and_gradients, clip, field

LOSSES = [ClippedPolicyLoss, SAPOLoss, DPPOLoss, ReinforceLoss]
SEEDS = [0, 10, 20]


def inputs(seed):
    batch = {
        "old_logprobs": field(seed + 3),
        "sampler_logprobs": field(seed + 4),
        "reference_logprobs": field(seed + 5),
        "advantages": field(seed + 6) + 1,
    }
    return field(seed).requires_grad_(), batch


def gain(loss, new, old, advantage):
    ratio = (new - old).exp()
    if isinstance(loss, ReinforceLoss):
        return advantage * new
    if isinstance(loss, SAPOLoss):
        tau = loss.tau_positive if advantage > 0 else loss.tau_negative
        return 4 / tau / (1 + (-tau * (ratio - 1)).exp()) * advantage
    if isinstance(loss, DPPOLoss):
        weight = 0 if leaves_trust_region(loss, new, old, advantage) else min(ratio.item(), loss.ratio_cap or math.inf)
        return weight * advantage * new
    return min(ratio * advantage, clip(ratio, 1 - loss.clip_low, 1 + loss.clip_high) * advantage)


def leaves_trust_region(loss, new, old, advantage):
    distance = abs(new.exp() - old.exp())
    if advantage > 0:
        return new > old and distance > loss.tv_high
    return new < old and distance > loss.tv_low


def importance(correction, ratios):
    """One row's weights, and how many of its tokens are out of a range."""
    if correction is None:
        return [1] * len(ratios), 0

    def inside(ratio, bounds):
        return bounds is None or bounds[0] <= ratio <= bounds[1]

    row_is_kept = inside(math.prod(ratios) ** (1 / len(ratios)), correction.mask_sequences)
    weights, outside = [], 0
    for ratio in ratios if correction.level == "token" else [math.prod(ratios)] * len(ratios):
        kept = row_is_kept and inside(ratio, correction.mask)
        weights.append(kept * clip(ratio, *correction.truncate or (0, math.inf)))
        outside += not (kept and inside(ratio, correction.truncate))
    return weights, outside


def by_the_papers(loss, new, batch):
    """The loss, and the share of tokens that are out of range."""
    old = new.detach() if isinstance(loss, ReinforceLoss) else batch["old_logprobs"]
    total = out_of_range = 0
    for row, tokens in enumerate(ROWS):
        ratios = [math.exp(old[row, t] - batch["sampler_logprobs"][row, t]) for t in tokens]
        weights, outside = importance(loss.correction, ratios)
        out_of_range += outside
        count = TOTALS.tokens if loss.average == "token" else len(tokens) * TOTALS.sequences
        if loss.fixed_length:
            count = loss.fixed_length * TOTALS.sequences
        for t, weight in zip(tokens, weights):
            total = total - weight * gain(loss, new[row, t], old[row, t], batch["advantages"][row, t]) / count
    return total, out_of_range / TOTALS.tokens


def check_formula(loss, seed):
    new, batch = inputs(seed)
    got, metrics = loss(Scores(MASK, new), batch, TOTALS)
    wanted, out_of_range = by_the_papers(loss, new, batch)
    assert_same_value_and_gradients(got, wanted, new)
    assert_finite(metrics)
    assert metrics.get("sampler_out_of_range", 0) == pytest.approx(out_of_range)
    return metrics


@pytest.mark.parametrize(
    "loss",
    [
        SAPOLoss(),
        SAPOLoss(tau_positive=0.5, tau_negative=3, average="token"),
        DPPOLoss(),
        DPPOLoss(tv_low=0.05, tv_high=0.3, ratio_cap=1.1),
        ReinforceLoss(),
        ReinforceLoss(average="sequence"),
        *(kind(fixed_length=64) for kind in LOSSES),
    ],
    ids=lambda loss: type(loss).__name__,
)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_surrogate(loss, seed):
    check_formula(loss, seed)


def test_dppo_has_the_gradient_of_the_masked_ratio():
    loss, (new, batch) = DPPOLoss(tv_low=0.1, tv_high=0.1), inputs(0)
    got, metrics = loss(Scores(MASK, new), batch, TOTALS)
    tokens = list(zip(new[MASK], batch["old_logprobs"][MASK], batch["advantages"][MASK]))
    kept = [token for token in tokens if not leaves_trust_region(loss, *token)]
    wanted = -sum((now - old).exp() * advantage for now, old, advantage in kept) / TOTALS.tokens
    assert_close(torch.autograd.grad(got, new), torch.autograd.grad(wanted, new))
    assert 0 < metrics["clip_fraction"] == pytest.approx((len(tokens) - len(kept)) / TOTALS.tokens)


def test_reinforce_needs_only_advantages():
    assert ReinforceLoss().required_fields == {"advantages": "B|BS"}
    loss, _ = ReinforceLoss()(Scores(MASK, field(0)), {"advantages": torch.ones(4)}, TOTALS)
    assert_close(loss, -field(0)[MASK].sum() / TOTALS.tokens)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"level": "sequence"},
        {"truncate": (0.7, 1.3)},
        {"level": "sequence", "truncate": (0.7, 1.3)},
        {"mask": (0.5, 1.5)},
        {"level": "sequence", "mask": (0.3, 2)},
        {"mask_sequences": (0.75, 1.25)},
        {"truncate": (0, 1.2), "mask": (0.5, math.inf), "mask_sequences": (0.6, 1.5)},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", LOSSES)
def test_every_policy_loss_takes_a_correction(kind, options):
    loss = kind(correction=SamplerCorrection(**options))
    assert "sampler_logprobs" in loss.required_fields
    shares = [check_formula(loss, seed)["sampler_out_of_range"] for seed in SEEDS]
    if options.keys() - {"level"}:
        assert 0 < sum(shares) < len(SEEDS) * MASK.sum() / TOTALS.tokens


def test_an_importance_cap_is_a_truncation():
    new, batch = inputs(0)
    losses = ClippedPolicyLoss(importance_cap=1.1), ClippedPolicyLoss(correction=SamplerCorrection(truncate=[0, 1.1]))
    capped, truncated = (loss(Scores(MASK, new), batch, TOTALS)[0] for loss in losses)
    assert capped == truncated


def test_weights_stay_finite_on_long_rows_and_impossible_tokens():
    logprobs, sampler = torch.full((3, 500), -1.0, requires_grad=True), torch.full((3, 500), -1.0)
    sampler[0], sampler[1, 0] = -2, -math.inf
    logprobs = logprobs.masked_fill(torch.arange(500) == 1, -math.inf)
    correction = SamplerCorrection(level="sequence", truncate=(0.5, 2))
    weights, outside = correction.weights(logprobs, sampler, torch.ones(3, 500))
    assert weights[:, :3].tolist() == [[2, 0, 2], [2, 0, 2], [1, 0, 1]]
    assert outside.sum(1).tolist() == [499, 499, 0]
    assert not weights.requires_grad


POLICY, REFERENCE = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], dtype=torch.float64)
TRUE_KL = (POLICY * (POLICY / REFERENCE).log()).sum()
TRUE_GRADIENT = POLICY * ((POLICY / REFERENCE).log() - TRUE_KL)


def kl_penalty(loss, counts=(7, 2, 1), old=POLICY):
    """The loss and its gradient for the logits, on ten tokens in the sampler's proportions and with no advantage."""
    logits, counts = POLICY.log().requires_grad_(), torch.tensor(counts)
    ids = torch.arange(3).repeat_interleave(counts)[None]
    batch = {
        "advantages": torch.zeros(1),
        "old_logprobs": old.log()[ids],
        "sampler_logprobs": (counts.double() / 10).log()[ids],
        "reference_logprobs": REFERENCE.log()[ids],
    }
    value, _ = loss(Scores(ids >= 0, logits.log_softmax(0)[ids]), batch, Totals(10, 1))
    return value, torch.autograd.grad(value, logits)[0]


@pytest.mark.filterwarnings("ignore:the gradient of a k1 penalty")
@pytest.mark.parametrize(
    ("estimator", "wanted"), [("k1", [0, 0, 0]), ("k2", TRUE_GRADIENT.tolist()), ("k3", [0.6, -0.1, -0.5])]
)
def test_the_gradient_of_a_plain_kl_estimate(estimator, wanted):
    _, gradient = kl_penalty(ClippedPolicyLoss(kl_coef=1, kl_estimator=estimator))
    assert gradient.tolist() == pytest.approx(wanted)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
@pytest.mark.parametrize("kind", LOSSES)
def test_unbiased_kl_has_the_true_gradient_and_the_estimates_value(kind, estimator):
    value, gradient = kl_penalty(kind(kl_coef=1, kl_estimator=estimator, unbiased_kl=True))
    assert gradient.tolist() == pytest.approx([0.5908, -0.3015, -0.2894], abs=1e-4)
    assert_close(gradient, TRUE_GRADIENT)
    assert_close(value, (POLICY * (POLICY / REFERENCE).log().square()).sum() / 2 if estimator == "k2" else TRUE_KL)


@pytest.mark.parametrize(("counts", "correction"), [((5, 3, 2), None), ((2, 2, 6), SamplerCorrection())])
def test_unbiased_kl_stays_so_on_tokens_of_an_old_policy_or_of_a_sampler(counts, correction):
    loss = ClippedPolicyLoss(kl_coef=1, unbiased_kl=True, correction=correction)
    old = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
    assert_close(kl_penalty(loss, counts, old), (TRUE_KL, TRUE_GRADIENT))


def test_a_k1_penalty_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="unbiased_kl=True") as caught:
        ClippedPolicyLoss(kl_coef=0.1, kl_estimator="k1")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("options", [{"kl_coef": 0}, {"unbiased_kl": True}, {"kl_estimator": "k3"}], ids=str)
def test_other_penalties_do_not_warn(options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        ClippedPolicyLoss(**{"kl_coef": 0.1, "kl_estimator": "k1"} | options)
    assert not caught


@pytest.mark.parametrize(
    ("estimator", "unbiased", "far_term", "near_term", "near_slope"),
    [
        ("k3", False, 10, math.e - 2, 1 - math.e),
        ("k3", True, 10, math.e - 2, -1),
        ("k2", False, 10, 0.5, -1),
        ("k1", True, -10, -1, -1),
    ],
)
def test_kl_clamp_bounds_each_tokens_term(estimator, unbiased, far_term, near_term, near_slope):
    logprobs = torch.tensor([[-20.0, -2.0]], requires_grad=True)
    batch = {"advantages": torch.zeros(1), "reference_logprobs": torch.full((1, 2), -1.0)}
    loss = ClippedPolicyLoss(on_policy=True, kl_coef=1, kl_estimator=estimator, unbiased_kl=unbiased, kl_clamp=10)
    value, metrics = loss(Scores(logprobs < 0, logprobs), batch, Totals(2, 1))
    assert value.item() == pytest.approx((far_term + near_term) / 2)
    assert torch.autograd.grad(value, logprobs)[0][0].tolist() == pytest.approx([0, near_slope / 2])
    assert abs(metrics["kl"]) > abs(value)  # the metric still shows the far token


@pytest.mark.parametrize(
    ("kind", "options", "error", "pattern"),
    [
        (SamplerCorrection, {"level": "row"}, ValueError, "level must be one of"),
        (SamplerCorrection, {"truncate": 2.0}, TypeError, r"truncate must be two numbers \(low, high\)"),
        (SamplerCorrection, {"truncate": (None, 2)}, TypeError, "truncate must be two numbers"),
        (SamplerCorrection, {"mask": (5, 0.5)}, ValueError, "mask must be a range of ratios"),
        (SamplerCorrection, {"mask": (0, math.nan)}, ValueError, "mask must be a range of ratios"),
        (SamplerCorrection, {"mask_sequences": (-0.1, 0.1)}, ValueError, "mask_sequences must be a range of ratios"),
        (SAPOLoss, {"correction": "icepop"}, TypeError, "correction must be a SamplerCorrection"),
        (SAPOLoss, {"tau_negative": 0}, ValueError, "tau_negative"),
        (DPPOLoss, {"tv_low": -0.2}, ValueError, "tv_low"),
        (ReinforceLoss, {"fixed_length": 0}, ValueError, "fixed_length"),
        (ReinforceLoss, {"kl_clamp": -1}, ValueError, "kl_clamp"),
        (ClippedPolicyLoss, {"importance_cap": 2, "correction": SamplerCorrection()}, ValueError, "not both"),
    ],
)
def test_a_bad_option_is_named(kind, options, error, pattern):
    with pytest.raises(error, match=pattern):
        kind(**options)


def test_a_token_that_the_sampler_could_not_have_drawn_has_no_weight():
    sampler = torch.tensor([[-1.0, -torch.inf]])
    weights, out_of_range = SamplerCorrection().weights(torch.full((1, 2), -1.0), sampler, torch.ones(1, 2))
    assert weights.tolist() == [[1, 0]] and out_of_range.tolist() == [[False, True]]
