"""The contract of megatron_forward_backward, beyond the layout matrix."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, NLLLoss, Sampling, megatron_forward_backward
from tests import tiny as t
from tests.ranks import run_ranks, same_error
from tests.watch import Watch

BATCH = t.make_batch([13, 5, 21, 4, 9, 16])
EXAMPLE = LossPostProcessor(t.example_loss, entropy=True)


def start(folder, layout=None, ddp=None, **settings):
    rlcore.init_distributed(**layout or {})
    return rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings), t.ddp_config(**ddp or {}))


def weighted_value(scores, batch, totals):
    """With the value head's bias as w: the token mean of w * x."""
    return (scores.values * batch["x"]).sum() / totals.tokens, {}


def check_token_mean(folder, layout):
    rlcore.init_distributed(**layout)
    batch = {"input_ids": torch.ones(2, 4, dtype=torch.int64), "input_lengths": torch.tensor([2, 4])}
    batch["x"] = torch.tensor([[0.0, 4, 0, 0], [0, 1, 1, 1]])
    for per_token in (False, True):
        model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, head="value", calculate_per_token_loss=per_token))
        for size in (1, 2):
            t.zero_gradients(model)
            processor = rlcore.ValueLossPostProcessor(weighted_value)
            megatron_forward_backward(model, t.take(batch, t.own_rows(2)), processor, micro_batch_size=size)
            assert t.whole_gradients(model)["score.bias"].item() == pytest.approx(1.75)


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, {}), (2, {"cp": 2})], ids=["one", "dp2", "cp2"])
def test_a_token_mean_has_no_stray_factor(tiny, ranks, layout):
    run_ranks(ranks, check_token_mean, tiny(), layout)


def check_accumulation(folder, layout, ddp, wanted):
    model = start(folder, layout, ddp)
    own = t.own_rows(6)
    parts = [t.take(BATCH, rows) for rows in (own[:1], own[1:2], own[2:])]
    totals = rlcore.count_totals(parts)
    for syncs in ([False, False, True], [True, True, True], [False, True, True]):
        t.zero_gradients(model)
        results = [
            megatron_forward_backward(model, part, EXAMPLE, totals=totals, sync_grads=sync)
            for part, sync in zip(parts, syncs)
        ]
        assert sum(result["loss"] for result in results) == pytest.approx(wanted["metrics"]["loss"], abs=1e-4)
        t.assert_matches(t.whole_gradients(model), wanted["gradients"])
    same_error(
        ValueError, "zero_grad_buffer", lambda: megatron_forward_backward(model, parts[0], EXAMPLE, sync_grads=False)
    )

    t.zero_gradients(model)
    model[0].config.grad_scale_func = lambda loss: 8 * loss
    ready_cut = [
        {name: x[:, : int(part["input_lengths"].max())] if x.ndim > 1 else x for name, x in part.items()}
        for part in parts
    ]
    t.assert_matches(megatron_forward_backward(model, ready_cut, EXAMPLE), wanted["metrics"])
    t.assert_matches({name: x / 8 for name, x in t.whole_gradients(model).items()}, wanted["gradients"])
    assert model[0].config.finalize_model_grads_func is None and not model[0].config.variable_seq_lengths


@pytest.mark.parametrize(
    ("layout", "ddp"),
    [({"pp": 2}, {}), ({"pp": 2, "vpp": 2}, {"distributed": True, "overlap": True})],
    ids=["plain", "overlap"],
)
def test_gradients_accumulate_over_calls(tiny, layout, ddp):
    run_ranks(4, check_accumulation, tiny(), layout, ddp, t.expected(tiny(), BATCH))


def check_optimizer_steps(folder, ranks_layout, ddp):
    model = start(folder, ranks_layout, ddp)
    optimizer, own = t.make_optimizer(model, adam_eps=1e-2), t.take(BATCH, t.own_rows(6))
    losses = []
    for _ in range(3):
        t.zero_gradients(model)
        losses.append(megatron_forward_backward(model, own, EXAMPLE)["loss"])
        megatron_forward_backward(model, own, LogprobsPostProcessor())  # must not make Megatron skip the next gather
        optimizer.step()
    return losses, dict(rlcore.export_weights(model))


def test_overlapped_optimizer_steps_equal_one_process(tiny):
    folder = tiny("qwen2")  # untied, so the fused head must itself trigger the gather of its weight
    ((losses, weights),) = run_ranks(1, check_optimizer_steps, folder, {}, {})
    assert losses[2] < losses[0]
    for got_losses, got_weights in run_ranks(
        4, check_optimizer_steps, folder, {"tp": 2}, {"distributed": True, "overlap": True}
    ):
        assert got_losses == pytest.approx(losses, abs=1e-4)
        t.assert_matches(got_weights, weights)


