"""A batch lies in the ring, stays valid for as long as anybody has it, and is then used again."""

import ctypes
import itertools
import os
from pathlib import Path

import numpy
import torch

import harness
import instep

MEBIBYTE = 2**20


class Filled(torch.utils.data.Dataset):
    def __init__(self, size=lambda _: MEBIBYTE):
        self.size = size

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return torch.full((self.size(index),), index % 251, dtype=torch.uint8), index


def ring_bytes():
    files = [it for it in Path("/proc/self/fd").iterdir() if "instep-batches" in os.path.realpath(it)]
    return sum(file.stat().st_blocks * 512 for file in files)


def mapping_of(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= address < end:
            return line
    return ""


def holds(tensor, index):
    return bool(numpy.all(tensor.numpy() == index % 251))


def test_collation_writes_where_the_rank_reads():
    def collate(batch):
        values, _ = torch.utils.data.default_collate(batch)
        return values, mapping_of(values.data_ptr()).split(), values.data_ptr()

    def place(mapping, address):
        return mapping[4], int(mapping[2], 16) + address - int(mapping[0].split("-")[0], 16)

    values, *written = next(iter(instep.DataLoader(Filled(), 2, num_workers=1, collate_fn=collate)))
    assert place(mapping_of(values.data_ptr()).split(), values.data_ptr()) == place(*written)
    assert "instep-batches" in mapping_of(values.data_ptr()) and values.data_ptr() % 64 == 0


def test_kept_batches_outlive_their_loader_and_then_leave_nothing():
    kept = [
        batch for batch in itertools.islice(instep.DataLoader(Filled(), num_workers=2), 30) if batch[1] % 3
    ]
    assert all(holds(values, int(index)) for values, index in kept) and ring_bytes() == 0
    address = kept[0][0].add_(1).data_ptr()
    del kept
    assert "instep-batches" not in mapping_of(address)


def test_keeping_the_labels_keeps_no_more_than_them():
    batches = iter(instep.DataLoader(Filled(lambda index: index * 7919 % MEBIBYTE), num_workers=1))
    labels = [next(batches)[1] for _ in range(500)]
    assert torch.cat(labels).tolist() == list(range(500)) and ring_bytes() < 16 * MEBIBYTE


def test_memory_of_many_dropped_batches_is_given_back():
    batches = iter(instep.DataLoader(Filled(), num_workers=1))
    kept = list(itertools.islice(batches, 60))
    assert ring_bytes() > 60 * MEBIBYTE
    del kept
    assert all(holds(values, int(index)) for values, index in itertools.islice(batches, 10))
    assert ring_bytes() < 8 * MEBIBYTE


def test_forked_child_keeps_a_batch_that_its_parent_has_dropped():
    batches = iter(instep.DataLoader(Filled(), num_workers=1))
    values, _ = next(batches)
    wait, go = os.pipe()
    if (child := os.fork()) == 0:
        os.close(go)
        os.read(wait, 1)
        os._exit(not holds(values, 0))
    address = values.data_ptr()
    del values
    try:
        meanwhile = {next(batches)[0].data_ptr() for _ in range(20)}
    finally:
        os.close(go)
        os.close(wait)
        status = os.waitpid(child, 0)[1]
    assert status == 0 and address not in meanwhile
    # Its memory may be joined with a neighbour's or cut up, so no later batch need begin where it did.
    later = list(itertools.islice(batches, 20))
    assert all(holds(values, index.item()) for values, index in later)
    assert any(ctypes.string_at(address, 4096))


def test_worker_that_finishes_its_sample_after_a_break_keeps_its_memory(tmp_path):
    class Caching(Filled):
        def __getitem__(self, index):
            clip = torch.utils.data.default_collate([torch.ones(MEBIBYTE)])
            if index == 1:
                (tmp_path / "busy").touch()
                harness.eventually((tmp_path / "left").exists, 10)
                (tmp_path / f"mean {clip.mean().item()}").touch()
            return clip

    for _ in instep.DataLoader(Caching(), num_workers=1):
        harness.eventually((tmp_path / "busy").exists, 10)
        break
    del _
    (tmp_path / "left").touch()
    harness.eventually(lambda: list(tmp_path.glob("mean*")), 10)
    assert (tmp_path / "mean 1.0").exists()


def test_index_that_is_an_element_of_a_tensor_travels_alone():
    class Sizes(Filled):
        def __getitem__(self, index):
            return index, index.untyped_storage().nbytes()

    sampler = torch.arange(1000, dtype=torch.int32)[5:7]
    indices, sizes = next(iter(instep.DataLoader(Sizes(), 2, sampler=sampler, num_workers=1)))
    assert (indices.tolist(), indices.dtype, sizes.tolist()) == ([5, 6], torch.int32, [4, 4])
