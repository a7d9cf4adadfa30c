"""rlcore inside a framework that has its own model, forward step or post-processor."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import rlcore
from rlcore import LogprobsPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error

own_model = Checks()
IDS = torch.randint(100, (4, 12), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(12).expand(4, 12)
NLL = rlcore.LossPostProcessor(rlcore.NLLLoss())


def start_for_own_models():
    """Returns a function that builds one."""
    rlcore.init_distributed(tp=2)  # only for Megatron on a CPU
    return build_with_megatron_alone


def build_with_megatron_alone():
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        tensor_model_parallel_size=2,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        init_method_std=0.1,
    )
    torch.manual_seed(0)
    core = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=128, max_sequence_length=32)
    return DistributedDataParallel(config, t.ddp_config(), core)


def megatrons_loss(model):
    return model(IDS, POSITIONS, None, labels=IDS.roll(-1, 1))[:, :-1].mean()


def gradients(model):
    return {name: parameter.main_grad.clone() for name, parameter in model.named_parameters()}


def train_ten_steps(model):
    optimizer = t.make_optimizer([model])
    for _ in range(10):
        model.zero_grad_buffer()
        metrics = megatron_forward_backward(model, {"input_ids": IDS}, NLL, micro_batch_size=4)
        optimizer.step()
    return metrics["loss"]


@own_model.add
def loss_and_gradients_equal_megatrons(build):
    model = build()
    loss = megatrons_loss(model)
    loss.backward()
    wanted = gradients(model)
    model.zero_grad_buffer()
    metrics = megatron_forward_backward(model, {"input_ids": IDS}, NLL)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    t.assert_matches(gradients(model), wanted, 1e-5)


@own_model.add
def scoring_takes_the_callers_positions_and_vocabulary_size(build):
    model = build()
    batch = {"input_ids": IDS, "position_ids": POSITIONS + 3}
    options = {"model_fields": ["position_ids"], "vocab_size": 100, "micro_batch_size": 3}
    scores = megatron_forward_backward(model, batch, LogprobsPostProcessor(), **options)
    logits = model(IDS, POSITIONS + 3, None, runtime_gather_output=True)[:, :-1, :100]
    wanted = logits.log_softmax(2).gather(2, IDS[:, 1:, None])[..., 0]
    assert_close(scores["logprobs"][:, 1:], wanted)


@own_model.add
def megatrons_plain_attention_takes_packs_only_if_it_can_be_taken_over(build):
    model, batch = build(), {"input_ids": IDS}

    def score(**options):
        return megatron_forward_backward(model, batch, LogprobsPostProcessor(), **options)

    t.assert_matches(score(max_tokens=64), score())
    same_error(ValueError, "DotProductAttention", lambda: score(max_tokens=64, share_prefixes=False))
    with model.register_forward_pre_hook(lambda *_: None):
        same_error(ValueError, "DotProductAttention.*a hook", lambda: score(max_tokens=64))


@own_model.add
def training_halves_the_loss(build):
    model = build()
    before = megatrons_loss(model).item()
    assert train_ten_steps(model) < before / 2


@own_model.add
def greedy_generation_takes_megatrons_likeliest_tokens(build):
    model = build()
    train_ten_steps(model)
    engine = rlcore.MegatronGeneration(model, max_new_tokens=3, greedy=True)
    (rollout,) = engine.generate([IDS[0, :4]])
    whole = torch.tensor([rollout.prompt_ids + rollout.token_ids])
    logits = model(whole, POSITIONS[:1, :7], None, runtime_gather_output=True)
    assert logits[0, 3:-1].argmax(1).tolist() == rollout.token_ids


@pytest.fixture(scope="module")
def own_model_outcomes():
    return own_model.run(2, start_for_own_models)


@pytest.mark.parametrize("check", own_model)
def test_a_model_built_with_megatron_alone(own_model_outcomes, check):
    own_model_outcomes.assert_passed(check)


own_steps = Checks()
BATCH = t.make_batch([7, 12])


def start_pipeline(folder, wanted):
    rlcore.init_distributed(pp=2, cp=2)
    return SimpleNamespace(model=rlcore.load_pretrained(folder), wanted=wanted)


def pack(rows):
    """This CP rank's part of the two rows, padded to 8 and 12 tokens."""
    from megatron.core import parallel_state

    rank = parallel_state.get_context_parallel_rank()
    return torch.cat([t.zigzag(rows[0, :8], rank), t.zigzag(rows[1], rank)])[None]


def packed_microbatch():
    from megatron.core.packed_seq_params import PackedSeqParams

    ids = BATCH["input_ids"].clamp(min=0)
    edges = torch.tensor([0, 8, 20], dtype=torch.int32)
    return rlcore.Microbatch(
        input_ids=pack(ids),
        targets=pack(ids.roll(-1, 1)),
        mask=pack(t.scored(BATCH).roll(-1, 1)),
        packed_seq_params=PackedSeqParams("thd", edges, edges, edges, edges, 12, 12),
    )


def run_megatrons_schedule(model, *post_processor):
    """Returns the outputs of `model_forward` on the last stage, and none on the first."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward_step(_, chunk):
        output = rlcore.model_forward(chunk, packed_microbatch(), *post_processor)
        output = output["logprobs"] if isinstance(output, dict) else output
        return output, lambda output, non_loss_data: output

    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=20,
        micro_batch_size=1,
        forward_only=True,
        collect_non_loss_data=True,
    )


@own_steps.add
def model_forward_scores_inside_megatrons_schedule(run):
    outputs = run_megatrons_schedule(run.model, LogprobsPostProcessor())
    if run.model[0].post_process:
        wanted = pack(run.wanted["logprobs"].roll(-1, 1)).float()
        assert_close(outputs, [wanted], atol=1e-4, rtol=0)


@own_steps.add
def model_forward_without_a_post_processor_gives_logits(run):
    outputs = run_megatrons_schedule(run.model)
    if run.model[0].post_process:
        assert [logits.shape for logits in outputs] == [(1, 10, t.VOCAB)]


@own_steps.add
def model_forward_takes_a_list_of_one_chunk(run):
    run_megatrons_schedule(run.model)  # gives the last stage its input
    if run.model[0].post_process:
        assert rlcore.model_forward(run.model, packed_microbatch()).shape == (1, 10, t.VOCAB)


class LargestLogit:
    fused_head = True

    def token_outputs(self, output, microbatch):
        return {"largest": rlcore.token_topk(output.logits, 1, shard=output.shard).logits[..., 0]}


@own_steps.add
def a_post_processor_can_read_the_raw_logits(run):
    largest = megatron_forward_backward(run.model, BATCH, LargestLogit(), max_tokens=24)
    t.assert_matches(largest, {"largest": run.wanted["topk_logits"][..., 0]})


@pytest.fixture(scope="module")
def own_step_outcomes(tiny):
    return own_steps.run(4, start_pipeline, tiny(), t.expected(tiny(), BATCH)["tokens"])


@pytest.mark.parametrize("check", own_steps)
def test_own_forward_steps_and_post_processors(own_step_outcomes, check):
    own_step_outcomes.assert_passed(check)
