"""Internal to instep: nothing in this package is public."""
