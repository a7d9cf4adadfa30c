"""What one rank alone gets wrong, or does otherwise than its peers, is the same error on all."""

import functools
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import LossPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, EXAMPLE, start
from tests.ranks import run_ranks, same_error

POLICY = LossPostProcessor(rlcore.ClippedPolicyLoss(on_policy=True))
NLL = rlcore.NLLLoss()

# Two stages of two TP ranks. Ranks 2 and 3 take the loss.
checks = Checks()


def on_rank_3(value, otherwise):
    return value if dist.get_rank() == 3 else otherwise


def refused(model, pattern, batch=BATCH, processor=EXAMPLE, kind=ValueError, **options):
    same_error(kind, pattern, lambda: megatron_forward_backward(model, batch, processor, max_tokens=48, **options))


PLAIN_DATA = {
    "dicts": ({"reward": 1}, {"reward": -1}),
    "text": ("yes", "no"),
    "ragged": ([1, [2.5]], [1, [2.25]]),
    "token_ids": (list(range(20)), [*range(19), 0]),
    "tensors": ({"x": torch.zeros(3)}, {"x": torch.ones(3)}),
    "arrays": ({"x": np.zeros(3)}, {"x": np.ones(3)}),
    "sets": ({"a", "b"}, {"a", "c"}),
}


@checks.each(PLAIN_DATA)
def plain_data_is_compared_by_content(model, kind):
    usual, other = PLAIN_DATA[kind]
    info = [*[usual] * 4, on_rank_3(other, usual), None]
    refused(model, "ranks 0 and 3 .* field 'info', row 4", BATCH | {"info": info})


@checks.add
def equal_data_and_opaque_objects_pass(model):
    loop = []
    loop.append(loop)
    items = {"a": 1, "b": np.float32(0.5), "lock": threading.Lock(), "loop": loop, "words": {"x", "y", "z"}}
    info = on_rank_3(dict(reversed(items.items())) | {"a": 1.0}, items)
    rank = dist.get_rank()

    def loss(scores, batch, totals, rank):
        return NLL(scores, batch, totals)

    processor = LossPostProcessor(functools.partial(loss, rank=rank))
    assert megatron_forward_backward(model, BATCH | {"info": [info] * 6}, processor, max_tokens=48)["loss"] > 0


@checks.add
def two_different_losses_are_refused(model):
    refused(
        model, "the loss is .* on rank 2, but .* on rank 3", processor=LossPostProcessor(on_rank_3(NLL, POLICY.loss_fn))
    )


@checks.add
def a_built_in_loss_with_other_options_is_refused(model):
    loss = rlcore.ClippedPolicyLoss(on_policy=True, clip_high=on_rank_3(0.3, 0.2))
    refused(model, "clip_high=0.2.* on rank 2, but .*clip_high=0.3", processor=LossPostProcessor(loss))


@checks.add
def a_loss_that_depends_on_the_rank_is_refused_even_if_its_value_does_not(model):
    def loss(scores, batch, totals):
        return on_rank_3(-1, 1) * (scores.logprobs - scores.logprobs.detach()).sum(), {}

    refused(model, "ranks 2 and 3 .* different gradients", processor=LossPostProcessor(loss))


@checks.add
def a_term_of_the_ranks_own_weights_passes(model):
    weight = model[0].module.decoder.layers[0].mlp.linear_fc2.weight

    def loss(scores, batch, totals):
        return NLL(scores, batch, totals)[0] + weight.square().sum(), {}

    assert megatron_forward_backward(model, BATCH, LossPostProcessor(loss), max_tokens=48)["loss"] > 0


@checks.add
def lists_that_nothing_reads_may_differ(model):
    batch = BATCH | {"uid": [f"{dist.get_rank()}-{row}" for row in range(6)]}
    assert megatron_forward_backward(model, batch, LossPostProcessor(NLL), max_tokens=48)["loss"] > 0


