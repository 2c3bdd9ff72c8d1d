"""A small model to fuzz torch.compile's flags with: kbisect fuzz examples/small_model.py"""

import torch
from torch import nn

import kbisect


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 8)

    def forward(self, x):
        return self.second(self.norm(torch.relu(self.first(x) * 0.5))) * 4.0


hunt = kbisect.Hunt(model=Small, inputs=lambda: torch.randn(4, 16), compile=True)
