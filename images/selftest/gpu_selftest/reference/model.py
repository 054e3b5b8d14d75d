"""A small causal transformer, and data that it learns within a few steps."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 32
CONTEXT = 16
WIDTH = 64
HEADS = 4
DEPTH = 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.query_key_value(self.attention_norm(hidden)).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)  # Each is batch, head, position, feature.
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.mlp(hidden)
        return output


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        logits: Tensor = self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))
        # A linear layer returns a view here, and FSDP2 warns of a model that does.
        return logits.clone()


def build_model(device: torch.device, seed: int = 0) -> Transformer:
    """Every rank must start from the same weights, so every rank uses the same seed."""
    torch.manual_seed(seed)
    return Transformer().to(device)


def make_sequences(count: int, seed: int) -> Tensor:
    """Rows of tokens that count upwards and sometimes skip one, so that no two rows have the same loss."""
    generator = torch.Generator().manual_seed(seed)
    start = torch.randint(VOCABULARY, (count, 1), generator=generator)
    skips = torch.rand(count, CONTEXT + 1, generator=generator) < 0.1
    return (start + (1 + skips).cumsum(dim=1)) % VOCABULARY