@checks.add
def no_model_on_one_rank_is_refused(model):
    own = on_rank_3(None, model)
    refused(own, "rank 3: model must be", kind=TypeError)
    same_error(TypeError, "rank 3: model must be", lambda: rlcore.MegatronGeneration(own, max_new_tokens=1))


@checks.add
def two_vocabulary_sizes_are_refused(model):
    batch = BATCH | {"input_ids": BATCH["input_ids"].clamp(max=50)}
    refused(model, "vocab_size is 101 on rank 0, but 100 on rank 3", batch, vocab_size=on_rank_3(100, None))


MODEL_FIELDS = {
    "attention_mask": "attention cannot take",
    "labels": "its own loss",
    "advantages": "GPTModel.forward does not take",
}


@checks.each(MODEL_FIELDS)
def a_field_that_the_model_cannot_take_is_refused(model, name):
    attended = torch.arange(21) < BATCH["input_lengths"][:, None]
    batch = BATCH | {"attention_mask": attended, "labels": BATCH["input_ids"]}
    refused(model, f"{name}.*{MODEL_FIELDS[name]}", batch, model_fields=[name])


BAD_RESULTS = {
    "a_string_metric": (lambda loss: (loss, {"note": "0.5"}), "metric 'note' must be a number, not str"),
    "a_metric_of_none": (lambda loss: (loss, {"note": None}), "metric 'note' must be a number, not NoneType"),
    "no_metrics": (lambda loss: loss, r"must return \(loss, metrics\)"),
    "a_loss_per_row": (lambda loss: (loss.expand(2), {}), "one element"),
}


@checks.each(BAD_RESULTS)
def a_bad_result_of_the_loss_is_refused(model, name):
    spoil, pattern = BAD_RESULTS[name]
    processor = LossPostProcessor(lambda *arguments: spoil(NLL(*arguments)[0]))
    refused(model, f"rank 2: .*{pattern}", processor=processor, kind=TypeError)


class Flat:
    def token_outputs(self, output, microbatch):
        return {"flat": output.logits.flatten()}


class FlatLoss(Flat):
    def loss(self, outputs, batch, totals):
        return outputs["flat"].sum(), {}


@checks.each(["scoring", "training"])
def an_output_of_another_shape_is_refused(model, mode):
    refused(model, "rank 2: the post-processor's output 'flat'", processor=Flat() if mode == "scoring" else FlatLoss())


@checks.add
def no_candidates_are_refused(model):
    batch = BATCH | {"topk_indices": torch.zeros(6, 21, 0, dtype=torch.int64), "topk_logprobs": torch.zeros(6, 21, 0)}
    refused(model, "'topk_indices' must have at least one", batch, LossPostProcessor(rlcore.DistillationLoss()))


@pytest.fixture(scope="module")
def outcomes(tiny):
    return checks.run(4, start, tiny(), {"tp": 2, "pp": 2})


@pytest.mark.parametrize("check", checks)
def test_within_a_replica(outcomes, check):
    outcomes.assert_passed(check)


# Two replicas. Only the second has the bad value.
non_finite = Checks()


def advantages_with(value):
    return torch.tensor([1.0, 0, 0.5, value if dist.get_rank() else 0, 1, 1])


def largest_gradient(model):
    return torch.stack([parameter.main_grad.abs().max() for parameter in model[0].parameters()]).max()


@non_finite.each(["nan", "inf", "-inf"])
def a_scored_advantage_is_refused_before_any_gradient_changes(model, value):
    t.zero_gradients(model)
    batch = BATCH | {"advantages": advantages_with(float(value))}
    refused(model, f"rank 1: field 'advantages' has {value} at row 3,", batch, POLICY)
    assert largest_gradient(model) == 0


