"""vLLM's own routes, transfer engine and models, around stand-ins for what needs CUDA or a whole engine."""

import contextlib
from unittest import mock

import torch
from fastapi import FastAPI


class StoreCommunicator:
    """In place of NCCL. The data goes through the store at which vLLM's two sides have met."""

    def __init__(self, group, device):
        self.group = group

    def broadcast(self, tensor, src, stream=None):
        sent = self.group.broadcast(tensor.view(-1).view(torch.uint8).numpy(), src)
        tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(sent))  # fails if the sides cut differently

    def destroy(self):
        self.group = None


def swap_gate_and_up(backend, *, w13_weight, w2_weight, **_):
    """As vLLM does on a GPU for FlashInfer's experts. An update that skips this, or does it twice, is wrong."""
    return w13_weight.roll(w13_weight.shape[1] // 2, 1), w2_weight


def replace_cuda():
    """For the rest of this process."""
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import packed_tensor

    pynccl.PyNcclCommunicator = StoreCommunicator
    packed_tensor.torch = mock.Mock(wraps=torch, uint8=torch.uint8, Event=mock.Mock(), cuda=mock.MagicMock())
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.current_stream = mock.Mock()
    for name in ("current_device_index", "current_stream", "empty_cache", "synchronize"):
        setattr(torch.accelerator, name, mock.Mock(return_value=0))


class Worker:
    """What the routes take for the engine. It hands their calls to one transfer engine, as vLLM's GPU worker does."""

    def load(self, folder):
        """Keeps what vLLM makes of the checkpoint, and spoils the model."""
        from vllm import distributed
        from vllm.config import ModelConfig, VllmConfig, WeightTransferConfig, set_current_vllm_config
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import get_model

        config = VllmConfig(
            model_config=ModelConfig(folder, skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True)
        )
        self.configured = lambda: set_current_vllm_config(config)
        with self.configured():
            distributed.destroy_model_parallel()
            distributed.init_distributed_environment(1, 0, local_rank=0, backend="gloo")  # on this rank's own world
            distributed.initialize_model_parallel()
            self.model = get_model(vllm_config=config)
        self.wanted = {name: x.detach().clone() for name, x in self.model.named_parameters()}
        for parameter in self.model.parameters():
            parameter.data.fill_(torch.nan)
        self.transfer = WeightTransferEngineFactory.create_engine(
            WeightTransferConfig(), config, torch.device("cpu"), self.model
        )
        self.calls, self.most_held = [], 0

    def report(self, factor):
        found = dict(self.model.named_parameters())
        wrong = [name for name, x in self.wanted.items() if not torch.equal(found[name], x * factor)]
        calls, self.calls = self.calls, []
        return {"compared": len(self.wanted), "wrong": wrong, "calls": calls, "most_held": self.most_held}

    @contextlib.contextmanager
    def _watching_held_bytes(self):
        """They peak just before vLLM processes a module."""
        from vllm.model_executor.model_loader.reload import layerwise

        def process(*args):
            waiting = [call for info in layerwise.LAYERWISE_INFO.values() for _, call in info.loaded_weights]
            self.most_held = max(self.most_held, sum(call.arguments["loaded_weight"].nbytes for call in waiting))
            real(*args)

        real = layerwise._layerwise_process
        with mock.patch.object(layerwise, "_layerwise_process", process):
            yield

    async def init_weight_transfer_engine(self, request):
        self.transfer.init_transfer_engine(self.transfer.parse_init_info(request.init_info))

    async def pause_generation(self, mode, clear_cache):
        self.calls.append("pause and clear" if clear_cache and mode != "keep" else "pause")

    async def start_weight_update(self):
        self.calls.append("start")
        with self.configured():
            self.transfer.start_weight_update()

    async def update_weights(self, request):
        self.calls.append("update")
        with self.configured(), self._watching_held_bytes():
            self.transfer.update_weights(request.update_info)

    async def finish_weight_update(self, version):
        self.calls.append("finish")
        with self.configured(), self._watching_held_bytes():
            self.transfer.finish_weight_update()

    async def resume_generation(self):
        self.calls.append("resume")


def make_app():
    torch.cpu._is_amx_tile_supported = lambda: False  # with AMX, vLLM packs weights with a compiled kernel
    from vllm.entrypoints.rl.online.api_router import router
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe_method
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.models import registry

    replace_cuda()
    registry._run_in_subprocess = lambda inspect: inspect()  # or each family would import vLLM anew
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight  # a compiled kernel
    moe_method.convert_to_unquantized_kernel_format = swap_gate_and_up
    app, worker = FastAPI(), Worker()
    app.state.engine_client = worker
    app.include_router(router)

    @app.post("/test/load")
    async def load(fields: dict):
        worker.load(**fields)

    @app.post("/test/report")
    async def report(fields: dict):
        return worker.report(**fields)

    return app
