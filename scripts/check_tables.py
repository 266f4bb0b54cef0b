"""Score the drafted recipe beside other untuned models, on public tables and three splits.

    python scripts/check_tables.py FOLDER [TABLE]... [--splits 0,1,2] [--set KEY=VALUE]...

FOLDER has the UCI files named below. The other tables come with scikit-learn and statsmodels. Every
model sees the same training rows, and the test rows choose nothing. It needs pandas, statsmodels
and catboost.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import catboost
import numpy as np
import pandas as pd
import statsmodels.datasets
from sklearn import (
    compose,
    datasets,
    ensemble,
    impute,
    linear_model,
    metrics,
    pipeline,
    preprocessing,
)
from sklearn.model_selection import train_test_split

import trainer
from trainer.cli import process
from trainer.config.overrides import parse_overrides
from trainer.core.kits.tables.draft import draft_table


def tables(folder: Path) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Each has its label in `y`, and comes with its measure."""

    def labelled(frame: pd.DataFrame, label: Any) -> pd.DataFrame:
        return frame.rename(columns={label: "y"}).rename(columns=str).dropna(subset="y")

    adult = [
        pd.read_csv(folder / f"adult-{part}.csv", header=None, skipinitialspace=True, comment="|")
        for part in ("train", "test")
    ]
    adult[1][14] = adult[1][14].str.rstrip(".")
    yield (
        "adult",
        labelled(pd.concat(adult), 14).add_prefix("c").rename(columns={"cy": "y"}),
        "accuracy",
    )
    yield "bank", pd.read_csv(folder / "bank-additional.csv", sep=";"), "auc"
    yield (
        "wine quality",
        labelled(pd.read_csv(folder / "winequality-red.csv", sep=";"), "quality"),
        "rmse",
    )
    air = pd.read_csv(
        folder / "air-quality.csv", sep=";", decimal=",", na_values=["-200", "-200,0"]
    )
    yield "air quality", labelled(air.filter(regex=r"^(CO\(GT\)|PT08|T$|RH|AH)"), "CO(GT)"), "rmse"
    penguins = pd.read_csv(Path(__file__).parents[1] / "recipes/data/penguins.csv")
    yield "penguins", labelled(penguins, "body_mass_g"), "rmse"
    for name, measure in (("breast_cancer", "auc"), ("diabetes", "rmse"), ("digits", "accuracy")):
        yield (
            name,
            labelled(getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"),
            measure,
        )
    for name, label, measure in (
        ("anes96", "vote", "auc"),
        ("fair", "affairs", "rmse"),
        ("randhie", "mdvis", "rmse"),
    ):
        yield name, labelled(getattr(statsmodels.datasets, name).load_pandas().data, label), measure


def score(measure: str, truth: Any, guess: Any, chances: Any) -> float:
    if measure == "auc":
        return metrics.roc_auc_score(truth, chances)
    return (metrics.root_mean_squared_error if measure == "rmse" else metrics.accuracy_score)(
        truth, guess
    )


def peers(train: pd.DataFrame, test: pd.DataFrame, measure: str) -> list[float]:
    """The scores of scikit-learn's gradient boosting, of a linear model and of CatBoost."""
    words = [
        name for name in train.columns.drop("y") if not pd.api.types.is_numeric_dtype(train[name])
    ]
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    flags = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = compose.make_column_transformer((flags, words), remainder=numbers)
    trees, line = ensemble.HistGradientBoostingRegressor, linear_model.Ridge()
    if measure != "rmse":
        trees, line = (
            ensemble.HistGradientBoostingClassifier,
            linear_model.LogisticRegression(max_iter=1000),
        )
    known, new = (
        part.drop(columns="y").astype(dict.fromkeys(words, "category")) for part in (train, test)
    )
    found = []
    for model in (trees(random_state=0), pipeline.make_pipeline(columns, line)):
        model.fit(known, train["y"])
        chances = model.predict_proba(new)[:, 1] if measure == "auc" else None
        found.append(score(measure, test["y"], model.predict(new), chances))
    kind = catboost.CatBoostRegressor if measure == "rmse" else catboost.CatBoostClassifier
    model = kind(cat_features=words, verbose=False, allow_writing_files=False)
    known, new = (part.drop(columns="y").fillna(dict.fromkeys(words, "")) for part in (train, test))
    model.fit(known, train["y"])
    chances = model.predict_proba(new)[:, 1] if measure == "auc" else None
    return [*found, score(measure, test["y"], model.predict(new).ravel(), chances)]


def ours(train: pd.DataFrame, test: pd.DataFrame, measure: str, keys: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        table, recipe, run = (Path(scratch, name) for name in ("t.csv", "r.toml", "run"))
        train.to_csv(table, index=False)
        task = "regression" if measure == "rmse" else "classification"
        draft_table(str(table), "y", recipe, {"task.kind": task, "data.holdout": 0})
        trainer.run(recipe, run, keys)
        found = trainer.load(run).predict(test)
    return score(measure, test["y"], found["prediction"], list(found.values())[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="TABLE")
    parser.add_argument("--splits", default="0,1,2")
    parser.add_argument("--set", action="append")
    options = parser.parse_args()
    process.prepare()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(
        "| Table | Rows | Measure | trainer | Boosting | Linear | CatBoost | Gain | Seconds |\n"
        + "|---" * 9
        + "|"
    )
    for name, frame, measure in tables(options.folder):
        if options.names and name not in options.names:
            continue
        scores, seconds = [], []
        for seed in map(int, options.splits.split(",")):
            train, test = train_test_split(frame, test_size=0.2, random_state=seed)
            if name == "adult" and seed == 0:  # The official split.
                train, test = frame[:32561], frame[32561:]
            began = time.monotonic()
            own = ours(train, test, measure, parse_overrides(options.set))
            seconds.append(time.monotonic() - began)
            scores.append([own, *peers(train, test, measure)])
        own, *others = np.mean(scores, axis=0)
        gain = 1 - own / min(others[:2]) if measure == "rmse" else own / max(others[:2]) - 1
        figures = " | ".join(f"{figure:.4g}" for figure in (own, *others))
        official = f" (official split: {scores[0][0]:.4f})" * (
            name == "adult" and options.splits[0] == "0"
        )
        print(
            f"| {name}{official} | {len(frame):,} | {measure} | {figures} | {gain:+.1%} | "
            f"{np.mean(seconds):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
