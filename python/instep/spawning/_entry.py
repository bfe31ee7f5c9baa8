"""The script of the host of `instep.spawn` and, with the caller's address as its argument, of a rank."""

if __name__ == "__main__":
    import sys

    del sys.path[: not sys.flags.safe_path]

    if len(sys.argv) > 1:
        from instep.spawning._rank import run_rank

        run_rank(sys.argv[1])
    else:
        from instep.spawning._host import run_host

        sys.exit(run_host())
