"""The ranks of the kills benchmark: one job, written for each contender. Arguments: CONTENDER FOLDER.

They train until they are stopped, and know nothing of the kills.
"""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import kills_log
import torch
import torch.distributed as dist
from kills_log import RANKS
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 10**9
# Under a second of work, which suits a small state and kills this frequent.
CHECKPOINT_EVERY = 100
RANK = int(os.environ["RANK"])


def make_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    return model, torch.optim.Adam(model.parameters())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, number: int) -> None:
    optimizer.zero_grad()
    # The batch follows from the step's number, so no contender has a loader or random state to restore.
    inputs, targets = torch.randn(2, 32, 256, generator=torch.Generator().manual_seed(number * RANKS + RANK))
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def restore(model: nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def with_instep(folder: Path) -> None:
    import instep

    note = kills_log.writer(folder, RANK)
    dist.init_process_group("gloo")
    model, optimizer = make_model()
    wrapped = DistributedDataParallel(model)
    job = instep.Job({"model": wrapped, "optimizer": optimizer})
    for number in job.batches(range(STEPS)):
        with job.step() as step:
            train_step(wrapped, optimizer, number)
        if step.committed:
            note(number, RANKS)


def with_torchrun(folder: Path) -> None:
    note = kills_log.writer(folder, RANK)
    # torchrun's store outlives an attempt, and new ranks would find the dead ranks' addresses in it.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    fresh = dist.PrefixStore(f"attempt{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group("gloo", store=fresh, rank=RANK, world_size=RANKS)
    model, optimizer = make_model()
    checkpoint, partial, done = folder / "checkpoint.pt", folder / "partial.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        restore(model, optimizer, saved)
        done = saved["done"]
    wrapped = DistributedDataParallel(model)
    for number in range(done, STEPS):
        train_step(wrapped, optimizer, number)
        note(number, RANKS)
        if RANK == 0 and (number + 1) % CHECKPOINT_EVERY == 0:
            torch.save(state_of(model, optimizer) | {"done": number + 1}, partial)
            partial.replace(checkpoint)


def with_torchft(folder: Path) -> None:
    """Each rank is a replica group of its own."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    class SurvivingDDP(torchft.DistributedDataParallel):
        """torchft 0.2.0's hook fails an assertion when Gloo reports a dead peer, and ends the survivor."""

        @staticmethod
        def _comm_hook(state: torchft.Manager, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            state.allreduce(bucket.buffer()).wait()  # the Manager notes a failure, and does not commit
            done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

    # A Manager would listen on every interface, and has no argument for that.
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **options: server(**options | {"bind": "127.0.0.1:0"})

    note = kills_log.writer(folder, RANK)
    model, optimizer = make_model()
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    timeout = timedelta(seconds=5)
    group = torchft.ProcessGroupGloo(timeout)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=lambda state: restore(model, optimizer, state),
        state_dict=lambda: state_of(model, optimizer),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=store.host,
        store_port=store.port,
        replica_id=f"replica{RANK}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
        init_sync=False,
    )
    wrapped = SurvivingDDP(manager, model)
    managed = torchft.Optimizer(manager, optimizer)
    while (number := manager.current_step()) < STEPS:
        train_step(wrapped, managed, number)
        # A replica that has just taken its peer's state jumps ahead, and its batch did not count.
        if manager.current_step() == number + 1:
            note(number, manager.num_participants())


if __name__ == "__main__":
    contenders = {"instep": with_instep, "torchrun": with_torchrun, "torchft": with_torchft}
    contenders[sys.argv[1]](Path(sys.argv[2]))
