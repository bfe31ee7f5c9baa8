"""Which parameters are frozen and which modules are in training mode. No checkpoint has that."""

from instep.job._state import State

Changes = dict[str, dict[int, bool]]


class Modes:
    """Only what has changed in training counts, so a later launch may set its model up differently."""

    def __init__(self, state: State) -> None:
        self._holders = {"requires_grad": state.parameters, "training": state.submodules}
        self._first = {flag: [getattr(it, flag) for it in its] for flag, its in self._holders.items()}

    def changes(self) -> Changes:
        return {
            flag: {
                index: not first
                for index, (holder, first) in enumerate(zip(holders, self._first[flag], strict=True))
                if getattr(holder, flag) != first
            }
            for flag, holders in self._holders.items()
        }

    def apply(self, changes: Changes) -> None:
        """The others are set too, since the hooks that ran again may have changed them."""
        for flag, values in changes.items():
            for index, holder in enumerate(self._holders[flag]):
                setattr(holder, flag, values.get(index, self._first[flag][index]))
