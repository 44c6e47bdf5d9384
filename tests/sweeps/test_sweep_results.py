"""The table, the plot and the scaling fit, for made-up results and for runs that no sweep made."""

import csv
import json
import math
import random
import shutil
from pathlib import Path

import pytest
from pytest import approx
from support.jobs import ROOT
from support.runs import curve, settings

import tinyds
from tinyds.sweeps.plot import draw
from tinyds.sweeps.rows import RunRow, ranked_groups
from tinyds.sweeps.scaling import fit_scaling
from tinyds.sweeps.table import show_tables, write_plot

# Chinchilla's loss, E + A / N^alpha + B / D^beta. With C = 6ND, its best size has a closed form.
E, A, B, ALPHA, BETA = 1.69, 406.4, 410.7, 0.34, 0.28
BUDGETS = (1e17, 1e18, 1e19, 1e20)
SIZES = [10**7 * 2**doublings for doublings in range(10)]


def best_size(flops):
    return (ALPHA * A / (BETA * B)) ** (1 / (ALPHA + BETA)) * (flops / 6) ** (BETA / (ALPHA + BETA))


def results(sizes=SIZES, budgets=BUDGETS, seeds=1, noise=0.0, penalty=0.0, status="finished"):
    random_numbers, rows = random.Random(0), []
    for flops in budgets:
        for size in sizes:
            tokens = round(flops / 6 / size)
            for seed in range(seeds):
                loss = E + A / size**ALPHA + B / tokens**BETA + penalty + random_numbers.gauss(0, noise)
                point = {"model.size": size, "training.max_flops": flops, "penalty": penalty, "training.seed": seed}
                rows.append(RunRow(Path("none"), point, status, loss, parameters=size, tokens=tokens, budget=flops))
    return rows


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 0.01), (0.003, 0.03)])
def test_the_fit_finds_a_known_law(noise, tolerance):
    worse, broken = results(penalty=0.1), results(SIZES[:1], penalty=-1, status="diverged")
    fit = fit_scaling(ranked_groups(results(seeds=3, noise=noise) + worse + broken))
    assert [best.parameters for best in fit.budgets] == approx(list(map(best_size, BUDGETS)), rel=4 * tolerance)
    assert [6 * best.parameters * best.tokens for best in fit.budgets] == approx(BUDGETS, rel=1e-3)
    assert fit.parameters.exponent == approx(BETA / (ALPHA + BETA), abs=tolerance)
    assert fit.tokens.exponent == approx(ALPHA / (ALPHA + BETA), abs=tolerance)
    assert fit.parameters.at(3e18) == approx(best_size(3e18), rel=4 * tolerance)


def test_a_best_size_at_the_edge_is_named_and_left_out_of_the_law(capsys):
    rows = results(SIZES[2:7])
    fit = fit_scaling(ranked_groups(rows))
    assert [best.edge for best in fit.budgets] == ["smallest", None, None, "largest"]
    assert (fit.budgets[0].parameters, fit.budgets[-1].parameters) == (SIZES[2], SIZES[6])
    assert fit.parameters.exponent == approx(math.log10(fit.budgets[2].parameters / fit.budgets[1].parameters))
    show_tables(rows)
    output = capsys.readouterr().out
    assert "At 1e20 FLOPs the largest size is best" in output and max(map(len, output.splitlines())) <= 80
    assert fit_scaling(ranked_groups(results(SIZES[:3], BUDGETS[1:]))).parameters is None


def test_a_fitted_size_is_never_outside_the_grid_however_noisy_the_losses():
    fit = fit_scaling(ranked_groups(results(SIZES[:6], [1e17 * 1.01**number for number in range(200)], noise=1)))
    assert all(SIZES[0] <= best.parameters <= SIZES[5] * (1 + 1e-9) for best in fit.budgets)


def test_a_setting_that_diverged_for_one_seed_does_not_win_on_the_other():
    def row(rate, seed, loss, status="finished"):
        return RunRow(Path("none"), {"rate": rate, "training.seed": seed}, status, loss)

    rows = [row(3, 0, 1.0), row(3, 1, 9.0, "diverged"), row(1, 0, 4.0), row(1, 1, 6.0), row(2, 0, 2.0), row(2, 1, 3.0)]
    assert [(group.point["rate"], group.mean) for group in ranked_groups(rows)] == [(2, 2.5), (1, 5.0), (3, 1.0)]


