"""The rest of the vocabulary in `DistillationLoss`, from logits through the post-processor, against float64."""

import math

import pytest
import torch

import rlcore
from rlcore import DistillationLoss, LossPostProcessor

VOCAB = 24


def loss_and_gradient(loss_fn, logits, ids, teacher, **options):
    """At one scored position, beside a masked one that holds rubbish."""
    logits, mask = logits.clone().requires_grad_(), torch.tensor([[True, False]])
    batch = {
        "topk_indices": torch.tensor([[ids, [-5] * len(ids)]]),
        "topk_logprobs": torch.stack([teacher, teacher * math.nan])[None].float(),
    }
    targets = torch.tensor([[VOCAB - 1, 0]])
    processor = LossPostProcessor(loss_fn, **options)
    output = rlcore.ModelOutput(logits.expand(1, 2, -1), rlcore.VocabShard(None, VOCAB))
    outputs = processor.token_outputs(output, rlcore.Microbatch(targets, targets, mask, fields=batch))
    loss, _ = processor.loss(outputs | {"mask": mask}, batch, rlcore.Totals(1, 1))
    return loss.item(), torch.autograd.grad(loss, logits)[0]


def exact(logits, ids, teacher, direction):
    logits = logits.double().requires_grad_()
    logprobs = logits.log_softmax(-1)
    rest = logprobs[[i for i in range(VOCAB) if i not in ids]].logsumexp(0, keepdim=True)
    q = torch.cat([logprobs[ids], rest])
    p = torch.cat([teacher.double(), (1 - teacher.double().exp().sum(0, keepdim=True)).log()])
    p, q = (p, q) if direction == "forward" else (q, p)
    loss = (p.exp() * (p - q)).sum()
    return loss.item(), torch.autograd.grad(loss, logits)[0].float()


def confident(rest):
    """Logits that leave `rest` outside the first four ids."""
    return torch.tensor([math.log(1 / 4)] * 4 + [math.log(rest / (VOCAB - 4))] * (VOCAB - 4))


TOP = [0, 1, 2, 3]
FIFTHS = torch.full((4,), 0.2).log()


@pytest.mark.parametrize("rest", [9e-7, 2e-19, 1e-60])
def test_a_confident_student_keeps_its_gradient(rest):
    loss, gradient = loss_and_gradient(DistillationLoss(), confident(rest), TOP, FIFTHS)
    assert loss == pytest.approx(0.8 * math.log(0.8) + 0.2 * math.log(0.2 / rest), rel=1e-5)
    assert gradient[4:].sum().item() == pytest.approx(-0.2, abs=1e-5)
    torch.testing.assert_close(gradient, exact(confident(rest), TOP, FIFTHS, "forward")[1])


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_candidates_that_one_side_lacks_join_the_rest_once(direction):
    logits = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
    # The teacher has ruled out 5, fills up with repeats, and has an id that the student lacks.
    ids, teacher = [5, 0, 3, 5, 0, VOCAB], torch.tensor([0, 0, 0.3, 0, 0.4, 0.1]).log()
    loss_fn = DistillationLoss(direction, teacher_vocab_size=VOCAB + 1)
    wanted = exact(logits, [3, 0], teacher[[2, 4]], direction)
    torch.testing.assert_close(loss_and_gradient(loss_fn, logits, ids, teacher), wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_an_empty_rest_adds_nothing(direction):
    logits, teacher = torch.randn(2, VOCAB, generator=torch.Generator().manual_seed(0))
    arguments = logits, list(range(VOCAB)), teacher.log_softmax(0)
    wanted = loss_and_gradient(DistillationLoss(direction, renormalize=True), *arguments)
    torch.testing.assert_close(loss_and_gradient(DistillationLoss(direction), *arguments), wanted, atol=1e-6, rtol=0)
    rounded = loss_and_gradient(DistillationLoss(direction), logits, arguments[1], arguments[2] - 1e-3)
    assert math.isfinite(rounded[0]) and rounded[1].isfinite().all()


def test_equal_confident_models_have_no_loss():
    loss, gradient = loss_and_gradient(DistillationLoss(), confident(1e-12), TOP, confident(1e-12)[:4])
    assert abs(loss) < 1e-6 and gradient.abs().max() < 1e-6


def test_a_loss_that_declares_no_rest_subtracts_as_before():
    def wrapper(scores, batch, totals):
        assert scores.rest_logprobs is None
        return DistillationLoss()(scores, batch, totals)

    loss, _ = loss_and_gradient(wrapper, confident(2e-19), TOP, FIFTHS, candidates="topk_indices")
    assert loss == pytest.approx(0.8 * math.log(0.8) + 0.2 * math.log(0.2 / 1e-6), rel=1e-5)


def test_a_subclass_may_rename_the_candidates():
    class Renamed(DistillationLoss):
        candidates = "ids"

    logprobs, mask = confident(0.1)[:4].view(1, 1, 4), torch.ones(1, 1, dtype=torch.bool)
    scores = rlcore.Scores(mask, candidate_logprobs=logprobs, rest_logprobs=torch.tensor([[math.log(0.1)]]))
    batch, totals = {"topk_logprobs": FIFTHS.view(1, 1, 4)}, rlcore.Totals(1, 1)
    ids = torch.tensor([[TOP]])
    wanted = DistillationLoss()(scores, batch | {"topk_indices": ids}, totals)
    assert Renamed()(scores, batch | {"ids": ids}, totals) == wanted
