"""What the hosts of a job must agree on, and the token that lets them in."""

import os
import sys
from collections.abc import Callable

from instep import __version__
from instep.launch._meeting import Meeting
from instep.launch._plan import Plan
from instep.launch._torch import find_torch

TOKEN_VARIABLE = "INSTEP_TOKEN"


def take_token() -> Callable[[bytes], bytes]:
    """Returns what signs a message. No process that starts from now on inherits the token."""
    # A secret that was made from a file often ends in a newline on some hosts only.
    key = os.fsencode(os.environ.pop(TOKEN_VARIABLE, "")).strip()

    def sign(message: bytes) -> bytes:
        import hmac

        return hmac.digest(key, message, "sha256")

    return sign


def terms_of(plan: Plan, meeting: Meeting, host_timeout: float | None) -> dict[str, str]:
    from instep.source._digest import source_terms  # loads the core

    least, most = meeting.min_hosts, meeting.max_hosts
    return {
        "--nnodes": str(most) if least == most else f"{least}:{most}",
        "--nproc-per-node": str(len(plan.commands)),
        "--rdzv-id": meeting.rendezvous_id,
        "instep's version": __version__,
        "torch's version": find_torch().version,
        "Python's version": "{}.{}".format(*sys.version_info),
        "--transport": plan.policy.transport,
        "--observe": "on" if plan.policy.observe else "off",
        "--max-restarts": "not given" if plan.max_restarts is None else str(plan.max_restarts),
        "--host-timeout": "not given" if host_timeout is None else f"{host_timeout:g}",
        **source_terms(plan.source),
    }
