"""The text model of a multimodal checkpoint, against transformers' whole model in float64."""

import copy
import functools
import gc
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import rlcore
from rlcore.models.families import FAMILIES
from tests import folders as f
from tests import multimodal as m
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.functional.ports import HOST, shared_port
from tests.functional.settings import SP
from tests.functional.training import load_alone
from tests.functional.weights import scaled, stored_in
from tests.ranks import run_ranks, same_error

BATCH = m.as_text(trees.random_tree(3, rows=5))
IDS = m.as_text(f.BATCH)["input_ids"]
LOSS = rlcore.LossPostProcessor(t.example_loss, entropy=True)


def test_the_suite_has_every_multimodal_family():
    assert m.MODELS.keys() == {name for name, family in FAMILIES.items() if family.text_config}


class Run:
    """What the checks share on one rank."""

    def __init__(self, folders, scratch, layout, settings):
        rlcore.init_distributed(**layout)
        self.folders, self._scratch, self._settings, self._paths = folders, scratch, settings, 0
        self.model = functools.cache(self.load)
        self.reference = functools.cache(lambda name: m.load(folders[name]))

    def load(self, name, folder=None, **options):
        dense = {} if "moe" in name else {"expert_model_parallel_size": 1}
        return rlcore.load_pretrained(folder or self.folders[name], **self._settings | dense | options)

    def new_path(self):
        """The same on all ranks, also on those that were started after a check had failed."""
        self._paths += 1
        paths = [self._scratch / f"{os.getpid()}-{self._paths}"]
        dist.broadcast_object_list(paths)
        return paths[0]

    def copy(self, source, **edits):
        path = self.new_path()
        on_first_rank(lambda: f.edited_copy(source, path, **edits) if edits else shutil.copytree(source, path))
        return path

    def save(self, model, **options):
        rlcore.save_pretrained(model, path := self.new_path(), **options)
        return path


def on_first_rank(call):
    dist.barrier()
    if dist.get_rank() == 0:
        call()
    dist.barrier()


def logprobs(model, batch=None):
    batch = batch or {"input_ids": IDS}
    return rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor())["logprobs"][:, 1:]


@torch.no_grad()
def wanted_logprobs(reference, ids=IDS):
    return reference(input_ids=ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]


def text_part(tensors):
    return {name: x for name, x in tensors.items() if m.is_text(name)}


def assert_same_bits(actual, wanted):
    assert {name: x.dtype for name, x in actual.items()} == {name: x.dtype for name, x in wanted.items()}
    t.assert_matches(actual, wanted, 0)


def assert_carried(saved, source):
    rest = [{name: x for name, x in stored_in(own).items() if not m.is_text(name)} for own in (saved, source)]
    assert rest[1]
    assert_same_bits({name: x for name, x in rest[0].items() if not name.startswith("score.")}, rest[1])
    for file in m.PROCESSOR_FILES:
        assert (saved / file).read_bytes() == (source / file).read_bytes()


def scores_and_gradients(run, name):
    with f.rlcore_warnings() as notes:
        model = rlcore.wrap_ddp(run.load(name), t.ddp_config())
    assert not notes
    rows, reference = t.own_rows(len(BATCH["input_ids"])), run.reference(name)
    wanted, batch = t.expected(None, BATCH, model=reference), t.take(BATCH, rows)
    scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), max_tokens=64)
    f.assert_close(scores["logprobs"], wanted["tokens"]["logprobs"][rows])
    t.assert_matches(rlcore.megatron_forward_backward(model, batch, LOSS, max_tokens=64), wanted["metrics"])
    for parameter in (parameter for chunk in model for parameter in chunk.parameters()):
        parameter.data.copy_(parameter.main_grad)
    gradients = {own: x.grad for own, x in text_part(dict(reference.named_parameters())).items()}
    t.assert_matches(dict(rlcore.export_weights(model, stack_experts=True)), gradients)


def generation_stops_at_the_nested_eos(run, name):
    engine = rlcore.MegatronGeneration(run.model(name), max_new_tokens=200, stop_token_ids="eos", greedy=True)
    assert engine._settings.stop_token_ids == (m.EOS,)
    (rollout,) = engine.generate([[9, 3, 41, 7]], max_new_tokens=4)
    ids = torch.tensor([rollout.prompt_ids + rollout.token_ids])
    f.assert_close(rollout.logprobs, wanted_logprobs(run.reference(name), ids)[0, 3:])


