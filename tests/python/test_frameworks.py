"""`instep watch` with unedited programs for Lightning and Accelerate, which `make test-slow` installs."""

import sys

import pytest

from verdicts import check_verdict, free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(360)]

# A healthy run also shows that the ranks were guarded, and that their replicas agree.
CHECK = """
        import os, torch, torch.distributed as dist
        FAULTY = os.environ["FAULTY"] == "True"
        def check(model):
            assert "instep-group" in open("/proc/self/maps").read()
            dist.all_gather_object(weights := [None, None], model.weight.tolist())
            assert weights[0] == weights[1]
            print("replicas agree", flush=True)
        def loader():
            return torch.utils.data.DataLoader(torch.arange(64.0).reshape(16, 4) / 64, batch_size=2)
"""
LIGHTNING = f"""{CHECK}
        import lightning, sys
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)
            def training_step(self, batch):
                loss = self.layer(batch).square().mean()
                if not FAULTY or self.global_rank == 0:
                    self.log("loss", loss, sync_dist=True)  # rank 0 waits here
                return loss
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
            def on_train_end(self):
                check(self.layer)
        if __name__ == "__main__":
            options = dict(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=2, logger=False)
            lightning.Trainer(**options).fit(Model(), loader())
"""
ACCELERATE = f"""{CHECK}
        import accelerate
        accelerator, layer = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        model, optimizer, batches = accelerator.prepare(layer, optimizer, loader())
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(loss := model(batch).square().mean())  # rank 1 waits here
            optimizer.step()
            if not FAULTY or accelerator.is_main_process:
                accelerator.gather(loss)  # rank 0 waits here
        check(layer)
        accelerator.end_training()
"""


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "accelerate launch"])
def test_ranks_are_guarded_and_a_metric_reduced_on_one_rank_is_named(
    instep, script, tmp_path, launcher, faulty
):
    if launcher == "accelerate launch":
        path = script(ACCELERATE)
        # Without this flag it leaves the start of several CPU ranks to MPI.
        flags = ("--multi_gpu", "--num_processes", 2, "--main_process_port", free_port())
        command = (sys.executable, "-m", "accelerate.commands.launch", *flags, path)
    else:
        path = script(LIGHTNING)
        command = (sys.executable, path, launcher)
    variables = {
        "FAULTY": str(faulty),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HOME": tmp_path,
        "HF_HUB_OFFLINE": "1",
    }
    result = instep("watch", *command, env=variables, timeout=300)
    if faulty:
        # Under "ddp" the command is itself rank 0, which instep or Lightning may stop before it has exited.
        check_verdict(result, path, "mismatch", [], (1, 137, 143) if launcher == "ddp" else (1,))
    else:
        assert (result.status, result.verdict) == (0, None), result.stderr
        assert result.stdout.count("replicas agree") == 2
