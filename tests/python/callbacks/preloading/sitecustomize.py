"""Lets the warm parent hold both frameworks, which saves each forked rank many seconds.

It would not import them by itself, since they read RANK. Their trainers read it again.
"""

import os
import sys

if any(word.endswith("instep/warm/_entry.py") for word in sys.orig_argv):
    from instep.rank import _boot

    _boot.hook_torch()
    variables = dict(os.environ)

    import lightning  # noqa: F401
    import torchdata.stateful_dataloader  # noqa: F401
    import transformers.trainer  # noqa: F401

    # A rank whose variables are not the warm parent's starts cold.
    os.environ.clear()
    os.environ.update(variables)
