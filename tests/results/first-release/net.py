import unused
from blocks import Block
from torch import nn


class Net(nn.Sequential):
    def __init__(self, blind=False):
        super().__init__(Block(blind), nn.Linear(4, 2))


def describe():
    return unused.TEXT
