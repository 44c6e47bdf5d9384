import torch
from torch import nn


class Net(nn.Module):
    """It keeps a running mean in a buffer, which it updates in `forward`."""

    def __init__(self, vocab_size, width):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head = nn.Linear(width, vocab_size)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, ids):
        hidden = self.tokens(ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        if self.training:
            self.mean.lerp_(hidden.detach().mean((0, 1)), 0.1)
        return self.head(hidden)
