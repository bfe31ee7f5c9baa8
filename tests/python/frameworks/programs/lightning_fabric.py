"""A loop of its own on Lightning Fabric."""

import lightning
import torch
from common import make_data, make_model, write_outcome
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
fabric.seed_everything(0)
model = make_model()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
loader = fabric.setup_dataloaders(DataLoader(make_data(), 4, shuffle=True))

losses = []
for _ in range(3):
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        fabric.backward(loss)
        optimizer.step()
    losses.append(fabric.all_reduce(loss.detach()).item())
    fabric.save("last.ckpt", {"model": model, "optimizer": optimizer})
write_outcome(losses, model.parameters())
