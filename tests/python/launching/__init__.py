"""Tests of how jobs start, start again and end."""
