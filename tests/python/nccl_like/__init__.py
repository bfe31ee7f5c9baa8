"""A backend for CPU tensors that behaves as NCCL does. Importing this registers it as "nccl_like".

- A group connects in its first call, which waits for all ranks, or at once if it is given a `device_id`.
- Other calls return at once, and run in order on their group's stream. So do `wait()` and futures, which hold
  up only the calls that follow. A call that is not async has no Work. Only a barrier blocks.
- The rank blocks, out of the guard's sight, in the first operator that touches a tensor in flight. `item()`
  also waits for all calls that have been waited for, and `torch.cpu.synchronize()` for all calls. So DDP's
  `backward()` returns ahead of its peers under `gradient_as_bucket_view=True`, and else blocks as it copies.
  With NCCL_LIKE_SPINS set, a blocked rank burns its core, as CUDA's wait does.
- In C++, `c10::Stream` and `c10::Event` of the CPU see the calls that have been waited for.
- Bytes are not checked: another dtype gives wrong numbers, and another length hangs.
- A dead peer is waited for, unless NCCL_LIKE_NOTICES_DEAD_PEERS makes it an asynchronous error.
- A watchdog notes timeouts and errors. It obeys TORCH_NCCL_ASYNC_ERROR_HANDLING as it was when the group was
  made, and so by default ends the process.
- After an abort, whatever was blocked returns normally, with no result.

The fixture `nccl_like` lets a test's scripts import this. It starts no thread before a group is made, so
ranks may be forked from a process that has imported it.
"""

import contextlib
import ctypes

import torch
import torch.distributed as dist

from nccl_like.build import library

_library = ctypes.CDLL(str(library()))


def cut(group=None):
    """This rank's calls in the group no longer start to move their data, and nothing says so."""
    _library.nccl_like_cut(_pointer(group or dist.group.WORLD))


def fail(group=None):
    """As `cut`, with an asynchronous error."""
    _library.nccl_like_fail(_pointer(group or dist.group.WORLD))


@contextlib.contextmanager
def capture():
    """Calls in the block do not run, and are added to the process's one graph."""
    _library.nccl_like_capture(True)
    try:
        yield
    finally:
        _library.nccl_like_capture(False)


def replay():
    """Runs the graph's calls, past the dispatcher."""
    _library.nccl_like_replay()


def _pointer(group):
    return ctypes.c_void_p(group._id())


def _create(store, rank, size, timeout):
    carrier = dist.ProcessGroup(store, rank, size)
    _library.nccl_like_install(_pointer(carrier), ctypes.c_int64(int(timeout.total_seconds() * 1000)))
    return carrier._get_backend(torch.device("cpu"))


def _synchronize(device=None):
    _library.nccl_like_synchronize()


def _tolist(tensor, stock=torch.Tensor.tolist):
    """Stock reads the memory with no operator that could wait for it."""
    return stock(tensor.detach())


_library.nccl_like_start()
torch.Tensor.tolist = _tolist
torch.cpu.synchronize = _synchronize
dist.Backend.register_backend("nccl_like", _create, devices=["cpu"])
