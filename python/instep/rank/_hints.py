"""Hints for exceptions whose evidence only the rank that raised can see."""

import re
import traceback

from instep.rank import _torch

_NAMES_SHOWN = 6


def hint_for(error: BaseException) -> str:
    text = str(error) if isinstance(error, RuntimeError | OSError) else ""
    if "Expected to have finished reduction in the prior iteration" in text:
        return _unused_parameters(error, text)
    if re.search("DDP expects same model|appears not to match (sizes|strides) of the same param", text):
        return (
            "Either the ranks' models differ, and DDP needs the same parameters in the same order on all,\n"
            "or a rank made another collective in place of wrapping its model, as when it evaluates alone."
        )
    if "EADDRINUSE" in text and (port := re.search(r"port: (\d+)", text)):
        from instep.launch._store import by_whom

        return f"Port {port[1]} is in use{by_whom(int(port[1]))}. Choose another MASTER_PORT."
    return ""


def _unused_parameters(error: BaseException, text: str) -> str:
    listed = re.search(r"Parameter indices which did not receive grad[^:]*: ([\d ]+)", text)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = _torch.reduced_parameter_names(frames[-1].f_locals.get("self")) if frames else []
    unused = [names[int(index)] for index in listed[1].split() if int(index) < len(names)] if listed else []
    if not unused:
        return ""
    more = f" and {len(unused) - _NAMES_SHOWN} more" if len(unused) > _NAMES_SHOWN else ""
    return (
        f"These parameters got no gradient in the step before: {', '.join(unused[:_NAMES_SHOWN])}{more}.\n"
        "Use them in every step, or pass find_unused_parameters=True to DDP."
    )
