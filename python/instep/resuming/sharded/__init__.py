"""Checkpoints of sharded state, to which every rank adds its part. Only a Job with such state imports it."""
