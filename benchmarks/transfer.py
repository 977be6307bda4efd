"""A predicted learning rate, checked by training at four times the widest width that was measured.

The model is an MLP with PyTorch's defaults, trained by Adam at one rate on scikit-learn's digits.
The check is a plain grid with seeds of its own, which shares no code with the search.

    python benchmarks/transfer.py
"""

import time

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import widelimit as wl

WIDTHS, TARGET = [32, 64, 128, 256], 1024
STEPS, BATCH = 40, 64
CHECKED_RATES, CHECK_SEEDS = np.geomspace(3e-3, 2.4e-2, 7), 3

DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.data / 16, dtype=torch.float32), torch.tensor(DIGITS.target)


def train(width, rate):
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for rows in torch.randint(len(X), (STEPS, BATCH)):
        optimizer.zero_grad()
        cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return cross_entropy(model(X), Y).item()


def typical_loss(rate):
    """The geometric mean over seeds at the target width."""
    losses = []
    for seed in range(CHECK_SEEDS):
        torch.manual_seed(seed)
        losses.append(train(TARGET, rate))
    return np.exp(np.log(losses).mean())


def main():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments of dead units would be slow to multiply.
    start = time.process_time()
    found = wl.learning_rate_transfer(train, widths=WIDTHS, rates=(1e-4, 1), seeds=5, rng=0)
    print(found)
    print(f"The search took {time.process_time() - start:.0f} s of CPU.\n")

    losses = [typical_loss(rate) for rate in CHECKED_RATES]
    for rate, loss in zip(CHECKED_RATES, losses, strict=True):
        print(f"width {TARGET}, rate {rate:.2g}: loss {loss:.4f}")
    best, (least, most) = CHECKED_RATES[np.argmin(losses)], found.rate_range(TARGET)
    print(f"\nThe grid's best rate is {best:.2g}, with the loss {min(losses):.4f}.")
    print(f"The predicted range is {least:.2g} to {most:.2g}.")
    choices = {"predicted rate": found.rate(TARGET)}
    choices |= {
        f"best rate of width {each.width}": each.rate for each in found.best[:: len(WIDTHS) - 1]
    }
    for name, rate in choices.items():
        print(f"The {name}, {rate:.2g}, gives {typical_loss(rate):.4f}.")
    print(f"In all, {time.process_time() - start:.0f} s of CPU.")
    if best in CHECKED_RATES[[0, -1]] or not least <= best <= most:
        raise SystemExit("The grid does not confirm the prediction.")


if __name__ == "__main__":
    main()
