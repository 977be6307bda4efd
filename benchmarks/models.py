"""Reports on eight ordinary models, and prints the manual's table. Needs PyTorch and transformers.

    python benchmarks/models.py [NAME...]

Each model is built from its configuration at width 64, with no wrapper and no download.
"""

import sys
import time

import torch
import transformers as hf
from torch import nn

import widelimit as wl
from widelimit._studies.report import table

WIDTH, ROWS, TOKENS, VOCABULARY = 64, 8, 16, 1000


def encoder(width):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"num_hidden_layers": 2, "num_attention_heads": 4}


def gpt2(width):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(n_embd=width, n_layer=2, n_head=4, n_positions=TOKENS, **tokens)
    return hf.GPT2LMHeadModel(config)


def llama(width):
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **encoder(width)))


def bert(width):
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=VOCABULARY, **encoder(width)))


def vit(width):
    config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=10, **encoder(width))
    return hf.ViTForImageClassification(config)


def resnet18(width):
    sizes = {"embedding_size": width, "hidden_sizes": [width * 2**stage for stage in range(4)]}
    config = hf.ResNetConfig(depths=[2] * 4, layer_type="basic", num_labels=10, **sizes)
    return hf.ResNetForImageClassification(config)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(10, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def mlp(width, features=10):
    hidden = nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 1))


class Tabular(nn.Module):
    """Ten numbers and one category, whose embedding does not widen."""

    def __init__(self, width):
        super().__init__()
        self.embedding, self.body = nn.Embedding(5, 4), mlp(width, 14)

    def forward(self, numbers, category):
        return self.body(torch.cat([numbers, self.embedding(category)], 1))


def models():
    """By name, each model with its inputs."""
    seeded = {"generator": torch.Generator().manual_seed(0)}
    ids = torch.randint(3, VOCABULARY, (ROWS, TOKENS), **seeded)
    lengths = torch.randint(TOKENS // 2, TOKENS + 1, (ROWS, 1), **seeded)
    text = {"input_ids": ids, "attention_mask": (torch.arange(TOKENS) < lengths).long()}
    images, numbers = torch.randn(ROWS, 3, 32, 32, **seeded), torch.randn(ROWS, 10, **seeded)
    pairs = {
        "GPT-2": (gpt2, text),
        "Llama": (llama, text),
        "BERT": (bert, text),
        "ViT": (vit, images),
        "ResNet-18": (resnet18, images),
        "LSTM": (Recurrent, torch.randn(ROWS, 6, 10, **seeded)),
        "Tabular": (Tabular, (numbers, torch.randint(5, (ROWS,), **seeded))),
        "MLP": (mlp, numbers),
    }
    return {name: (wl.TorchModel(make, width=WIDTH), x) for name, (make, x) in pairs.items()}


def main(names):
    print("| Model | Limit | From the limit | Shape alone | Width for 1% | Health | Time |")
    print("|---" * 7 + "|")
    for name, (model, x) in models().items():
        if name in names or not names:
            start = time.perf_counter()
            found = wl.report(model, x, rng=0, progress=True)
            seconds, answer = time.perf_counter() - start, found.answers["outputs"]
            limit = answer.limit_kind + (f" as n^{answer.exponent:g}" if answer.exponent else "")
            cells = ["<br>".join(each) for each in zip(*table.table(found)[1:3], strict=True)][1:]
            health = "passed" if found.initialization.passed else "failed"
            print(
                "|", " | ".join([name, limit, *cells, health, f"{seconds:.0f} s"]), "|", flush=True
            )
            print(found, answer.method, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
