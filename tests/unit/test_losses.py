"""Each loss against its paper's formula, written out in scalars."""

import math
import random
import statistics

import pytest
import torch
from torch.testing import assert_close

import rlcore
from rlcore import ClippedPolicyLoss, Sampling, Scores, Totals
from tests.tiny import metric_value
from tests.unit.loss_cases import MASK, ROWS, TOTALS, assert_finite, assert_same_value_and_gradients, clip, field


def surrogate(loss, ratio, advantage, logprob):
    bounded = clip(ratio, 1 - loss.clip_low, 1 + loss.clip_high)
    if loss.cispo:
        weight = torch.as_tensor(bounded, dtype=torch.float64).item()  # without a gradient
        return weight * advantage * logprob
    gain = min(ratio * advantage, bounded * advantage)
    if loss.dual_clip and advantage < 0:
        return max(gain, loss.dual_clip * advantage)
    return gain


def by_the_papers(loss, new, untruncated, entropy, batch):
    old, total = batch["old_logprobs"], 0
    for row, tokens in enumerate(ROWS):
        ratios = [(new[row, t] - old[row, t]).exp() for t in tokens]
        if loss.ratio == "sequence":  # GSPO: the geometric mean of the tokens' ratios
            ratios = [math.prod(ratios) ** (1 / len(tokens))] * len(tokens)
        count = TOTALS.tokens if loss.average == "token" else len(tokens) * TOTALS.sequences
        for t, ratio in zip(tokens, ratios):
            gain = surrogate(loss, ratio, batch["advantages"][row], new[row, t])
            if loss.importance_cap:
                importance = math.exp(old[row, t] - batch["sampler_logprobs"][row, t])
                gain = gain * min(importance, loss.importance_cap)
            r = (batch["reference_logprobs"][row, t] - untruncated[row, t]).exp()
            kl = {"k1": -r.log(), "k2": r.log() ** 2 / 2, "k3": r - 1 - r.log()}[loss.kl_estimator]
            total = total + (-gain + loss.kl_coef * kl - loss.entropy_coef * entropy[row, t]) / count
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
@pytest.mark.filterwarnings("ignore:the gradient of a k1 penalty")
def test_policy_loss(options, seed):
    loss = ClippedPolicyLoss(**{"kl_coef": 0.01, "entropy_coef": 0.05} | options)
    inputs = [field(seed + index).requires_grad_() for index in range(3)]
    batch = {
        "old_logprobs": field(seed + 3),
        "sampler_logprobs": field(seed + 4),
        "reference_logprobs": field(seed + 5),
        "advantages": torch.tensor([1.5, -1.0, -0.5, math.nan], dtype=torch.float64),
    }
    got, metrics = loss(Scores(MASK, *inputs), batch, TOTALS)
    assert_same_value_and_gradients(got, by_the_papers(loss, *inputs, batch), inputs)
    assert_finite(metrics)


def policy_loss_of_four_tokens():
    old, ratios = torch.full((1, 4), -3.0), torch.tensor([[2.0, 2.0, 0.5, 1.0]])
    batch = {
        "advantages": torch.tensor([[1.0, -1, -1, 1]]),
        "old_logprobs": old,
        "reference_logprobs": old,
        "sampler_logprobs": old + torch.tensor([0.1, -0.3, 0, 0]),
    }
    scores = Scores(torch.ones(1, 4, dtype=torch.bool), old + ratios.log(), entropy=-old)
    return ClippedPolicyLoss(kl_estimator="k1")(scores, batch, Totals(4, 1))


def test_the_clip_applies_only_where_it_lowers_the_gain():
    loss, _ = policy_loss_of_four_tokens()
    assert loss.item() == pytest.approx((-1.2 + 2 + 0.8 - 1) / 4)


def test_policy_metrics():
    _, metrics = policy_loss_of_four_tokens()
    wanted = {
        "clip_fraction": 0.5,
        "ratio_min": 0.5,
        "ratio_max": 2,
        "kl": math.log(2) / 4,
        "approx_kl": (1.5 - math.log(2)) / 4,
        "entropy": 3,
        "unreachable_tokens": 0,
        "sampler_mismatch": 0.1,
        "sampler_mismatch_max": 0.3,
    }
    assert {name: metric_value(metric) for name, metric in metrics.items()} == pytest.approx(wanted, abs=1e-6)


TOKEN_LOSSES = [
    rlcore.NLLLoss(),
    ClippedPolicyLoss(kl_coef=0.1),
    ClippedPolicyLoss(on_policy=True, cispo=True),
    rlcore.SAPOLoss(kl_coef=0.1, unbiased_kl=True, average="token"),
    rlcore.DPPOLoss(correction=rlcore.SamplerCorrection(level="sequence")),
    rlcore.ReinforceLoss(correction=rlcore.SamplerCorrection(mask_sequences=(0.5, 2))),
]


