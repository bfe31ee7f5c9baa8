"""`instep.DataLoader`: what must touch Python and torch. The ring and the schedule are in C++."""
