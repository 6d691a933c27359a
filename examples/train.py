"""Prints a model's precision report, then trains it under o2 in a plain loop.

python examples/train.py

On a GPU the model has 0.56B parameters. On a CPU it is tiny, and FP8 is emulated.
"""

import os
from pathlib import Path

import torch
from model import Transformer, example_inputs
from rich import print
from rich.progress import Progress
from torch.nn import functional

import fp8plan

STEPS = 60

if torch.cuda.is_available():
    device, policy, rate, batch, length = "cuda", "o2", 3e-4, 8, 1024
    model = Transformer().cuda()
else:  # FP8 is never faster at this size, so the policy has to insist on it
    device, policy, rate, batch, length = "cpu", Path(__file__).with_name("always.yaml"), 5e-3, 4, 64
    model = Transformer(width=64, blocks=2, vocabulary=256)

model = fp8plan.compile(model, policy, example_inputs=example_inputs())  # the one added line
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
print(fp8plan.describe(fp8plan.plan_of(model)), "")

text = torch.tensor(list(Path(os.__file__).read_bytes()), device=device)  # it learns Python, a byte at a time
windows = text.unfold(0, length + 1, 1)
losses = []
with Progress() as progress:
    task = progress.add_task("compiling", total=STEPS)
    for _ in range(STEPS):
        ids = windows[torch.randint(len(windows), (batch,))]
        loss = functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.update(task, advance=1, description=f"loss {losses[-1]:.3f}")

print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f} on the {device}; {fp8plan.verify(model)}")
