"""A Job's whole state as one value. A donor's copy and a file on disk both hold this."""

import dataclasses
import os
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from instep.job import _random
from instep.job._copies import put_back
from instep.job._state import State
from instep.rank import _boot
from instep.resuming import _entries, _placement, _plain, _resizing
from instep.resuming._likeness import alike
from instep.resuming._place import LoopStart
from instep.resuming._records import Recorder

if TYPE_CHECKING:
    from instep.job._progress import Progress

FORMAT = 1
SHARDED_FORMAT = 2  # the same, with the tensors of sharded entries in a folder beside it
# Either of them, in a loop that another number of ranks began. An earlier instep would misread its places.
RESIZED_FORMAT = 3

_GENERATIONS_A_LAUNCH = 100_000

Checkpoint = dict[str, Any]


def is_of_this_launch(checkpoint: Checkpoint) -> bool:
    """Across hosts. Such a state goes before any that a late host brings from another launch."""
    return bool(checkpoint["job"].get("launch", ("",))[0] == os.environ.get(_boot.LAUNCH_VARIABLE))


@dataclasses.dataclass
class Identity:
    id: str
    name: str
    config: dict[Any, Any] | None
    first_random: str  # a digest of all ranks' torch generators when the Job was made
    first_of_rank_0: str  # the same of one, for any number of ranks
    generation: int = 0  # rises with each resumption
    launch: tuple[str, int] = ("", 0)  # across hosts: which it is, and its generation of ranks

    def count_generation(self, resumed: Checkpoint | None = None, highest_seen: int = -1) -> None:
        """Across hosts it must also pass those of states that nobody has seen, such as a cut-off host's."""
        facts: dict[str, Any] = resumed["job"] if resumed else {"generation": -1}
        number = int(os.environ.get(_boot.GENERATION_VARIABLE, 0))
        last, (its_launch, its_number) = max(facts["generation"], highest_seen), facts.get("launch", ("", 0))
        self.launch = os.environ.get(_boot.LAUNCH_VARIABLE, ""), number
        if its_launch == self.launch[0]:
            self.generation = last + max(number - its_number, 1)
        else:
            self.generation = (last // _GENERATIONS_A_LAUNCH + 1) * _GENERATIONS_A_LAUNCH + number

    def go_on_from(self, checkpoint: Checkpoint, ranks: int) -> bool:
        """Returns whether this launch made the Job in another random state than the first."""
        facts, own = checkpoint["job"], (self.first_random, self.first_of_rank_0)
        self.id = facts["id"]
        if len(checkpoint["ranks"]) == ranks:
            self.first_random = facts["first_random"]
        self.first_of_rank_0 = facts.get("first_of_rank_0", self.first_of_rank_0)
        return own != (self.first_random, self.first_of_rank_0)


def assemble(
    job: "Progress",
    recorder: Recorder,
    identity: Identity,
    *,
    finished: bool = False,
    asked_for: bool = False,
    given: dict[str, Any] | None = None,
) -> Checkpoint | None:
    """It refers to the program's tensors. One that is `asked_for` shows small state as it is now.

    What is `given` stands for those entries.
    """
    reading = recorder.read_all()
    if reading is None:
        return None
    first = reading.ranks[0]
    given = given or {}
    at_point = given if asked_for else reading.small | first["dicts"] | first["loaders"] | given
    state = {
        name: at_point[name] if name in at_point else _entries.saved_form(job.state, entry)
        for name, entry in job.state.entries.items()
    }
    for name, buffers in () if asked_for else first["buffers"].items():
        state[name] |= {key: buffer for key, buffer in buffers.items() if key in state[name]}
    epoch, outer_loops, loop, stopped, cut_short = reading.position
    position = {
        "epoch": epoch,
        "outer_loops": outer_loops,
        "loop": loop,
        "stopped": stopped,
        "cut_short": cut_short,
    }
    small = {
        "small": {name: saved for name, saved in reading.small.items() if name not in given},
        "settings": reading.settings,
        "forward_sync": reading.forward_sync,
    }
    facts = dataclasses.asdict(identity) | {
        "point": reading.point,
        "step": job.step_count,
        "finished": finished,
        "loose": [it.detach() for it in job.state.loose_parameters],
    }
    deals = (LoopStart.deal_in(it["loop_start"]) for it in reading.ranks)
    version = RESIZED_FORMAT if any(it and it.loop == loop and it.has_moved for it in deals) else FORMAT
    found: Checkpoint = {
        "format": version,
        "state": state,
        "job": facts | position | small,
        "ranks": reading.ranks,
    }
    if job.state.device.type != "cpu":
        found["job"]["on_device"] = _places_on_device(job.state, found, given)
    return found


def _places_on_device(state: State, checkpoint: Checkpoint, given: Collection[str]) -> list[str]:
    """Modules and optimizers put their own tensors in place themselves."""
    facts, first, large = checkpoint["job"], checkpoint["ranks"][0], {}
    for name in state.entries.keys() - {*facts["small"], *first["dicts"], *first["loaders"]}:
        entry, saved = state.entries[name], checkpoint["state"][name]
        if isinstance(entry, torch.optim.Optimizer):
            saved = {key: it for key, it in saved.items() if key != "state"}
        elif name in given:
            saved = _entries.saved_form(state, entry)
        if isinstance(entry, torch.nn.Module):
            saved = {key: it for key, it in saved.items() if key.endswith("_extra_state")}
        large[name] = saved
    small = {kind: facts[kind] for kind in ("small", "settings")}
    own = [{kind: it[kind] for kind in ("dicts", "loaders")} for it in checkpoint["ranks"]]
    return sorted(_placement.places_on_device({"state": large, "job": small, "ranks": own}))


def require_plain_entry(state: State, name: str, saved: Any) -> None:
    """A learning rate that NumPy has computed does as well when it comes back as a Python number."""
    _plain.require_plain(saved, f"state[{name!r}]", numpy_scalars=name not in dict(state.named(state.dicts)))


def make_loadable(state: State, checkpoint: Checkpoint, *, or_refuse: bool) -> Checkpoint:
    for entries in (checkpoint["state"], *(own["dicts"] for own in checkpoint["ranks"])) if or_refuse else ():
        for name, saved in entries.items():
            require_plain_entry(state, name, saved)
    return {key: _plain.made_plain(value, key) for key, value in checkpoint.items()}


def misfits(job: "Progress", config: dict[Any, Any] | None, checkpoint: Checkpoint) -> Iterator[str]:
    yield from _resizing.misfits(job, checkpoint)
    if ("shards" in checkpoint) != bool(job.state.sharded_by):
        yield "its state is " + ("not sharded, and this Job's is" if job.state.sharded_by else "sharded")
    own, theirs = config or {}, checkpoint["job"]["config"] or {}
    for key in dict.fromkeys([*own, *theirs]):
        if key not in own or key not in theirs or not alike(own[key], theirs[key]):
            shown = [repr(it[key]) if key in it else "not set" for it in (own, theirs)]
            yield f"config[{key!r}] is {shown[0]}, but {shown[1]} there"
    yield from _entries.misfits(job.state, checkpoint["state"])
    loose = job.state.loose_parameters
    here, there = ([list(it.shape) for it in its] for its in (loose, checkpoint["job"].get("loose", loose)))
    if here != there:
        yield f"the trained parameters that no module in state holds have shapes {here}, but {there} there"


def load_large_state(job: "Progress", checkpoint: Checkpoint, without: Collection[str] = ()) -> None:
    elsewhere = {
        *without,
        *checkpoint["job"]["small"],
        *checkpoint["ranks"][0]["dicts"],
        *checkpoint["ranks"][0]["loaders"],
    }
    for name, entry in job.state.entries.items():
        if name not in elsewhere:
            _entries.load(job.state, entry, checkpoint["state"][name])
    for parameter, saved in zip(job.state.loose_parameters, checkpoint["job"].get("loose", ()), strict=False):
        put_back(parameter, saved)


def load_small_state(
    job: "Progress", recorder: Recorder, shared: dict[str, Any], own: dict[str, Any]
) -> None:
    """With what is the rank's own. It can be done again."""
    state = job.state
    for name, saved in (shared["small"] | own["dicts"] | own["loaders"]).items():
        _entries.load(state, state.entries[name], saved)
    for name, settings in shared["settings"].items():
        _entries.load_settings(state.entries[name], settings)
    for ddp, flag in zip(state.ddps, shared["forward_sync"], strict=False):
        ddp.require_forward_param_sync = flag
    recorder.note_load()
    recorder.buffers.load(own["buffers"])
    job.metrics.totals = dict(own["metrics"])
    job.wants_to_stop = own["stops"]
    _random.restore(_random.from_plain(own["random"]), state.device)
