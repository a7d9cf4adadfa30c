"""The ops where a token has only a few columns: a given support, selection, the sparse backward and sampling."""

import math

import pytest
import torch
from torch.testing import assert_close

from rlcore import Sampling, VocabShard, linear_logprobs, linear_topk, token_logprobs, token_topk
from rlcore.ops import _head_tiles, sample_tokens
from tests import reference
from tests.op_cases import as_if_on_cuda, both_ops
from tests.watch import Watch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter


def test_support_replaces_top_k_and_counts_a_repeat_once(backend):
    logits = torch.tensor([[0.5, 0.2, 0.2, 0.1]]).log()
    options = {"support": torch.tensor([[3, -1, 1, 3]]), "sampling": Sampling(top_k=1), "backend": backend}
    for scores in both_ops(logits, torch.tensor([[3, 1, 0]]), entropy=True, **options):
        assert scores.logprobs.exp()[0].tolist() == pytest.approx([1 / 3, 2 / 3, 0])
        assert scores.entropy.item() == pytest.approx(math.log(3) - 2 / 3 * math.log(2))
        assert scores.untruncated_logprobs is None


def test_logits_outside_the_support_are_not_read(backend):
    logits = torch.tensor([[1.0, math.nan, 1.0, math.inf]], requires_grad=True)
    support = torch.tensor([[0, 2, -1]], dtype=torch.int16)
    logprobs = token_logprobs(logits, torch.tensor([2]), support=support, softcap=5.0, backend=backend).logprobs
    assert logprobs.item() == pytest.approx(math.log(0.5))
    logprobs.backward()
    assert logits.grad[0, 1::2].tolist() == [0, 0]


def test_a_target_outside_the_support_has_no_gradient(backend):
    logits = torch.randn(2, 5, requires_grad=True)
    for scores in both_ops(logits, torch.tensor([4, 1]), support=torch.tensor([[0, 1], [0, 1]]), backend=backend):
        assert scores.logprobs.isneginf().tolist() == [True, False]
        (gradient,) = torch.autograd.grad(scores.logprobs, logits, torch.ones(2))
        assert (gradient != 0).sum(1).tolist() == [0, 2]


@pytest.mark.parametrize("untruncated", [False, True])
@pytest.mark.parametrize(
    ("target", "ids", "pattern"),
    [
        (0, [-1, -1], "support of token 1 is empty"),
        (0, [0, 5], "support id 5 at token 1"),
        (0, [0, -100], "support id -100 at token 1 .* pad with -1"),
        (-1, [0, -1], "target -1 at token 1"),
    ],
)
def test_a_bad_support_raises_on_a_cpu_and_scores_nan_elsewhere(target, ids, pattern, untruncated):
    logits, targets = torch.randn(2, 8), torch.tensor([0, target])
    options = {"support": torch.tensor([[0, 1], ids]), "shard": VocabShard(vocab_size=5), "untruncated": untruncated}
    with pytest.raises(ValueError, match=pattern):
        token_logprobs(logits, targets, **options)
    with pytest.raises(ValueError, match=pattern):
        linear_logprobs(logits, torch.eye(8), targets, **options)
    with as_if_on_cuda():
        for scores in both_ops(logits, targets, **options):
            assert scores.logprobs.isnan().tolist() == [False, True]


@pytest.mark.parametrize(
    ("kind", "pattern", "support"),
    [
        (TypeError, "support must be integers", torch.ones(3, 5, dtype=torch.bool)),
        (TypeError, "support", [[0], [1], [2]]),
        (ValueError, r"support must be \[3\] and then", torch.arange(3)),
        (ValueError, "token 0 is empty", torch.zeros(3, 0, dtype=torch.int64)),
    ],
)
def test_a_support_of_the_wrong_form(kind, pattern, support):
    with pytest.raises(kind, match=pattern):
        token_logprobs(torch.zeros(3, 5), torch.arange(3), support=support)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_wide_hidden_states_and_an_id_that_every_token_keeps(backend, layout):
    exact = [torch.randn(n, 1100, dtype=torch.float64).div(6).requires_grad_() for n in (9, 30)]
    inputs = [x.float() if layout == "contiguous" else x.T.float().contiguous().T for x in exact]
    support = torch.randint(30, (9, 20)).index_fill(1, torch.tensor([4]), 7)
    targets = support[:, :1]
    got = linear_logprobs(*inputs, targets, support=support, backend=backend).logprobs
    wanted, *_ = reference.scores(exact[0] @ exact[1].T, targets, support=support)
    assert_close(got, wanted.float())
    assert_close(*(torch.autograd.grad(x.sum(), exact) for x in (got, wanted)), atol=1e-5, rtol=0)


