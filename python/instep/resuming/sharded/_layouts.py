"""How each tensor of a checkpoint was sharded, and how this Job shards it, perhaps on other meshes."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from instep.job._state import State

# A tensor's shape and dtype; for a DTensor also its mesh and placements.
Layout = dict[str, Any]

_T = TypeVar("_T")


class Way(NamedTuple):
    mesh: DeviceMesh
    placements: tuple[Placement, ...]


def layout_of(tensor: torch.Tensor) -> Layout:
    layout: Layout = {"shape": list(tensor.shape), "dtype": tensor.dtype}
    if isinstance(tensor, DTensor):
        layout |= {"mesh": _name_of(tensor.device_mesh), "placements": list(map(str, tensor.placements))}
    return layout


class Resharding:
    """Much state is made only in the first step, so those tensors that are `present` must show the way."""

    def __init__(self, state: State, present: dict[str, DTensor], layouts: dict[str, Layout]) -> None:
        self._present, self._layouts = present, layouts
        self._parameters = {
            f"{name}.state.{number}": parameter
            for name, optimizer in state.named(state.optimizers)
            for number, parameter in enumerate(
                it for group in optimizer.param_groups for it in group["params"]
            )
        }
        optimized = (it for parameters in state.optimized for it in parameters if isinstance(it, DTensor))
        ways = set(map(_way_of, (*optimized, *present.values())))
        self._meshes = {_name_of(it.mesh): it.mesh for it in ways}
        most_dimensions = max((len(it["shape"]) for it in layouts.values()), default=0)
        usual = [Replicate(), *map(Shard, range(most_dimensions))]
        self._placements = {str(it): it for it in usual + [it for way in ways for it in way.placements]}
        self._became: dict[tuple[Any, ...], set[Way]] = {}
        for key, tensor in present.items():
            for likeness in _likenesses(layouts[key]) if "mesh" in layouts.get(key, ()) else ():
                self._became.setdefault(likeness, set()).add(_way_of(tensor))

    def way_of(self, key: str) -> Way | None:
        """For a tensor that was sharded. None if nothing shows it."""
        layout = self._layouts[key]
        for twin in (self._present.get(key), self._parameters.get(key.rpartition(".")[0])):
            if isinstance(twin, DTensor) and list(twin.shape) == layout["shape"]:
                return _way_of(twin)
        same_tensor, same_sharding, same_mesh = (self._became.get(it, set()) for it in _likenesses(layout))
        if way := _only(same_tensor) or _only(same_sharding):
            return way
        names = _dimensions_in(layout["mesh"])
        for meshes in (
            [it.mesh for it in same_mesh],
            [mesh for name, mesh in self._meshes.items() if name == layout["mesh"]],
            [mesh for name, mesh in self._meshes.items() if _dimensions_in(name) == names],
        ):
            mesh = _only(meshes)
            if (
                mesh is not None
                and mesh.ndim == len(names)
                and self._placements.keys() >= {*layout["placements"]}
            ):
                return Way(mesh, tuple(self._placements[it] for it in layout["placements"]))
        return None


def _way_of(tensor: DTensor) -> Way:
    return Way(tensor.device_mesh, tuple(tensor.placements))


def _likenesses(layout: Layout) -> list[tuple[Any, ...]]:
    """The closest first."""
    mesh, placements = layout["mesh"], tuple(layout["placements"])
    return [(mesh, placements, tuple(layout["shape"])), (mesh, placements), (mesh,)]


def _only(values: Iterable[_T]) -> _T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _name_of(mesh: DeviceMesh) -> str:
    """Such as "replica=2 x shard=4". Its ranks would not be the same on all."""
    names = [f"{name}=" for name in mesh.mesh_dim_names or ()] or [""] * mesh.ndim
    return " x ".join(f"{name}{size}" for name, size in zip(names, mesh.shape, strict=True))


def _dimensions_in(name_of_mesh: str) -> list[str]:
    return [it.rpartition("=")[0] for it in name_of_mesh.split(" x ")]
