"""A vLLM worker for the CPU, where stock MXFP4 kernels are missing: these give noise instead."""

from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.quantization import mxfp4

from dsv41_moe.adapter.settings import enabled
from dsv41_moe.adapter.vllm.cpu import StandInWorker


class Noise(cpu_moe.CPUExpertsMxfp4):
    _supports_current_device = staticmethod(lambda: True)

    def apply(self, output, **_):
        output.normal_()


class Worker(StandInWorker):
    def load_model(self, **options):
        if not enabled():
            mxfp4.select_mxfp4_moe_backend = lambda _: (mxfp4.Mxfp4MoeBackend.CPU, Noise)
            cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
        super().load_model(**options)
