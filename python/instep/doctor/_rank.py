"""One of the doctor's two ranks. Arguments: BACKEND FOLDER. It notes there each stage that it begins."""

import os
import sys
from pathlib import Path

_ELEMENTS = 2**20


def main(backend: str, folder: str) -> None:
    rank = int(os.environ["RANK"])
    import torch
    import torch.distributed as dist

    Path(folder, f"joining-{rank}").touch()
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() == 1:
            # NCCL lets two ranks share a GPU only if it takes them for two hosts.
            os.environ.update(NCCL_HOSTID=f"doctor-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group(backend)
    Path(folder, f"reducing-{rank}").touch()
    pattern = torch.arange(_ELEMENTS, dtype=torch.float32, device=device)
    total = pattern * (rank + 1)
    dist.all_reduce(total)
    if not torch.equal(total, pattern * 3):
        raise RuntimeError("all_reduce gave wrong sums")
    Path(folder, f"leaving-{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
