"""What forks are for, on real data: cooldowns, and a recommender that is trained day by day."""

import csv
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trainer
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.stored import StoredRun

pytestmark = pytest.mark.quality

SMALL = ["model.layers=2", "model.width=64", "model.heads=2", "optimizer.learning_rate=3e-3"]
FEATURES = [f"user_feature_{number}" for number in range(4)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("steps", [1000, 2000, 3000])
def test_a_cooldown_does_as_well_as_a_cosine_run(user, real_data, steps, seed):
    def train(run, length, schedule):
        keys = [*SMALL, f"data.path={real_data('tinyshakespeare.txt')}", f"run.seed={seed}"]
        keys += [f"run.steps={length}", f"optimizer.schedule={{{schedule}}}", "eval.every=1000000"]
        return user.json("run", "shakespeare", "--dir", run, *(f"--set={key}" for key in keys))

    cosine = train("cosine", steps, 'kind = "cosine", warmup_steps = 100')["metrics"]["eval/loss"]
    trunk = train("trunk", steps * 4 // 5, "warmup_steps = 100")["metrics"]["eval/loss"]
    fork = user.json("resume", "trunk", "--dir", "fork", "--cooldown", steps // 5)
    print(f"Cooldown {fork['metrics']['eval/loss']:.3f}, cosine {cosine:.3f}")
    assert fork["metrics"]["eval/loss"] < cosine and fork["metrics"]["eval/loss"] < trunk - 0.03


def write_days(log):
    """Each has the item, its position, and the user, who is known by four features."""
    rows = csv.DictReader(log.read_text().splitlines())
    for day, own in itertools.groupby(rows, lambda row: row["timestamp"][:10]):
        with open(f"{day}.csv", "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["item", "position", "user", "click"])
            for row in own:
                user = "-".join(row[name][:6] for name in FEATURES)
                writer.writerow([row["item_id"], row["position"], user, row["click"]])
        yield f"{day}.csv"


def table_and_state(run):
    names = ["model/embedding/table", "optimizer/main_tables/rows/embedding/table"]
    stored = StoredRun.open(run).folder.read("latest", lambda found: arrays.read(found, names))
    return [stored[name] for name in names]


@pytest.mark.filterwarnings("ignore::trainer.core.engine.host.notices.TrainerWarning")
def test_daily_forks_train_new_ids_and_leave_idle_rows_alone(sh, real_data):
    first, *later = write_days(real_data("obd_bts_men.csv"))
    recipe = {
        "run": {"epochs": 1, "batch_size": 32},
        "data": {
            "path": first,
            "label": "click",
            "categorical": ["item", "position"],
            "holdout": 0,
        },
        "model": {"kind": "deepfm", "embedding_dim": 4, "hidden": []},
        "task": {"kind": "classification"},
        "optimizer": {"kind": "adam", "learning_rate": 0.01},
    }
    run = trainer.run(recipe, "first", progress=False).dir
    for day in later:
        before = table_and_state(run)
        run = trainer.resume(run, {"data.path": day}, dir=f"after-{day}").dir
        after = table_and_state(run)
        decays = after[1][: len(after[0]), -1]  # Of Adam's bias, which falls with each update.
        rows = len(before[0])
        idle = np.flatnonzero(before[1][:rows, -1] == decays[:rows])
        assert 0 < len(idle) < rows < len(decays)
        for old, new in zip(before, after, strict=True):
            assert_array_equal(old[idle], new[idle])
        assert (decays[rows:] < np.float32(0.999)).mean() > 0.95
