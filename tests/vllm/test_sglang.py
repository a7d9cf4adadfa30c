"""The manual's recipe for SGLang, against SGLang's own group, schemas, session and buckets, on gloo."""

import sys
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
from fastapi import FastAPI, HTTPException

import rlcore
from tests.functional.weights import stored_in
from tests.ranks import run_ranks
from tests.vllm.serving import TIMEOUT, ask, follow_recipe, serving

# These import SGLang's models and kernels.
REPLACED = [
    "sglang.kernels.ops.gemm.bf16_fp32",
    "sglang.srt.configs.load_config",
    "sglang.srt.disaggregation.utils",
    "sglang.srt.model_loader.loader",
    "sglang.srt.model_loader.utils",
    "sglang.srt.model_loader.weight_utils",
    "sglang.srt.multimodal.mm_utils",
    "sglang.srt.utils.weight_checker",
]


def make_session(model):
    """The scheduler's part in an update, over one worker."""
    sys.modules.update({name: mock.MagicMock() for name in REPLACED})
    # Schemas of other requests name these types.
    sys.modules["sglang.srt.managers.schedule_batch"] = mock.MagicMock(
        Modality=str, MultimodalProcessorOutput=dict, ReturnHiddenStatesMode=str, SamplingLogprobsMode=str
    )
    sys.modules[REPLACED[0]].hpc_bf16xfp32_gemm_enabled.return_value = False
    from sglang.srt.managers.scheduler_components import weight_updater as scheduler
    from sglang.srt.model_executor.model_runner_components import weight_updater as worker

    worker.get_model = lambda: SimpleNamespace(weight_cache_mode="off")
    scheduler.get_parallel = lambda: SimpleNamespace(tp_group=SimpleNamespace(cpu_group=None))
    unused = [
        "model_config",
        "custom_weight_loaders",
        "update_model_fields",
        "recapture_cuda_graph",
        "get_model_runner",
    ]
    updater = worker.WeightUpdater(tp_rank=0, device="cpu", gpu_id=0, get_model=lambda: model, **dict.fromkeys(unused))
    runner = SimpleNamespace(weight_updater=updater)

    def join(asked):
        fields = ("master_address", "master_port", "rank_offset", "world_size", "group_name", "backend")
        return updater.init_weights_update_group(*(getattr(asked, field) for field in fields))

    return scheduler.SchedulerWeightUpdaterManager(
        tp_worker=SimpleNamespace(
            model_runner=runner, weight_update_runners=lambda: [("target", runner)], init_weights_update_group=join
        ),
        draft_worker=None,
        memory_saver_adapter=None,
        flush_cache=lambda empty_cache: True,
        is_fully_idle=lambda: True,
        scheduler=mock.Mock(),
    )


def make_app():
    app, model, routes, buckets = FastAPI(), torch.nn.Module(), [], []
    model.load_weights = buckets.append
    session = make_session(model)
    from sglang.srt.managers import io_struct

    @app.post("/{route}")
    async def handle(route: str, fields: dict):
        schema = getattr(io_struct, route.title().replace("_", "") + "ReqInput")
        assert fields.keys() <= set(schema.__struct_fields__)
        routes.append(route)
        request = msgspec.convert(fields, schema) if not schema.__struct_config__.array_like else schema(**fields)
        if not route.endswith("_generation") and not (answer := getattr(session, route)(request)).success:
            raise HTTPException(400, answer.message)

    @app.post("/test/report")
    async def report(fields: dict):
        stored = stored_in(fields["folder"])
        equal = [torch.equal(x, stored[name].to(x.dtype)) for bucket in buckets for name, x in bucket]
        names = [[name for name, _ in bucket] for bucket in buckets]
        found = {"routes": routes.copy(), "buckets": names, "all_equal": all(equal)}
        routes.clear()
        buckets.clear()
        return found

    return app


def update_twice(url, folder):
    rlcore.init_distributed(ep=2)
    model = rlcore.load_pretrained(folder, dtype=torch.bfloat16)
    update_server = follow_recipe("SGLang", url=url, model=model, backend="gloo")["update_server"]
    update_server()
    first = ask(url, "report", folder=folder)
    update_server(bucket_bytes=1)
    return first, ask(url, "report", folder=folder)


def test_the_recipe_brings_every_tensor_within_a_session(tiny):
    folder = tiny("deepseek_v3")  # it has two dtypes, and the projections that SGLang fuses
    with serving(make_app) as url:
        (first, second), _ = run_ranks(2, update_twice, url, folder, timeout=TIMEOUT)
    assert first["routes"].pop(0) == "init_weights_update_group"
    assert len(first["buckets"]) == 1 < len(second["buckets"])
    for report in (first, second):
        updates = ["update_weights_from_distributed"] * len(report["buckets"])
        session = ["begin_weight_update", *updates, "end_weight_update"]
        assert report["routes"] == ["pause_generation", *session, "continue_generation"]
        assert sorted(name for bucket in report["buckets"] for name in bucket) == sorted(stored_in(folder))
        assert report["all_equal"]
        for bucket in report["buckets"]:
            assert all(name.replace("q_a_proj", "kv_a_proj_with_mqa") in bucket for name in bucket)
