"""Finds the pieces that several ranks hold, of which a checkpoint keeps only one."""

import pickle
from typing import TYPE_CHECKING

from instep._core import JobCall, Refused
from instep.job import _checks
from instep.resuming.sharded._dcp import Piece, Pieces
from instep.resuming.sharded._share import Share

if TYPE_CHECKING:
    from instep.job._progress import Progress


def pieces_of_lower_ranks(job: "Progress") -> set[Piece]:
    """All ranks call it. All raise `Refused` if one rank's piece cannot stand for another's."""
    digests: dict[Piece, int] = {}
    keys: list[str] = []
    refusal = ""
    try:
        share = Share(job.state, job.link.rank)
        digests = {piece: _checks.digest_of([it]) for piece, it in Pieces(share.tensors).tensors().items()}
        keys = sorted(key for key, layout in share.layouts.items() if "mesh" in layout)
    except Refused as error:
        refusal = str(error)
    own = refusal, keys, _checks.digest_of(job.state.trained_outside_ddp()), digests
    ranks = list(map(pickle.loads, job.link.team.exchange(JobCall.SAVE, pickle.dumps(own))))
    first_holders: dict[Piece, tuple[int, int]] = {}
    for rank, (refusal, keys, unsharded, digests) in enumerate(ranks):
        if refusal:
            raise Refused(refusal)
        if odd := set(keys) ^ set(ranks[0][1]):
            raise Refused(f"only one of ranks 0 and {rank} has {min(odd)}, as the stages of a pipeline would")
        if unsharded != ranks[0][2]:
            raise Refused(f"ranks 0 and {rank} train different parameters that are not sharded")
        for piece, digest in digests.items():
            holder, first = first_holders.setdefault(piece, (rank, digest))
            if digest != first:
                raise Refused(f"ranks {holder} and {rank} have different values for one part of {piece[0]}")
    return {piece for piece, (holder, _) in first_holders.items() if holder < job.link.rank}
