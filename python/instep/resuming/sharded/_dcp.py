"""Takes torch.distributed.checkpoint through its stages by hand, since its `save` and `load` communicate."""

import dataclasses
import enum
import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from instep._core import Refused

# Part of a tensor: its key, offsets and sizes.
Piece = tuple[str, tuple[int, ...], tuple[int, ...]]
Written = tuple[SavePlan, list[WriteResult]]

_METADATA_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_METADATA_NAMES = (("torch", "Size"), ("torch.serialization", "_get_layout"))


class Pieces(DefaultSavePlanner):
    """What this rank has of each entry's tensors, without those that it leaves to `others`."""

    def __init__(self, tensors: dict[str, dict[str, torch.Tensor]], others: Collection[Piece] = ()) -> None:
        super().__init__()
        self.set_up_planner(tensors)
        plan = self.create_local_plan()
        self.plan = dataclasses.replace(plan, items=[it for it in plan.items if _piece_of(it) not in others])
        self._data: dict[MetadataIndex, torch.Tensor] = {
            item.index: self.lookup_object(item.index).detach() for item in self.plan.items
        }
        self.state_dict = {}

    def tensors(self) -> dict[Piece, torch.Tensor]:
        return {_piece_of(item): self._data[item.index] for item in self.plan.items}

    def copy_to_cpu(self) -> None:
        self._data = {index: tensor.to("cpu", copy=True) for index, tensor in self._data.items()}

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._data.pop(write_item.index)

    def write(self, folder: Path, rank: int) -> Written:
        writer = _Writer(folder)
        # A plan's place in the list names its file.
        plan = writer.prepare_global_plan([self.plan] * (rank + 1))[rank]
        return self.plan, writer.write_data(plan, self).wait()


class _Writer(FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """It would hold the folder's name, which changes."""


def _piece_of(item: WriteItem) -> Piece:
    assert item.tensor_data is not None
    return item.index.fqn, tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes)


def finish(folder: Path, ranks: list[Written]) -> None:
    """Checks that the pieces make whole tensors, and writes the folder's index."""
    _, metadata = DefaultSavePlanner().create_global_plan([plan for plan, _ in ranks])
    _Writer(folder).finish(metadata, [results for _, results in ranks])


def load(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    """In place."""
    planner, reader = DefaultLoadPlanner(flatten_state_dict=False), FileSystemReader(folder)
    try:
        metadata = _read_metadata(folder / ".metadata")
        planner.set_up_planner(tensors, metadata)
        reader.set_up_storage_reader(metadata, False)
        with torch.no_grad():
            reader.read_data(planner.create_local_plan(), planner).wait()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Refused(
            f"the shards in {folder} are not loaded: {str(error) or type(error).__name__}"
        ) from error


def _read_metadata(path: Path) -> Metadata:
    with path.open("rb") as file:
        try:
            metadata: Metadata = _MetadataUnpickler(file).load()
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"a newer torch than {torch.__version__} may have written them ({error})"
            ) from error
    for key, stored in metadata.state_dict_metadata.items():
        # torch reads tensors with weights_only=True, but anything else without.
        if not isinstance(stored, TensorStorageMetadata):
            raise ValueError(f"{key} is no tensor")
    for name in {it.relative_path for it in metadata.storage_data.values()}:
        if Path(name).name != name:
            raise ValueError(f"their index names {name}, which is outside that folder")
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would call whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _METADATA_NAMES:
            return super().find_class(module, name)
        if module in ("torch", *_METADATA_MODULES) and "." not in name:
            found = super().find_class(module, name)
            only_data = dataclasses.is_dataclass(found) or isinstance(found, enum.EnumType)
            if isinstance(found, torch.dtype) or (only_data and found.__module__ in _METADATA_MODULES):
                return found
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
