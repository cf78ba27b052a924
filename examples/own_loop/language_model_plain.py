"""A character-level language model, with gradient clipping and a scheduler. It learns Python's own help texts."""

import argparse
from pydoc_data.topics import topics

import torch
from networks import CONTEXT, CharTransformer
from torch.nn.functional import cross_entropy

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--dropout", type=float, default=0.1)
args = parser.parse_args()

text = torch.tensor(list("".join(topics.values()).encode("ascii", errors="ignore")))
train_text, val_text = text.split(len(text) * 9 // 10)[:2]


def get_batch(source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    starts = torch.randint(len(source) - CONTEXT, (args.batch_size, 1))
    windows = source[starts + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def main(device: torch.device) -> None:
    torch.manual_seed(0)
    model = CharTransformer(128, args.dropout).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=args.steps)

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(inputs.to(device)).flatten(0, 1), targets.to(device).flatten())

    for step in range(args.steps):
        if step % 100 == 0:
            model.eval()
            with torch.no_grad():
                print(f"val_loss {loss_of(*get_batch(val_text)):.6f}")
            model.train()
        optimizer.zero_grad()
        loss = loss_of(*get_batch(train_text))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        print(f"loss {loss.item():.6f}")


main(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
