"""Carries a Job's state past the end of its processes: by hand-overs, and by checkpoints on disk."""
