"""Runs in each rank: the cases listed in FOLDER/cases.json, with one line of results for each."""

import faulthandler
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist

from .cases import CASES
from .world import World


def main(transport: str, folder: Path) -> None:
    warnings.simplefilter("ignore")  # the cases call deprecated forms on purpose
    faulthandler.enable()
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    with open(folder / f"rank{rank}.jsonl", "w", buffering=1) as results:
        for index, name in enumerate(json.loads((folder / "cases.json").read_text())):
            faulthandler.dump_traceback_later(CASES[name].seconds, exit=True)
            world = World(rank, size, transport, signal_prefix=os.path.join(folder, f"signal{index}-"))
            report = {"case": name, "faults": world.faults, "raised": False}
            try:
                CASES[name].run(world)
            except Exception:
                # The ranks may be out of step now, so the other cases get a new launch.
                world.faults.append(traceback.format_exc())
                report["raised"] = True
                raise
            finally:
                print(json.dumps(report), file=results)
            # Keeps a crash in the next case from costing a peer this one's result.
            dist.barrier()
    dist.destroy_process_group()
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
