"""Every form of every operation: how a trial calls it, and what must come out."""

import torch
import torch.distributed as dist

from .trial import Trial


def _join(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(torch.atleast_1d(parts))


def _joined_shape(trial: Trial, shape) -> tuple[int, ...]:
    rows, *rest = shape or (1,)
    return (rows * trial.size, *rest)


def _coalesced_shapes(trial: Trial) -> list[tuple[int, ...]]:
    return [trial.shape, (3,), trial.uneven_shape()]


def _coalesce(function, pairs, group, async_op, **options):
    with dist._coalescing_manager(group, async_ops=async_op) as manager:
        for output, tensor in pairs:
            function(output, tensor, group=group, **options)
    return manager.works[0] if async_op else None


def all_reduce(trial: Trial):
    tensor = trial.in_place(trial.numbers(trial.rank))
    trial.call_reduction(dist.all_reduce, tensor)
    trial.expect_reduced(tensor)


def all_reduce_coalesced(trial: Trial):
    shapes = _coalesced_shapes(trial)
    tensors = [trial.in_place(trial.numbers(trial.rank, part, shape)) for part, shape in enumerate(shapes)]
    trial.call_reduction(dist.all_reduce_coalesced, tensors)
    for part, tensor in enumerate(tensors):
        trial.expect_reduced(tensor, part)


def reduce(trial: Trial):
    tensor = trial.in_place(trial.numbers(trial.rank))
    trial.call_reduction(dist.reduce, tensor, group_dst=trial.root)
    if trial.rank == trial.root:
        trial.expect_reduced(tensor)


def _reduce_scatter_list(trial: Trial, shapes):
    inputs = [trial.input(trial.numbers(trial.rank, peer, shapes[peer])) for peer in trial.ranks]
    output = trial.output(shapes[trial.rank])
    trial.call_reduction(dist.reduce_scatter, output, inputs)
    trial.expect_reduced(output, trial.rank)


def reduce_scatter_list(trial: Trial):
    _reduce_scatter_list(trial, [trial.shape] * trial.size)


def reduce_scatter_uneven(trial: Trial):
    _reduce_scatter_list(trial, [trial.uneven_shape(peer) for peer in trial.ranks])


def _reduce_scatter_pair(trial: Trial, shape, first_part=0):
    parts = [trial.numbers(trial.rank, first_part + peer, shape) for peer in trial.ranks]
    return trial.output(shape or (1,)), trial.input(_join(parts))


def reduce_scatter_flat(trial: Trial):
    output, tensor = _reduce_scatter_pair(trial, trial.shape)
    trial.call_reduction(dist.reduce_scatter_tensor, output, tensor)
    trial.expect_reduced(output, trial.rank)


def reduce_scatter_coalesced(trial: Trial):
    shapes = _coalesced_shapes(trial)
    pairs = [_reduce_scatter_pair(trial, shape, index * trial.size) for index, shape in enumerate(shapes)]
    trial.call_reduction(_coalesce, dist.reduce_scatter_tensor, pairs)
    for index, (output, _) in enumerate(pairs):
        trial.expect_reduced(output, index * trial.size + trial.rank)


def broadcast(trial: Trial):
    tensor = trial.in_place(trial.bits(trial.rank))
    trial.call(dist.broadcast, tensor, group_src=trial.root)
    trial.expect(tensor, trial.bits(trial.root))


def _all_gather_list(trial: Trial, shapes):
    outputs = [trial.output(shape) for shape in shapes]
    trial.call(dist.all_gather, outputs, trial.input(trial.bits(trial.rank, 0, shapes[trial.rank])))
    for peer in trial.ranks:
        trial.expect(outputs[peer], trial.bits(peer, 0, shapes[peer]))


def all_gather_list(trial: Trial):
    _all_gather_list(trial, [trial.shape] * trial.size)


def all_gather_uneven(trial: Trial):
    _all_gather_list(trial, [trial.uneven_shape(peer) for peer in trial.ranks])


def all_gather_list_coalesced(trial: Trial):
    shapes = _coalesced_shapes(trial)
    inputs = [trial.input(trial.bits(trial.rank, part, shape)) for part, shape in enumerate(shapes)]
    outputs = [[trial.output(shape) for shape in shapes] for _ in trial.ranks]
    trial.call(dist.all_gather_coalesced, outputs, inputs)
    for peer in trial.ranks:
        for part, shape in enumerate(shapes):
            trial.expect(outputs[peer][part], trial.bits(peer, part, shape))


def all_gather_flat(trial: Trial):
    output = trial.output(_joined_shape(trial, trial.shape))
    trial.call(dist.all_gather_into_tensor, output, trial.input(trial.bits(trial.rank)))
    trial.expect(output, _join([trial.bits(peer) for peer in trial.ranks]))


def all_gather_flat_coalesced(trial: Trial):
    shapes = _coalesced_shapes(trial)
    inputs = [trial.input(trial.bits(trial.rank, part, shape)) for part, shape in enumerate(shapes)]
    outputs = [trial.output(_joined_shape(trial, shape)) for shape in shapes]
    trial.call(_coalesce, dist.all_gather_into_tensor, list(zip(outputs, inputs, strict=True)))
    for part, shape in enumerate(shapes):
        trial.expect(outputs[part], _join([trial.bits(peer, part, shape) for peer in trial.ranks]))


def gather(trial: Trial):
    outputs = [trial.output() for _ in trial.ranks] if trial.rank == trial.root else []
    trial.call(dist.gather, trial.input(trial.bits(trial.rank)), outputs, group_dst=trial.root)
    for peer, output in enumerate(outputs):
        trial.expect(output, trial.bits(peer))


def gather_flat(trial: Trial):
    output = trial.output(_joined_shape(trial, trial.shape)) if trial.rank == trial.root else None
    trial.call(dist.gather_into_tensor, trial.input(trial.bits(trial.rank)), output, group_dst=trial.root)
    if output is not None:
        trial.expect(output, _join([trial.bits(peer) for peer in trial.ranks]))


def scatter(trial: Trial):
    inputs = [trial.input(trial.bits(trial.root, peer)) for peer in trial.ranks if trial.rank == trial.root]
    output = trial.output()
    trial.call(dist.scatter, output, inputs, group_src=trial.root)
    trial.expect(output, trial.bits(trial.root, trial.rank))


def _exchanged(trial: Trial, shape_of):
    """What this rank sends to each rank, and what it must get from each."""
    sent = [trial.bits(trial.rank, peer, shape_of(trial.rank, peer)) for peer in trial.ranks]
    received = [trial.bits(peer, trial.rank, shape_of(peer, trial.rank)) for peer in trial.ranks]
    return sent, received


def _all_to_all_list(trial: Trial, sent, received):
    outputs = [trial.output(values.shape) for values in received]
    trial.call(dist.all_to_all, outputs, [trial.input(values) for values in sent])
    for output, values in zip(outputs, received, strict=True):
        trial.expect(output, values)


def all_to_all_list(trial: Trial):
    _all_to_all_list(trial, *_exchanged(trial, lambda source, target: trial.shape))


def all_to_all_list_uneven(trial: Trial):
    _all_to_all_list(trial, *_exchanged(trial, trial.uneven_shape))


def _all_to_all_single(trial: Trial, sent, received, *splits):
    expected = _join(received)
    output = trial.output(expected.shape)
    trial.call(dist.all_to_all_single, output, trial.input(_join(sent)), *splits)
    trial.expect(output, expected)


def all_to_all_single(trial: Trial):
    _all_to_all_single(trial, *_exchanged(trial, lambda source, target: trial.shape))


def all_to_all_single_uneven(trial: Trial):
    sent, received = _exchanged(trial, trial.uneven_shape)
    _all_to_all_single(trial, sent, received, list(map(len, received)), list(map(len, sent)))


def send_around_a_ring(trial: Trial):
    source, target = (trial.rank - 1) % trial.size, (trial.rank + 1) % trial.size
    output = trial.output()
    sending = dist.isend(trial.input(trial.bits(trial.rank)), group=trial.group, group_dst=target)
    dist.recv(output, group=trial.group, group_src=source)
    sending.wait()
    trial.expect(output, trial.bits(source))


REDUCTIONS = [
    all_reduce,
    all_reduce_coalesced,
    reduce,
    reduce_scatter_list,
    reduce_scatter_uneven,
    reduce_scatter_flat,
    reduce_scatter_coalesced,
]
MOVES = [
    broadcast,
    all_gather_list,
    all_gather_uneven,
    all_gather_list_coalesced,
    all_gather_flat,
    all_gather_flat_coalesced,
    gather,
    *([gather_flat] if hasattr(dist, "gather_into_tensor") else []),
    scatter,
    all_to_all_list,
    all_to_all_list_uneven,
    all_to_all_single,
    all_to_all_single_uneven,
]
COLLECTIVES = REDUCTIONS + MOVES
