"""Fuzzes the readers of a checkpoint's file and of its shards' index. It takes libFuzzer's flags.

    python tests/fuzz/manifest.py -max_total_time=10

An input's first byte says what the rest is. Checksums are made to fit, so that it gets past them. The readers
may call it damaged or refuse it; any other exception is a finding.
"""

import contextlib
import functools
import inspect
import io
import os
import resource
import shutil
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import torch

from instep._core import Refused
from instep.resuming import _deal, _folder, _manifest
from instep.resuming._place import LoopStart, Place
from instep.resuming.sharded import _dcp
from instep.resuming.sharded._folder import ShardedFolder, shards_of

STORED = Path(__file__).parent.parent / "python/resuming"
NAME = _folder.file_for(3)
ODD_VALUES = [None, -1, 2**70, 0.5, "", "../x", b"", [], [None], (), (1, 2), {}, {0: 0}, torch.ones(2)]


class Target:
    def __init__(self, root):
        self.folder = root / "job"
        self.path = self.folder / NAME
        shutil.unpack_archive(STORED / "format-2.tar.xz", self.folder, filter="data")
        self.files = [(STORED / "format-1.pt").read_bytes(), self.path.read_bytes()]
        self.checkpoints = [torch.load(io.BytesIO(it), weights_only=True) for it in self.files]
        self.index = (shards_of(self.path, self.checkpoints[1]) / ".metadata").read_bytes()
        self.shards = Path(shutil.copytree(shards_of(self.path, self.checkpoints[1]), root / "shards"))
        self.checkpoints.append(resized(self.checkpoints[0]))
        self.kinds = [
            self.whole_file,
            functools.partial(self.pickle_in, self.files[0]),
            functools.partial(self.pickle_in, self.files[1]),
            self.shards_index,
            *(functools.partial(self.edits_to, it) for it in self.checkpoints),
        ]

    def seeds(self):
        pickles = [members_of(it)[0][1] for it in self.files]
        rests = [self.files[0], *pickles, self.index, *[b""] * len(self.checkpoints)]
        return [bytes([kind]) + rest for kind, rest in enumerate(rests)]

    def run(self, data):
        """Returns whether it was accepted."""
        try:
            return bool(data) and self.kinds[data[0] % len(self.kinds)](data[1:])
        except Refused:
            return False

    def whole_file(self, data):
        self.path.unlink()
        self.path.write_bytes(data)
        with contextlib.redirect_stderr(io.StringIO()):
            path, checkpoint = ShardedFolder(self.folder, 3).newest(None)
        _folder.digest_of(path)
        for own in checkpoint["ranks"]:
            Place(*own["place"])
            LoopStart.deal_in(own["loop_start"])
        if "shards" in checkpoint:
            shards = shards_of(path, checkpoint)
            assert all(
                (shards / it).resolve().parent.parent == self.folder for it in checkpoint["shards"]["files"]
            )
        return True

    def pickle_in(self, original, data):
        (name, _), *others = members_of(original)
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for member in ((name, data), *others):
                archive.writestr(*member)
        return self.whole_file(file.getvalue())

    def edits_to(self, checkpoint, data):
        """Each five bytes choose a part of it, and what takes its place."""
        for start in range(0, min(len(data) - 4, 20), 5):
            ways = list(ways_into(checkpoint))
            way = ways[int.from_bytes(data[start : start + 4]) % len(ways)]
            checkpoint = edited(checkpoint, way, data[start + 4] % (len(ODD_VALUES) + 2))
        torch.save(checkpoint, file := io.BytesIO())
        return self.whole_file(file.getvalue())

    def shards_index(self, data):
        (self.shards / ".metadata").write_bytes(data)
        _dcp.load(
            self.shards, {"model.0.weight": torch.empty(7, 4), "optimizer.state.0.step": torch.empty(())}
        )
        return True


def resized(checkpoint):
    loop, source = checkpoint["job"]["loop"], _deal.Source(9, None, (20, True, 0), 0, 2, 3)
    deal = _deal.Deal(loop, source, (_deal.Round(2, 3, 1, {1: 2}, {0: [0]}),), 1)
    (own,) = checkpoint["ranks"]
    return checkpoint | {
        "format": 3,
        "ranks": [own | {"loop_start": own["loop_start"] | {"deal": deal.as_plain()}}],
    }


@functools.cache
def members_of(file):
    """The pickle is first."""
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return [(name, archive.read(name)) for name in archive.namelist()]


def ways_into(value):
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value[:5])
        if isinstance(value, list | tuple)
        else ()
    )
    for key, item in items:
        yield (key,)
        yield from ((key, *way) for way in ways_into(item))


def edited(value, way, choice):
    copy, key = dict(value) if isinstance(value, dict) else list(value), way[0]
    if way[1:]:
        copy[key] = edited(value[key], way[1:], choice)
    elif choice < len(ODD_VALUES):
        copy[key] = ODD_VALUES[choice]
    elif choice == len(ODD_VALUES) and isinstance(copy, dict):
        copy[f"../{key}"] = copy[key]
    else:
        del copy[key]
    return type(value)(copy)


def instrument(*modules):
    """atheris's import hook passes an editable install by."""
    for module in modules:
        own = [it for it in vars(module).values() if getattr(it, "__module__", None) == module.__name__]
        own += [it for kind in own if inspect.isclass(kind) for it in vars(kind).values()]
        for function in filter(inspect.isfunction, own):
            atheris.instrument_func(function)


def main():
    warnings.simplefilter("ignore")
    # A pickle can ask for any amount of memory. It must then get an error, and not the machine's.
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    # libFuzzer ends its process with no clean-up, so that is a child.
    with tempfile.TemporaryDirectory() as root:
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        target, corpus = Target(Path(root).resolve()), Path(root, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(target.seeds()):
            assert target.run(seed), f"seed {number} is not accepted"
            (corpus / str(number)).write_bytes(seed)
        readers = ShardedFolder, torch.serialization._weights_only_unpickler
        instrument(_folder, _manifest, _dcp, *map(inspect.getmodule, readers))
        replays = any(not it.startswith("-") for it in sys.argv[1:])
        atheris.Setup([*sys.argv, *([] if replays else [str(corpus)])], target.run)
        atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main())
