"""What transformers makes of a student and a teacher, for the tests of distillation."""

import torch

import rlcore
from tests import tiny as t

FIELD = "teacher_hidden_states"


def penalised(scores, batch, totals):
    """A policy loss with an exact KL penalty."""
    gains = scores.logprobs * batch["advantages"].masked_fill(~scores.mask, 0)
    kl = scores.teacher_kl.sum() / totals.tokens
    return 0.5 * kl - gains.sum() / totals.tokens, {"kl": kl}


@torch.no_grad()
def hidden_states(model, batch):
    """[B, S, H], where entry t predicts token t, and is 0 unless that is scored."""
    states = model.model(batch["input_ids"].clamp(min=0)).last_hidden_state.roll(1, 1)
    return states * t.scored(batch)[..., None]


def expected(student, teacher_logits, batch, loss_fn, direction="reverse", temperature=1.0):
    """The metrics and the gradients."""
    mask = t.scored(batch)
    own, theirs = ((x / temperature).log_softmax(-1) for x in (t.aligned_logits(student, batch), teacher_logits))
    p, q = (own, theirs) if direction == "reverse" else (theirs, own)
    logprobs = own.gather(2, batch["input_ids"].clamp(min=0)[..., None])[..., 0]
    scores = rlcore.Scores(mask, logprobs * mask, teacher_kl=(p.exp() * (p - q)).sum(-1) * mask)
    loss, metrics = loss_fn(scores, batch, rlcore.Totals(int(mask.sum()), int(mask.any(1).sum())))
    student.zero_grad()
    loss.backward()
    return {name: t.metric_value(x) for name, x in (metrics | {"loss": loss}).items()}, t.hugging_face_gradients(
        student
    )


def with_states(teacher, batch, **cutting):
    states = rlcore.megatron_forward_backward(teacher, batch, rlcore.HiddenStatesPostProcessor(), **cutting)
    return batch | {FIELD: states["hidden_states"]}
