"""The lines of a program that is itself installed, and whose ranks run only a framework's code."""

import sys

from verdicts import check_verdict


def test_entry_point_that_spawns_a_frameworks_ranks_is_shown_where_it_does(instep, script, tmp_path):
    script(
        f"""
        import torch.distributed as dist, torch.multiprocessing as mp

        def fit():
            mp.spawn(_train, nprocs=2)

        def _train(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
            assert rank == 0
            dist.barrier()
        """,
        "site-packages/lightning/__init__.py",
    )
    application = script(
        """
        import lightning

        def main():
            lightning.fit()  # rank 0 waits here  # rank 1 raises here
        """,
        "site-packages/tuner/cli.py",
    )
    script(
        f"""
        #!{sys.executable}
        import sys
        from tuner.cli import main
        if __name__ == "__main__":
            sys.exit(main())
        """,
        "bin/tune",
    )
    result = instep(
        "watch", sys.executable, "bin/tune", env={"PYTHONPATH": tmp_path / "site-packages"}, timeout=200
    )
    check_verdict(result, application, "exception", [1])
