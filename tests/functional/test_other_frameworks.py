"""rlcore inside a framework that has its own model, forward step or post-processor, or NeMo RL's signatures."""

# ruff: noqa: B023 (each closure is called within its own iteration)
import types

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rlcore
from rlcore.compat import nemo
from tests import reference
from tests import tiny as t
from tests.ranks import run_ranks, same_error


def zigzag(sequence, rank, dim=0):
    chunks = sequence.chunk(4, dim)
    return torch.cat([chunks[rank], chunks[3 - rank]], dim)


def check_own_model():
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    rlcore.init_distributed(tp=2)  # only for Megatron on a CPU
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "tensor_model_parallel_size": 2}
    config = TransformerConfig(
        **sizes, hidden_dropout=0, attention_dropout=0, use_cpu_initialization=True, init_method_std=0.1
    )
    core = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=128, max_sequence_length=32)
    model = DistributedDataParallel(config, t.ddp_config(), core)
    ids = torch.randint(100, (4, 12), generator=torch.Generator().manual_seed(0))
    batch, positions = {"input_ids": ids}, torch.arange(12).expand(4, 12)

    loss = model(ids, positions, None, labels=ids.roll(-1, 1))[:, :-1].mean()
    loss.backward()
    wanted = {name: parameter.main_grad.clone() for name, parameter in core.named_parameters()}
    model.zero_grad_buffer()
    processor = rlcore.LossPostProcessor(rlcore.NLLLoss())
    assert rlcore.megatron_forward_backward(model, batch, processor)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    t.assert_matches({name: parameter.main_grad for name, parameter in core.named_parameters()}, wanted, 1e-5)

    logits = model(ids, positions + 3, None, runtime_gather_output=True)[:, :-1, :100]
    options = {"model_fields": ["position_ids"], "vocab_size": 100, "micro_batch_size": 3}
    scores = rlcore.megatron_forward_backward(
        model, batch | {"position_ids": positions + 3}, rlcore.LogprobsPostProcessor(), **options
    )
    assert_close(scores["logprobs"][:, 1:], logits.log_softmax(2).gather(2, ids[:, 1:, None])[..., 0])
    same_error(
        ValueError,
        "DotProductAttention",
        lambda: rlcore.megatron_forward_backward(model, batch, processor, max_tokens=64),
    )

    optimizer = t.make_optimizer([model])
    for _ in range(10):
        model.zero_grad_buffer()
        result = rlcore.megatron_forward_backward(model, batch, processor, micro_batch_size=4)
        optimizer.step()
    assert result["loss"] < loss / 2
    (rollout,) = rlcore.MegatronGeneration(model, max_new_tokens=3, greedy=True).generate([ids[0, :4]])
    whole = torch.tensor([rollout.prompt_ids + rollout.token_ids])
    assert (
        model(whole, positions[:1, :7], None, runtime_gather_output=True)[0, 3:-1].argmax(1).tolist()
        == rollout.token_ids
    )


def test_a_model_built_with_megatron_alone():
    run_ranks(2, check_own_model)


class LargestLogit:
    """A post-processor on the raw sharded logits."""

    fused_head = True

    def token_outputs(self, output, microbatch):
        return {"largest": rlcore.token_topk(output.logits, 1, shard=output.shard).logits[..., 0]}


def check_own_forward_step(folder, batch, wanted):
    from megatron.core import parallel_state
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func

    rlcore.init_distributed(pp=2, cp=2)
    model, rank = rlcore.load_pretrained(folder), parallel_state.get_context_parallel_rank()

    def pack(rows):
        return torch.cat([zigzag(rows[0, :8], rank), zigzag(rows[1], rank)])[None]

    edges = torch.tensor([0, 8, 20], dtype=torch.int32)
    ids, mask = batch["input_ids"].clamp(min=0), t.scored(batch)
    microbatch = rlcore.Microbatch(
        pack(ids),
        pack(ids.roll(-1, 1)),
        pack(mask.roll(-1, 1)),
        None,
        PackedSeqParams("thd", edges, edges, edges, edges, 12, 12),
    )

    def forward_step(_, chunk):
        output = rlcore.model_forward(chunk, microbatch, rlcore.LogprobsPostProcessor())
        return output["logprobs"] if isinstance(output, dict) else output, lambda logprobs, non_loss_data: logprobs

    options = {
        "num_microbatches": 1,
        "seq_length": 20,
        "micro_batch_size": 1,
        "forward_only": True,
        "collect_non_loss_data": True,
    }
    results = get_forward_backward_func()(forward_step_func=forward_step, data_iterator=None, model=model, **options)
    if parallel_state.is_pipeline_last_stage():
        assert_close(results[0], pack(wanted["logprobs"].roll(-1, 1)).float(), atol=1e-4, rtol=0)
        assert rlcore.model_forward(model, microbatch).shape == (1, 10, t.VOCAB)
    largest = rlcore.megatron_forward_backward(model, batch, LargestLogit(), max_tokens=24)
    t.assert_matches(largest, {"largest": wanted["topk_logits"][..., 0]})


