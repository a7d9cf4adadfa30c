"""Attention over a paged cache against float64, on each of its paths."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from rlcore._attention import PAGE, DevicePageTables, PagedRuns, Span, _decode, attend_paged
from tests.unit.dense_attention import dense
from tests.watch import Watch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter


def make_spans(draw):
    """Decoding sequences, of which some share a long prefix and some part of it, then prefills."""
    pages = iter(draw.sample(range(400), 400))
    shared = [next(pages) for _ in range(20)]
    spans = []
    for common, new in [(20, 1)] * 4 + [(2, 1), (0, 1), (0, 1), (20, 9), (1, 30), (0, 2)]:
        stop = common * PAGE + new + draw.choice([0, 5, 16, 70])
        own = [next(pages) for _ in range(math.ceil(stop / PAGE) - common)]
        spans.append(Span(stop - new, stop, shared[:common] + own))
    return spans


def check_pass(seed, dtype, device, size=12, tolerance=1e-5, window=None, sinks=False, narrower=0):
    torch.manual_seed(seed)
    spans = make_spans(random.Random(seed))
    tokens = sum(span.stop - span.start for span in spans)
    query, key, value = (torch.randn(tokens + 2, 1, heads, size).to(device, dtype) for heads in (6, 2, 2))
    value = value[..., narrower:]
    cache = torch.full((400 * PAGE, 2, 2 * size - narrower), math.nan, dtype=dtype, device=device)
    for span in spans:
        cache[span.slots()[: span.start]] = torch.randn(span.start, *cache.shape[1:]).to(cache)
    scale = random.Random(seed).choice([None, 0.2])
    sinks = torch.arange(6).to(query) if sinks else None
    output = attend_paged(query, key, value, cache, PagedRuns(spans, {}, query.device), scale, window, sinks)

    first = 0
    for span in spans:
        count = span.stop - span.start
        own = slice(first, first + count)
        assert torch.equal(cache[span.slots(span.start)], torch.cat([key, value], 3)[own, 0])
        keys, values = cache[span.slots()].split(size, 2)
        earlier = torch.ones(count, span.stop, dtype=torch.bool, device=device).tril(span.start)
        wanted = dense(query[own, 0], keys, values, earlier, scale or size**-0.5, window, sinks)
        assert_close(output[own, 0].double(), wanted, atol=tolerance, rtol=0)
        first += count
    assert not output[first:].any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_gathered_keys(dtype, tolerance):
    with Watch() as watch:
        for seed in range(6):
            check_pass(seed, dtype, "cpu", tolerance=tolerance)
    assert "lerp.Tensor" in watch.ops  # a shared prefix was read once


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3)])
def test_the_triton_kernel_in_the_interpreter(dtype, tolerance):
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    with mock.patch.object(_decode, "_has_kernel", lambda _: True):
        check_pass(0, dtype, "cpu", tolerance=tolerance)


UNUSUAL = [{"window": 350}, {"window": 21, "sinks": True}, {"sinks": True}, {"narrower": 4}]


@pytest.mark.parametrize("options", UNUSUAL, ids=str)
def test_gathered_keys_with(options):
    for seed in range(3):
        check_pass(seed, torch.float32, "cpu", **options)


def test_the_triton_kernel_with_a_window_sinks_and_narrower_values():
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    with mock.patch.object(_decode, "_has_kernel", lambda _: True):
        check_pass(0, torch.float32, "cpu", window=70, sinks=True, narrower=4)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, *UNUSUAL], ids=str)
@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("size", [16, 80, 128, 256])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_on_a_gpu(dtype, tolerance, size, kernel, options):
    with contextlib.nullcontext() if kernel else mock.patch.object(_decode, "_has_kernel", lambda _: False):
        check_pass(0, dtype, "cuda", size, tolerance, **options)


def test_a_pass_needs_no_host_sync():
    """Meta tensors have no values, so reading one on the host raises."""
    spans = make_spans(random.Random(0))
    runs = PagedRuns(spans, {5: 21}, torch.device("meta"))
    query, key = (torch.empty(runs.tokens, 1, heads, 8, device="meta") for heads in (4, 2))
    assert attend_paged(query, key, key, torch.empty(6400, 2, 16, device="meta"), runs, None).shape == query.shape


def test_the_page_tables_on_the_device_follow_their_lists():
    draw, tables, sequences = random.Random(0), DevicePageTables(torch.device("cpu")), []
    for _ in range(200):
        sequences += [[draw.randrange(999) for _ in range(draw.randint(1, 9))] for _ in range(draw.choice([0, 0, 3]))]
        sequences = [pages for pages in sequences if draw.random() > 0.1] or [[7]]
        for pages in sequences:
            if draw.random() < 0.2:  # a shared page is copied
                pages[-1] = draw.randrange(999)
            pages += [draw.randrange(999) for _ in range(draw.choice([0, 0, 0, 1, 4]))]
        decoding = draw.sample(sequences, max(1, len(sequences) - draw.choice([0, 1])))
        table = tables.of(decoding)
        assert table.is_contiguous()
        assert [row[: len(pages)] for row, pages in zip(table.tolist(), decoding, strict=True)] == decoding


def test_a_pass_sends_the_device_no_page_twice():
    tables, sequences = DevicePageTables(torch.device("cpu")), [list(range(250)) for _ in range(8)]
    tables.of(sequences)
    sequences[0].append(999)
    with mock.patch("torch.as_tensor", wraps=torch.as_tensor) as send:
        assert tables.of(sequences)[0, -1] == 999
    assert sum(len(call.args[0]) for call in send.call_args_list) <= 2 * len(sequences)