def test_support_makes_nothing_as_wide_as_the_vocabulary():
    hidden, weight = torch.randn(16, 8, requires_grad=True), torch.randn(100_000, 8)
    support = torch.randint(100_000, (16, 10))
    for backend in ("native", "torch"):
        with Watch() as watch:
            scores = linear_logprobs(hidden, weight, support[:, 0], support=support, entropy=True, backend=backend)
            scores.logprobs.sum().backward()
        assert watch.multiply_adds <= 16 * 12 * 8
        assert watch.largest() <= 16 * 12 * 8


def test_support_lets_the_logits_be_freed_or_overwritten():
    source, support = torch.randn(4, 50, requires_grad=True), torch.arange(8).expand(4, 8)
    saved = saved_tensors(lambda: token_logprobs(source * 1, torch.arange(4), support=support))
    assert max(x.numel() for x in saved) < source.numel()

    logits = source * 1
    loss = token_logprobs(logits, torch.arange(4), support=support, inplace_backward=True).logprobs.sum()
    (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert gradient.data_ptr() == logits.data_ptr()
    assert_close(gradient[:, :8], torch.eye(4, 8) - source[:, :8].softmax(1))
    with pytest.raises(RuntimeError, match="inplace_backward"):
        loss.backward()


def saved_tensors(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call()
    return saved


ORDERS = {
    "random": lambda n: torch.randn(n),
    "rising": lambda n: torch.arange(n) / 500.0,
    "rising ties": lambda n: (torch.arange(n) // 700).float(),
    "few values": lambda n: torch.randint(-3, 1, (n,)).float(),
    "equal": lambda n: torch.zeros(n),
    "mostly impossible": lambda n: torch.where(torch.arange(n) % 900 == 5, 1.0, -math.inf),
}


@pytest.mark.parametrize("k", [1, 50, 256, 600])
def test_selection_over_blocks_and_tiles(backend, monkeypatch, k):
    monkeypatch.setattr(_head_tiles, "_TILES", {"cpu": (8, 2304), "gpu": (8, 2304)})
    logits = torch.stack([make(5000) for make in ORDERS.values()]).bfloat16().float()
    ids = logits.sort(descending=True, stable=True).indices[:, :k]
    sampling = Sampling(top_k=min(k, 256))
    wanted = reference.distribution(logits.double(), sampling)[1].gather(1, ids).float()
    top = token_topk(logits, k, sampling=sampling, backend=backend)
    assert torch.equal(top.indices, ids)
    assert_close(top.logprobs, wanted)

    finite = len(ORDERS) - 1  # a GEMM would turn the last row into NaN
    top = linear_topk(torch.eye(finite), logits[:finite].T, k, sampling=sampling, backend=backend)
    assert torch.equal(top.indices, ids[:finite])
    assert_close(top.logprobs, wanted[:finite])


def head_with_flat_rows(flat):
    """Of 8 rows, the first `flat` have equal logits. The others keep a few ids, with ties."""
    torch.manual_seed(0)
    hidden, weight = torch.randint(-6, 7, (8, 16)).float(), torch.randint(-6, 7, (3000, 16)).div(8)
    hidden[:flat] = 0
    return hidden.requires_grad_(), weight.requires_grad_(), (hidden @ weight.T).argmax(1, keepdim=True)


@pytest.mark.parametrize(
    ("sampling", "flat", "options", "kl", "rows_in_gemms", "rows_saved"),
    # Forward multiplies 8 rows. Backward takes two GEMMs for each dense row, and may recompute all 8.
    [
        (Sampling(top_k=20), 0, {}, False, 8, 0),
        (Sampling(top_k=20, top_p=0.9), 0, {"cache_bytes": 0}, False, 8, 0),
        (Sampling(top_k=20), 2, {}, False, 8 + 8 + 2 * 2, 0),
        (Sampling(top_p=0.9), 0, {}, False, 8, 0),
        (Sampling(top_p=0.9), 2, {}, False, 8 + 2 * 2, 2),
        (Sampling(top_p=0.9), 6, {}, False, 8 + 2 * 6, 8),
        (Sampling(top_k=20), 0, {"untruncated": True}, True, 8 + 2 * 8, 8),
        (Sampling(top_k=20), 0, {}, True, 8 + 3 * 8, 0),
        (Sampling(top_p=0.9), 2, {}, True, 8 + 3 * 8, 2),
    ],
)
def test_only_large_nuclei_and_kl_terms_take_gemms(backend, sampling, flat, options, kl, rows_in_gemms, rows_saved):
    if backend == "triton" and not torch.cuda.is_available() and (flat != 2 or kl):
        pytest.skip("the interpreter is slow, and the cases with both kinds of rows run the same kernels")
    *inputs, targets = head_with_flat_rows(flat)
    upstream = [torch.randn(8, 1), torch.randn(8, 1) * kl, torch.randn(8)]
    results = []

    def forward():
        results.append(linear_logprobs(*inputs, targets, sampling=sampling, entropy=True, backend=backend, **options))

    with Watch() as watch:
        saved = saved_tensors(forward)
        outputs = [results[0].logprobs, results[0].untruncated_logprobs, results[0].entropy]
        got = torch.autograd.grad(outputs, inputs, upstream)
    assert watch.multiply_adds == rows_in_gemms * inputs[1].numel()
    assert sum(len(x) for x in saved if x.shape[1:] == (3000,)) == rows_saved

    exact = reference.scores(inputs[0].double() @ inputs[1].double().T, targets, sampling=sampling)
    assert_close(got, reference.gradients(exact, upstream, inputs), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("sampling", [Sampling(top_k=5), Sampling(top_p=0.5)])
def test_untruncated_gradients_that_cancel_within_a_row(backend, sampling):
    *inputs, _ = head_with_flat_rows(0)
    targets, upstream = torch.randint(3000, (8, 2)), torch.tensor([1.0, -1.0]).expand(8, 2)
    got = linear_logprobs(*inputs, targets, sampling=sampling, backend=backend).untruncated_logprobs
    wanted = (inputs[0] @ inputs[1].T).log_softmax(1).gather(1, targets)
    assert_close(*(torch.autograd.grad(x, inputs, upstream) for x in (got, wanted)))


@pytest.mark.parametrize("untruncated", [False, True])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_broken_row_without_a_gradient_spoils_no_weight(backend, untruncated, softcap):
    hidden, weight = torch.randn(3, 4), torch.randn(20, 4, requires_grad=True)
    hidden[2] = math.nan
    options = {"support": torch.arange(5).expand(3, 5), "untruncated": untruncated, "softcap": softcap}
    scores = linear_logprobs(hidden, weight, torch.arange(3), entropy=True, backend=backend, **options)
    assert scores.logprobs.isnan().tolist() == [False, False, True]
    (scores.logprobs + scores.entropy)[:2].sum().backward()
    assert weight.grad.isfinite().all()


def test_a_bad_target_spoils_its_rows_gradient_as_if_on_cuda():
    logits = torch.randn(2, 8, requires_grad=True)
    with as_if_on_cuda():
        for scores in both_ops(logits, torch.tensor([0, 99]), support=torch.arange(3).expand(2, 3)):
            (gradient,) = torch.autograd.grad(scores.logprobs.sum(), logits)
            assert gradient.isnan().any(1).tolist() == [False, True]


def test_support_under_autocast_does_not_copy_the_weight():
    hidden, weight, support = torch.randn(4, 16), torch.randn(10000, 16), torch.arange(8).expand(4, 8)
    with torch.autocast("cpu"), Watch() as watch:
        got = linear_logprobs(hidden, weight, torch.arange(4), support=support).logprobs
    assert watch.largest() < len(weight)
    assert_close(got, (hidden @ weight[:8].T).bfloat16().float().log_softmax(1).diag())


def test_sampling_inverts_the_truncated_distribution_in_id_order(backend):
    logits = torch.tensor([0.3, 0.05, 0.5, 0.15]).log().expand(4, 4)
    uniforms = torch.tensor([0.0, 0.6, 0.65, 0.99], dtype=torch.float64)
    ids, logprobs = sample_tokens(logits, uniforms, VocabShard(), Sampling(top_k=2), backend)
    assert ids.tolist() == [2, 2, 0, 0]
    assert logprobs.exp().tolist() == pytest.approx([0.625, 0.625, 0.375, 0.375], abs=1e-6)


@pytest.mark.parametrize("sampling", [None, Sampling(0.7, 30), Sampling(1, 30, 0.8), Sampling(top_p=0.8)])
def test_draws_over_several_blocks(backend, sampling):
    logits = (2 * torch.randn(8, 5000)).bfloat16()
    logits[:, :100] = logits[:, -900:] = -math.inf
    uniforms = torch.rand(8, dtype=torch.float64)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    wanted = reference.distribution(logits.double(), sampling)[1]
    so_far = wanted.exp().cumsum(1)
    ids, logprobs = sample_tokens(logits, uniforms, VocabShard(), sampling, backend)
    assert torch.equal(ids, torch.searchsorted(so_far, (1 - uniforms[:, None]) * so_far[:, -1:])[:, 0])
    assert_close(logprobs, wanted.gather(1, ids[:, None])[:, 0].float())


@pytest.mark.parametrize("sampling", [None, Sampling(top_k=3)])
def test_a_broken_row_draws_a_valid_id_and_scores_nan(backend, sampling):
    logits = torch.randn(3, 50)
    logits[0, 9], logits[1] = math.nan, -math.inf
    ids, logprobs = sample_tokens(logits, torch.rand(3, dtype=torch.float64), VocabShard(), sampling, backend)
    assert ((ids >= 0) & (ids < 50)).all()
    assert logprobs.isnan().tolist() == [True, True, False]
