"""A program that asks torch about itself and its GPUs. It adds each answer to a file, in case it hangs."""

import json
import os
import sys
import warnings


def _answer(**facts: object) -> None:
    with open(sys.argv[1], "a") as answers:
        print(json.dumps(facts), file=answers)


def main() -> None:
    import torch
    import torch.distributed as dist

    _answer(
        gloo=dist.is_available() and dist.is_gloo_available(),
        nccl=dist.is_available() and dist.is_nccl_available(),
        cuda=torch.version.cuda or torch.version.hip,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    _answer(
        gpus=[torch.cuda.get_device_name(index) for index in range(count)],
        complaint=str(caught[0].message) if caught else "",
    )
    os._exit(0)  # torch's teardown takes longer than the questions


if __name__ == "__main__":
    main()
