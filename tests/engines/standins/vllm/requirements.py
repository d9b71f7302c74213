"""Print the installed vLLM wheel's requirements, without those for GPUs and media."""

import re
from importlib.metadata import requires

GPU_OR_MEDIA = {
    "apache-tvm-ffi", "fastsafetensors", "flashinfer-python", "humming-kernels", "instanttensor",
    "nvidia-cudnn-frontend", "nvidia-cutlass-dsl", "nvtx", "pynvvideocodec", "quack-kernels",
    "tilelang", "tokenspeed-mla", "torch", "torchaudio", "torchcodec", "torchvision",
}  # fmt: skip
for line in requires("vllm"):
    if "extra ==" not in line and re.match(r"[\w.-]+", line)[0].lower() not in GPU_OR_MEDIA:
        print(line)
