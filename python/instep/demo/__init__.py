"""`instep demo` and the scripts that it runs."""
