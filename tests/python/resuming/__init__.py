"""Tests of hand-overs and checkpoints."""
