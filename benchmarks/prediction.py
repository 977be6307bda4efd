"""Cross-validates the tuned estimators beside scikit-learn's, and prints the manual's table.

    python benchmarks/prediction.py FOLDER [NAME...]

FOLDER holds the public tables named in `TABLES`. Every model gets the same five shuffled folds, and
the features that `widelimit predict` makes from each fold's training rows.
"""

import io
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn import metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from widelimit._tables import read_prediction_tables
from widelimit.sklearn import NetworkClassifier, NetworkRegressor

FOLDS = KFold(5, shuffle=True, random_state=0)
SYNTHETIC_ROWS = 100_000
MOST_ROWS = {"GaussianProcessRegressor": 2000, "SVC": 10_000}  # Their time grows too fast for more.


class Table(NamedTuple):
    file: str
    target: str | int
    task: str = "classification"
    above: float | None = None  # Makes two classes of a number.
    copies: bool = True


RED = "winequality-red.csv"
TABLES = {
    "Penguins, mass": Table("penguins.csv", "body_mass_g", "regression"),
    "Red wine, quality": Table(RED, "quality", "regression"),
    "Red wine, quality, no copies": Table(RED, "quality", "regression", copies=False),
    "Friedman": Table("", "", "regression"),
    "Penguins (raw), sex": Table("penguins_raw.csv", "Sex"),
    "Iris": Table("iris.csv", 5),
    "Wine, cultivar": Table("wine.csv", 14),
    "Breast cancer": Table("breast-cancer-wisconsin.data", 11),
    "Red wine, above 5": Table(RED, "quality", "regression", above=5),
    "Red wine, above 5, no copies": Table(RED, "quality", "regression", above=5, copies=False),
    "Friedman, above 14": Table("", "", "regression", above=14),
}


def file_folds(folder, table):
    lines = (folder / table.file).read_text().splitlines()
    header = lines[: isinstance(table.target, str)]
    rows = lines[len(header) :]
    rows = np.array(rows if table.copies else list(dict.fromkeys(rows)))
    for parts in FOLDS.split(rows):
        files = (io.StringIO("\n".join([*header, *rows[part]])) for part in parts)
        data = read_prediction_tables(*files, table.target, task=table.task, encode=True)
        yield data.features, data.targets, data.test_features[data.scored], data.test_targets


def synthetic_folds():
    x, y = make_friedman1(SYNTHETIC_ROWS, noise=1.0, random_state=0)
    for train, test in FOLDS.split(x):
        scaler = StandardScaler().fit(x[train])
        yield scaler.transform(x[train]), y[train], scaler.transform(x[test]), y[test]


def ours(kind, x):
    return kind(tune=True, inducing=2000 if len(x) > 20_000 else None)  # As the command does.


def our_regression(x, y, tests):
    model = ours(NetworkRegressor, x).fit(x, y)
    mean, deviation = model.predict(tests, return_std=True)
    return mean, mean - 1.96 * deviation, mean + 1.96 * deviation


def process_regression(x, y, tests):
    model = GaussianProcessRegressor(1.0 * RBF() + WhiteKernel(), normalize_y=True).fit(x, y)
    mean, deviation = model.predict(tests, return_std=True)
    return mean, mean - 1.96 * deviation, mean + 1.96 * deviation


def boosted_regression(x, y, tests):
    losses = [{}, *({"loss": "quantile", "quantile": level} for level in (0.025, 0.975))]
    models = (HistGradientBoostingRegressor(random_state=0, **loss) for loss in losses)
    return [model.fit(x, y).predict(tests) for model in models]


def classification(make):
    def run(x, y, tests):
        model = make(x).fit(x, y)
        return model.classes_, model.predict_proba(tests)

    return run


REGRESSORS = {
    "widelimit": our_regression,
    "GaussianProcessRegressor": process_regression,
    "HistGradientBoosting": boosted_regression,
}
CLASSIFIERS = {
    "widelimit": classification(lambda x: ours(NetworkClassifier, x)),
    "SVC": classification(lambda _: CalibratedClassifierCV(SVC(), ensemble=False)),
    "HistGradientBoosting": classification(
        lambda _: HistGradientBoostingClassifier(random_state=0)
    ),
}


def regression_scores(truth, mean, low, high):
    return metrics.r2_score(truth, mean), np.mean((low <= truth) & (truth <= high))


def classification_scores(truth, classes, probabilities):
    accuracy = np.mean(classes[probabilities.argmax(axis=1)] == truth)
    return accuracy, metrics.log_loss(truth, probabilities, labels=classes)


def cell(name, model, folds, scores):
    """The mean of the two scores and of the time, and the first score's standard error."""
    found = []
    for x, y, tests, truth in folds:
        most, start = MOST_ROWS.get(name), time.perf_counter()
        predicted = model(x[:most], y[:most], tests)
        seconds = time.perf_counter() - start
        found.append([*scores(truth, *predicted), seconds])
    first, second, seconds = np.mean(found, axis=0)
    error = np.std(found, axis=0, ddof=1)[0] / len(found) ** 0.5
    return f"{first:.3f} ± {error:.3f}<br>{second:.3f}<br>{seconds:.2g} s"


def main(folder, *names):
    warnings.simplefilter("ignore", ConvergenceWarning)
    NetworkRegressor(tune=True).fit(np.eye(3), [1, 2, 3])  # Loads the compiled loops.
    for name in names or TABLES:
        table = TABLES[name]
        folds = list(file_folds(Path(folder), table) if table.file else synthetic_folds())
        if table.above is not None:
            folds = [(x, y > table.above, t, truth > table.above) for x, y, t, truth in folds]
        if table.task == "regression" and table.above is None:
            models, scores = REGRESSORS, regression_scores
        else:
            models, scores = CLASSIFIERS, classification_scores
        cells = [cell(*model, folds, scores) for model in models.items()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
