"""Whole forward and backward passes on the batches of RL, against transformers, Megatron and the bare GEMMs."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rlcore
from rlcore._megatron import ModelView
from rlcore.batching import fingerprint
from rlcore.train._agreement import agree_on_step
from rlcore.train._validation import Arguments

from .measure import Contender, Row, compare, device
from .truncation import MODEL

Batch = dict[str, Tensor]
LOSS = rlcore.LossPostProcessor(rlcore.ClippedPolicyLoss(on_policy=True))
SAMPLES, PROMPT, OWN = 8, 256, 48
MAX_TOKENS = 4096


def dtype() -> torch.dtype:
    return torch.bfloat16 if device().type == "cuda" else torch.float32


def make_batch(rows: list[Tensor], scored: int) -> Batch:
    """Each row's last `scored` tokens are."""
    lengths = torch.tensor([len(row) for row in rows])
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    from_end = lengths[:, None] - torch.arange(ids.shape[1])
    batch = {
        "input_ids": ids,
        "input_lengths": lengths,
        "token_mask": (from_end > 0) & (from_end <= scored),
        "advantages": torch.randn(len(rows)),
    }
    return {name: field.to(device()) for name, field in batch.items()}


def ours(model: list[Any], batch: Batch, share_prefixes: bool = True) -> Contender:
    options = {"max_tokens": MAX_TOKENS, "share_prefixes": share_prefixes}
    return Contender(
        lambda: rlcore.megatron_forward_backward(model, batch, LOSS, **options), reset=model[0].zero_grad_buffer
    )


def policy_gradient(losses: Tensor, batch: Batch) -> Tensor:
    """From the cross-entropies of the rows' own tokens."""
    return (losses * batch["advantages"][:, None]).mean()


def megatron(model: list[Any], batch: Batch) -> Contender:
    """Its own schedule and cross-entropy, on one microbatch that needs no padding."""
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func

    model[0].config.finalize_model_grads_func = finalize_model_grads
    ids = batch["input_ids"]
    positions = torch.arange(ids.shape[1] - 1, device=device()).expand(len(ids), -1)

    def forward_step(_: Any, chunk: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        losses = chunk(ids[:, :-1], positions, None, labels=ids[:, 1:])
        return losses, lambda losses: (policy_gradient(losses[:, -OWN:], batch), {})

    def run() -> None:
        sizes = {"num_microbatches": 1, "seq_length": positions.shape[1], "micro_batch_size": len(ids)}
        get_forward_backward_func()(forward_step_func=forward_step, data_iterator=None, model=model, **sizes)

    return Contender(run, reset=model[0].zero_grad_buffer)


def transformers(model: Any, batch: Batch) -> Contender:
    """With logits for the scored tokens alone."""
    ids = batch["input_ids"]

    def run() -> None:
        logits = model(ids[:, :-1], logits_to_keep=OWN, use_cache=False).logits.flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits.float(), ids[:, -OWN:].flatten(), reduction="none")
        policy_gradient(losses.view(-1, OWN), batch).backward()

    return Contender(run, reset=model.zero_grad)


def bare_gemms(model: list[Any], tokens: int, scored: int) -> Contender:
    """Three products for each weight, into buffers that exist: the layers' on all tokens, the head's on the scored."""
    named = dict(model[0].named_parameters())
    weights = [(x.detach(), scored if "embedding" in name else tokens) for name, x in named.items() if x.ndim == 2]
    buffers = {
        (weight.shape, rows): [weight.new_ones(rows, size) for size in weight.shape] + [torch.empty_like(weight)]
        for weight, rows in weights
    }
    results = {key: [torch.empty_like(x) for x in tensors[:2]] for key, tensors in buffers.items()}

    def run() -> None:
        for weight, rows in weights:
            grad_output, inputs, grad_weight = buffers[weight.shape, rows]
            output, grad_inputs = results[weight.shape, rows]
            torch.mm(inputs, weight.T, out=output)
            torch.mm(grad_output, weight, out=grad_inputs)
            torch.mm(grad_output.T, inputs, out=grad_weight)

    return Contender(run)