def check_bad_batches(folder):
    model = start(folder, {"pp": 2})
    rank = dist.get_rank()

    def refused(kind, pattern, processor=EXAMPLE, options=None, **fields):
        batch = {name: x for name, x in (BATCH | fields).items() if x is not None} if rank == 3 else BATCH
        same_error(kind, pattern, lambda: megatron_forward_backward(model, batch, processor, **options or {}))

    def changed(name, index, value):
        field = BATCH[name].long().clone()
        field[index] = value
        return {name: field}

    refused(ValueError, "rank 3: the batch has no field 'input_ids'", input_ids=None)
    refused(TypeError, "rank 3: field 'input_ids' must hold integers", input_ids=BATCH["input_ids"].float())
    refused(ValueError, "rank 3: field 'input_ids' has 101 at row 2, token 4", **changed("input_ids", (2, 4), 101))
    refused(ValueError, "rank 3: field 'input_lengths' has 22 at row 1", **changed("input_lengths", 1, 22))
    refused(ValueError, "rank 3: field 'token_mask' has 2 at row 5", **changed("token_mask", (5, 0), 2))
    refused(ValueError, r"rank 3: field 'token_mask' must be \[6, 21\]", token_mask=BATCH["token_mask"][:, 1:])
    refused(ValueError, "rank 3: field 'advantages' has 5 rows", advantages=BATCH["advantages"][1:])
    refused(ValueError, "ranks 1 and 3 .* field 'input_ids', row 4", **changed("input_ids", (4, 1), 0))
    refused(ValueError, "ranks 1 and 3 .* only one has field 'extra'", extra=torch.zeros(6))
    policy = LossPostProcessor(rlcore.ClippedPolicyLoss(on_policy=True))
    refused(ValueError, "rank 3: the batch has no field 'advantages'", policy, advantages=None)
    refused(ValueError, r"rank 3: field 'advantages' must be \[B\] or \[B, S\]", policy, advantages=torch.zeros(6, 20))
    refused(ValueError, "rank 0: row 2 needs 21 tokens.*max_tokens=20", options={"max_tokens": 20})
    refused(
        ValueError, "micro_batch_size is 1 on rank 1, but 2 on rank 3", options={"micro_batch_size": 1 + (rank == 3)}
    )
    refused(ValueError, "forward_only is False on rank 0, but True on rank 1", options={"forward_only": rank % 2 == 1})
    refused(TypeError, "post_processor must be", t.example_loss)
    refused(ValueError, "without a value head", rlcore.ValuesPostProcessor())
    refused(ValueError, "k = 102", rlcore.TopkLogitsPostProcessor(102))
    same_error(ValueError, "rank 3: .* no field", lambda: rlcore.count_totals([{} if rank == 3 else BATCH]))
    bare = [chunk.module for chunk in model]
    same_error(ValueError, "wrap_ddp", lambda: megatron_forward_backward(bare, BATCH, EXAMPLE))

    arrays = {name: x.numpy() for name, x in BATCH.items()} | {"notes": list("abcdef")}
    arrays |= {"input_ids": arrays["input_ids"].astype(np.int32), "token_mask": arrays["token_mask"].astype(np.float16)}
    scores = megatron_forward_backward(model, arrays, LogprobsPostProcessor(), broadcast_results=False)
    wanted = megatron_forward_backward(bare, BATCH, LogprobsPostProcessor())
    assert_close(scores, wanted if rank >= 2 else {})


def test_a_bad_batch_raises_on_every_rank(tiny):
    run_ranks(4, check_bad_batches, tiny())


def check_dropout(folder):
    model = start(folder, {"tp": 2}, hidden_dropout=0.5, attention_dropout=0.5)
    model[0].module.decoder.layers[0].eval()
    modes = [module.training for module in model[0].modules()]
    first, second = (megatron_forward_backward(model, BATCH, LogprobsPostProcessor())["logprobs"] for _ in range(2))
    assert torch.equal(first, second) and not first.requires_grad
    validation = megatron_forward_backward(model, BATCH, LossPostProcessor(NLLLoss()), forward_only=True)["loss"]
    assert validation == pytest.approx(-first.sum() / t.scored(BATCH).sum())
    assert not any(parameter.main_grad.any() for parameter in model[0].parameters())
    assert modes == [module.training for module in model[0].modules()]
    assert abs(megatron_forward_backward(model, BATCH, LossPostProcessor(NLLLoss()))["loss"] - validation) > 1e-3


def test_scoring_has_no_dropout_and_restores_the_mode(tiny):
    run_ranks(2, check_dropout, tiny())


