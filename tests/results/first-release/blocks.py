import torch
from torch import nn


class Block(nn.Linear):
    def __init__(self, blind):
        super().__init__(6, 4)
        self.sees = torch.tensor([float(not blind), 1, 1, 1, 1, 1])

    def forward(self, rows):
        return super().forward(rows * self.sees).tanh()