def checks_alone(model: list[Any], batch: Batch) -> Contender:
    """All that comes before the schedule, and the checksums that the ranks of a replica would compare."""
    unused = {"micro_batch_size": None, "forward_only": None, "totals": None, "model_fields": ()}
    options = {"max_tokens": MAX_TOKENS, "share_prefixes": True, "sync_grads": True, "broadcast_results": True}
    arguments = Arguments(batch=batch, post_processor=LOSS, **unused, **options)
    return Contender(
        lambda: fingerprint(agree_on_step(ModelView(model), arguments).call.rows, with_lists=True),
        reset=model[0].zero_grad_buffer,
    )


def assert_same_gradient(contenders: dict[str, Contender], model: list[Any], reference: Any) -> None:
    """Of the tied embedding, which both ends of the model reach. This also warms the contenders up."""
    gradients = []
    for name in filter(contenders.__contains__, ("rlcore", "Megatron", "transformers")):
        contenders[name].reset()
        contenders[name].run()
        embedding = next((reference if name == "transformers" else model[0]).parameters())
        gradients.append(getattr(embedding, "main_grad", embedding.grad).float().clone())
    tolerance = 1e-3 if dtype() == torch.float32 else 0.1
    assert all((gradient - gradients[0]).norm() < tolerance * gradients[0].norm() for gradient in gradients)


def samples_of_a_prompt() -> list[Row]:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = rlcore.wrap_ddp(rlcore.load_pretrained(MODEL, dtype=dtype()))
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype()).to(device()).train()
    vocab = reference.config.vocab_size
    prompt = torch.randint(vocab, (PROMPT,))
    batch = make_batch([torch.cat([prompt, torch.randint(vocab, (OWN,))]) for _ in range(SAMPLES)], OWN)
    tokens, scored = rlcore.distinct_tokens(batch), SAMPLES * OWN
    contenders = {
        "rlcore": ours(model, batch),
        "one row of as many tokens": ours(model, make_batch([torch.randint(vocab, (tokens + 1,))], scored), False),
        "floor: bare GEMMs": bare_gemms(model, tokens, scored),
        "rlcore's checks and plan alone": checks_alone(model, batch),
        "share_prefixes=False": ours(model, batch, False),
        "transformers": transformers(reference, batch),
        "Megatron": megatron(model, batch),
    }
    assert_same_gradient(contenders, model, reference)
    return compare(f"{SAMPLES} samples of a {PROMPT}-token prompt, {OWN} own tokens each", contenders, 5, warm=False)


def shallow_model(**settings: Any) -> list[Any]:
    """A tenth of SmolLM2's layers and vocabulary, so that attention and the head keep their shares of the work."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(MODEL)
    config.num_hidden_layers //= 10
    config.vocab_size //= 10
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return rlcore.wrap_ddp(rlcore.load_pretrained(folder, dtype=dtype(), **settings))


def turns_and_strangers() -> list[Row]:
    torch.manual_seed(0)
    model = shallow_model()

    def tokens(count: int) -> Tensor:
        return torch.randint(ModelView(model).vocab_size, (count,))

    def case(title: str, batch: Batch, rounds: int, **others: Contender) -> list[Row]:
        contenders = {"rlcore": ours(model, batch), "share_prefixes=False": ours(model, batch, False)}
        return compare(title, contenders | others, rounds)

    prompt = tokens(512)
    episodes = [torch.cat([prompt, tokens(4 * 64)]) for _ in range(8)]
    turns = make_batch([episode[: 512 + 64 * turn] for episode in episodes for turn in range(1, 5)], 64)
    floor = {"floor: bare GEMMs": bare_gemms(model, rlcore.distinct_tokens(turns), 32 * 64)}
    rows = case("8 episodes on a 512-token prompt, a row for each of 4 turns of 64", turns, 5, **floor)
    strangers = make_batch([tokens(length) for length in range(64, 192, 16)], 48)
    return rows + case("8 rows of 64 to 176 tokens that share nothing", strangers, 41)
