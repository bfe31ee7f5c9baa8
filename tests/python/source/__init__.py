"""Tests of the frozen source."""
