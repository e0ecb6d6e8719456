"""Small models that the tests of several packages use."""

import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        h = self.second(self.act(self.first(x)))
        h += x
        return self.act(h)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(gs.mark(F.relu(self.block(x) - 0.2), "features")) + 1


def by_hand(net, x, inner=F.relu, join=torch.add, outer=F.relu, last=F.relu):
    block = net.block
    return net.head(last(outer(join(block.second(inner(block.first(x))), x)) - 0.2)) + 1


class Masked(nn.Linear):
    def __init__(self, mask):
        super().__init__(*reversed(mask.shape))
        self.register_buffer("mask", mask.float())

    def forward(self, x):
        return F.linear(x, self.mask * self.weight, self.bias)


class Tagged(torch.Tensor):
    pass