def with_a_truncated_token(loss, scored):
    """The loss of two tokens, of which top-k cuts off the first; its gradient; and its metrics."""
    mask = torch.tensor([[scored, True]])
    logits = torch.tensor([[[3.0, 2, 1, 0]] * 2], requires_grad=True)
    scores = rlcore.token_logprobs(logits, torch.tensor([[3, 0]]), mask=mask, sampling=Sampling(top_k=2))
    old = scores.logprobs.detach()
    batch = {"advantages": torch.ones(1), "old_logprobs": old, "reference_logprobs": old - 1, "sampler_logprobs": old}
    value, metrics = loss(Scores(mask, scores.logprobs, scores.untruncated_logprobs), batch, Totals(2, 1))
    (gradient,) = torch.autograd.grad(value, logits)
    return value, gradient, metrics


@pytest.mark.parametrize("loss", TOKEN_LOSSES)
def test_a_truncated_token_adds_nothing_but_stays_in_the_denominator(loss):
    value, gradient, _ = with_a_truncated_token(loss, scored=True)
    masked_value, masked_gradient, _ = with_a_truncated_token(loss, scored=False)
    assert_close((value, gradient), (masked_value, masked_gradient))
    assert gradient.any()


@pytest.mark.parametrize("loss", TOKEN_LOSSES)
@pytest.mark.parametrize("scored", [True, False])
def test_a_truncated_token_is_counted_if_scored_and_leaves_the_metrics_finite(loss, scored):
    _, _, metrics = with_a_truncated_token(loss, scored)
    assert metrics["unreachable_tokens"] == scored
    assert_finite(metrics)


@pytest.mark.parametrize(("mask", "mean", "gradient"), [([True, False], 2, [1, 0]), ([False, False], 0, [0, 0])])
def test_nan_in_a_masked_place(mask, mean, gradient):
    values = torch.tensor([[2.0, math.nan]], requires_grad=True)
    totals = rlcore.count_totals([{"input_ids": [[0, 0, 0]], "token_mask": [[False, *mask]]}])
    loss, _ = rlcore.NLLLoss()(Scores(torch.tensor([mask]), -values), {}, totals)
    assert loss.item() == mean
    assert torch.autograd.grad(loss, values)[0].tolist() == [gradient]


def clipped_value_loss(values):
    """The loss and its metrics, and for each token the squared errors without and with the clip."""
    old, returns = field(1), field(2)
    batch = {"old_values": old, "returns": returns}
    loss, metrics = rlcore.ClippedValueLoss(0.3)(Scores(MASK, values=values), batch, TOTALS)
    errors = []
    for value, before, target in zip(values[MASK], old[MASK], returns[MASK]):
        clipped = before + clip(value - before, -0.3, 0.3)
        errors.append(((value - target) ** 2, (clipped - target) ** 2))
    return loss, metrics, errors


def test_value_loss():
    values = field(0).requires_grad_()
    loss, _, errors = clipped_value_loss(values)
    assert_same_value_and_gradients(loss, sum(map(max, errors)) / 2 / TOTALS.tokens, values)


def test_value_clip_fraction():
    _, metrics, errors = clipped_value_loss(field(0))
    count = sum(clipped > plain + 1e-12 for plain, clipped in errors)
    assert 0 < metrics["value_clip_fraction"] == count / TOTALS.tokens


def dpo_loss():
    """The loss and its metrics, and the margin of the first pair. The second has an empty row."""
    new, reference = field(0), field(1)
    loss_fn = rlcore.DPOLoss(0.5, label_smoothing=0.1)
    loss, metrics = loss_fn(Scores(MASK, new), {"reference_logprobs": reference}, TOTALS)
    chosen, rejected = ((new - reference)[row, ROWS[row]].sum().item() for row in (0, 1))
    return loss, metrics, 0.5 * (chosen - rejected)


def test_dpo_loss():
    loss, _, margin = dpo_loss()
    preferred = 1 / (1 + math.exp(-margin))
    assert loss.item() == pytest.approx(-(0.9 * math.log(preferred) + 0.1 * math.log(1 - preferred)) / 2)


def test_dpo_metrics():
    _, metrics, margin = dpo_loss()
    assert metrics["reward_margin"].item() == pytest.approx(margin / 2)
    assert metrics["accuracy"] == (margin > 0) / 2


@pytest.mark.parametrize("length_average", [False, True])
@pytest.mark.parametrize("sft_length_average", [False, True])
def test_dpo_with_an_sft_term_and_length_averaging(length_average, sft_length_average):
    mask = MASK[[1, 0, 0, 1, 2, 3]]  # two pairs of unequal lengths, and a lone row
    new, reference = (torch.cat([field(seed)[[1, 0]], field(seed + 2)]) for seed in (0, 1))
    new.requires_grad_()
    loss_fn = rlcore.DPOLoss(0.5, sft_coef=0.3, length_average=length_average, sft_length_average=sft_length_average)
    got, metrics = loss_fn(Scores(mask, new), {"reference_logprobs": reference}, Totals(20, 8))

    def of_row(values, row, average):
        return values[row, mask[row]].mean() if average else values[row, mask[row]].sum()

    preference = sft = 0
    for first in (0, 2):
        chosen, rejected = (of_row(new - reference, row, length_average) for row in (first, first + 1))
        preference = preference + (1 + (-0.5 * (chosen - rejected)).exp()).log() / 4
        sft = sft - of_row(new, first, sft_length_average) / 4
    assert_same_value_and_gradients(got, preference + 0.3 * sft, new)
    assert_close(metrics["sft_loss"], sft)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("forward_weight", [0, 0.3, 1])
