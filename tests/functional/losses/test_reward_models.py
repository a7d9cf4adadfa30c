"""A sequence classifier's scores and Bradley-Terry gradients, against transformers in float64."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import logsigmoid

import rlcore
from rlcore import BradleyTerryLoss, SequenceLossPostProcessor, megatron_forward_backward
from tests import routes, trees
from tests import tiny as t
from tests.checks import Checks
from tests.functional.settings import OVERLAP, RECOMPUTE
from tests.functional.training import count, start
from tests.ranks import run_ranks, same_error

PAD = t.VOCAB - 1
PROMPT = [5, 9, 2, 7, 7, 31, 4]
PAIRS = [
    ([*PROMPT, 11, 12, 13], [*PROMPT, 21, 22, 23, 24, 25]),
    ([*PROMPT, 11], [*PROMPT, 11, 12]),  # each is inside another row
    ([8], [5]),
    ([3, 1, 4, 1], [3, 1, 4, 1]),
    ([*PROMPT, 40], [*PROMPT, 41]),
    ([], [6, 6]),
    ([1, 2, 3], [1, 2, 4]),  # dropped by sample_mask
    ([9, PAD, 8, 7], [9, 8, 6, 5]),  # the second has no token in token_mask
]
ROWS = [row for pair in PAIRS for row in pair]
BATCH = trees.batch_of(
    ROWS, [[index != 15 and column < 2 for column in range(len(row))] for index, row in enumerate(ROWS)]
)
BATCH |= {"sample_mask": torch.arange(16) // 2 != 6, "gap": torch.linspace(0, 1, 16)}
SCORED = torch.tensor([index not in (10, 12, 13, 15) for index in range(16)])
SCORE = rlcore.SequenceScorePostProcessor()
TRAIN = SequenceLossPostProcessor(BradleyTerryLoss(margin="gap", center_coef=0.05))
CUTTINGS = [{"micro_batch_size": 4}, {"max_tokens": 40, "share_prefixes": False}, {"max_tokens": 24}]

ROUTES = routes.random_routes(
    {"input_ids": torch.nn.functional.pad(BATCH["input_ids"], (0, 1)), "input_lengths": BATCH["input_lengths"] + 1}
)[:, :-1]
ROUTES[7, 3] = (ROUTES[6, 3].clamp(min=0)[:, :1] + torch.tensor([1, 2])) % 4  # twins but for the last token's route


def classifier(folder, **options):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(folder, experts_implementation="eager", **options).eval()


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    found = {}
    for family in ("llama", "qwen3_moe"):
        torch.manual_seed(0)
        model = classifier(tiny(family), num_labels=1, pad_token_id=PAD)
        model.score.weight.data.normal_(0, 0.15)
        found[family] = str(tmp_path_factory.mktemp(family))
        model.save_pretrained(found[family])
    return found


def expected(folder, given_routes=None):
    """transformers finds each row's end by its padding."""
    model = classifier(folder, dtype=torch.float64)
    model.model.embed_tokens.padding_idx = None  # or that token's embedding would get no gradient
    with contextlib.nullcontext() if given_routes is None else routes.forced(model, given_routes):
        scores = model(BATCH["input_ids"].where(BATCH["input_ids"] >= 0, PAD)).logits[:, 0]
    whole = SCORED.view(-1, 2).all(1)
    (chosen, rejected), gap = scores.view(-1, 2)[whole].T, BATCH["gap"][0::2][whole]
    pairs = SCORED.sum() / 2
    loss = (-logsigmoid(chosen - rejected - gap) + 0.05 * (chosen + rejected) ** 2).sum() / pairs
    loss.backward()
    metrics = {"loss": loss, "reward_margin": (chosen - rejected).sum() / pairs}
    metrics["reward_mean"] = (chosen + rejected).sum() / (2 * pairs)
    return SimpleNamespace(
        scores=scores.detach() * SCORED,
        metrics={name: value.item() for name, value in metrics.items()},
        wins=int((chosen > rejected + 1e-9).sum()),
        gradients=t.hugging_face_gradients(model),
    )


def assert_scores(model, batch, wanted, **options):
    t.assert_matches(megatron_forward_backward(model, batch, SCORE, **options), {"sequence_scores": wanted})


def assert_gradients(model, wanted):
    gradients = t.whole_gradients(model)
    gradients.pop("score.bias", None)  # transformers' classifier has none
    t.assert_matches(gradients, wanted.gradients)


