"""Runs programs one after another in these ranks, so that all cost one import of torch.

Arguments: PROGRAM PORT PROGRAM PORT... torchrun's store would keep the addresses of the group before.
"""

import os
import runpy
import sys

os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
for program, port in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    os.environ["MASTER_PORT"] = port
    runpy.run_path(program, run_name="__main__")
