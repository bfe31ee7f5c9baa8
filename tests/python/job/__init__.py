"""Tests of `instep.Job`. Their ranks are forked from one import of torch, under `instep watch`."""
