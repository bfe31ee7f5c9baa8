"""The kinds of loader that a Trainer may be given."""

import lightning
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import instep
from callbacks.trainee import samples


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(56)[dist.get_rank() :: 2])


class StatefulStream(IterableDataset):
    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for sample in samples(56)[dist.get_rank() :: 2][self.place :]:
            self.place += 1
            yield sample

    def state_dict(self):
        return {"place": self.place, "rank": dist.get_rank()}

    def load_state_dict(self, saved):
        assert saved["rank"] == dist.get_rank()
        self.place = self.start = saved["place"]


class Data(lightning.LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return {
            "stock": lambda: DataLoader(samples(56), 4, shuffle=True),
            "workers": lambda: DataLoader(samples(56), 4, shuffle=True, num_workers=1),
            "by epoch": lambda: DataLoader(samples(56 + self.trainer.current_epoch)[:56], 4, shuffle=True),
            "weighted": lambda: DataLoader(samples(56), 4, sampler=WeightedRandomSampler([1.0] * 56, 56)),
            "stream": lambda: DataLoader(Stream(), 4),
            "stateful stream": lambda: StatefulDataLoader(StatefulStream(), 4),
            "stateful": lambda: StatefulDataLoader(samples(56), batch_size=4, shuffle=True),
            "instep": lambda: instep.DataLoader(samples(56), 4, shuffle=True),
        }[self.kind]()

    def val_dataloader(self):
        more = self.trainer.current_epoch if self.kind == "by epoch" else 0
        return DataLoader(samples(24 + more)[:24], 4)
