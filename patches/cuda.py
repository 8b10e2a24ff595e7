import torch

from patches.device import Device


class CudaDevice(Device):
    name = "cuda"
    backend = "nccl"
    default_dtype = "bfloat16"
    ray_resource = "GPU"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def select(self, index: int) -> None:
        torch.cuda.set_device(index)

    def _has_grouped_kernel(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (8, 0)
