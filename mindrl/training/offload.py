"""CPU offloading of weights, gradients and optimizer state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_HOST = torch.device("cpu")


class Offloadable:
    """Tensors whose device memory is released while they are idle. Their views stay valid, since storages are resized.

    They start out released, with a copy on the host if `keep_contents`. Unless `enabled`, it does nothing.
    """

    def __init__(self, tensors: Iterable[Tensor], enabled: bool, keep_contents: bool = True) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors] if enabled else []
        self._storages = list({storage.data_ptr(): storage for storage in storages}.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._copies: list[torch.UntypedStorage] = []
        if keep_contents:
            self._copies = [
                torch.empty(size, dtype=torch.uint8, pin_memory=storage.device != _HOST).untyped_storage()
                for storage, size in zip(self._storages, self._sizes, strict=True)
            ]
        self._places = {id(storage): index for index, storage in enumerate(self._storages)}
        self._users = 0
        self._release(changed=True)

    def _release(self, changed: bool) -> None:
        for index, storage in enumerate(self._storages):
            if self._copies and changed:
                self._copies[index].copy_(storage)
            storage.resize_(0)

    def locate(self, tensor: Tensor) -> Tensor:
        """`tensor`; or if it is one of these and is released, its place in the host's copy, to read or to write."""
        index = self._places.get(id(tensor.untyped_storage()))
        if index is None or self._users:
            return tensor.detach()
        on_host = torch.empty(0, dtype=tensor.dtype)
        return on_host.set_(self._copies[index], tensor.storage_offset(), tensor.shape, tensor.stride())

    def acquire(self) -> None:
        """Bring the tensors to the device, unless another user has already. Each call needs a `release`."""
        self._users += 1
        if self._users != 1:
            return
        for index, storage in enumerate(self._storages):
            storage.resize_(self._sizes[index])
            if self._copies:
                storage.copy_(self._copies[index])

    def release(self, changed: bool = False) -> None:
        """End one use. The last frees the memory, after updating the host's copy if it says `changed`."""
        self._users -= 1
        if self._users == 0:
            self._release(changed)

    @contextmanager
    def resident(self, changing: bool = False) -> Iterator[None]:
        """Keep the tensors on the device during the block. `changing` says that it writes to them."""
        self.acquire()
        try:
            yield
        finally:
            self.release(changing)