def a_save_is_the_same_model_with_an_image(run, name):
    source = run.folders[name]
    saved = run.save(run.model(name), max_shard_bytes=4000)
    assert_same_bits(stored_in(saved), stored_in(source))
    assert_carried(saved, source)
    index = json.loads((saved / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in stored_in(source).values())
    assert f.read_config(saved)["architectures"] == f.read_config(source)["architectures"]
    if dist.get_rank() == 0:
        assert m.logits_with_an_image(m.load(saved)).equal(m.logits_with_an_image(run.reference(name)))


def weights_go_out_and_in_under_the_whole_models_names(run, name):
    model, stored = run.load(name), text_part(stored_in(run.folders[name]))
    exported = dict(rlcore.export_weights(model))
    t.assert_matches(exported, stored, 0)
    layers = [int(own.split("layers.")[1].split(".")[0]) for own in exported if "layers." in own]
    assert "embed_tokens" in next(iter(exported)) and layers == sorted(layers)

    in_memory = run.reference(name).state_dict()
    with f.rlcore_warnings() as notes:
        rlcore.load_weights(model, scaled(in_memory, -1))
    assert len(notes) == 1 and "leaves out the tensors beside the text model" in notes[0]
    t.assert_matches(dict(rlcore.export_weights(model)), scaled(stored, -1), 0)
    rlcore.load_weights(model, iter(stored.items()))
    parameters = text_part(dict(run.reference(name).named_parameters()))
    t.assert_matches(dict(rlcore.export_weights(model, stack_experts=True)), parameters, 0)
    del stored[missing := next(own for own in stored if own.endswith("model.norm.weight"))]
    same_error(ValueError, f"lack 1 of the model's tensors: {missing}", lambda: rlcore.load_weights(model, stored))


def weight_sync_sends_the_checkpoints_names(run, name):
    def receive():
        with rlcore.weight_group(HOST, port, 1, 2, timeout=60) as group:
            return dict(rlcore.receive_weights(group))

    model, port = run.model(name), shared_port()
    if dist.get_rank() > 0:
        rlcore.send_weights(model, None, version=1)
        return
    with ThreadPoolExecutor() as pool:
        received = pool.submit(receive)
        with rlcore.weight_group(HOST, port, 0, 2, timeout=60) as group:
            rlcore.send_weights(model, group, version=1)
            assert_same_bits(received.result(), text_part(stored_in(run.folders[name])))


def shards_that_transformers_wrote_load_and_keep_their_names(run, name):
    source = run.new_path()
    # transformers writes on the first rank only.
    m.load(run.folders[name], torch.float32).save_pretrained(source, max_shard_size="20KB", save_original_format=False)
    dist.barrier()
    model = run.load(name, source)
    t.assert_matches(
        dict(rlcore.export_weights(model, stack_experts=True)),
        text_part(dict(run.reference(name).named_parameters())),
        0,
    )
    saved = run.save(model)
    if name != "qwen3_5_moe":  # whose experts are saved one by one
        assert_same_bits(stored_in(saved), stored_in(source))
    assert m.logits_with_an_image(m.load(saved)).equal(m.logits_with_an_image(run.reference(name)))


def adapters_go_to_peft_and_back_and_merge(run, name):
    import peft

    model = run.load(name)
    rlcore.add_lora(model, rank=2, alpha=3)
    for parameter in (x for chunk in model for x in chunk.parameters() if x.requires_grad):
        parameter.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    rlcore.save_adapter(model, adapter := run.new_path())
    adapted = peft.PeftModel.from_pretrained(m.load(run.folders[name]), adapter, autocast_adapter_dtype=False)
    assert peft.get_peft_model_state_dict(adapted).keys() == load_file(adapter / "adapter_model.safetensors").keys()
    wanted = wanted_logprobs(adapted)
    f.assert_close(logprobs(model), wanted)
    rlcore.load_adapter(other := run.load(name), adapter)
    f.assert_close(logprobs(other), wanted)
    assert_carried(merged := run.save(model), run.folders[name])
    f.assert_close(wanted_logprobs(m.load(merged)), wanted)


def an_adapter_of_pefts_may_cover_the_vision_tower_but_not_change_it(run, name):
    import peft

    config = peft.LoraConfig(r=2, target_modules=r"model\.(language_model|vis).*\.(q_proj|qkv)")
    adapted = peft.get_peft_model(m.load(run.folders[name]), config)
    factors = {own: x for own, x in adapted.named_parameters() if "lora_B" in own}
    for factor in text_part(factors).values():
        factor.data.normal_(0, 0.1)
    adapted.save_pretrained(harmless := run.new_path())
    rlcore.load_adapter(model := run.load(name), harmless)
    f.assert_close(logprobs(model), wanted_logprobs(adapted))
    next(x for own, x in factors.items() if not m.is_text(own)).data.fill_(1)
    adapted.save_pretrained(changing := run.new_path())
    with pytest.raises(ValueError, match=r"model\.vis.*lora_B.*changes more than the text model"):
        rlcore.load_adapter(model, changing)


def overrides_and_the_dtype_live_in_the_text_config(run, name):
    with f.rlcore_warnings() as notes:
        model = run.load(name, num_layers=2, layernorm_epsilon=0.5)
    assert len(notes) == 1 and "no place for" in notes[0] and "vis" not in notes[0].partition(": ")[2]
    saved = run.save(model)
    assert f.read_config(saved).keys().isdisjoint(["num_hidden_layers", "rms_norm_eps"])
    f.assert_close(logprobs(model), wanted_logprobs(m.load(saved)))

    assert_carried(saved := run.save(run.load(name, dtype=torch.bfloat16)), run.folders[name])
    assert m.load(saved, "auto").model.language_model.dtype == torch.bfloat16
    text_config = f.read_config(saved)["text_config"]
    only_nested = run.copy(run.folders[name], fields={"dtype": None, "text_config": text_config})
    assert run.load(name, only_nested, dtype="auto")[0].config.params_dtype == torch.bfloat16


def a_head_of_its_own_unties_the_embeddings(run, name):
    head = ("language_model." if name == "gemma3" else "") + "lm_head.weight"
    source = run.copy(run.folders[name], tensors=lambda stored: stored | {head: torch.randn(t.VOCAB, 32) / 8})
    with pytest.warns(UserWarning, match="tie_word_embeddings is ignored"):
        model = run.load(name, source)
    config = f.read_config(saved := run.save(model))
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False
    assert_same_bits(stored_in(saved), stored_in(source))
    f.assert_close(logprobs(model), wanted_logprobs(m.load(saved)))


def a_value_model_keeps_its_vision_tower(run, name):
    def values(model):
        return rlcore.megatron_forward_backward(model, {"input_ids": IDS}, rlcore.ValuesPostProcessor())["values"]

    model = run.load(name, head="value")
    if model[-1].post_process:
        model[-1].output_layer.weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    with f.rlcore_warnings() as notes:
        saved = run.save(model)
    assert_carried(saved, run.folders[name])
    assert values(run.load(name, saved, head="value")).equal(values(model))
    if name == "qwen3_5":
        f.assert_close(values(model)[:, 1:], m.load(saved)(input_ids=IDS).logits[:, :-1, 0])
    elif dist.get_rank() == 0:
        assert len(notes) == 1 and "only rlcore can load this" in notes[0]


def a_reward_model_stays_a_sequence_classifier(run, name):
    from transformers import AutoModelForSequenceClassification

    reference = AutoModelForSequenceClassification.from_pretrained(run.folders[name], num_labels=1)
    reference.save_pretrained(source := run.new_path())
    model = run.load(name, source, head="value")
    values = rlcore.megatron_forward_backward(model, {"input_ids": IDS[:1]}, rlcore.ValuesPostProcessor())["values"]
    assert_same_bits(stored_in(saved := run.save(model)), stored_in(source))
    assert f.read_config(saved)["architectures"] == [type(reference).__name__]
    f.assert_close(values[0, -1], m.load(saved)(input_ids=IDS[:1, :-1]).logits[0, 0])


def the_lines_that_dequantize_keep_the_whole_model(run, name):
    source = run.copy(run.folders[name], fields={"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(ValueError, match=r"(?s)transformers\.Qwen3_5ForConditionalGeneration\..*AutoProcessor"):
        run.load(name, source)


def a_flat_config_and_a_causal_lms_names_stay_as_they_came(run, name):
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(m.FLAT))
    AutoModelForImageTextToText.from_config(config).save_pretrained(source := run.new_path())
    (source / "config.json").write_text(json.dumps(m.FLAT))
    with f.manuals_family("Qwen2_5VL"):
        whole, shorter = run.load(name, source), run.load(name, source, num_layers=2)
        assert_same_bits(stored_in(run.save(whole)), stored_in(source))
        f.assert_close(logprobs(shorter), wanted_logprobs(m.load(run.save(shorter))))


def names_that_fit_no_prefix_are_shown(run, name):
    source = run.copy(run.folders[name], tensors=lambda stored: {f"llm.{own}": x for own, x in stored.items()})
    with pytest.raises(ValueError, match=r"no text model under Qwen3VL\.prefixes.*begin with llm\.model"):
        run.load(name, source)


def saving_over_the_source_twice_and_after_deleting_it(run, name):
    def open_files():  # psutil leaves out the deleted ones
        links = (f"/proc/self/fd/{descriptor}" for descriptor in os.listdir("/proc/self/fd"))
        return [link for link in links if str(source) in os.path.realpath(link)]

    source, original = run.copy(run.folders[name]), run.folders[name]
    model = run.load(name, source)
    assert bool(open_files()) == (dist.get_rank() == 0)
    rlcore.load_weights(model, doubled := scaled(text_part(stored_in(original)), 2))
    for _ in range(2):
        with f.rlcore_warnings():  # that the first files are set aside
            rlcore.save_pretrained(model, source)
        assert_same_bits(stored_in(source), stored_in(original) | doubled)
        dist.barrier()
    resumed = run.load(name, source)
    rlcore.save_pretrained(resumed, source)  # this one deletes the files that it came from
    on_first_rank(lambda: [shutil.rmtree(own) for own in (source, f"{source}.replaced-by-rlcore")])
    for own in (model, resumed):
        assert_carried(run.save(own), original)
    del model, resumed, own
    gc.collect()
    assert not open_files()


def a_source_that_was_overwritten_in_place_is_refused(run, name):
    file = run.copy(run.folders[name]) / "model.safetensors"
    model, content = run.load(name, file.parent), file.read_bytes()
    on_first_rank(lambda: file.write_bytes(content))
    assert_carried(run.save(model), run.folders[name])

    vision = next(x for own, x in stored_in(run.folders[name]).items() if "visual" in own).numpy().tobytes()
    for changed in (content.replace(vision, bytes(len(vision))), b""):
        on_first_rank(functools.partial(file.write_bytes, changed))
        save = functools.partial(rlcore.save_pretrained, model, target := run.new_path())
        same_error(OSError, r"model\.safetensors: 'model\.visual.* has been overwritten.*save_checkpoint", save)
        assert not target.exists()


def images_in_a_batch_are_refused(run, name):
    model, last = run.model(name), dist.get_rank() == dist.get_world_size() - 1
    for field in ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"):
        batch = {"input_ids": IDS, field: torch.ones(16, 3) if last else None}
        for form in (batch, [batch]):
            same_error(ValueError, f"field '{field}', but .* only the text", functools.partial(logprobs, model, form))

    other = {"boi_token_id": m.START} if name == "gemma3" else {"video_token_id": m.VIDEO}
    for field, token in ({"image_token_id": m.IMAGE} | other).items():
        ids = IDS.clone()
        ids[1, 3] = token
        real = torch.arange(ids.shape[1]).expand_as(ids)
        for fields in ({}, {"token_mask": real > 3}, {"attention_mask": real > 1}):
            call = functools.partial(logprobs, model, {"input_ids": ids} | fields)
            same_error(ValueError, f"has {token} at row 1, token 3, which is the model's {field}", call)
        for padded in ({"attention_mask": real > 3}, {"input_lengths": [9, 3]}):
            assert logprobs(model, {"input_ids": ids} | padded).equal(logprobs(model, {"input_ids": IDS} | padded))
        engine = rlcore.MegatronGeneration(model, max_new_tokens=1, stop_token_ids=[])
        call = functools.partial(engine.generate, ids.tolist())
        same_error(ValueError, f"prompt 1 has {token} at token 3, which is the model's {field}", call)


def an_image_token_that_the_policy_drew_is_an_ordinary_one(run, name):
    model = run.model(name)
    engine = rlcore.MegatronGeneration(model, max_new_tokens=8, stop_token_ids=[], sampling=rlcore.Sampling(5.0))
    first = next(rollout for rollout in engine.generate([[5, 6]], n=64) if m.IMAGE in rollout.token_ids)
    history = first.prompt_ids + first.token_ids
    (second,) = engine.generate([[*history, 7]])
    for prompt in ([*history, m.IMAGE], [4, *history[1:]]):
        same_error(ValueError, "_token_id, but", functools.partial(engine.generate, [prompt]))
    batch = rlcore.rollouts_to_batch([[first, second]])
    with f.rlcore_warnings() as notes:
        scores = logprobs(model, batch)
    assert len(notes) == 1 and "read as an ordinary token" in notes[0]
    f.assert_close(scores, wanted_logprobs(run.reference(name), batch["input_ids"]) * batch["token_mask"][:, 1:])


def checks_of(names, more=()):
    checks = Checks()
    for check in (
        scores_and_gradients,
        a_save_is_the_same_model_with_an_image,
        weights_go_out_and_in_under_the_whole_models_names,
        weight_sync_sends_the_checkpoints_names,
    ):
        checks.each(names)(check)
    for check, own_names in dict(more).items():
        checks.each(own_names)(check)
    return checks


ALL = list(m.MODELS)
ACROSS_RANKS = dict.fromkeys(
    (
        images_in_a_batch_are_refused,
        an_image_token_that_the_policy_drew_is_an_ordinary_one,
        saving_over_the_source_twice_and_after_deleting_it,
        a_source_that_was_overwritten_in_place_is_refused,
    ),
    ("qwen3_vl",),
)
ON_ONE_RANK = {
    generation_stops_at_the_nested_eos: ALL,
    shards_that_transformers_wrote_load_and_keep_their_names: ALL,
    adapters_go_to_peft_and_back_and_merge: ALL,
    an_adapter_of_pefts_may_cover_the_vision_tower_but_not_change_it: ["gemma3"],
    overrides_and_the_dtype_live_in_the_text_config: ["gemma3", "qwen3_vl_moe"],
    a_head_of_its_own_unties_the_embeddings: ["gemma3", "qwen3_vl"],
    a_value_model_keeps_its_vision_tower: ["gemma3", "qwen3_5"],
    images_in_a_batch_are_refused: ["gemma3"],
    a_reward_model_stays_a_sequence_classifier: ["gemma3"],
    the_lines_that_dequantize_keep_the_whole_model: ["qwen3_5"],
    a_flat_config_and_a_causal_lms_names_stay_as_they_came: ["qwen2_5_vl"],
    names_that_fit_no_prefix_are_shown: ["qwen3_vl"],
}
# name: ranks, layout, Megatron settings, checks
QUICK = {"pp2": (2, {"pp": 2}, {}, checks_of(["qwen3_vl"], ACROSS_RANKS))}
WIDE = {
    "one-rank": (1, {}, {}, checks_of(ALL, ON_ONE_RANK)),
    "tp2-pp2-ep2": (4, {"tp": 2, "pp": 2, "ep": 2}, SP, checks_of(ALL, ACROSS_RANKS)),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("multimodal")
    folder = functools.cache(lambda name: m.save_multimodal(root / name, name))

    @functools.cache
    def of_layout(name):
        ranks, *layout, checks = (QUICK | WIDE)[name]
        folders = {model: folder(model) for model in ALL if any(check.endswith(f"-{model}") for check in checks)}
        return checks.run(ranks, Run, folders, tmp_path_factory.mktemp(name), *layout, timeout=280)

    return of_layout


@pytest.mark.parametrize(
    ("layout", "check"),
    [
        pytest.param(name, check, marks=[pytest.mark.slow] * (name in WIDE))
        for name, (*_, checks) in (QUICK | WIDE).items()
        for check in checks
    ],
)
def test_multimodal(outcomes, layout, check):
    outcomes(layout).assert_passed(check)


def save_each_rank_alone(source, root):
    rlcore.init_distributed()
    model, target = load_alone(source), root / f"saved-{dist.get_rank()}"
    if dist.get_rank() == 0:
        rlcore.save_pretrained(model, target)
        assert_carried(target, source)
    else:
        with pytest.raises(ValueError, match="only the job's first rank holds the tensors beside the text model"):
            rlcore.save_pretrained(model, target)
        assert not target.exists()


@pytest.mark.slow
def test_a_writer_without_the_vision_tower_refuses(tmp_path):
    run_ranks(2, save_each_rank_alone, m.save_multimodal(tmp_path / "source", "qwen3_vl"), tmp_path)
