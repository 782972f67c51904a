# stages.py
import torch


def ranks(x):
    return x.flatten().argsort().argsort().view(x.shape) / x.numel()


class BoxMean:
    def __init__(self, radius: int):
        self.radius = self.halo = radius

    def __call__(self, x):
        return torch.nn.functional.avg_pool3d(x, 2 * self.radius + 1, 1, self.radius)
