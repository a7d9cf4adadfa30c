"""Objects that rlcore 0.1.0 pickled still open, and behave like new ones made with the same arguments."""

import dataclasses
import inspect
import json
import pickle

import pytest
import torch
from torch.testing import assert_close

import rlcore
from tests.checks import Checks
from tests.released import samples
from tests.released.samples import STORED, grid, rollout_fields

PICKLED = sorted(path.stem for path in (STORED / "pickles").iterdir())
IDS = torch.tensor([[1, 4, 2, 7], [3, 3, 6, 5]])
BATCH = {
    "input_ids": IDS,
    "advantages": torch.tensor([1.0, -0.5]),
    "old_logprobs": grid(2, 4) - 1,
    "sampler_logprobs": grid(2, 4) - 1.25,
    "reference_logprobs": grid(2, 4) - 0.5,
    "old_values": grid(2, 4),
    "returns": -grid(2, 4),
    "topk_indices": torch.stack([IDS, 7 - IDS], 2),
    "topk_logprobs": grid(2, 4, 2) - 1,
}


def unpickle(name):
    return pickle.loads((STORED / "pickles" / f"{name}.pkl").read_bytes())


def old_and_new(name):
    return unpickle(name), samples.make_objects()[name]


def plain(value):
    """As data that `==` compares. It reads every field, those added since the release too."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def test_every_class_that_can_be_pickled_has_a_fixture():
    released = json.loads((STORED / "exports.json").read_text())["rlcore"]
    classes = {name for name in released if inspect.isclass(getattr(rlcore, name))}
    # Two protocols, and a class that holds process groups.
    assert classes - set(PICKLED) == {"Generation", "PostProcessor", "MegatronGeneration"}


@pytest.mark.parametrize("name", PICKLED)
def test_it_opens_as_the_public_class(name):
    assert type(unpickle(name)) is getattr(rlcore, name)


@pytest.mark.parametrize("name", PICKLED)
def test_it_has_the_attributes_of_a_new_one(name):
    old, new = old_and_new(name)
    for attribute in dir(new):
        if not attribute.startswith("_") and not inspect.isroutine(getattr(new, attribute)):
            assert plain(getattr(old, attribute)) == plain(getattr(new, attribute)), attribute


def test_a_rollout_goes_through_a_replay_buffer_and_its_state():
    old, new = old_and_new("Rollout")
    buffer, restored = rlcore.ReplayBuffer(), rlcore.ReplayBuffer()
    buffer.add([old])
    restored.load_state_dict(buffer.state_dict())
    ((rollout,),) = restored.take(1, version=1)
    assert rollout_fields(rollout) == rollout_fields(new)


def test_a_replay_buffer_evicts_adds_and_hands_out():
    buffer = unpickle("ReplayBuffer")
    buffer.add([samples.make_rollout(6, [4])])
    groups = buffer.take(3, version=4)
    assert [[rollout.request_id for rollout in group] for group in groups] == [[5], [1, 2], [6]]
    assert (len(buffer), buffer.evicted) == (0, 2)


@pytest.mark.parametrize(("name", "keyword"), [("Sampling", "sampling"), ("VocabShard", "shard")])
def test_an_option_of_the_ops_gives_the_same_logprobs(name, keyword):
    logits, targets = grid(2, 4, samples.VOCAB), IDS.clamp(max=6)
    old, new = (rlcore.token_logprobs(logits, targets, **{keyword: value}) for value in old_and_new(name))
    assert_close(old.logprobs, new.logprobs)


def test_scores_and_totals_give_the_same_loss():
    pairs = zip(old_and_new("Scores"), old_and_new("Totals"))
    old, new = (rlcore.NLLLoss()(scores, {}, totals) for scores, totals in pairs)
    assert_close(old, new)


def test_a_model_output_gives_the_same_logprobs():
    old, new = (output.logprobs(IDS[:1]) for output in old_and_new("ModelOutput"))
    assert_close(old.logprobs, new.logprobs)


def test_a_value_head_gives_the_same_values():
    old, new = (head(grid(4, 2, samples.HIDDEN)) for head in old_and_new("ValueHead"))
    assert_close(old, new)


with_a_model = Checks()


def load_models():
    rlcore.init_distributed()
    return {head: rlcore.load_pretrained(STORED / "model", head=head) for head in ("lm", "value")}


def assert_same_results(models, name, processors):
    model = models["value" if "Value" in name else "lm"]
    old, new = (rlcore.megatron_forward_backward(model, BATCH, processor) for processor in processors)
    assert old
    assert_close(old, new)


@with_a_model.each(name for name in PICKLED if name.endswith("PostProcessor"))
def a_post_processor_gives_the_same_results(models, name):
    assert_same_results(models, name, old_and_new(name))


@with_a_model.each(name for name in PICKLED if name.endswith("Loss"))
def a_loss_gives_the_same_metrics(models, name):
    post_processor = rlcore.ValueLossPostProcessor if "Value" in name else rlcore.LossPostProcessor
    assert_same_results(models, name, map(post_processor, old_and_new(name)))


@with_a_model.add
def a_microbatch_gives_the_same_logprobs(models):
    processor = rlcore.LogprobsPostProcessor()
    old, new = (rlcore.model_forward(models["lm"], microbatch, processor) for microbatch in old_and_new("Microbatch"))
    assert_close(old, new)


@pytest.fixture(scope="module")
def outcomes():
    return with_a_model.run(1, load_models)


@pytest.mark.parametrize("check", with_a_model)
def test_with_a_model(outcomes, check):
    outcomes.assert_passed(check)