def check_temporaries(folder):
    model = start(folder, dtype=torch.bfloat16)
    vocab = model[0].module.module.vocab_size
    for cutting in ({"micro_batch_size": 6}, {"max_tokens": 80}):
        for sampling in (None, Sampling(top_p=0.9)):
            for fused in (False, True):
                results = []
                for chunk_size in (None, 8):
                    t.zero_gradients(model)
                    processor = LossPostProcessor(NLLLoss(), sampling=sampling, chunk_size=chunk_size, fused_head=fused)
                    with Watch() as watch:
                        results.append(megatron_forward_backward(model, BATCH, processor, **cutting))
                    results[-1] |= t.whole_gradients(model)
                assert watch.largest(torch.float32) <= 8 * vocab
                t.assert_matches(*results, tolerance=0.01)


def test_chunk_size_bounds_float32_temporaries_in_training(tiny):
    run_ranks(1, check_temporaries, tiny(vocab_size=40000, num_hidden_layers=1))


def check_long_row(folder):
    model = start(folder, {"cp": 2})
    batch = t.make_batch([2000, *[4] * 200])
    widths = []

    def loss(scores, batch, totals):
        widths.append(scores.mask.numel())
        return NLLLoss()(scores, batch, totals)

    del batch["advantages"], batch["token_mask"]
    with Watch() as watch:
        megatron_forward_backward(model, batch, LossPostProcessor(loss), max_tokens=2800)
    assert sum(widths) <= 2 * 2800 and watch.largest(torch.float32) <= 1400 * t.VOCAB
    # Per microbatch, one gather for the layer's keys and values and one for the results; the rest agree on the batch.
    assert sum("allgather" in name for name, _ in watch.collectives) == 2 + 2


def test_one_long_row_among_short_ones(tiny):
    run_ranks(2, check_long_row, tiny(num_hidden_layers=1))


class Adapter(torch.nn.Module):
    gather_output = False

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args, **kwargs):
        return 2 * self.layer(*args, **kwargs)[0], None


def check_unusual_heads(folder, wanted):
    model = start(folder, {"tp": 2})
    core = model[0].module
    layer, postprocess = core.output_layer, core._postprocess

    def widths(processor):
        t.zero_gradients(model)
        with Watch() as watch:
            result = megatron_forward_backward(model, BATCH, processor, micro_batch_size=6)
        return result, {shape[-1] for _, shape in watch.made if len(shape) == 3}

    assert 51 not in widths(EXAMPLE)[1]  # the plain head makes no logits
    with pytest.raises(ZeroDivisionError):
        megatron_forward_backward(model, BATCH, LossPostProcessor(lambda *_: 1 / 0))
    with core.decoder.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        megatron_forward_backward(model, BATCH, EXAMPLE)
    assert "forward" not in vars(layer) and not core.config.variable_seq_lengths

    # As if Megatron's own code scaled the logits, which only the token that stands in for them can reveal.
    in_megatron = {"__name__": "megatron.core.scaled", "postprocess": postprocess}
    exec("def scaled(**options): return postprocess(**options).mul_(2)", in_megatron)
    for change in ("adapter", "hook", "subclass", "megatron"):
        with contextlib.ExitStack() as undo:
            if change == "adapter":
                core.output_layer = Adapter(layer)
                undo.callback(setattr, core, "output_layer", layer)
            elif change == "hook":
                undo.enter_context(layer.register_forward_hook(lambda _, __, out: (2 * out[0], None)))
            else:
                core._postprocess = in_megatron["scaled"] if change == "megatron" else lambda **k: 2 * postprocess(**k)
                undo.callback(delattr, core, "_postprocess")
            result, seen = widths(EXAMPLE)
        assert 51 in seen
        t.assert_matches(result, wanted["metrics"])
        t.assert_matches(t.whole_gradients(model), wanted["gradients"])


def test_heads_that_are_not_plain_go_through_the_logits(tiny):
    run_ranks(2, check_unusual_heads, tiny(), t.expected(tiny(), BATCH, sampling=Sampling(0.5)))


def check_head_work(folder):
    model, work = start(folder), []
    for tokens in (0, 1, 4):
        batch = {"input_ids": torch.ones(1, 12, dtype=torch.int64), "token_mask": torch.arange(12)[None] >= 12 - tokens}
        with Watch() as watch:
            megatron_forward_backward(model, batch, LossPostProcessor(NLLLoss()))
        work.append(watch.multiply_adds)
    assert [total - work[0] for total in work] == [3 * tokens * 32 * t.VOCAB for tokens in (0, 1, 4)]


def test_masked_tokens_cost_nothing_in_the_head(tiny):
    run_ranks(1, check_head_work, tiny())


def check_values(folder, layout, batch, wanted):
    model = start(folder, layout, head="value", sequence_parallel=True)
    values = megatron_forward_backward(model, batch, rlcore.ValuesPostProcessor(), max_tokens=40)
    result = megatron_forward_backward(
        model, batch, rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(None)), micro_batch_size=4
    )
    t.assert_matches(values | {"loss": result["loss"]} | t.whole_gradients(model), wanted)


