"""The drafted recipe beside other untuned models, on public tables and three splits.

Every model sees the same training rows, and the test rows choose nothing.
"""

import numpy as np
import pytest
from sklearn import compose, datasets, ensemble, impute, linear_model, metrics, preprocessing
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import trainer
from trainer.config.recipe import SHIPPED

# Each table's label and measure, and by what share the draft may trail scikit-learn's better model.
TABLES = {
    "adult": ("c14", "accuracy", 0.01),
    "bank-additional": ("y", "auc", 0.015),
    "winequality-red": ("quality", "rmse", 0.03),
    "air-quality": ("CO(GT)", "rmse", 0.03),
    "penguins": ("body_mass_g", "rmse", 0.03),
    "breast_cancer": ("target", "auc", 0.005),
    "diabetes": ("target", "rmse", 0.07),
    "digits": ("target", "accuracy", 0.01),
    "anes96": ("vote", "auc", 0.01),
    "fair": ("affairs", "rmse", 0.02),
    "randhie": ("mdvis", "rmse", 0.02),
}


def read(name, real_data):
    pd = pytest.importorskip("pandas")
    if name == "adult":
        options = {"header": None, "skipinitialspace": True, "comment": "|"}
        parts = [pd.read_csv(real_data(f"adult-{p}.csv"), **options) for p in ("train", "test")]
        parts[1][14] = parts[1][14].str.rstrip(".")
        return pd.concat(parts).add_prefix("c")
    if name == "air-quality":
        options = {"sep": ";", "decimal": ",", "na_values": ["-200", "-200,0"]}
        air = pd.read_csv(real_data(f"{name}.csv"), **options)
        return air.filter(regex=r"^(CO\(GT\)|PT08|T$|RH|AH)")
    if name in ("bank-additional", "winequality-red"):
        return pd.read_csv(real_data(f"{name}.csv"), sep=";")
    if name == "penguins":
        return pd.read_csv(SHIPPED / "data/penguins.csv")
    if load := getattr(datasets, f"load_{name}", None):
        return load(as_frame=True).frame
    return pytest.importorskip(f"statsmodels.datasets.{name}").load_pandas().data


def score(measure, truth, guess, chances):
    if measure == "auc":
        return metrics.roc_auc_score(truth, chances())
    judge = metrics.root_mean_squared_error if measure == "rmse" else metrics.accuracy_score
    return judge(truth, guess)


def peers(train, test, measure):
    """The scores of scikit-learn's gradient boosting, of a linear model and of CatBoost."""
    catboost = pytest.importorskip("catboost")
    words = list(train.drop(columns="y").select_dtypes(exclude="number"))
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    flags = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = compose.make_column_transformer((flags, words), remainder=numbers)
    kind = "Regressor" if measure == "rmse" else "Classifier"
    trees = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0)
    cats = getattr(catboost, f"CatBoost{kind}")(cat_features=words, verbose=False)
    line = linear_model.LogisticRegression(max_iter=1000)
    line = make_pipeline(columns, linear_model.Ridge() if measure == "rmse" else line)

    def scored(model, prepare):
        known, new = (prepare(part.drop(columns="y")) for part in (train, test))
        guess = model.fit(known, train["y"]).predict(new).ravel()
        return score(measure, test["y"], guess, lambda: model.predict_proba(new)[:, 1])

    categories, blanks = dict.fromkeys(words, "category"), dict.fromkeys(words, "")
    found = [scored(model, lambda x: x.astype(categories)) for model in (trees, line)]
    return [*found, scored(cats, lambda x: x.fillna(blanks))]


def ours(user, name, train, test, measure):
    train.to_csv(f"{name}.csv", index=False)
    task = "regression" if measure == "rmse" else "classification"
    keys = f"--set=task.kind={task}", "--set=data.holdout=0"
    user("init", f"{name}.csv", "--label", "y", "--out", f"{name}.toml", *keys)
    user("run", f"{name}.toml")
    found = trainer.load(f"runs/{name}").predict(test.drop(columns="y"))
    return score(measure, test["y"], found["prediction"], lambda: [*found.values()][-1])


@pytest.mark.quality
@pytest.mark.filterwarnings("ignore::trainer.core.engine.host.notices.TrainerWarning")
@pytest.mark.parametrize("name", TABLES)
def test_the_draft_keeps_up_with_scikit_learn(user, real_data, name):
    label, measure, margin = TABLES[name]
    frame = read(name, real_data).rename(columns={label: "y"}).dropna(subset="y")
    splits = [train_test_split(frame, test_size=0.2, random_state=seed) for seed in range(3)]
    if name == "adult":
        splits[0] = frame[:32561], frame[32561:]  # The official split.
    scores = [
        [ours(user, f"split{n}", *split, measure), *peers(*split, measure)]
        for n, split in enumerate(splits)
    ]
    own, *others = means = np.mean(scores, axis=0)
    gain = 1 - own / min(others[:2]) if measure == "rmse" else own / max(others[:2]) - 1
    print(f"trainer, boosting, linear, CatBoost: {means.round(4)}; gain {gain:+.1%}")
    assert gain > -margin
