"""A pretend GPU. Importing this registers the device "pretend", and for it alone the backend "nccl_like_gpu".

- An operator refuses tensors on different devices, and draws from the device's own generator.
- Backward passes run on autograd's thread for the device.
- An operator waits for the calls that are before it on its stream. But once a peer is dead the host runs
  ahead: behind a call that will never finish, operators write nothing, and new tensors hold NaN.
  `item()`, `synchronize()` and a blocking copy to or from the host then return only on another stream.
"""

import contextlib
import ctypes
import types

import torch
import torch.distributed as dist

import nccl_like

_NAME = "pretend"
_generator = torch.Generator()


@contextlib.contextmanager
def _on_device(device):
    with torch.accelerator.device_index(getattr(device, "index", device)):
        yield


def run_ahead():
    """From here on, as if a peer were dead."""
    nccl_like._library.nccl_like_run_ahead()


_module = types.ModuleType(_NAME)
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 4,
    current_device=torch.accelerator.current_device_index,
    set_device=torch.accelerator.set_device_index,
    device=_on_device,
    current_stream=torch.accelerator.current_stream,
    synchronize=torch.accelerator.synchronize,
    Stream=lambda device=_NAME, **options: torch.Stream(device, **options),
    stream=lambda stream: stream,
    Event=lambda **options: torch.Event(_NAME, **options),
    get_rng_state=lambda device=None: _generator.get_state(),
    set_rng_state=lambda state, device=None: _generator.set_state(state),
    manual_seed_all=_generator.manual_seed,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)

torch.accelerator.empty_cache = lambda: None  # there is no cache
torch.utils.rename_privateuse1_backend(_NAME)
torch._register_device_module(_NAME, _module)
nccl_like._library.nccl_like_start_gpu(ctypes.c_void_p(_generator._cdata))
dist.Backend.register_backend("nccl_like_gpu", nccl_like._create, devices=[_NAME])
