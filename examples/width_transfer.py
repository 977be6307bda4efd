"""A Hugging Face GPT-2 learns English, and its best learning rate moves as it widens. Under the
correction of `check_scaling` it stays put.

    python examples/width_transfer.py [--quick]

The text is Python's own reference manual, byte by byte. It needs PyTorch and transformers, takes
about twenty minutes on two cores, and writes transfer.png. With --quick it trains for two steps.
"""

import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import transformers
from matplotlib import pyplot

import widelimit as wl
from widelimit import plots

IS_QUICK = "--quick" in sys.argv
CONTEXT, ROWS, STEPS = 16, 24, 2 if IS_QUICK else 150
BASE, WIDTHS = 128, [32, 64, 128, 256]  # The correction leaves the base width as it is.
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
TRAINING, HELD_OUT = TEXT.tensor_split([len(TEXT) * 9 // 10])
transformers.logging.set_verbosity_error()


def make(width):
    sizes = {"n_embd": width, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT, "vocab_size": 128}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts))


def optimizer(module, width):
    return torch.optim.AdamW(module.parameters(), 1.0, betas=(0.9, 0.95), weight_decay=0)


def batch(text, rows=ROWS, generator=None):
    starts = torch.randint(len(text) - CONTEXT, (rows, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT)]


def loss(module, ids):
    return module(ids, labels=ids).loss


def default(width):
    return (module := make(width)), optimizer(module, width)


def train(build, width, rate):
    """The held-out loss. The rate rises over a third of the steps, and then falls to 0."""
    module, optimiser = build(width)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: rate * min(3 * (step + 1), 1.5 * (STEPS - step)) / STEPS
    )
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss(module, batch(TRAINING)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        return loss(module, batch(HELD_OUT, 128, torch.Generator().manual_seed(0)))


def main():
    torch.manual_seed(0)
    batches = [batch(TRAINING, 4) for _ in range(3)]
    model = wl.TorchModel(make, width=BASE)
    found = wl.check_scaling(
        model, batches, loss=loss, optimizer=optimizer, widths=WIDTHS, rng=0, progress=True
    )
    print(found)

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
    recipes = {"As it comes": default, "Corrected": found.corrected}
    options = {"widths": WIDTHS[:2] if IS_QUICK else WIDTHS, "rates": (1e-4, 0.1)}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for ax, (name, build) in zip(panels, recipes.items(), strict=True):
            rates = wl.learning_rate_transfer(
                functools.partial(train, build),
                **options,
                output=None if IS_QUICK else f"{name}.jsonl",  # A run that is killed resumes.
                seeds=1 if IS_QUICK else 6,
                rng=0,
                executor=pool,
                progress=True,
            )
            print(f"\n{name}\n{rates}")
            plots.learning_rates(rates, ax)
            ax.set_title(f"{name}\n{ax.get_title()}")
    figure.savefig("transfer.png", dpi=110)


if __name__ == "__main__":
    main()
