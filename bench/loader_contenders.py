"""Measures one loader with two workers, and prints its figures as JSON. Arguments: CONTENDER SECONDS."""

import io
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, Dataset, SequentialSampler, default_collate

import instep

BATCH, WORKERS = 32, 2
ENDLESS = 10**7


class Repeating(Dataset[Any]):
    def __init__(self, make: Callable[[Any], Any], pool: Any, length: int = ENDLESS) -> None:
        self.make, self.pool, self.kinds, self.length = make, pool, len(pool), length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.make(self.pool[index % self.kinds])


def as_it_is(sample: torch.Tensor) -> torch.Tensor:
    return sample


def as_dict(rows: torch.Tensor) -> dict[str, torch.Tensor]:
    return {key: rows[number] for number, key in enumerate("abcdefghijklmnopqrst")}


def decoded(jpeg: bytes) -> torch.Tensor:
    from PIL import Image

    return torch.from_numpy(numpy.array(Image.open(io.BytesIO(jpeg)).resize((224, 224))))


def jpegs() -> list[bytes]:
    """Smooth noise of the size of an ImageNet picture."""
    from PIL import Image

    files = [io.BytesIO() for _ in range(16)]
    for seed, file in enumerate(files):
        pixels = numpy.random.default_rng(seed).integers(0, 256, (94, 125, 3), numpy.uint8)
        Image.fromarray(pixels).resize((500, 375)).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


DATASETS: dict[str, Callable[[], Repeating]] = {
    "images": lambda: Repeating(as_it_is, torch.rand(128, 3, 224, 224)),
    "rows": lambda: Repeating(as_it_is, torch.rand(1024, 224)),
    "dicts": lambda: Repeating(as_dict, torch.rand(1024, 20, 224)),
    "jpeg": lambda: Repeating(decoded, jpegs()),
}


def stateful(dataset: Repeating) -> Iterable[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, BATCH, num_workers=WORKERS)


def whole_batches(dataset: Repeating) -> tuple[BatchSampler, Callable[[list[int]], Any]]:
    """A thread pool is quickest with one task for a batch."""
    indices = BatchSampler(SequentialSampler(dataset), BATCH, drop_last=False)
    return indices, lambda batch: default_collate([dataset[index] for index in batch])


def nodes(dataset: Repeating) -> Iterable[Any]:
    from torchdata.nodes import Loader, ParallelMapper, SamplerWrapper

    indices, load = whole_batches(dataset)
    return Loader(ParallelMapper(SamplerWrapper(indices), load, WORKERS, method="thread"))


def spdl_processes(dataset: Repeating) -> Iterable[Any]:
    from spdl.dataloader import get_pytorch_dataloader

    return get_pytorch_dataloader(
        dataset, BATCH, num_workers=WORKERS, multiprocessing_context="fork", in_order=True
    )


def spdl_threads(dataset: Repeating) -> Iterable[Any]:
    from spdl.dataloader import DataLoader

    indices, load = whole_batches(dataset)
    return DataLoader(indices, preprocessor=load, num_threads=WORKERS, output_order="input")


LOADERS: dict[str, Callable[[Repeating], Iterable[Any]]] = {
    "instep": lambda dataset: instep.DataLoader(dataset, BATCH, num_workers=WORKERS),
    "torch": lambda dataset: torch.utils.data.DataLoader(dataset, BATCH, num_workers=WORKERS),
    "torchdata, StatefulDataLoader": stateful,
    "torchdata, threads": nodes,
    "SPDL, processes": spdl_processes,
    "SPDL, threads": spdl_threads,
}


def read(batch: Any) -> None:
    """A value of each page, since mapped memory is not paid for until it is read."""
    tensor = batch["a"] if isinstance(batch, dict) else batch
    tensor.view(-1)[:: 4096 // tensor.element_size()].clone()


def seconds_a_batch(batches: Iterator[Any], dataset: Repeating, seconds: float) -> float:
    for number, batch in enumerate(itertools.islice(batches, 2)):
        expected = default_collate([dataset[number * BATCH + at] for at in range(BATCH)])
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    # Workers have got ahead during the check.
    for batch in itertools.islice(batches, 16):
        read(batch)
    began, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() - began < seconds:
        # A whole number of turns of the workers.
        for batch in itertools.islice(batches, 4):
            read(batch)
        count += 4
    return (time.perf_counter() - began) / count


def seconds_between_epochs(loader: Iterable[Any]) -> float:
    """From the last batch of one to the first of the next, where a training step takes 5 ms."""
    gaps, last = [], None
    for _ in range(12):
        for number, _ in enumerate(loader):
            if last is not None and number == 0:
                gaps.append(time.perf_counter() - last)
            time.sleep(0.005)
            last = time.perf_counter()
    return statistics.median(gaps)


def resident_bytes() -> tuple[int, int]:
    """Of this process and its children: their own memory, and the shared memory that the loader holds."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    own = sum(
        int(line.split()[1]) * 1024
        for pid in ["self", *children]
        for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        if line.startswith("RssAnon")
    )
    files = [it for it in Path("/proc/self/fd").iterdir() if "instep" in os.path.realpath(it)]
    return own, sum(file.stat().st_blocks * 512 for file in files if "memfd" in os.readlink(file))


def memory(batches: int) -> dict[str, float]:
    def after(count: int, loader: Iterator[Any]) -> tuple[int, int]:
        for batch in itertools.islice(loader, count):
            read(batch)
        return resident_bytes()

    rows = iter(LOADERS["instep"](DATASETS["rows"]()))
    warm = sum(after(batches // 20, rows))
    growth = sum(after(batches, rows)) - warm
    del rows
    images = iter(LOADERS["instep"](DATASETS["images"]()))
    for _ in range(30):
        time.sleep(0.02)  # lets the workers get as far ahead as they may
        shared = after(1, images)[1]
    return {"growth": growth / 2**20, "ring": shared / (BATCH * 3 * 224 * 224 * 4)}


def main(contender: str, seconds: float) -> None:
    torch.set_num_threads(1)
    figures = {}
    for kind, make in DATASETS.items():
        dataset = make()
        batches = iter(LOADERS[contender](dataset))
        figures[kind] = seconds_a_batch(batches, dataset, seconds * (3 if kind == "jpeg" else 1))
        del batches
    if contender in ("instep", "torch"):
        short = Repeating(as_it_is, torch.rand(1024, 224), 16 * BATCH)
        figures["epoch"] = seconds_between_epochs(LOADERS[contender](short))
    if contender == "instep":
        figures |= memory(100_000 if seconds else 1000)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
