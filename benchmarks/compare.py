"""Is it really better? Learning curves, and a table with bootstrap confidence intervals, from any run folders.

    python benchmarks/compare.py runs/pong-1 runs/pong-2 runs/pong-3 runs/paper-1 --baseline runs/paper-1
    python benchmarks/compare.py runs    # every run in a folder

Runs that differ only in seed form one row. Reads only each run's results.json, and needs no sibling file.
"""

import csv
import io
import json
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter


@dataclass
class Args:
    """Compare runs."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """run folders, or folders of them"""
    baseline: Path | None = None
    """one of the runs; every row then shows its difference from the row of this one"""
    out: Path | None = None
    """the folder for table.md, table.csv and curves.png (default: a new one under runs/)"""


RESAMPLES = 10_000
PERCENTILES = (2.5, 97.5)  # a 95% interval
CURVE_POINTS = 50  # a longer curve is averaged down to this many
# Flags that do not change what a run learns, or how well it plays.
IGNORED = {"seed", "out", "workers", "resume", "export", "trace", "save_frames", "hide_each"}
IGNORED |= {"num_states", "gif", "gif_start", "gif_game", "gif_steps"}
INPUTS = ("policy", "network", "load", "states", "focus", "detector")  # flags that may name what another run wrote
PLAYED = ("game", "variant", "hidden")  # what play.py records beside its flags


# ---- Reading runs ----


class Run(NamedTuple):
    folder: Path
    results: dict[str, Any]
    returns: np.ndarray  # [games]
    curve: list[tuple[float, np.ndarray]]  # steps, and the returns at that point


def read_results(folder: Path) -> dict[str, Any]:
    path = folder / "results.json"
    try:
        results = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error})") from None
    if not isinstance(results, dict) or not isinstance(results.get("args"), dict):
        raise ValueError(f"{path} is not a run's results, since it has no `args`")
    return results


def as_returns(returns: Any) -> np.ndarray:
    if isinstance(returns, dict) and returns:  # nsrl_blocks.py gives a mean for each start, and no single games
        returns = [sum(returns.values()) / len(returns)]
    array = np.array(returns or [], float)
    if array.ndim != 1 or not np.isfinite(array).all():
        raise ValueError("returns must be a list of finite numbers")
    return array


def read_run(folder: Path) -> Run:
    results = read_results(folder)
    try:
        returns = as_returns(results.get("returns"))
        curve = []
        for point in results.get("curve", []):
            if point["returns"]:
                curve.append((float(point["steps"]), as_returns(point["returns"])))
        if any(type(flag) is not bool for flag in results.get("cut_off", [])):
            raise ValueError("cut_off must be a list of true and false")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{folder / 'results.json'} cannot be used: {error!r}") from None
    return Run(folder, results, returns, curve)


def find_runs(paths: tuple[Path, ...]) -> list[Run]:
    """Each run once, in the order given."""
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        files = list(path.glob("results.json")) or sorted(path.glob("*/results.json"))
        if not files:
            raise ValueError(f"{path} is not a finished run or a folder of them: it has no results.json")
        for file in files:
            folders.setdefault(file.parent.resolve(), Path(os.path.abspath(file.parent)))
    return [read_run(folder) for folder in folders.values()]


# ---- Which runs differ only in seed ----


def flags(results: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: value for name, value in results["args"].items() if name not in IGNORED}
    chosen |= {name: results[name] for name in PLAYED if name in results}
    if chosen.get("game"):  # `pong` and `ALE/Pong-v5` are one game
        chosen["game"] = chosen["game"].lower().removeprefix("ale/").removesuffix("-v5").capitalize()
    return chosen


def settings(folder: Path, visited: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A run's flags. A file from another run stands as that run's settings, so each seed may have its own teacher."""
    visited = (*visited, folder.resolve())
    chosen = flags(read_results(folder))
    for name in INPUTS:
        if chosen.get(name):
            path = Path(PureWindowsPath(chosen[name]).as_posix())  # which reads either kind of slash
            recorded, file = (path, "") if name == "detector" else (path.parent, path.name)
            source = recorded if recorded.exists() else folder.parent / recorded.name  # runs move together
            if (source / "results.json").exists() and source.resolve() not in visited:
                chosen[name] = [file, settings(source, visited)]
    return chosen


def group(runs: list[Run]) -> list[list[Run]]:
    """Two runs with the same seed and inputs are no independent samples, so they go to different rows."""
    rows: dict[tuple[str, int], list[Run]] = defaultdict(list)
    repeats: dict[str, int] = defaultdict(int)
    for run in runs:
        key = json.dumps(settings(run.folder), sort_keys=True)
        seed = run.results.get("seed", run.results["args"].get("seed"))
        inputs = [run.results["args"].get(name) for name in INPUTS]
        sample = json.dumps([key, seed, inputs])
        rows[key, repeats[sample]].append(run)
        repeats[sample] += 1
    return list(rows.values())


