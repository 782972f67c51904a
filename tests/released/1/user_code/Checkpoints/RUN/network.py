# network.py
from torch import nn


class Net(nn.Sequential):
    def __init__(self, classes: int, width: int = 8):
        super().__init__(nn.Conv3d(1, width, 3, padding=1), nn.ReLU(), nn.Conv3d(width, classes, 1))
