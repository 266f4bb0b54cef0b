"""PyTorch modules as users write them."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, spec, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(dropout)
        )
        self.again = nn.Linear(4, 4)
        self.again.weight = self.body[0].weight
        self.head = nn.Linear(4, spec.outputs)
        self.shift = torch.arange(4.0)

    def forward(self, x):
        return self.head(self.again(self.body(x + self.shift.to(x.dtype))))


class Branching(Net):
    def forward(self, x):
        return self.head(x if x.sum() > 0 else -x)


class Noisy(Net):
    def forward(self, x):
        return self.head(x + torch.randn(x.shape))


class Stopping(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.adapter, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.data.add_(1)
        with torch.no_grad():
            h = self.key(x)
        return self.head(h + self.adapter(x).data)


def features(model, batch):
    return (model.body(batch["x"]) ** 2).mean() + model.head.bias.sum()
