"""The model and data that the scripts on Lightning, accelerate, DeepSpeed and the rest train."""

import time

import torch

STEPS, SAVE_EVERY = 16, 4


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 2048))


def loss_at(model, step, rank=0):
    """Each step has a batch of its own, so the weights show any step that is skipped or repeated."""
    time.sleep(0.1)
    inputs = torch.randn(4, 2048, generator=torch.Generator().manual_seed(2 * step + rank))
    return (model(inputs) - inputs).square().mean()
