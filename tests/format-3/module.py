"""The PyTorch module of these run folders."""

import torch


def net(spec):
    inputs = spec.example["x"].shape[0]
    layers = torch.nn.Linear(inputs, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, spec.outputs)
    return torch.nn.Sequential(*layers)
