# loss.py
from torch import nn


class Focal(nn.Module):
    def __init__(self, gamma: float):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, classes):
        logs = logits.log_softmax(1).gather(1, classes.long())
        return -((1 - logs.exp()) ** self.gamma) * logs