def pattern(texts: list[str]) -> str:
    """`pong-1-seen` and `pong-2-seen` as `pong-*-seen`."""
    if len(set(texts)) == 1:
        return texts[0]
    start = os.path.commonprefix(texts).rstrip("0123456789")
    backwards = [text.removeprefix(start)[::-1] for text in texts]
    end = os.path.commonprefix(backwards)[::-1].lstrip("0123456789")
    return f"{start}*{end}"


def names(rows: list[list[Run]]) -> list[str]:
    """A name of its own for each row, from its folders."""
    patterns = [pattern([run.folder.name for run in row]) for row in rows]
    unique = []
    for index, name in enumerate(patterns):
        if patterns.count(name) > 1:
            name += f" ({patterns[: index + 1].count(name)})"
        unique.append(name)
    return unique


def differences(row: list[Run], rows: list[list[Run]]) -> str:
    """The row's values of the flags that another row of the same script sets otherwise."""
    own = flags(row[0].results)
    others = [flags(other[0].results) for other in rows]
    others = [other for other in others if other.keys() == own.keys()]
    words = []
    for name in row[0].results["args"]:
        if name in own and any(other[name] != own[name] for other in others):
            values = [str(flags(run.results)[name]) for run in row]
            words.append(f"{name}={pattern(values)}")
    return " ".join(words)


# ---- The bootstrap ----


def resampled_means(row: list[Run], rng: np.random.Generator) -> np.ndarray:
    """The row's mean in [RESAMPLES] imagined repeats. Each draws the seeds, and then the games of each seed drawn."""
    drawn = rng.integers(len(row), size=(RESAMPLES, len(row)))
    means = np.zeros(drawn.shape)
    for index, run in enumerate(row):
        places = drawn == index
        games = rng.choice(run.returns, size=(places.sum(), len(run.returns)))
        means[places] = games.mean(1)
    return means.mean(1)


def mean(row: list[Run]) -> float:
    """Every seed counts the same, however many games it played."""
    return float(np.mean([run.returns.mean() for run in row]))


def is_one_sample(row: list[Run]) -> bool:
    return len(row) == 1 and len(row[0].returns) == 1


def figures(row: list[Run], baseline: list[Run] | None) -> dict[str, Any]:
    """One line of table.csv. None is a figure that cannot be known."""
    has_games = all(isinstance(run.results["returns"], list) for run in row)
    has_cut_off = all("cut_off" in run.results for run in row)
    line: dict[str, Any] = {
        "seeds": len(row),
        "games": sum(len(run.returns) for run in row) if has_games else None,
        "cut_off": sum(sum(run.results["cut_off"]) for run in row) if has_cut_off else None,
        "mean": mean(row),
        "low": None,
        "high": None,
        "each_seed": " ".join(f"{run.returns.mean():g}" for run in row),
    }
    means = resampled_means(row, np.random.default_rng(0))
    if not is_one_sample(row):
        line["low"], line["high"] = np.percentile(means, PERCENTILES)
    if baseline:
        line |= {"difference": mean(row) - mean(baseline), "difference_low": None, "difference_high": None}
        if row is not baseline and not is_one_sample(row) and not is_one_sample(baseline):
            gaps = means - resampled_means(baseline, np.random.default_rng(1))
            line["difference_low"], line["difference_high"] = np.percentile(gaps, PERCENTILES)
    return line


# ---- The table ----


def interval(low: float | None, high: float | None, form: str) -> str:
    return "—" if low is None else f"{low:{form}} to {high:{form}}"


def markdown_cells(line: dict[str, Any]) -> dict[str, str]:
    means = [float(text) for text in line["each_seed"].split()]
    form = "z.3f" if line["games"] is None else "z.1f"  # the blocks world's returns lie close together, under 1
    cut_off = "not recorded" if line["cut_off"] is None else str(line["cut_off"])
    cells = {
        "Runs": f"`{line['runs']}`",
        "Seeds": str(line["seeds"]),
        "Games": str(line["games"] or "—"),
        "Cut off": f"**{cut_off}**" if line["cut_off"] else cut_off,
        "Mean return": format(line["mean"], form),
        "95% interval": interval(line["low"], line["high"], form),
        "Each seed": ", ".join(format(value, form) for value in means),
    }
    if "difference" in line:
        cells["Less the baseline"] = format(line["difference"], "+" + form)
        cells["Its 95% interval"] = interval(line["difference_low"], line["difference_high"], "+" + form)
    cells["Settings that differ"] = f"`{line['settings']}`" if line["settings"] else ""
    return cells


def as_markdown(lines: list[dict[str, Any]]) -> str:
    body = [markdown_cells(line) for line in lines]
    table = [list(body[0]), ["---"] * len(body[0])]
    for cells in body:
        table.append([cell.replace("|", r"\|") for cell in cells.values()])
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in table)
    text += "\nThe intervals are for the mean, from resampling the seeds and then each seed's games.\n"
    if any(line["seeds"] == 1 for line in lines):
        text += "A row of one seed covers only the luck of its games, and not that of training.\n"
    if any(line["cut_off"] for line in lines):
        text += "A game that was cut off counts with the return that it had then, which is not a final score.\n"
    return text


