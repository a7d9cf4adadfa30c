"""Objects that a release pickled still open, and behave like new ones made with the same arguments."""

import dataclasses
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

import rlcore
from tests.checks import Checks
from tests.released import interface, samples
from tests.released.samples import FOLDERS, STORED, grid, read_json, rollout_fields

PICKLED = sorted(f"{release}/{path.stem}" for release in FOLDERS for path in (FOLDERS[release] / "pickles").iterdir())
OTHERS = FOLDERS["0.2.0"] / "other-pickles"
MEMBERS = read_json("0.2.0", "members")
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
    "kept_ids": torch.stack([IDS, 7 - IDS], 2),
    "margins": torch.tensor([0.5, 0.0]),
}
each_release = pytest.mark.parametrize("release", FOLDERS)


def unpickle(name):
    release, kind = name.split("/")
    return pickle.loads((FOLDERS[release] / "pickles" / f"{kind}.pkl").read_bytes())


def old_and_new(name):
    release, kind = name.split("/")
    return unpickle(name), samples.make_objects(release)[kind]


def plain(value):
    """As data that `==` compares. It reads every field, those added since the release too."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, rlcore.ReplayBuffer):
        return value.max_age, plain(value.state_dict())
    if type(value) is list:
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


@each_release
def test_every_class_that_can_be_pickled_has_a_fixture(release):
    classes = {name for name in read_json(release, "exports")["rlcore"] if inspect.isclass(getattr(rlcore, name))}
    missing = {name for name in classes if f"{release}/{name}" not in PICKLED}
    # Two protocols, and a class that holds process groups.
    assert missing == {"Generation", "PostProcessor", "MegatronGeneration"}


@pytest.mark.parametrize("name", PICKLED)
def test_it_opens_as_the_public_class(name):
    assert type(unpickle(name)) is getattr(rlcore, name.split("/")[1])


@pytest.mark.parametrize("name", PICKLED)
def test_it_has_the_attributes_of_a_new_one(name):
    old, new = old_and_new(name)
    for attribute in dir(new):
        if not attribute.startswith("_") and not inspect.isroutine(getattr(new, attribute)):
            assert plain(getattr(old, attribute)) == plain(getattr(new, attribute)), attribute


@pytest.mark.parametrize("name", MEMBERS)
def test_a_new_one_has_the_released_members(name):
    interface.assert_has_members(samples.make_objects("0.2.0")[name], MEMBERS[name])


@pytest.mark.parametrize("name", ["Rollout", "Checkpoint"])
def test_torch_loads_it_with_weights_only_if_the_public_class_is_allowed(name):
    """torch knows an allowed class by its `__module__`, so forwarding from the old module is not enough."""
    with torch.serialization.safe_globals([getattr(rlcore, name)]):
        old = torch.load(OTHERS / f"{name}.pt", weights_only=True)
    assert plain(old) == plain(samples.make_objects("0.2.0")[name])


def test_an_engines_usage_opens_as_a_named_tuple():
    usage, fields = pickle.loads((OTHERS / "usage.pkl").read_bytes())
    assert {name: getattr(usage, name) for name in fields} == fields
    assert tuple(usage) == tuple(fields.values())


def test_the_built_in_families_open_and_read_their_config():
    families = pickle.loads((OTHERS / "families.pkl").read_bytes())
    for model_type, family in families.items():
        assert isinstance(family, rlcore.Family)
        assert family.model_type == model_type
    assert (families["qwen3_moe"].head_size, families["qwen3_moe"].output_bias) == (4, True)


def test_a_collector_goes_on_with_its_engine():
    old, new = ([rollout_fields(x) for _ in range(3) for x in c.take(0)] for c in old_and_new("0.2.0/RolloutCollector"))
    assert [rollout["request_id"] for rollout in old] == list(range(4, 16))
    assert old == new


def test_a_correction_gives_the_same_weights():
    arguments = grid(2, 4), grid(2, 4) - torch.tensor([[0.1], [0.5]]), IDS > 1
    old, new = (correction.weights(*arguments) for correction in old_and_new("0.2.0/SamplerCorrection"))
    assert_close(old, new)


@each_release
def test_a_rollout_goes_through_a_replay_buffer_and_its_state(release):
    old, new = old_and_new(f"{release}/Rollout")
    buffer, restored = rlcore.ReplayBuffer(), rlcore.ReplayBuffer()
    buffer.add([old])
    restored.load_state_dict(buffer.state_dict())
    ((rollout,),) = restored.take(1, version=1)
    assert rollout_fields(rollout) == rollout_fields(new)


@each_release
def test_a_replay_buffer_evicts_adds_and_hands_out(release):
    buffer = unpickle(f"{release}/ReplayBuffer")
    buffer.add([samples.make_rollout(6, [4])])
    groups = buffer.take(3, version=4)
    assert [[rollout.request_id for rollout in group] for group in groups] == [[5], [1, 2], [6]]
    assert (len(buffer), buffer.evicted) == (0, 2)


@pytest.mark.parametrize(("name", "keyword"), [("Sampling", "sampling"), ("VocabShard", "shard")])
@each_release
def test_an_option_of_the_ops_gives_the_same_logprobs(release, name, keyword):
    logits, targets, name = grid(2, 4, samples.VOCAB), IDS.clamp(max=6), f"{release}/{name}"
    old, new = (rlcore.token_logprobs(logits, targets, **{keyword: value}) for value in old_and_new(name))
    assert_close(old.logprobs, new.logprobs)


@each_release
def test_scores_and_totals_give_the_same_loss(release):
    pairs = zip(old_and_new(f"{release}/Scores"), old_and_new(f"{release}/Totals"))
    old, new = (rlcore.NLLLoss()(scores, {}, totals) for scores, totals in pairs)
    assert_close(old, new)


@each_release
def test_a_model_output_gives_the_same_logprobs(release):
    old, new = (output.logprobs(IDS[:1]) for output in old_and_new(f"{release}/ModelOutput"))
    assert_close(old.logprobs, new.logprobs)


@each_release
def test_a_value_head_gives_the_same_values(release):
    old, new = (head(grid(4, 2, samples.HIDDEN)) for head in old_and_new(f"{release}/ValueHead"))
    assert_close(old, new)


with_a_model = Checks()


def load_models():
    rlcore.init_distributed()
    return {head: rlcore.load_pretrained(STORED / "model", head=head) for head in ("lm", "value")}


def assert_same_results(models, name, processors):
    model = models["value" if any(word in name for word in ("Value", "Sequence", "BradleyTerry")) else "lm"]
    old, new = (rlcore.megatron_forward_backward(model, BATCH, processor) for processor in processors)
    assert old
    assert_close(old, new)


@with_a_model.each(name for name in PICKLED if name.endswith("PostProcessor"))
def a_post_processor_gives_the_same_results(models, name):
    assert_same_results(models, name, old_and_new(name))


@with_a_model.each(name for name in PICKLED if name.endswith("Loss"))
def a_loss_gives_the_same_metrics(models, name):
    post_processor = rlcore.ValueLossPostProcessor if "Value" in name else rlcore.LossPostProcessor
    if "BradleyTerry" in name:
        post_processor = rlcore.SequenceLossPostProcessor
    assert_same_results(models, name, map(post_processor, old_and_new(name)))


@with_a_model.each(name for name in PICKLED if name.endswith("Microbatch"))
def a_microbatch_gives_the_same_logprobs(models, name):
    processor = rlcore.LogprobsPostProcessor()
    old, new = (rlcore.model_forward(models["lm"], microbatch, processor) for microbatch in old_and_new(name))
    assert_close(old, new)


@pytest.fixture(scope="module")
def outcomes():
    return with_a_model.run(1, load_models)


@pytest.mark.parametrize("check", with_a_model)
def test_with_a_model(outcomes, check):
    outcomes.assert_passed(check)
