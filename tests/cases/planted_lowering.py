"""A 12-layer model, one of whose sigmoids Inductor lowers wrongly. With LAYER=none, nothing is wrong."""

import os

import torch
from torch import nn
from torch._inductor import lowering
from torch._inductor.virtualized import V

import kbisect

WIDTH = 64
right = lowering.lowerings[torch.ops.aten.sigmoid.default]


def sigmoid(x):
    modules = V.graph.current_node.meta.get("nn_module_stack", {})
    layer = list(modules.values())[-1][0] if modules else ""
    is_planted = "".join(filter(str.isdigit, layer)) == os.environ.get("LAYER", "7")
    return right(lowering.mul(x, 1.5) if is_planted else x)


lowering.lowerings[torch.ops.aten.sigmoid.default] = sigmoid


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        value, gate = self.up(self.norm(x)).chunk(2, -1)
        gate = torch.sigmoid(gate)
        return x + self.down(value * gate)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(12))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


hunt = kbisect.Hunt(Net, lambda: torch.randn(4, 16, WIDTH), compile=True, device=os.environ.get("DEVICE"))