def test_own_forward_step_and_post_processor(tiny):
    batch = t.make_batch([7, 12])
    run_ranks(4, check_own_forward_step, tiny(), batch, t.expected(tiny(), batch)["tokens"])


def check_nemo():
    from megatron.core import parallel_state

    rlcore.init_distributed(tp=2, cp=2)
    tp, cp = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_context_parallel_group()
    torch.manual_seed(0)
    span = (10 * tp.rank(), 10 * tp.rank() + 10)

    def compare(whole, shard, ours, theirs):
        local, exact = shard(whole).clone().requires_grad_(), whole.double().requires_grad_()
        got, wanted = ours(local), theirs(exact)
        assert_close(got, wanted.float())
        upstream = [torch.randn(got.shape)]
        gradient = reference.gradients([got / cp.size()], upstream, local)[0]
        assert_close(gradient, shard(reference.gradients([wanted], upstream, exact)[0]).float())

    for top_k, top_p in [(None, 1.0), (-1, 0.8), (0, 1.0), (12, 0.9)]:
        options = {
            "cp_group": cp,
            "chunk_size": 3,
            "sampling_params": types.SimpleNamespace(top_k=top_k, top_p=top_p, temperature=0.1),
        }
        sampling = rlcore.Sampling(top_k=12 if top_k == 12 else None, top_p=top_p)
        target = torch.randint(20, (2, 10))
        compare(
            torch.randn(2, 12, 20),
            lambda x: zigzag(x, cp.rank(), 1)[..., slice(*span)],
            lambda x: nemo.from_parallel_logits_to_logprobs(x, target, *span, tp, **options),
            lambda x: reference.scores(x[:, :9], target[:, 1:, None], sampling=sampling)[0][..., 0],
        )

        def shard(x):
            return torch.cat([zigzag(part, cp.rank(), 1) for part in x.split([4, 8], 1)], 1)

        def unpacked(x):
            picked = reference.scores(x[0], packed.roll(-1).T, sampling=sampling)[0][:, 0]
            return torch.stack(
                [torch.nn.functional.pad(part[:-1], (0, 10 - len(part))) for part in picked.split([4, 8])]
            )

        packed, edges = torch.randint(20, (1, 12)), torch.tensor([0, 4, 12])
        for rolled, ids in ((False, packed), (True, shard(packed.roll(-1)))):
            compare(
                torch.randn(1, 12, 20),
                lambda x: shard(x)[..., slice(*span)],
                lambda x: nemo.from_parallel_logits_to_logprobs_packed_sequences(
                    x, ids, edges, 10, *span, tp, target_is_pre_rolled=rolled, **options
                ),
                unpacked,
            )

    whole = torch.randn(2, 10, 20)
    local = whole[..., slice(*span)].requires_grad_()
    assert not nemo.from_parallel_logits_to_logprobs(local, target, *span, tp, inference_only=True).requires_grad
    assert_close(
        nemo.distributed_vocab_topk(local, 99, tp, vocab_start_index=span[0], vocab_end_index=span[1]),
        tuple(whole.topk(20)),
    )
    assert nemo.broadcast_obj_from_pp_rank(None) is None


def check_nemo_broadcast():
    rlcore.init_distributed(pp=2)
    assert nemo.broadcast_obj_from_pp_rank({"a": 0} if dist.get_rank() else None) == {"a": 0}


def test_nemo_signatures():
    run_ranks(4, check_nemo)
    run_ranks(2, check_nemo_broadcast)
