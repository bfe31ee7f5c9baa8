"""`instep.Job`: the part of a step that must touch Python and torch. The protocol is in C++."""
