from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_HOST = torch.device("cpu")


class Offloadable:
    """Tensors whose memory is released while they are idle. Their views stay valid, since storages are resized."""

    def __init__(self, tensors: Iterable[Tensor], enabled: bool, keep_contents: bool = True) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors] if enabled else []
        self._storages = list({storage.data_ptr(): storage for storage in storages}.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._copies = [
            torch.empty(size, dtype=torch.uint8, pin_memory=storage.device != _HOST).untyped_storage()
            for storage, size in zip(self._storages, self._sizes, strict=True)
            if keep_contents
        ]
        self._users = 0
        self._release(changed=True)

    def _release(self, changed: bool) -> None:
        for index, storage in enumerate(self._storages):
            if self._copies and changed:
                self._copies[index].copy_(storage)
            storage.resize_(0)

    def acquire(self) -> None:
        self._users += 1
        for index, storage in enumerate(self._storages if self._users == 1 else ()):
            storage.resize_(self._sizes[index])
            if self._copies:
                storage.copy_(self._copies[index])

    def release(self, changed: bool = False) -> None:
        self._users -= 1
        if self._users == 0:
            self._release(changed)

    @contextmanager
    def resident(self, changing: bool = False) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release(changing)
