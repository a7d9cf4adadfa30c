"""The ops in one process, on every back end, against float64."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rlcore import Sampling, VocabShard, linear_logprobs, linear_topk, token_logprobs, token_topk
from tests import reference
from tests.op_cases import check_linear_case, check_token_case
from tests.watch import Watch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter


@pytest.fixture(params=["native", "torch", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "triton" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    torch.manual_seed(0)
    if request.param == "cuda":
        torch.set_default_device("cuda")
    yield "triton" if request.param == "cuda" else request.param
    torch.set_default_device(None)


def both_ops(logits, targets, **options):
    yield token_logprobs(logits, targets, **options)
    yield linear_logprobs(logits, torch.eye(logits.shape[-1]), targets, **options)


def test_token_properties(backend):
    for seed in range(25 if backend == "triton" else 150):
        check_token_case(seed, backend)


def test_linear_properties(backend):
    for seed in range(15 if backend == "triton" else 100):
        check_linear_case(seed, backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0.01, 3, 30])
@pytest.mark.parametrize("options", [{}, {"sampling": Sampling(0.7), "softcap": 30.0}], ids=["plain", "capped"])
def test_as_accurate_as_float32_pytorch(backend, dtype, spread, options):
    rows, width = (8, 9001) if backend == "triton" else (32, 50021)
    logits = (spread * torch.randn(rows, width)).to(dtype).requires_grad_()
    targets = torch.randint(width, (rows, 1))
    targets[::2, 0] = logits[::2].argmax(1)
    upstream = [torch.randn(rows, 1), torch.randn(rows)]
    for count in (1, 2):  # without and with entropy, which take different kernels
        ours = token_logprobs(logits, targets, entropy=count == 2, backend=backend, **options)
        results = []
        for x in (logits, logits, logits.detach().double().requires_grad_()):
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            outputs = (reference.scores(wide, targets, **options)[::2] if results else (ours.logprobs, ours.entropy))[
                :count
            ]
            results.append([*outputs, *reference.gradients(outputs, upstream, x)])
        for triple in zip(*results):
            reference.assert_as_accurate(*triple)


def test_temperature_applies_once(backend):
    for scores in both_ops(torch.tensor([[0.0, 1, 2]]), torch.tensor([2]), sampling=Sampling(0.5), backend=backend):
        assert scores.logprobs.item() == pytest.approx(-0.14293, abs=1e-5)


@pytest.mark.parametrize("width", [1, 5, 127, 129, 1025])
def test_padding_and_tails_have_no_probability(backend, width):
    logits = torch.cat([torch.full((1, width), -20.0), torch.full((1, 3), 50.0)], 1)
    for scores in both_ops(logits, torch.tensor([0]), shard=VocabShard(vocab_size=width), backend=backend):
        assert scores.logprobs.item() == pytest.approx(-math.log(width), abs=1e-6) and scores.logprobs.item() <= 0


def test_each_token_has_its_own_upstream_gradient(backend):
    weight = torch.zeros(2, 1, requires_grad=True)
    scores = linear_logprobs(torch.tensor([[1.0], [2.0]]), weight, torch.tensor([0, 1]), backend=backend)
    scores.logprobs.backward(torch.tensor([0.0, 1.0]))
    assert_close(weight.grad, torch.tensor([[-1.0], [1.0]]))


def test_offsets_past_32_bits(backend):
    rows = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 64), (2**30, 1))  # untouched pages cost nothing
    rows.copy_(torch.randn(3, 64))
    results = []
    for logits in (rows.contiguous().requires_grad_(), rows.requires_grad_()):
        logprobs = token_logprobs(logits, torch.tensor([1, 2, 3]), inplace_backward=True, backend=backend).logprobs
        results.append((logprobs, torch.autograd.grad(logprobs.sum(), logits)[0]))
    assert_close(*results, atol=0, rtol=0)


def test_minus_infinity_gives_finite_entropy_and_gradients(backend):
    logits = torch.randn(2, 5000)
    logits[:, :4500] = -math.inf
    scores = token_logprobs(logits.requires_grad_(), torch.tensor([4600, 0]), entropy=True, backend=backend)
    (scores.logprobs + scores.entropy).backward(torch.ones(2))
    assert scores.logprobs[1] == -math.inf and logits.grad.isfinite().all() and not logits.grad[:, :4500].any()
    assert_close(scores.entropy, torch.distributions.Categorical(logits=logits[:, 4500:]).entropy())


@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf])
@pytest.mark.parametrize("sampling", [None, Sampling(top_k=2), Sampling(top_p=0.5)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_broken_row_scores_nan_and_spoils_no_other(backend, poison, sampling, dtype):
    logits = torch.randn(2, 300).to(dtype)
    targets = logits.argmax(1)
    logits[0, (targets[0] + 1) % 300] = poison
    scores = token_logprobs(logits, targets, sampling=sampling, backend=backend)
    assert scores.logprobs[0].isnan() and scores.logprobs[1].isfinite()


@pytest.mark.parametrize("target", [-100, 5, 2**40])
def test_an_out_of_range_target_is_never_a_number(backend, target):
    logits, options = torch.randn(2, 8), {"shard": VocabShard(vocab_size=5), "backend": backend}
    if logits.is_cuda:
        assert all(
            s.logprobs.isnan().tolist() == [False, True] for s in both_ops(logits, torch.tensor([0, target]), **options)
        )
        return
    with pytest.raises(ValueError, match=f"target {target} at token 1"):
        token_logprobs(logits, torch.tensor([0, target]), **options)
    with pytest.raises(ValueError, match=f"target {target} at token 1"):
        linear_logprobs(logits, torch.eye(8), torch.tensor([0, target]), mask=torch.tensor([0, 1]), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sampling", [Sampling(top_p=0.9), Sampling(top_k=700), Sampling(top_k=3, top_p=0.1)])
def test_flat_distributions_and_ties(backend, dtype, sampling):
    logits = torch.stack([torch.zeros(1000), 1e-3 * torch.randn(1000), torch.randint(-2, 1, (1000,)) * 1.0]).to(dtype)
    logits[0, ::2] = -0.0
    scores = token_logprobs(logits, torch.arange(1000).expand(3, -1), sampling=sampling, backend=backend)
    assert_close(scores.logprobs, reference.distribution(logits.double(), sampling)[1].float())


def test_top_k_breaks_ties_by_the_lower_id(backend):
    logits = torch.tensor([[1.0, 3, 3, -0.0, 3, 0, -math.inf]])
    assert token_topk(logits, 7, backend=backend).indices.tolist() == [[1, 2, 4, 0, 3, 5, 6]]
    assert linear_topk(logits[:, :6], torch.eye(6), 2, backend=backend).indices.tolist() == [[1, 2]]


def test_strided_logits_are_saved_but_never_copied(backend):
    logits = torch.randn(3, 9, 1000).bfloat16().requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x), Watch() as watch:
        token_logprobs(
            logits[:, :-1], torch.zeros(3, 8, dtype=torch.int64), entropy=True, chunk_size=2, backend=backend
        )
    assert watch.largest() <= 2 * 1000
    assert [x.data_ptr() for x in saved if x.numel() > 24] == [logits.data_ptr()]


def test_inplace_backward_never_gives_a_wrong_gradient(backend):
    source, targets = torch.randn(4, 50, requires_grad=True), torch.arange(4)
    loss = token_logprobs(source * 1, targets, inplace_backward=True, backend=backend).logprobs.sum()
    loss.backward(retain_graph=True)
    assert_close(source.grad, torch.eye(4, 50) - source.softmax(1))
    with pytest.raises(RuntimeError, match="inplace_backward"):
        loss.backward()
    logits = source * 1
    other_reader = logits.square().sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (
            other_reader + token_logprobs(logits, targets, inplace_backward=True, backend=backend).logprobs.sum()
        ).backward()

    def two_readers(x):
        x = x * 1
        return x.square().sum() + token_logprobs(x, targets, inplace_backward=True, backend=backend).logprobs.sum()

    (gradient,) = torch.autograd.grad(checkpoint(two_readers, source, use_reentrant=False), source)
    assert_close(gradient, 2 * source + torch.eye(4, 50) - source.softmax(1))
    row = source[0].detach().requires_grad_()
    token_logprobs(row.expand(4, 50), targets, inplace_backward=True, backend=backend).logprobs.sum().backward()
    assert_close(row.grad, torch.eye(4, 50).sum(0) - 4 * source[0].softmax(0))


@pytest.mark.parametrize(
    ("cache_bytes", "frozen", "work"), [(2**30, False, 12 + 2 * 8), (0, False, 12 + 3 * 8), (2**30, True, 12 + 8)]
)
def test_gemms_cover_only_the_rows_that_matter(cache_bytes, frozen, work):
    hidden, weight = torch.randn(24, 16, requires_grad=True), torch.randn(9000, 16, requires_grad=not frozen)
    mask, upstream = torch.arange(24) % 2 == 0, (torch.arange(24) % 3 != 0).float()
    with Watch() as watch:
        scores = linear_logprobs(hidden, weight, torch.arange(24), mask=mask, cache_bytes=cache_bytes, chunk_size=5)
        scores.logprobs.backward(upstream)
    assert watch.multiply_adds == work * weight.numel()


def test_the_cache_respects_its_budget_and_no_grad():
    hidden, weight, targets = torch.randn(64, 8, requires_grad=True), torch.randn(20000, 8), torch.arange(64)
    budget = 64 * 9000 * 4
    with Watch() as watch:
        linear_logprobs(hidden, weight, targets, cache_bytes=budget).logprobs.sum().backward()
    assert watch.largest() * 4 <= budget and 2 < watch.multiply_adds / (64 * weight.numel()) < 3
    with torch.no_grad(), Watch() as watch:
        linear_logprobs(hidden, weight, targets)
    assert watch.largest() < 64 * 5000


def test_a_float32_head_does_not_copy_the_weight():
    hidden, weight = torch.randn(4, 64).bfloat16(), torch.randn(20000, 64).bfloat16().requires_grad_()
    with Watch() as watch:
        scores = linear_logprobs(hidden, weight, torch.arange(4), logits_dtype=torch.float32)
        scores.logprobs.sum().backward()
    assert watch.largest(torch.float32) < weight.numel() / 4
    assert_close(scores.logprobs, (hidden.double() @ weight.double().T).log_softmax(1).diag().float())


def test_processors_with_bf16_instructions_get_the_same_answers(monkeypatch):
    monkeypatch.setattr("rlcore.ops._gemm._cpu_multiplies", lambda dtype: True)
    for seed in range(40):
        check_linear_case(seed, "native")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "setting", ["checkpoint", "reentrant", "compile", "retain_graph", "autocast", "inference_mode"]
)
def test_inside_other_programs(fused, setting):
    torch.manual_seed(0)
    hidden, weight = (torch.randint(-4, 5, (n, 8)).div(4).requires_grad_() for n in (6, 40))  # exact in bf16
    targets = torch.arange(6)

    def loss(hidden):
        hidden = hidden * 1
        scores = linear_logprobs(hidden, weight, targets) if fused else token_logprobs(hidden @ weight.T, targets)
        return scores.logprobs.sum() * 2

    wanted = 2 * (hidden @ weight.T).log_softmax(1).diag().sum()
    if setting == "inference_mode":
        with torch.inference_mode():
            return assert_close(loss(hidden), wanted)
    with torch.autocast("cpu", enabled=setting == "autocast"):
        if setting in ("checkpoint", "reentrant"):
            value = checkpoint(loss, hidden, use_reentrant=setting == "reentrant")
        else:
            value = (torch.compile(loss, backend="aot_eager") if setting == "compile" else loss)(hidden)
    if setting == "retain_graph":
        torch.autograd.grad(value, hidden, retain_graph=True)
    value.backward()
    assert_close(value, wanted)
    tolerance = {"atol": 0.03, "rtol": 0.01} if setting == "autocast" else {}
    assert_close((hidden.grad, weight.grad), torch.autograd.grad(wanted, (hidden, weight)), **tolerance)


@pytest.mark.parametrize(
    ("kind", "pattern", "call"),
    [
        (ValueError, "temperature 0", lambda x, t: Sampling(0)),
        (ValueError, "temperature", lambda x, t: Sampling(math.nan)),
        (ValueError, "top_k", lambda x, t: Sampling(top_k=0)),
        (ValueError, "top_p", lambda x, t: Sampling(top_p=1.5)),
        (TypeError, "sampling", lambda x, t: token_logprobs(x, t, sampling={"top_k": 1})),
        (TypeError, "float32", lambda x, t: token_logprobs(x.double(), t)),
        (TypeError, "integers", lambda x, t: token_logprobs(x, t.float())),
        (ValueError, "targets must be", lambda x, t: token_logprobs(x, t[1:])),
        (ValueError, "mask must be", lambda x, t: token_logprobs(x, t, mask=t[1:])),
        (ValueError, "chunk_size", lambda x, t: token_logprobs(x, t, chunk_size=0)),
        (ValueError, "backend", lambda x, t: token_logprobs(x, t, backend="cuda")),
        (ValueError, "do not tile", lambda x, t: token_logprobs(x, t, shard=VocabShard(vocab_size=9))),
        (ValueError, "k = 6", lambda x, t: token_topk(x, 6)),
        (ValueError, "weight must be", lambda x, t: linear_logprobs(x, x.T, t)),
        (TypeError, "to mix", lambda x, t: linear_logprobs(x, x.half(), t)),
    ],
)
def test_bad_arguments(kind, pattern, call):
    with pytest.raises(kind, match=pattern):
        call(torch.zeros(3, 5), torch.arange(3))
