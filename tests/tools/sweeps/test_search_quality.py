"""`--search --prune` beside a grid of 64 points. Both minimize the same held-out loss."""

from pathlib import Path

import pytest

RECIPE = """
run = {{ steps = 500, seed = {seed} }}
data = {{ path = '{table}', label = '{label}', split_seed = {seed} }}
model = {{ kind = "mlp", hidden = [32, 32] }}
task = {{ kind = "{task}" }}
eval = {{ every = 50, metric = "loss", batch_size = 4096 }}
devices = {{ threads = 1 }}
"""
GRID = "optimizer.learning_rate=logspace(1e-4,0.1,8)", "model.dropout=linspace(0.05,0.6,8)"
RANGES = "optimizer.learning_rate=loguniform(1e-4,0.1)", "model.dropout=uniform(0.05,0.6)"
TABLES = {
    "wine": ("winequality-red.csv", "quality", "regression"),
    "bank": ("bank-additional.csv", "y", "classification"),
}


@pytest.mark.quality
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", TABLES)
def test_a_search_reaches_the_grids_best_tenth_in_a_third_of_its_steps(user, real_data, name, seed):
    file, label, task = TABLES[name]
    Path("r.toml").write_text(
        RECIPE.format(table=real_data(file), label=label, task=task, seed=seed)
    )
    grid = [row["mean"] for row in user.json("sweep", "r.toml", *GRID, "--fuse")["rows"]]
    search = "--search", 32, "--prune", "--fuse", "--dir", "search"
    found = user.json("sweep", "r.toml", *RANGES, *search)["rows"][0]["mean"]
    share = sum(run["step"] for run in user.json("ls", "search")["runs"]) / (64 * 500)
    print(f"The grid {grid[0]:.4f}, the search {found:.4f} in {share:.0%} of its steps")
    assert len(grid) == 64 and found <= grid[6] and share < 1 / 3