@non_finite.add
def a_scored_logprob_of_nan_is_refused(model):
    old = torch.zeros(6, 21)
    old[2, 5] = torch.nan if dist.get_rank() else 0
    batch = {"input_ids": BATCH["input_ids"].clamp(min=0), "advantages": torch.ones(6), "old_logprobs": old}
    refused(
        model,
        "rank 1: field 'old_logprobs' has nan at row 2, token 5",
        batch,
        LossPostProcessor(rlcore.ClippedPolicyLoss()),
    )


@non_finite.add
def masked_nan_and_logprobs_of_minus_infinity_pass(model):
    t.zero_gradients(model)
    old = torch.full((6, 21), -4.0).index_fill(1, torch.tensor([2, 3]), -torch.inf)
    batch = BATCH | {"advantages": advantages_with(torch.nan), "sample_mask": torch.arange(6) != 3, "old_logprobs": old}
    megatron_forward_backward(model, batch, LossPostProcessor(rlcore.ClippedPolicyLoss()))
    assert 0 < largest_gradient(model) < torch.inf


def positive_part(scores, batch, totals):
    """Its value is finite whatever the advantages, but not its gradient."""
    advantages = batch["advantages"][:, None]
    return torch.where(advantages > 0, scores.logprobs * advantages, 0).sum(), {}


@non_finite.each(["zero", "reduced", "unreduced"])
def a_users_loss_is_refused_with_the_gradients_as_they_were(model, earlier):
    t.zero_gradients(model)
    if earlier != "zero":
        megatron_forward_backward(model, BATCH, EXAMPLE, sync_grads=earlier == "reduced")
    before = [parameter.main_grad.clone() for parameter in model[0].parameters()]
    batch = BATCH | {"advantages": advantages_with(torch.nan)}
    pattern = "rank 1: the loss or its gradient is not finite, and field 'advantages' has nan at row 3"
    refused(model, pattern, batch, LossPostProcessor(positive_part))
    torch.testing.assert_close([parameter.main_grad for parameter in model[0].parameters()], before, atol=0, rtol=0)


@non_finite.add
def a_users_loss_may_handle_nan_in_a_field_that_it_requires(model):
    def loss(scores, batch, totals):
        return positive_part(scores, {"advantages": batch["advantages"].nan_to_num()}, totals)

    loss.required_fields = {"advantages": "B"}
    t.zero_gradients(model)
    megatron_forward_backward(model, BATCH | {"advantages": advantages_with(torch.nan)}, LossPostProcessor(loss))
    assert 0 < largest_gradient(model) < torch.inf


@pytest.fixture(scope="module")
def non_finite_outcomes(tiny):
    return non_finite.run(2, start, tiny())


@pytest.mark.parametrize("check", non_finite)
def test_non_finite_fields(non_finite_outcomes, check):
    non_finite_outcomes.assert_passed(check)


def train_alone_on_own_groups():
    from megatron.core.models.gpt import GPTModel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

    rlcore.init_distributed()
    groups = ProcessGroupCollection.use_mpu_process_groups()
    alone, _ = dist.new_subgroups(1)
    for name, group in vars(groups).items():
        if isinstance(group, dist.ProcessGroup):
            setattr(groups, name, alone)
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    config = TransformerConfig(**sizes, use_cpu_initialization=True, hidden_dropout=0, attention_dropout=0)
    core = GPTModel(config, rlcore.layer_spec(config), t.VOCAB, 32, pg_collection=groups)
    if dist.get_rank() == 1:
        return None
    ids = BATCH["input_ids"][2:3]
    core(ids, torch.arange(21)[None], None, labels=ids.roll(-1, 1))[:, :-1].mean().backward()
    wanted = {name: parameter.grad for name, parameter in core.named_parameters()}
    core.zero_grad()
    megatron_forward_backward(rlcore.wrap_ddp(core), {"input_ids": ids}, LossPostProcessor(NLL))
    t.assert_matches({name: parameter.main_grad for name, parameter in core.named_parameters()}, wanted, 1e-6)


def test_wrap_ddp_takes_the_models_own_groups():
    run_ranks(2, train_alone_on_own_groups, timeout=60)