def test_distillation_in_both_directions(renormalize, forward_weight):
    logits, teacher = (field(seed)[:3, None].nan_to_num(0, 0) for seed in (0, 1))
    logits.requires_grad_()
    student, teacher = (side.log_softmax(-1)[..., :3] for side in (logits, teacher))
    loss_fn = rlcore.DistillationLoss("mixed", renormalize, forward_weight=forward_weight)
    got, _ = loss_fn(Scores(torch.ones(3, 1), candidate_logprobs=student), {"topk_logprobs": teacher}, TOTALS)

    def distribution(top):
        return top / top.sum(-1, keepdim=True) if renormalize else torch.cat([top, 1 - top.sum(-1, keepdim=True)], -1)

    p, q = distribution(teacher.exp()), distribution(logits.softmax(-1)[..., :3])
    wanted = forward_weight * (p * (p / q).log()).sum() + (1 - forward_weight) * (q * (q / p).log()).sum()
    assert_same_value_and_gradients(got, wanted / TOTALS.tokens, logits)


@pytest.mark.parametrize("options", [{"forward_weight": 0.3}, {"direction": "mixed", "forward_weight": 1.5}])
def test_a_forward_weight_that_cannot_apply_is_refused(options):
    with pytest.raises(ValueError, match="forward_weight"):
        rlcore.DistillationLoss(**options)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize(
    ("renormalize", "p", "q"),
    [(False, [0.5, 0.3, 0.2], [0.1, 0.3, 0.6]), (True, [5 / 8, 3 / 8], [1 / 4, 3 / 4])],
)
def test_distillation_loss(direction, renormalize, p, q):
    teacher = torch.tensor([[[0.5, 0.3, 0.0], [math.nan] * 3]]).log()
    student = torch.tensor([[[0.1, 0.3, 0.2], [math.nan] * 3]]).log().requires_grad_()
    scores = Scores(torch.tensor([[True, False]]), candidate_logprobs=student)
    got, _ = rlcore.DistillationLoss(direction, renormalize)(scores, {"topk_logprobs": teacher}, Totals(2, 1))
    p, q = (p, q) if direction == "forward" else (q, p)
    assert got.item() == pytest.approx(sum(a * math.log(a / b) for a, b in zip(p, q)) / 2, abs=1e-6)
    assert torch.autograd.grad(got, student)[0].isfinite().all()


# Groups of three: one with a masked reward, one all masked, one with equal rewards, and an ordinary one.
REWARDS = torch.tensor([[1, 0, math.nan], [5, 5, 5], [0.1, 0.1, 0.1], [3, 1, 8]])
REWARDED = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 1], [1, 1, 1]])


def test_group_advantages_are_standard_scores():
    advantages = rlcore.group_advantages(REWARDS.flatten(), 3, mask=REWARDED.flatten())
    last = [(reward - 4) / statistics.stdev([3, 1, 8]) for reward in (3, 1, 8)]
    assert advantages.tolist() == pytest.approx([0.5**0.5, -(0.5**0.5), *[0] * 7, *last], abs=1e-5)


def test_masked_and_equal_rewards_have_an_advantage_of_exactly_zero():
    advantages = rlcore.group_advantages(REWARDS.flatten(), 3, mask=REWARDED.flatten())
    assert not advantages[2:9].any()


def test_leave_one_out_compares_with_the_mean_of_the_others():
    advantages = rlcore.group_advantages(REWARDS, mask=REWARDED, leave_one_out=True, normalize=False)
    assert advantages.tolist() == [[1, -1, 0], [0, 0, 0], [0, 0, 0], [3 - 4.5, 1 - 5.5, 8 - 2]]


@pytest.mark.parametrize("seed", range(10))
def test_gae(seed):
    draw = random.Random(seed)
    gamma, lam = draw.choice([1, 0.9]), draw.choice([0, 0.7, 1])
    rewards, values = field(seed), field(seed + 1)
    given = rewards
    if seed % 2:  # one reward per row, which belongs to its last token
        given, rewards = torch.tensor([1.0, 2, 3, math.nan]), torch.zeros_like(rewards)
        rewards[[0, 1, 2], [tokens[-1] for tokens in ROWS]] = given[:3].double()
    wanted = torch.zeros_like(values)
    for row, tokens in enumerate(ROWS):
        following = [*values[row, tokens[1:]], 0]
        deltas = [rewards[row, t] + gamma * after - values[row, t] for t, after in zip(tokens, following)]
        for index, t in enumerate(tokens):
            wanted[row, t] = sum((gamma * lam) ** step * delta for step, delta in enumerate(deltas[index:]))
    advantages, returns = rlcore.gae(given, values, MASK, gamma=gamma, lam=lam)
    assert_close(advantages, wanted)
    assert_close(returns, wanted + values.masked_fill(~MASK, 0))