def as_csv(lines: list[dict[str, Any]]) -> str:
    file = io.StringIO()
    writer = csv.DictWriter(file, list(lines[0]))
    writer.writeheader()
    writer.writerows(lines)
    return file.getvalue()


# ---- The curves ----


Line = tuple[np.ndarray, np.ndarray]  # steps, and mean returns


def smoothed(curve: list[tuple[float, np.ndarray]]) -> Line:
    """Steps and mean returns, of the games in each of CURVE_POINTS equal spans of the run."""
    steps = np.concatenate([np.full(len(returns), step) for step, returns in curve])  # [games]
    returns = np.concatenate([returns for _, returns in curve])
    spans = np.ceil(CURVE_POINTS * steps / max(steps.max(), 1))
    _, span = np.unique(spans, return_inverse=True)
    games = np.bincount(span)
    return np.bincount(span, steps) / games, np.bincount(span, returns) / games


def mean_curve(curves: list[Line]) -> Line:
    """Over the steps that every seed covers, so that a seed which starts or stops does not bend it."""
    first = max(steps[0] for steps, _ in curves)
    last = min(steps[-1] for steps, _ in curves)
    grid = np.unique(np.concatenate([steps for steps, _ in curves]))
    grid = grid[(first <= grid) & (grid <= last)]
    heights = [np.interp(grid, steps, returns) for steps, returns in curves]
    return grid, np.mean(heights, axis=0)


def task(row: list[Run]) -> str:
    chosen = flags(row[0].results)
    return chosen.get("game") or chosen.get("task") or ""


def plot(rows: list[list[Run]], labels: list[str]) -> bytes:
    """A panel for each game. Seeds are thin and their mean is thick; a row with no curve is a level dashed line."""
    tasks = sorted({task(row) for row in rows if any(run.curve for run in row)})
    figure = Figure(figsize=(9, 3.5 * len(tasks)), layout="constrained")
    for place, title in enumerate(tasks, 1):
        axes = figure.add_subplot(len(tasks), 1, place)
        for row, label in zip(rows, labels, strict=True):
            if task(row) != title:
                continue
            _, drawn = axes.get_legend_handles_labels()
            colour = f"C{len(drawn)}"
            curves = [smoothed(run.curve) for run in row if run.curve]
            for curve in curves:
                axes.plot(*curve, linewidth=0.8, alpha=0.4, color=colour)
            if curves:
                axes.plot(*mean_curve(curves), ".-", linewidth=2, markersize=3, label=label, color=colour)
            elif title and all(len(run.returns) for run in row):
                axes.axhline(mean(row), linestyle="--", label=label, color=colour)
        axes.set(title=title, xlabel="steps", ylabel="return", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


# ---- The run ----


def write_file(path: Path, data: bytes) -> None:
    """Atomically: a crash or a full disk leaves the old file or the new one."""
    draft = path.with_name(path.name + ".tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def find_baseline(path: Path, rows: list[list[Run]]) -> list[Run]:
    for row in rows:
        if any(run.folder.resolve() == Path(path).resolve() for run in row):
            return row
    raise ValueError(f"--baseline {path} is not one of the scored runs to compare")


def main(args: Args) -> None:
    runs = find_runs(args.runs)
    rows = group([run for run in runs if len(run.returns) or run.curve])
    if not rows:
        raise ValueError("none of the runs has returns or a curve")
    labels = names(rows)
    scored = [[run for run in row if len(run.returns)] for row in rows]
    baseline = find_baseline(args.baseline, scored) if args.baseline else None
    lines = []
    for row, label in zip(scored, labels, strict=True):
        if row:
            differing = differences(row, list(filter(None, scored)))
            folders = " ".join(run.folder.name for run in row)
            lines.append({"runs": label, **figures(row, baseline), "settings": differing, "folders": folders})

    contents = {}
    if lines:
        contents["table.md"] = as_markdown(lines).encode()
        contents["table.csv"] = as_csv(lines).encode()
    if any(run.curve for run in runs):
        contents["curves.png"] = plot(rows, labels)
    out = Path(args.out or f"runs/compare__{time.time_ns() // 1_000_000}")
    out.mkdir(parents=True, exist_ok=True)
    for name in "table.md", "table.csv", "curves.png":  # they can be made again, so an earlier comparison is replaced
        if name in contents:
            write_file(out / name, contents[name])
        else:
            (out / name).unlink(missing_ok=True)

    if lines:
        print(as_markdown(lines))
    unscored = [run.folder.name for run in runs if not len(run.returns)]
    if unscored:
        print(f"Not in the table, having scored no games: {', '.join(unscored)}")
    if "curves.png" not in contents:
        print("No run has a learning curve.")
    print(f"Wrote {', '.join(str(out / name) for name in contents)}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
