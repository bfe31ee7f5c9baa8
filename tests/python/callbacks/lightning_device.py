"""Lets Lightning's Trainer use the pretend GPU."""

import torch
from lightning.pytorch import accelerators, strategies

import nccl_like.gpu  # noqa: F401


class Accelerator(accelerators.CPUAccelerator):
    def setup_device(self, device):
        torch.get_device_module(device).set_device(device)

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("pretend", index) for index in range(devices)]


class Strategy(strategies.DDPStrategy):
    def determine_ddp_device_ids(self):
        """With any, Lightning would make a CUDA stream."""


def trainer_options(**options):
    return {
        "accelerator": Accelerator(),
        "strategy": Strategy(process_group_backend="nccl_like_gpu", **options),
    }
