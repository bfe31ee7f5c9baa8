"""Leads a restarted script through its loops to the resume point, and notes each later one."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from instep.job import _random
from instep.job._team import tell
from instep.resuming import _checkpoint, _dealer, _entries, _loaders, _place, _resizing
from instep.resuming._deal import Deal, Loop
from instep.resuming._place import Generators, LoopStart, Place
from instep.resuming._records import Recorder

if TYPE_CHECKING:
    from instep.job._progress import Progress


class Bookmark:
    def __init__(self, job: "Progress", recorder: Recorder) -> None:
        self._job = job
        self._recorder = recorder
        self._generators = Generators()
        self._head = _random.capture(job.state.device)
        # While the script is on its way to where it stood.
        self._shared: dict[str, Any] | None = None
        self._own: dict[str, Any] = {}
        self._start: LoopStart | None = None
        self._place = Place()
        self._resizing: _resizing.Resizing | None = None
        self._doubts: _resizing.Doubts | None = None
        self._redeal: _resizing.Redeal | None = None  # in case the batches now have another size
        self._deal: Deal | None = None  # of the latest loop
        self._loader: Any = None  # an instep.DataLoader, during its loop
        self._keeper: str | None = None  # names any other loader in `state`, during its loop
        self._loaded_open: set[str] = set()  # those that were restored to a pass which a `break` had left
        self._note_start()
        recorder.at_point(self._place)

    def aim_at(self, checkpoint: _checkpoint.Checkpoint) -> None:
        job = self._job
        self._shared = shared = _entries.cloned(checkpoint["job"])
        if len(checkpoint["ranks"]) == job.link.size:
            self._own = _entries.cloned(checkpoint["ranks"][job.link.rank])
            self._redeal = _resizing.Redeal.of(checkpoint)
        else:
            self._doubts = _resizing.Doubts(job, checkpoint["ranks"])
            self._resizing = _resizing.Resizing(job, checkpoint)
            self._own = self._resizing.own
        job.step_count, job.epoch, job.stopped = shared["step"], shared["epoch"], shared["stopped"]
        self._recorder.point = shared["point"]
        self._generators.saved = dict(self._take_start().generators)
        # A rank that died before a loop began has its place in the one before.
        place = Place(*self._own["place"])
        self._place = place if place.loop == shared["loop"] else Place(shared["loop"])
        self._load()
        self._recorder.loaders_place = lambda: self._own.get("loader")
        self._loaded_open = set(self._own.get("left_open", ()))
        self._recorder.left_open = set(self._loaded_open)
        job.outer_loops = shared["outer_loops"]
        self._recorder.at_point(self._place)
        job.outer_loops = 0
        self._pass_a_point()

    def passes_over_epoch_point(self, count: int) -> bool:
        """For each of the points of `job.epochs(count)`. One before the resume point is not met again."""
        shared, job = self._shared, self._job
        self._reseed()
        if shared is not None:
            loop = shared["loop"]
            in_this_epoch = loop is not None and loop[1] == job.epoch
            if in_this_epoch or (job.epoch >= count and (loop is not None or job.epoch > count)):
                self._pass_a_point()
                return True
            self._load()
            self._shared = self._resizing = None
        self.note_head()
        self._note_start()
        return False

    def deal_of(self, loop: Loop, iterable: object, length: int) -> Deal | None:
        """For a loop that is under way or comes next, if another number of ranks began it."""
        deal = self._deal
        if self._shared is not None and self._shared["loop"] == loop:
            deal = self._deal_for(loop, iterable, length)[0]
        return deal if deal and deal.loop == loop and deal.has_moved else None

    def begin_loop(self, loop: Loop, iterable: object, length: int) -> Place | None:
        """None for a loop that ended before the resume point."""
        shared = self._shared
        self._reseed()
        self._generators.meet(iterable)
        self._recorder.refresh()
        place = Place(loop)
        if shared is not None and shared["loop"] != loop:
            outer, epoch, inner = loop
            target = shared["loop"]
            if (
                outer <= shared["outer_loops"]
                if epoch < 0
                else target and epoch == target[1] and inner < target[2]
            ):
                self._pass_a_point()
                return None
        elif shared is not None:
            # Once more, since the code that led here has run again.
            self._load()
        self._deal, warning = self._deal_for(loop, iterable, length)
        if shared is not None and shared["loop"] == loop:
            place = self._place
        if self._doubts and not (self._deal.over or place.ran_out):
            self._doubts.settle(iterable)
            self._doubts = None
        if warning:
            self._job.warn_once(warning)
        self._shared = self._resizing = None
        if not place.has_begun:
            self._recorder.loaders_place = lambda: None
        if self._start is not None and (place.has_begun or (self._deal.skip and not self._deal.earlier)):
            self._recorder.loop_start = pickle.dumps(self._start._replace(deal=self._deal))
        else:
            self._note_start(self._deal)
        return place

    def open(
        self, iterable: Iterable[Any], place: Place, needs_filler: bool
    ) -> tuple[Iterator[Any], list[Any]]:
        """The rest of the loop's batches, and the last good ones before them if they may be needed."""
        state, deal = self._job.state, self._deal
        assert deal is not None
        kept = range(*place.filler) if needs_filler else range(0)
        if not deal.earlier:
            return self._open(iterable, place, kept, state.loaders, deal)
        dealer = _dealer.dealer_in(iterable, evenly=bool(state.sharded_by))
        assert dealer is not None
        # The sampler is passed by, so its state does not show the place.
        in_state = list(filter(_loaders.is_ours, state.loaders))
        with dealer.standing_in(deal) as dealt:
            iterator, earlier = self._open(dealt, place, kept, in_state, deal._replace(skip=0))
            first = list(itertools.islice(iterator, 1))
        return itertools.chain(iter(first), iterator if first else ()), earlier

    def _open(
        self, iterable: Iterable[Any], place: Place, kept: range, in_state: list[Any], deal: Deal
    ) -> tuple[Iterator[Any], list[Any]]:
        state = self._job.state
        keeper = _place.keeper_of_place(iterable, in_state)
        knows_place = keeper is not None and (place.has_begun or not _resizing.begins_afresh(keeper))
        skip = 0 if knows_place else deal.skip
        if deal.over and not knows_place:
            return iter(()), []
        kept = range(kept.start + deal.skip, kept.stop + deal.skip)
        if (loader := _loaders.loader_in(iterable, in_state)) is not None:
            self._loader, loader._loop = loader, place.loop
            self._recorder.loaders_place = loader._state
            if place.has_begun and (saved := self._own.get("loader")):
                with _random.put_back(state.device):
                    earlier = _loaders.resume(loader, saved, kept)
                if earlier is not None:
                    return iter(() if place.ran_out else iterable), earlier
            elif self._own and keeper is not None:
                _loaders.end_loaded_pass(loader)
        elif keeper is not None:
            self._follow(keeper, place)
        if not (place.has_begun or skip) or self._start is None:
            return _place.open_at(iterable, 0, range(0))
        if knows_place:
            # A DataLoader draws a seed here, as it did when the loop began.
            with _random.put_back(state.device):
                return iter(() if place.ran_out else iterable), []
        taken = skip + place.taken
        if not _place.is_indexed(iterable) and self._job.link.rank == 0:
            tell("message", f"reading past {taken} batches again, since their iterable is not indexed")
        with _random.put_back(state.device):
            _random.restore(self._start.random, state.device)
            return _place.open_at(iterable, taken, kept)

    def _follow(self, keeper: Any, place: Place) -> None:
        self._keeper = self._job.state.named([keeper])[0][0]
        if self._keeper in self._loaded_open and not place.has_begun and isinstance(keeper, Iterable):
            # Its next iterator would go on with the old pass, so that one is left as the `break` left it.
            with _random.put_back(self._job.state.device):
                iter(keeper)
        self._loaded_open.discard(self._keeper)
        self._recorder.left_open.discard(self._keeper)

    def close(self, *, ran_out: bool) -> None:
        """However the loop has ended. The loader is let go, since its workers last as long as it does."""
        keeper, self._keeper = self._keeper, None
        if keeper is not None and not ran_out:
            self._recorder.left_open.add(keeper)
        loader, self._loader = self._loader, None
        if loader is None:
            return
        loader._loop, last = None, loader._state()
        self._recorder.loaders_place = lambda: last

    def note_head(self) -> None:
        """The program's own code runs from here to the next loop."""
        self._head = _random.capture(self._job.state.device)

    def _note_start(self, deal: Deal | None = None) -> None:
        now = _random.capture(self._job.state.device)
        self._recorder.loop_start = pickle.dumps(LoopStart(self._head, now, self._generators.states(), deal))

    def _take_start(self) -> LoopStart:
        self._start = LoopStart.from_plain(self._own["loop_start"])
        self._recorder.loop_start = pickle.dumps(self._start)
        return self._start

    def _reseed(self) -> None:
        if self._resizing is not None:
            self._resizing.reseed()
            self._take_start()

    def _deal_for(self, loop: Loop, iterable: object, length: int) -> tuple[Deal, str]:
        job = self._job
        self._notice_other_batch_size(loop, iterable)
        found = self._start.deal if self._start and self._shared is not None else None
        evenly = bool(job.state.sharded_by)
        return _dealer.deal_for(loop, iterable, length, found, ranks=job.link.size, evenly=evenly)

    def _notice_other_batch_size(self, loop: Loop, iterable: object) -> None:
        """A count of batches then says nothing. That is the usual relaunch after memory has run out."""
        start, redeal = self._start, self._redeal
        if not (self._shared and start and start.deal and start.deal.source and redeal and redeal.deal):
            return
        sizes = {start.deal.source.batch, _dealer.batch_size_of(iterable)}
        differs = start.deal.loop == redeal.deal.loop == loop and len(sizes - {0}) == 2
        if differs and _place.keeper_of_place(iterable, self._job.state.loaders) is None:
            self._start, self._place, self._redeal = start._replace(deal=redeal.deal), redeal.place, None
            self._own.pop("loader", None)

    def _load(self) -> None:
        assert self._shared is not None
        _checkpoint.load_small_state(self._job, self._recorder, self._shared, self._own)

    def _pass_a_point(self) -> None:
        if (
            self._shared is not None
            and self._start is not None
            and self._shared["loop"]
            and not self._job.stopped
        ):
            self._head = self._start.head
            _random.restore(self._head, self._job.state.device)
