"""One suite of collective tests for every transport and number of ranks.

`cases/` holds the tests, which run inside the ranks. `test_collectives.py` starts the ranks once
for all cases and reports each case as a test of its own.
"""