def test_runs_that_differ_in_many_ways_are_named_and_not_labelled_by_one_of_them(capsys):
    show_tables([RunRow(Path(f"runs/{value}"), dict.fromkeys("abcde", value), "finished", value) for value in (2, 1)])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[:2] for line in lines[1:3]] == [["runs/1", "1.0000"], ["runs/2", "2.0000"]]
    assert " ".join(lines[3]) == "The runs differ in a, b, c, d, e."


def test_the_plot_shows_each_runs_loss_against_tokens_and_keeps_text_as_it_is(tmp_path):
    rows = []
    for name, seed, offset in [("_a$\\b$", 0, 0), ("_a$\\b$", 1, 1), ("other", 0, 5)]:
        run = tmp_path / str(len(rows))
        run.mkdir()
        lines = [{"step": step, "train/tokens_seen": 100 * step, "train/loss": 9} for step in (3, 6, 8)]
        lines += [{"step": step, "eval/loss": offset + 8 / step} for step in (1, 2, 4, 8)]
        (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        rows.append(RunRow(run, {"model.name": name, "training.seed": seed}, "finished", offset + 1))
    axes = draw(ranked_groups(rows), None).axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[100, 8.5], [200, 4.5], [400, 2.5], [800, 1.5]]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_a$\\b$", "other"]
    write_plot([tmp_path / "plots" / "loss.svg"], rows)
    assert "_a$\\b$" in (tmp_path / "plots" / "loss.svg").read_text()


def test_the_scaling_plot_marks_the_fitted_sizes():
    groups = ranked_groups(results())
    _, _, law = draw(groups, fit_scaling(groups)).axes
    assert law.lines[1].get_ydata() == approx(list(map(best_size, BUDGETS)), rel=0.04)


def test_inspect_tabulates_finished_paused_and_released_runs(data, undisturbed, tmp_path, cli):
    paused = tinyds.train(settings(data, tmp_path / "paused", learning_rate=0.02, stop_at_step=4)).run
    released = shutil.copytree(ROOT / "tests/stored/format-1/run", tmp_path / "released")
    files = ["--csv", tmp_path / "runs.csv", "--plot", tmp_path / "runs.png"]
    status, output, _ = cli("inspect", paused, undisturbed, released, *files, "--json")
    assert status == 0 and len(json.loads(output)) == 3 and (tmp_path / "runs.png").read_bytes()[1:4] == b"PNG"
    found = {Path(row["run"]): row for row in csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())}
    whole, half = found[undisturbed], found[paused]
    assert (whole["status"], half["status"], half["training.learning_rate"]) == ("finished", "unfinished", "0.02")
    assert float(half["eval_loss"]) == curve(paused, "eval/loss")[-1] and half["parameters"] == whole["parameters"]
    assert all(2 * int(half[name]) == int(whole[name]) for name in ("tokens", "flops"))
    assert int(found[released]["flops"]) > 0
    assert cli("inspect", data, *files)[0] == 2


def test_inspect_averages_over_seeds_and_never_over_other_runs(data, undisturbed, finished, tmp_path, cli):
    other = tinyds.train(settings(data, tmp_path / "seed", seed=1, save_steps=0)).run
    losses = [curve(run, "eval/loss")[-1] for run in (undisturbed, other)]
    assert f"{sum(losses) / 2:.4f} ± {abs(losses[0] - losses[1]) / 2**0.5:.4f}" in cli("inspect", undisturbed, other)[1]
    assert "±" not in cli("inspect", undisturbed, finished)[1]


def test_a_name_that_looks_like_a_formula_stays_text_in_the_csv(undisturbed, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(undisturbed, "=1+1")
    assert cli("inspect", "=1+1", "--csv", "runs.csv")[0] == 0
    assert (tmp_path / "runs.csv").read_text().splitlines()[1].startswith("'=1+1,")