def compare(model, batch, wanted, split=None):
    rows = (2 * t.own_rows(len(PAIRS), split)[:, None] + torch.arange(2)).flatten()
    batch = t.take(batch, rows)
    for cutting in CUTTINGS:
        assert_scores(model, batch, wanted.scores[rows], **cutting)
        t.zero_gradients(model)
        metrics = megatron_forward_backward(model, batch, TRAIN, **cutting)
        wins = round(metrics.pop("accuracy") * int(SCORED.sum()) / 2)
        assert wins in (wanted.wins, wanted.wins + 1)  # rounding may part the twins
        t.assert_matches(metrics, wanted.metrics)
        assert_gradients(model, wanted)


def check_layout(folder, layout, ddp, settings, split, batch, wanted):
    model = start(folder, layout, ddp, head="value", **settings)
    compare(model, batch, wanted, split)
    if layout.get("pp"):
        odd = t.take(BATCH, torch.arange(3 if t.own_rows(1).numel() else 2))
        same_error(ValueError, "3 rows, but .* groups of 2", lambda: megatron_forward_backward(model, odd, TRAIN))
        wrong = rlcore.ValueLossPostProcessor(BradleyTerryLoss())
        same_error(ValueError, "needs one score per row", lambda: megatron_forward_backward(model, BATCH, wrong))
        mixed = rlcore.ValuesPostProcessor() if dist.get_rank() else SCORE
        same_error(ValueError, "post_processor is", lambda: megatron_forward_backward(model, BATCH, mixed))
        policy = rlcore.load_pretrained(folder)
        same_error(ValueError, "without a value head", lambda: megatron_forward_backward(policy, BATCH, SCORE))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# name: ranks, family, layout, DDP settings, Megatron settings, each replica's pairs
LAYOUTS = {
    "tp2-sp-cp2-replay": (4, "qwen3_moe", {"tp": 2, "cp": 2, "ep": 2}, {}, {"sequence_parallel": True}, None),
    "pp2-dp2": (4, "llama", {"pp": 2}, {}, {}, [[0, 2, 5], [1, 3, 4, 6, 7]]),
    "tp2": slow(2, "llama", {"tp": 2}, {}, {"sequence_parallel": False}, None),
    "pp2-vpp2-cp2": slow(4, "llama", {"pp": 2, "vpp": 2, "cp": 2}, {}, RECOMPUTE, None),
    "dp2-no-rows": slow(2, "llama", {}, OVERLAP, {}, [[], list(range(8))]),
    "ep2-all-masked-replay": slow(2, "qwen3_moe", {"ep": 2}, {}, RECOMPUTE, [[6], [0, 1, 2, 3, 4, 5, 7]]),
}


