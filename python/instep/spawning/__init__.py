"""`instep.spawn`. Nothing else in this package is public."""
