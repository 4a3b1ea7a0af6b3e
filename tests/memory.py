"""What torch's allocator holds during a step. Unlike time, it is the same in every run."""

import torch

from purepen._cli.measure import peak_bytes


def peak_of(loss, critic):
    def step():
        loss().backward()
        critic.zero_grad()

    return peak_bytes(step, torch.get_default_device())