@pytest.mark.parametrize(("ranks", "family", "layout", "ddp", "settings", "split"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_reward_model_equals_transformers(folders, ranks, family, layout, ddp, settings, split):
    given = ROUTES if family == "qwen3_moe" else None
    batch = BATCH if given is None else BATCH | {"routed_experts": given}
    run_ranks(
        ranks, check_layout, folders[family], layout, ddp, settings, split, batch, expected(folders[family], given)
    )


one_rank = Checks()


def set_up(folders, wanted, without_last_routes):
    model = start(folders["llama"], head="value")
    return SimpleNamespace(model=model, folders=folders, wanted=wanted, without_last_routes=without_last_routes)


@one_rank.add
def every_cutting_equals_transformers(run):
    compare(run.model, BATCH, run.wanted)


@one_rank.add
def each_prefix_is_computed_once(run):
    prefixes = {tuple(row[: end + 1]) for row, scored in zip(ROWS, SCORED) if scored for end in range(len(row))}
    assert sum(count(run.model, BATCH, TRAIN)) == len(prefixes)
    assert sum(count(run.model, t.take(BATCH, torch.arange(2)), TRAIN)) == len(PROMPT) + 3 + 5


@one_rank.add
def left_padded_ragged_and_ready_cut_rows_score_alike(run):
    rows = [row for row, scored in zip(ROWS, SCORED) if scored]
    left = {
        "input_ids": [[PAD] * (12 - len(row)) + row for row in rows],
        "attention_mask": [[0] * (12 - len(row)) + [1] * len(row) for row in rows],
    }
    for batch in (left, {"input_ids": rows}, [{"input_ids": rows[:5]}, {"input_ids": rows[5:]}]):
        for cutting in ({}, {"max_tokens": 64}):
            assert_scores(run.model, batch, run.wanted.scores[SCORED], **cutting)


@one_rank.add
def a_batch_may_be_one_column_wide_or_have_nothing_to_score(run):
    for cutting in ({}, {"max_tokens": 8}):
        assert_scores(run.model, {"input_ids": [[8], [5]]}, run.wanted.scores[4:6], **cutting)
        assert_scores(run.model, {"input_ids": [[8], [5]], "sample_mask": [0, 0]}, torch.zeros(2), **cutting)
        assert_scores(run.model, {"input_ids": []}, torch.zeros(0), **cutting)


@one_rank.add
def calls_accumulate(run):
    parts = [t.take(BATCH, rows) for rows in torch.arange(16).split(6)]
    totals = rlcore.count_totals(parts, post_processor=TRAIN)
    assert totals == rlcore.Totals(12, 12)
    t.zero_gradients(run.model)
    for part in parts:
        megatron_forward_backward(run.model, part, TRAIN, totals=totals, sync_grads=part is parts[-1], max_tokens=32)
    assert_gradients(run.model, run.wanted)


@one_rank.add
def a_samplers_routes_leave_the_last_token_to_the_router(run):
    model = rlcore.load_pretrained(run.folders["qwen3_moe"], head="value")
    ragged = [own[: max(0, len(row) - 1)] for own, row in zip(ROUTES, ROWS)]
    batch = BATCH | {"routed_experts": ragged}
    result = megatron_forward_backward(model, batch, SCORE, max_tokens=64, record_routes=True)
    recorded = result.pop("routed_experts")
    t.assert_matches(result, {"sequence_scores": run.without_last_routes.scores})
    assert (recorded[torch.arange(16), BATCH["input_lengths"] - 1][SCORED] >= 0).all()


@one_rank.add
def random_trees_score_as_padded_rows_do(run):
    for seed in range(4):
        batch = trees.random_tree(seed)
        wanted = megatron_forward_backward(run.model, batch, SCORE, micro_batch_size=10)["sequence_scores"]
        assert_scores(run.model, batch, wanted, max_tokens=40, share_prefixes=True)


@one_rank.add
def auxiliary_losses_keep_their_weight_under_totals_of_tokens(run):
    balancing = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1}
    model = rlcore.wrap_ddp(rlcore.load_pretrained(run.folders["qwen3_moe"], head="value", **balancing))
    batch = {"input_ids": ROWS[:4], "gap": [0.0] * 4}
    own = megatron_forward_backward(model, batch, TRAIN, max_tokens=64)
    assert own["moe_load_balancing_loss"] > 0.9  # 1 if the experts are level
    given = megatron_forward_backward(model, batch, TRAIN, max_tokens=64, totals=rlcore.count_totals(batch))
    t.assert_matches(given, own)


@one_rank.add
def a_margin_must_be_there_and_finite(run):
    with pytest.raises(ValueError, match="no field 'gap'"):
        megatron_forward_backward(run.model, {"input_ids": [[1], [2]]}, TRAIN)
    with pytest.raises(ValueError, match="'gap' has nan at row 0"):
        megatron_forward_backward(run.model, {"input_ids": [[1], [2]], "gap": [torch.nan, 0]}, TRAIN)


@pytest.fixture(scope="module")
def outcomes(folders):
    is_last = torch.arange(ROUTES.shape[1]) == BATCH["input_lengths"][:, None] - 1
    without_last = expected(folders["qwen3_moe"], ROUTES.masked_fill(is_last[..., None, None], -1))
    return one_rank.run(1, set_up, folders, expected(folders["llama"]), without_last)


@pytest.mark.parametrize("check", one_rank)
def test_on_one_rank(outcomes, check):
    outcomes.assert_passed(check)


def test_the_loss_has_its_formula_and_keeps_a_masked_nan_out():
    values = torch.tensor([1.0, 0.5, -1.0, 2.0, 0.25, 0.25, torch.nan, 3.0], dtype=torch.float64, requires_grad=True)
    scores = rlcore.Scores(torch.arange(8)[:, None] < 6, sequence_scores=values)
    loss, metrics = BradleyTerryLoss(margin=0.75)(scores, {}, rlcore.Totals(6, 6))
    leads = torch.tensor([0.5, -3.0, 0.0], dtype=torch.float64)
    wanted = {"loss": (0.75 - leads).exp().log1p().mean(), "accuracy": 1 / 3, "reward_margin": leads.mean()}
    t.assert_matches(metrics | {"loss": loss}, wanted | {"reward_mean": 0.5}, tolerance=1e-7)
    assert torch.autograd.grad(loss, values)[0][6:].tolist() == [0, 0]


def test_wrong_options_are_refused():
    with pytest.raises(TypeError, match="DPOLoss needs a score for each token"):
        SequenceLossPostProcessor(rlcore.DPOLoss())
    with pytest.raises(ValueError, match="center_coef"):
        BradleyTerryLoss(center_coef=-1)
    with pytest.raises(TypeError, match="margin"):
        BradleyTerryLoss(margin=None)
