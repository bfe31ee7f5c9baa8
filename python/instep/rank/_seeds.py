"""Seeds the global generators, which would otherwise be alike in forked ranks and new after a restart."""

from instep.rank._imports import after_import


def plant(seed: int) -> None:
    # All three are Mersenne Twisters, which one seed would give related streams.
    after_import("random", lambda random: random.seed(seed))
    after_import("numpy.random", lambda random: random.seed([1, *divmod(seed, 2**32)]))
    after_import("torch", lambda torch: torch.manual_seed(seed))
