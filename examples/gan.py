"""A GAN with an EMA copy of its generator. If the generator's half of a step fails, the critic's is undone.

Run it with: instep run --nproc-per-node 2 examples/gan.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import instep

CENTRE = torch.tensor([2.0, -1.0])  # of the cloud of points that the generator learns


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


def train(steps: int = 300) -> nn.Module:
    torch.manual_seed(dist.get_rank())
    generator, critic = DDP(network(2)), DDP(network(1))
    average = AveragedModel(generator.module, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=0.002, betas=(0.5, 0.99))
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.008, betas=(0.5, 0.99))

    job = instep.Job(
        {
            "generator": generator,
            "critic": critic,
            "average": average,
            "generator_optimizer": generator_optimizer,
            "critic_optimizer": critic_optimizer,
        }
    )
    for _ in job.batches(range(steps)):
        # The ranks exchange the generator's gradients after the critic's update, hence undo=True.
        with job.step(undo=True):
            real, fake = CENTRE + 0.5 * torch.randn(64, 2), generator(torch.randn(64, 2))

            critic_optimizer.zero_grad()
            (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean().backward()
            critic_optimizer.step()

            generator_optimizer.zero_grad()
            softplus(-critic(fake)).mean().backward()
            generator_optimizer.step()

            # In the block, so that a lost step does not count in the average.
            average.update_parameters(generator.module)
    return average


if __name__ == "__main__":
    dist.init_process_group("gloo")
    x, y = train()(torch.randn(1000, 2)).mean(0).tolist()
    if dist.get_rank() == 0:
        print(f"generated points lie around [{x:.1f}, {y:.1f}], real ones around {CENTRE.tolist()}")
    dist.destroy_process_group()
