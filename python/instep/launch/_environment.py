"""The variables that the ranks, or a watched command, start with."""

import os
from dataclasses import dataclass
from pathlib import Path
from signal import Signals

from instep.launch._messages import UsageError
from instep.launch._plan import ATTEMPT
from instep.rank._boot import SEED_VARIABLE


@dataclass(frozen=True)
class World:
    """What all ranks of this host are told. On several hosts, the supervisor corrects ranks and sizes."""

    size: int
    role: str
    rendezvous_id: str
    address: str
    port: int
    signals: list[Signals]
    devices: list[dict[str, str]] | None  # by rank, under --virtual-local-rank
    max_restarts: int
    network: dict[str, str]  # the variables that lead Gloo to the other hosts


def command_environment(run_id: str) -> dict[str, str]:
    variables = dict(os.environ, INSTEP_RUN_ID=run_id)
    # A run that is started inside this one needs a directory of its own.
    variables.pop("INSTEP_RUN_DIR", None)
    return variables


def rank_environment(run_id: str, world: World, rank: int, error_file: Path | None) -> dict[str, str]:
    variables = command_environment(run_id) | world.network
    variables.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if world.size > 1:
        variables.setdefault("OMP_NUM_THREADS", "1")
    variables |= dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world.size))
    variables.update(
        GROUP_RANK="0",
        GROUP_WORLD_SIZE="1",
        ROLE_NAME=world.role,
        MASTER_ADDR=world.address,
        MASTER_PORT=str(world.port),
        TORCHELASTIC_ERROR_FILE=str(error_file or ""),
        TORCHELASTIC_MAX_RESTARTS=str(world.max_restarts),
        TORCHELASTIC_RESTART_COUNT=ATTEMPT,
        TORCHELASTIC_RUN_ID=world.rendezvous_id,
        TORCHELASTIC_SIGNALS_TO_HANDLE=",".join(number.name for number in world.signals),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    variables[SEED_VARIABLE] = str(int.from_bytes(os.urandom(8)) >> 1)
    if world.devices:
        variables.update(world.devices[rank], LOCAL_RANK="0")
    return variables


def deal_devices(size: int) -> list[dict[str, str]]:
    """For each rank, the variables that leave it one GPU."""
    # ROCm prefers its own variable, and reads CUDA's too.
    source = "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    visible = os.environ.get(source)
    devices = [str(rank) for rank in range(size)] if visible is None else visible.split(",")
    if len(devices) < size:
        raise UsageError(
            f"--virtual-local-rank needs a device for each of {size} ranks, but {source} is {visible!r}; "
            "list more devices or start fewer ranks"
        )
    return [dict.fromkeys((source, "CUDA_VISIBLE_DEVICES"), device.strip()) for device in devices[:size]]
