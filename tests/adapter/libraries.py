"""What `forked` imports ahead of an engine."""

import os
from contextlib import suppress
from importlib import import_module

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", TORCHINDUCTOR_COMPILE_THREADS="1")

for name in (
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "transformers.models.auto.image_processing_auto",
    "transformers.modeling_gguf_pytorch_utils",
    "compressed_tensors.quantization",
    "openai.types.chat",
    "openai.types.responses",
    "aiohttp",
    "fastapi",
    "xgrammar",
    "cv2",
    "cutlass",
):
    with suppress(ImportError):  # each engine has some of them
        import_module(name)
