"""A loop of its own on Accelerate, which accumulates gradients."""

import torch
from accelerate import Accelerator
from common import make_data, make_model, write_outcome
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(make_data(), 4, shuffle=True))

losses = []
for _ in range(3):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            losses.append(accelerator.gather(loss.detach()).mean().item())
accelerator.save_state("state")
write_outcome(losses, model.parameters())
accelerator.end_training()
