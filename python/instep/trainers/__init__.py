"""A Job's hand-overs and checkpoints for a loop that a framework runs."""
