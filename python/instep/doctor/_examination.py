"""Makes the checks in order, and prints each finding as it comes."""

import functools
import os
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

from instep._core import printable
from instep.doctor import _limits
from instep.doctor._finding import Finding
from instep.doctor._names import check_host_name
from instep.doctor._software import Software
from instep.doctor._trial import check_all_reduce
from instep.launch._messages import LaunchError

_WIDTH = 80
_COLUMN = 21


def examine(limit: float) -> int:
    levels: dict[str, str] = {}

    def check(name: str, find: Callable[[], Finding], *needs: str) -> None:
        lacking = [need for need in needs if levels[need] in ("FAIL", "skip")]
        finding = Finding("skip", f"needs the {lacking[0]} check to pass") if lacking else _attempt(find)
        levels[name] = finding.level
        _show(name, finding)

    check("open files", _limits.check_open_files)
    check("file size", _limits.check_file_size)
    check("run folder", _limits.check_run_folder)
    check("memory", _limits.check_memory)
    check("/dev/shm", _limits.check_shared_memory)
    check("locked memory", _limits.check_locked_memory)
    check("host name", check_host_name)
    with tempfile.TemporaryDirectory(prefix="instep-doctor-", ignore_cleanup_errors=True) as name:
        software = Software(Path(name), limit)
        check("torch", software.check_torch)
        check("compiler", software.check_compiler)
        check("guard", software.check_guard, "torch", "compiler")
        check("GPUs", software.check_gpus, "torch")
        check("all_reduce", functools.partial(check_all_reduce, "gloo", Path(name), limit), "guard")
        if software.gpus:
            check("NCCL", functools.partial(check_all_reduce, "nccl", Path(name), limit), "guard", "GPUs")
    failed, warned = ([name for name in levels if levels[name] == level] for level in ("FAIL", "warn"))
    if failed:
        print(f"\nFailed: {', '.join(failed)}.")
    else:
        print("\nJobs can run here" + (f", but see: {', '.join(warned)}." if warned else "."))
    return 1 if failed else 0


def _attempt(find: Callable[[], Finding]) -> Finding:
    try:
        return find()
    except LaunchError as error:  # its message says what to do
        return Finding("FAIL", str(error))
    except OSError as error:
        return Finding("FAIL", str(error), "Mend the limits above, and see that TMPDIR has room.")


def _show(name: str, finding: Finding) -> None:
    head = f"{finding.level:<6}{name}"
    for paragraph in filter(None, [*finding.text.split("\n"), finding.remedy]):
        safe = printable(os.fsencode(paragraph))
        for line in textwrap.wrap(safe, _WIDTH - _COLUMN, break_long_words=False, break_on_hyphens=False):
            print(head.ljust(_COLUMN) + line.encode("ascii", "backslashreplace").decode(), flush=True)
            head = ""
