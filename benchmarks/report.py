"""The tables and plots of docs/results.md, from the runs' results.json files. reproduce.py calls this.

A table stands between <!-- name --> and <!-- end --> on the page. A figure whose run is missing is shown as a dash.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
SEEDS, GAMES = (1, 2, 3), ("pong", "boxing")
TASKS, REASONERS = ("UNSTACK", "STACK", "ON"), ("attention", "chains", "mlp")
EMPTY = "—"
# The SCoBots paper's Table 1. Columns: full with 2 layers and with 1, then pruned with 2 and with 1.
TABLE_1 = {
    ("pong", "ram", "network"): (17.4, 17.0, 19.0, 14.6),
    ("pong", "ram", "ECLAIRE"): (4.8, -15.8, 15.0, 10.6),
    ("pong", "pixels", "network"): (16.8, 5.4, 16.8, -1.0),
    ("pong", "pixels", "ECLAIRE"): (-7.6, -3.2, 14.4, -3.8),
    ("boxing", "ram", "network"): (93.0, 97.0, 78.8, 47.4),
    ("boxing", "ram", "ECLAIRE"): (91.2, 77.4, 67.2, 46.0),
    ("boxing", "pixels", "network"): (65.0, 56.8, 39.8, 38.4),
    ("boxing", "pixels", "ECLAIRE"): (51.8, 9.2, 37.8, 38.2),
}
# The NSRL paper's Table 2, in the order of nsrl_blocks.py's rows.
TABLE_2 = {
    "UNSTACK": {"abcd": 0.939, "abdc": 0.939, "ba/cd": 0.960, "abcde": 0.919, "abcdef": 0.894, "abcdefg": 0.864},
    "STACK": {"a/b/c/d": 0.940, "a/b/d/c": 0.940, "ab/dc": 0.939, "a/b/c/d/e": 0.917,
              "a/b/c/d/e/f": 0.878, "a/b/c/d/e/f/g": 0.826},
    "ON": {"abcd": 0.917, "abdc": 0.907, "acbd": 0.916, "abcde": 0.888, "abcdef": 0.852, "abcdefg": 0.798},
}  # fmt: skip

Get = Callable[[Any], Any]  # a figure of a results.json


def score(run: Any) -> float:
    return float(np.mean(run["returns"]))


def key(*path: str) -> Get:
    return lambda run: key(*path[1:])(run[path[0]]) if path else run


def markdown(header: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = [header.split("|"), ["---"] * len(header.split("|")), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


class Report:
    def __init__(self, folder: Path) -> None:
        self.runs = {path.parent.name: json.loads(path.read_bytes()) for path in folder.glob("*/results.json")}
        self.folder = folder

    def one(self, name: str, get: Get = score, form: str = ".1f") -> str:
        return format(get(self.runs[name]), form) if name in self.runs else EMPTY

    def each(self, name: str, get: Get = score, form: str = ".1f") -> str:
        """Every seed's figure. `name` has {} in place of the seed."""
        return ", ".join(self.one(name.format(seed), get, form) for seed in SEEDS)

    def mean(self, names: Iterable[str], get: Get = score, form: str = ".1f") -> str:
        runs = [self.runs.get(name) for name in names]
        return format(np.mean([get(run) for run in runs]), form) if all(runs) else EMPTY

    def seeds(self, name: str, get: Get = score, form: str = ".1f") -> str:
        return f"**{self.mean(map(name.format, SEEDS), get, form)}** ({self.each(name, get, form)})"

    def cost(self, name: str) -> list[str]:
        """Steps and minutes: of each seed, if there are several."""
        show = self.each if "{}" in name else self.one
        return [show(name, lambda run: run["steps"] / 1e6), show(name, lambda run: run["train_seconds"] / 60, ".0f")]

    def scores(self) -> str:
        rows = [
            ("pong-{}", "--game Pong --pruned", 19.0),
            ("boxing-{}", "--game Boxing", 97.0),
            ("boxing-pruned", "--game Boxing --pruned", 78.8),
            ("pong-paper", "--game Pong --pruned --paper", 19.0),
            ("pong-pixels", "--game Pong --pruned --detector pretrained/Pong --total-timesteps 2000000", 16.8),
            ("boxing-pixels", "--game Boxing --detector pretrained/Boxing --total-timesteps 1000000", 65.0),
        ]
        return markdown(
            "`python ppo_scobot.py`|Million steps|Minutes|Score|Paper",
            [
                [f"`{flags}`", *self.cost(n), (self.seeds if "{}" in n else self.one)(n), paper]
                for n, flags, paper in rows
            ],
        )

    def crossed(self) -> str:
        rows = [[game.title(), self.one(f"{game}-1"), self.one(f"cross-{game}")] for game in GAMES]
        return markdown("Seed 1's network|From RAM|From pixels", rows)

    def refined(self) -> str:
        rows = []
        for game, paper in ("pong", (15.0, 14.4)), ("boxing", (91.2, 51.8)):
            for name, source, best in zip(
                [f"refine-{game}-{{}}", f"refine-{game}-pixels"], ["RAM", "pixels"], paper, strict=True
            ):
                many = source == "RAM"
                sizes = [(self.each if many else self.one)(name, key(each), "d") for each in ("rules", "numbers")]
                played = [self.seeds(name), self.seeds(f"{name}-seen")] if many else ["", self.one(name)]
                rows.append([game.title(), source, *sizes, *self.cost(name), *played, best])
        header = "Game|Learned from|Rules|Numbers|Million steps|Minutes|Score from RAM|Score from pixels|Paper's rules"
        return markdown(header, rows)

    def eclaire(self) -> str:
        rows = []
        for game, (kind, label, path) in itertools.product(
            GAMES, [("rules", "ECLAIRE", []), ("tree", "one plain tree", ["tree"])]
        ):
            columns = ("rules", ","), ("conditions", ","), ("fidelity", ".1%")
            sizes = [self.one(f"eclaire-{game}", key(*path, name), form) for name, form in columns]
            rows.append([game.title(), label, *sizes, self.one(f"eclaire-{game}-{kind}")])
        return markdown("Game|Method|Rules|Conditions|Held-out fidelity|Score", rows)

    def table1(self, prefix: str = "table1") -> str:
        rows = []
        for (game, source, policy), published in TABLE_1.items():
            names = (f"{prefix}-{game}-{kind}-{layers}-{source}" for kind in ("full", "pruned") for layers in (2, 1))
            ours = [self.one(name + "-eclaire-rules" * (policy == "ECLAIRE")) for name in names]
            cells = [f"{here} ({paper})" for here, paper in zip(ours, published, strict=True)]
            rows.append([game.title(), "RAM" if source == "ram" else "detector", policy, *cells])
        table = markdown("Game|Objects|Policy|Full, 2 layers|Full, 1 layer|Pruned, 2 layers|Pruned, 1 layer", rows)
        if prefix == "table1" and any(name.startswith("table1-paper") for name in self.runs):
            table += f"\n\nWith `--paper`:\n\n{self.table1('table1-paper')}"
        return table

    def unseen(self) -> str:
        rows = []
        for game, *published in ("freeway", 32.9, 29.8), ("bowling", 137.5, 148.4):
            sizes = [self.one(f"refine-{game}-pixels", key(each), "d") for each in ("rules", "numbers")]
            scores = [self.one(f"{game}-pixels"), self.one(f"refine-{game}-pixels")]
            rows.append(
                [game.title(), self.one(f"det-{game}-1-random", key("f_score"), ".3f"), *scores, *sizes, *published]
            )
        return markdown(
            "Game|Detector's F-score|Network|Refined rules|Rules|Numbers|SCoBots' network|SCoBots' tree", rows
        )

    def detectors(self) -> str:
        hardest = {"pong": ("ball's recall", "Ball", "recall"), "skiing": ("player's F-score", "Player", "f_score")}
        rows = []
        for game, frames in [*itertools.product(GAMES, ["random", "agent"]), ("skiing", "random")]:
            name, note = f"det-{game}-{{}}-{frames}", ""
            if game in hardest:
                note = f"{hardest[game][0]} {self.seeds(name, key('classes', *hardest[game][1:]), '.3f')}"
            figures = self.seeds(name, key("f_score"), ".3f"), self.seeds(name, key("center_error"), ".2f")
            rows.append([game.title(), "random play" if frames == "random" else "the agent's play", *figures, note])
        rows.append(["Pong, plain SPACE", "random play", self.one("plain-pong-random", key("f_score"), ".3f"), "", ""])
        return markdown("Game|Frames|F-score|Centre error, in pixels|Hardest object", rows)

    def blocks(self) -> str:
        rows = []
        for task, start in [(name, row) for name in TASKS for row in TABLE_2[name]]:
            ours = [
                self.mean((f"blocks-{task}-{r}-{s}" for s in SEEDS), key("returns", start), ".3f") for r in REASONERS
            ]
            optimum = self.one(f"blocks-{task}-chains-1", key("optimal", start), ".3f")
            rows.append([task, start, optimum, f"{TABLE_2[task][start]:.3f}", *ours])

        def overall(reasoner: str, seeds: Iterable[int], figure: str = "returns") -> str:
            names = (f"blocks-{task}-{reasoner}-{seed}" for task in TASKS for seed in seeds)
            return self.mean(names, lambda run: np.mean(list(run[figure].values())), ".3f")

        means = [f"**{overall(r, SEEDS)}** ({', '.join(overall(r, [s]) for s in SEEDS)})" for r in REASONERS]
        paper = np.mean([list(each.values()) for each in TABLE_2.values()])
        rows.append(["Mean", "", overall("chains", [1], "optimal"), f"{paper:.3f}", *means])
        times = [
            self.mean((f"blocks-{t}-{r}-{s}" for t in TASKS for s in SEEDS), key("train_seconds"), ".0f")
            for r in REASONERS
        ]
        return markdown(
            "Task|Start|Optimum|Paper|attention|chains|mlp", [*rows, ["Seconds to train", "", "", "", *times]]
        )

    def montezuma(self) -> str:
        def solved_at(run: Any) -> str:
            steps = [point["steps"] for point in run["curve"] if point["returns"].count(400) >= 27]
            return f"{steps[0] // 1000}k" if steps else "never"

        columns: list[tuple[Get, str]] = [
            (solved_at, ""),
            (lambda run: run["returns"].count(400), "d"),
            (score, ".0f"),
            (lambda run: np.mean(run["untrained_meta_returns"]), ".0f"),
            (lambda run: run["train_seconds"] / 60, ".1f"),
        ]
        rows = [
            [label, *((self.each if "{}" in name else self.one)(f"montezuma-{name}", *column) for column in columns)]
            for name, label in [
                ("attention-{}", "NSRL"),
                ("mlp-{}", "h-DQN"),
                ("sticky", "NSRL, sticky actions 0.25"),
                ("sticky-long", "the same, for 600,000 steps"),
            ]
        ]
        header = "Agent|Steps until 27 score 400|400s at the end|Score|With an untrained meta-controller|Minutes"
        return markdown(header, rows)

    def scaling(self) -> str:
        path, rows = self.folder / "scaling.json", []
        for script, run in json.loads(path.read_bytes()).items() if path.exists() else ():
            seconds = [f"{run[size]['s']:.1f}" for size in ("help", "least", "small", "large")]
            memory = f"{run['small']['MB']:.0f}, {run['large']['MB']:.0f}"
            rows.append([f"`{script}`", f"{run['size']:,} {run['unit']}", *seconds, memory])
        return markdown("Script|Small input|`--help`|Least input|Small|Ten times that|MB, small and ten times", rows)

    def plot_sizes(self, path: Path) -> None:
        figure = Figure(figsize=(9, 3.3), layout="constrained")
        for axes, game, (inputs, actions) in zip(figure.subplots(1, 2), GAMES, [(36, 4), (45, 18)], strict=True):
            # A point is a label, the run with its size, how to count that, and the run with its score.
            points: list[tuple[str, str, Get, str]] = [
                *(("refined", f"refine-{game}-{s}", key("numbers"), f"refine-{game}-{s}") for s in SEEDS),
                ("network", f"{game}-1", lambda _, n=inputs, m=actions: 64 * (n + 1) + 65 * (64 + m), f"{game}-1"),
                ("plain tree", f"eclaire-{game}", key("tree", "conditions"), f"eclaire-{game}-tree"),
                ("ECLAIRE", f"eclaire-{game}", key("conditions"), f"eclaire-{game}-rules"),
            ]
            for colour, (label, group) in enumerate(itertools.groupby(points, lambda point: point[0])):
                xy = [
                    (count(self.runs[a]), score(self.runs[b])) for _, a, count, b in group if {a, b} <= set(self.runs)
                ]
                axes.scatter(*np.reshape(xy, (-1, 2)).T, color=f"C{colour}", marker="osD^"[colour], label=label)
            paper = max(TABLE_1[game, "ram", "ECLAIRE"])
            axes.axhline(paper, color="grey", linestyle=":", label="the paper's best rules")
            axes.set(title=game.title(), xscale="log", xlim=(10, 1e5), ylabel="score")
            axes.set_xlabel("numbers in the policy")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.savefig(path, dpi=100)

    def plot_curves(self, path: Path) -> None:
        figure = Figure(figsize=(9, 3), layout="constrained")
        for axes, meta, title in zip(
            figure.subplots(1, 2, sharey=True), ["attention", "mlp"], ["NSRL", "h-DQN"], strict=True
        ):
            for seed in SEEDS:
                curve = self.runs.get(f"montezuma-{meta}-{seed}", {}).get("curve", [])
                axes.plot([each["steps"] / 1000 for each in curve], list(map(score, curve)), ".-", label=f"seed {seed}")
            axes.set(title=title, xlabel="thousand steps", ylabel="mean score of 30 episodes", ylim=(-15, 415))
            axes.label_outer()
        axes.legend(frameon=False, loc="lower right")
        figure.savefig(path, dpi=100)


def write_page(results: Path, folder: Path) -> Path:
    report, page = Report(results), (ROOT / "docs" / "results.md").read_text("utf-8")
    page = re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda block: f"<!-- {block[1]} -->\n\n{getattr(report, block[1])()}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )
    (folder / "images").mkdir(parents=True, exist_ok=True)
    report.plot_sizes(folder / "images" / "score_by_size.png")
    report.plot_curves(folder / "images" / "montezuma_curves.png")
    (folder / "results.md").write_text(page, "utf-8")
    return folder / "results.md"
