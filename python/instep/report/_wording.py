"""Numbers as people read them."""


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def losses(skips: int, restarts: int | None, seconds: float) -> str:
    """`restarts` is None where there can be none."""
    parts = [counted(skips, "skip"), *([] if restarts is None else [counted(restarts, "restart")])]
    return ", ".join([*parts, f"{duration(seconds)} lost" if seconds else "no time lost"])


def unseen_waits(*, several_hosts: bool) -> str:
    missed = "second" if several_hosts else "50 ms"
    return f"On NCCL, the first {missed} of each wait for peers counts as computing."


def name_ranks(ranks: list[int], most: int = 6) -> str:
    """Such as "rank 1" or "ranks 0-3, 7". `ranks` is sorted."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:most]]
    more = f" and {sum(map(len, runs[most:]))} more" if runs[most:] else ""
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(names)}{more}"