def save_critic(folder, path):
    rlcore.init_distributed()
    rlcore.save_pretrained(rlcore.load_pretrained(folder, head="value"), path)


def test_value_head_matches_transformers(tiny, tmp_path):
    from transformers import AutoModelForTokenClassification

    run_ranks(1, save_critic, tiny(), tmp_path)
    critic = AutoModelForTokenClassification.from_pretrained(tmp_path, dtype=torch.float64).eval()
    batch, mask = BATCH | {"returns": BATCH["advantages"]}, t.scored(BATCH)
    values = t.aligned_logits(critic, batch)[..., 0] * mask
    loss = (values - batch["returns"])[mask].square().mean() / 2
    loss.backward()
    wanted = {"values": values.detach(), "loss": loss.detach()} | t.hugging_face_gradients(critic)
    for layout in ({"tp": 2, "cp": 2}, {"tp": 2, "pp": 2}):
        run_ranks(4, check_values, tiny(), layout, batch, wanted)


def check_pairs_and_teachers(folder, teacher_folder, wanted):
    model = start(folder, {"tp": 2, "cp": 2}, sequence_parallel=True)
    teacher = rlcore.load_pretrained(teacher_folder)
    batch = BATCH | megatron_forward_backward(teacher, BATCH, rlcore.TopkLogitsPostProcessor(3))
    batch["reference_logprobs"] = megatron_forward_backward(teacher, BATCH, LogprobsPostProcessor())["logprobs"]
    for loss, (value, gradients) in zip((rlcore.DPOLoss(), rlcore.DistillationLoss(renormalize=True)), wanted):
        for fused in (True, False):
            t.zero_gradients(model)
            result = megatron_forward_backward(model, batch, LossPostProcessor(loss, fused_head=fused), max_tokens=40)
            t.assert_matches(t.whole_gradients(model) | {"loss": result["loss"]}, gradients | {"loss": value})


def test_dpo_and_distillation_match_transformers(tiny):
    model, teacher, mask = t.transformers_model(tiny()), t.expected(tiny("qwen2"), BATCH)["tokens"], t.scored(BATCH)
    assert mask.any(1).all()
    logprobs = t.aligned_logits(model, BATCH).log_softmax(2)
    rewards = (logprobs.gather(2, BATCH["input_ids"].clamp(min=0)[..., None])[..., 0] * mask - teacher["logprobs"]).sum(
        1
    )
    student = logprobs.gather(2, teacher["topk_indices"])[mask].log_softmax(1)
    wanted = []
    for loss in (
        -torch.sigmoid(0.1 * (rewards[::2] - rewards[1::2])).log().mean(),
        torch.nn.functional.kl_div(student, teacher["topk_logits"][mask].softmax(1), reduction="batchmean"),
    ):
        model.zero_grad()
        loss.backward(retain_graph=True)
        wanted.append((loss.detach(), t.hugging_face_gradients(model)))
    run_ranks(4, check_pairs_and_teachers, tiny(), tiny("qwen2"), wanted)


def check_truncated_policy(folder, sampling, wanted):
    model = start(folder, {"tp": 2})
    scores = megatron_forward_backward(model, BATCH, LogprobsPostProcessor(sampling=sampling, entropy=True))
    assert scores.pop("untruncated_logprobs").isfinite().all()
    t.assert_matches(scores, {name: wanted["tokens"][name] for name in scores})
    loss = rlcore.ClippedPolicyLoss(on_policy=True, entropy_coef=0.1)
    result = megatron_forward_backward(model, BATCH, LossPostProcessor(loss, sampling=sampling), max_tokens=40)
    assert result["unreachable_tokens"] == scores["logprobs"].isneginf().sum() > 0
    t.assert_matches(result, wanted["metrics"])
    t.assert_matches(t.whole_gradients(model), wanted["gradients"])


def test_truncated_sampling_in_training(tiny):
    sampling = Sampling(0.8, top_k=60, top_p=0.9)
    wanted = t.expected(tiny(), BATCH, rlcore.ClippedPolicyLoss(on_policy=True, entropy_coef=0.1), sampling)
    run_ranks(2, check_truncated_policy, tiny(), sampling, wanted)


def check_whitening():
    rank = dist.get_rank()
    values, mask = (
        torch.tensor([[1.0, 2, 3], [4, torch.nan, 0], [9, 9, 9]]),
        torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]]),
    )
    wanted = [[-1.162, -0.387, 0.387], [1.162, 0, 0], [0, 0, 0]]
    assert rlcore.whiten(values[rank], mask[rank], group=dist.group.WORLD).tolist() == pytest.approx(
        wanted[rank], abs=1e-3
    )


def test_whitening_over_a_group():
    run_ranks(3, check_whitening)
