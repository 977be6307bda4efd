"""Times Myrtle-5 with whichever widelimit comes first on the path. speed.py puts 1.0 there."""

import sys
from pathlib import Path

import numpy as np
from timing import COMPARED_REPEATS, best_time

import widelimit as wl
from widelimit.layers import AvgPool, Conv, Dense, GlobalAvgPool, Nonlinearity, Sequential

VARIANCES = {"weight_variance": 2.0, "bias_variance": 0.1}

if __name__ == "__main__":
    folder, block = Path(sys.argv[1]), (Conv(64, 3, **VARIANCES), Nonlinearity("relu"))
    body = *block, *block, AvgPool(2), *block, AvgPool(2), *block
    net = Sequential(*body, GlobalAvgPool(), Dense(1, **VARIANCES))
    x = np.load(folder / "job.npz")["x"]
    seconds, kernel = best_time(lambda: wl.nngp(net, x), COMPARED_REPEATS)
    np.savez(folder / "answer.npz", kernel, seconds=seconds)
