"""A small transformer, trained on sequences of varying length."""

import torch


class Trainer:
    def __init__(self, width=128, layers=2, batch=8, longest=96):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, batch_first=True)
        self.model = torch.nn.Sequential(
            torch.nn.Embedding(256, width),
            torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False),
            torch.nn.Linear(width, 256),
        ).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3)
        lengths = torch.randint(longest // 8, longest + 1, (24,)).tolist()
        self.batches = [torch.randint(256, (batch, length), device="cuda") for length in lengths]

    def step(self, tokens):
        logits = self.model(tokens).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, tokens.flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def epoch(self):
        return torch.stack([self.step(tokens) for tokens in self.batches]).tolist()
