"""`torch.save` files: a zip of one pickle and one record per storage. Ours have a further one, of checksums."""

import io
import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from checkpoint_convert.files.checksums import block_checksums
from checkpoint_convert.files.pickles import Inert, InertUnpickler
from checkpoint_convert.files.stored import PlannedTensor, StoredTensor, damaged, raw_bytes

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
}
_STORAGE_NAMES = {dtype: name for name, dtype in _STORAGES.items()}
# Each takes a storage, an offset, a shape and strides first. torch-npu 2.7.1 and 2.8 pickle NPU tensors with the last.
_TENSOR_BUILDERS = (
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_tensor_v3"),
    ("torch_npu.utils.storage", "_rebuild_npu_tensor"),
)
_LOCAL_HEADER = 30
_ALIGNMENT = 64
# The record that maps the others' names to their checksums. `torch.load` ignores it.
_CHECKSUMS = "mindrl_checksums_v1"


class _Storage(NamedTuple):
    """What the pickle holds in place of a storage, whose bytes are the record `data/KEY`."""

    key: str
    dtype: Any


class _Reader(InertUnpickler):
    """Unpickles data.pkl, with a `StoredTensor` for each tensor. `records` are the zip's byte ranges in the file."""

    def __init__(self, path: Path, content: bytes, records: dict[str, range], checksums: dict[str, str]) -> None:
        super().__init__(io.BytesIO(content))
        self.path = path
        self.records = records
        self.checksums = checksums

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) in _TENSOR_BUILDERS:
            return lambda *arguments: self._locate(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *ignored: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        return super().find_class(module, name)

    def persistent_load(self, identity: Any) -> _Storage:
        # torch writes ("storage", type, key, device, element count).
        return _Storage(key=identity[2], dtype=identity[1])

    def _locate(self, storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> StoredTensor | Inert:
        dtype = next((item for item in (storage.dtype, *rest) if isinstance(item, torch.dtype)), None)
        if dtype is None:  # integers, such as RNG state
            integers = Inert()
            integers.origin = "integers"
            return integers
        name = f"data/{storage.key}"
        record = self.records[name]
        checksums = self.checksums[name] if self.checksums else None
        start = record.start + offset * dtype.itemsize
        tensor = StoredTensor(self.path, start, dtype, tuple(shape), tuple(strides), checksums)
        if min(offset, *shape, *strides, 0) < 0 or tensor.offset + tensor.span > record.stop:
            raise ValueError("a tensor overruns its storage")
        return tensor


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: IO[bytes], span: range) -> None:
        self.file = file
        self.span = span

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: len(self.span)}[whence]
        return self.file.seek(self.span.start + max(origin + offset, 0)) - self.span.start

    def tell(self) -> int:
        return self.file.tell() - self.span.start

    def read(self, size: int = -1) -> bytes:
        left = max(len(self.span) - self.tell(), 0)
        return self.file.read(left if size < 0 else min(size, left))


def _read_record(file: IO[bytes], record: range) -> bytes:
    file.seek(record.start)
    return file.read(len(record))


def read_torch_file(path: Path, span: range | None = None) -> Any:
    """What was saved in `path`, or in `span` of it, with a `StoredTensor` for each tensor. Runs none of its code."""
    try:
        with open(path, "rb") as file:
            span = span or range(path.stat().st_size)
            records = {}
            for entry in zipfile.ZipFile(_Window(file, span)).infolist():
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it was recompressed")
                # A local header ends with the lengths of the name and the extra field, which precede the data.
                header_end = span.start + entry.header_offset + _LOCAL_HEADER
                file.seek(header_end - 4)
                name_length, extra_length = struct.unpack("<HH", file.read(4))
                start = header_end + name_length + extra_length
                if start + entry.file_size > span.stop:
                    raise ValueError(f"{entry.filename} does not fit in it")
                records[entry.filename.partition("/")[2]] = range(start, start + entry.file_size)
            pickled = _read_record(file, records["data.pkl"])
            checksums = json.loads(_read_record(file, records[_CHECKSUMS])) if _CHECKSUMS in records else {}
            if checksums and block_checksums(memoryview(pickled)) != checksums["data.pkl"]:
                raise ValueError("its list of tensors does not match its checksum")
            return _Reader(path, pickled, records, checksums).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(path, error) from None


class _Writer(pickle.Pickler):
    """Pickles each `PlannedTensor` as torch pickles a tensor, and lists them in the order of their storage keys."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[PlannedTensor] = []

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, PlannedTensor):
            return NotImplemented
        self.tensors.append(item)
        storage = _Storage(str(len(self.tensors) - 1), item.dtype)
        strides = torch.empty(item.shape, device="meta").stride()
        return torch._utils._rebuild_tensor_v2, (storage, 0, item.shape, strides, False, OrderedDict())

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, _Storage):
            return None
        count = self.tensors[int(item.key)].size // item.dtype.itemsize
        return "storage", getattr(torch, _STORAGE_NAMES[item.dtype]), item.key, "cpu", count


def write_torch_file(file: IO[bytes], content: Any, with_checksums: bool = False) -> None:
    """Append what `torch.save(content)` would write, making each `PlannedTensor` only when its turn comes."""
    pickled = io.BytesIO()
    writer = _Writer(pickled)
    writer.dump(content)
    with zipfile.ZipFile(_Appender(file), "w") as archive:
        _write_record(archive, "data.pkl", pickled.getbuffer())
        _write_record(archive, "byteorder", memoryview(b"little"))
        checksums = {"data.pkl": block_checksums(pickled.getbuffer())}
        for key, tensor in enumerate(writer.tensors):
            data = raw_bytes(tensor.make())
            _write_record(archive, f"data/{key}", data)
            if with_checksums:
                checksums[f"data/{key}"] = block_checksums(data)
            del data  # before the next is made
        if with_checksums:
            _write_record(archive, _CHECKSUMS, memoryview(json.dumps(checksums).encode()))
        _write_record(archive, "version", memoryview(b"3\n"))


class _Appender(io.RawIOBase):
    """The end of a file as a new file, so that the zip's offsets count from its own start."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.start = file.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(self.start + offset) - self.start

    def tell(self) -> int:
        return self.file.tell() - self.start

    def write(self, data: Any) -> int:
        return self.file.write(data)


def _write_record(archive: zipfile.ZipFile, name: str, data: memoryview) -> None:
    assert archive.fp
    entry = zipfile.ZipInfo(f"archive/{name}")
    zip64_field, padding_header = 20, 4
    data_start = archive.fp.tell() + _LOCAL_HEADER + len(entry.filename) + zip64_field + padding_header
    padding = -data_start % _ALIGNMENT  # torch.load(mmap=True) needs aligned records
    entry.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
    with archive.open(entry, "w", force_zip64=True) as record:
        record.write(data)
