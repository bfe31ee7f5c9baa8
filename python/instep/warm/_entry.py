"""The warm parent's script. Its arguments are the record's path, and the modules to leave out."""

if __name__ == "__main__":
    import gc
    import sys

    del sys.path[: not sys.flags.safe_path]

    from instep.rank._link import without_launcher
    from instep.warm._parent import serve

    # Only a forked rank gets past this.
    run_rank = serve(sys.argv[1], sys.argv[2].split())
    try:
        run_rank()
    except BaseException as error:
        error.__traceback__ = without_launcher(error.__traceback__)
        raise
    finally:
        gc.unfreeze()  # or extensions would report as leaks what the shutdown could not collect
