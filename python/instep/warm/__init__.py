"""The warm parent, which has done the ranks' imports and forks them. Nothing in this package is public."""

import os
from collections.abc import Mapping

ENTRY = os.path.join(os.path.dirname(__file__), "_entry.py")

# These differ between ranks, attempts or calls, and no native library reads them while it loads. The warm
# parent does not have them, and leaves to the ranks any module that asks for one as it is imported.
_LATE_NAMES = frozenset(
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "PYTEST_CURRENT_TEST"}
)
_LATE_PREFIXES = ("MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_", "INSTEP_", "_INSTEP_")


def is_late(variable: str) -> bool:
    return variable in _LATE_NAMES or variable.startswith(_LATE_PREFIXES)


def without_late_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not is_late(name)}


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    """None stands for a variable that has been removed."""
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
