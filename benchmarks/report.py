"""The tables and plots of docs/results.md, from the runs' results.json files. reproduce.py calls this.

A table stands between <!-- name --> and <!-- end --> on the page. A figure whose run is missing is shown as a dash.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import compare
import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
SEEDS, GAMES = (1, 2, 3), ("pong", "boxing")
TASKS, REASONERS = ("UNSTACK", "STACK", "ON"), ("attention", "mlp")
EMPTY = "—"
DETECTION = "Precision|Recall|F-score|Centre error, in pixels"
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
# The best published rules or tree (Grandien et al. 2024 in Pong and Boxing, otherwise Delfosse et al. 2024's tree of
# depth 7), and the human score (DeepMind's dqn_zoo).
PUBLISHED = {
    "Pong": (15.0, 14.6),
    "Boxing": (91.2, 12.1),
    "Freeway": (29.8, 29.6),
    "Bowling": (148.4, 160.7),
    "Skiing": (-6629, -4337),
    "Tennis": (0.0, -8.3),
    "Asterix": (4600, 8503),
    "Kangaroo": (4140, 3035),
    "Seaquest": (692, 42055),
}
# SCoBots' best network, after 20M steps (Delfosse et al. 2024).
SCOBOTS = {
    "Pong": 17.5,
    "Boxing": 97.1,
    "Freeway": 32.9,
    "Bowling": 137.5,
    "Skiing": -6531,
    "Tennis": 2.4,
    "Asterix": 5080,
    "Kangaroo": 4050,
    "Seaquest": 2411,
}
PPO_GAMES = ("Pong", "Boxing", "Asterix", "Seaquest", "Freeway")
PPO_ABLATIONS = {  # what is left out, the command, and the games that it is run in
    "nothing": ("nothing", "ppo_scobot.py", PPO_GAMES),
    "history": ("past actions and rewards", "benchmarks/ppo_ablations.py history", PPO_GAMES[:4]),
    "aversion": ("loss aversion", "ppo_scobot.py --loss-aversion 1", ("Pong", "Boxing")),
    "scaling": ("standardising and the square root", "ppo_scobot.py --no-norm-reward", PPO_GAMES),
    "root": ("the square root alone", "benchmarks/ppo_ablations.py root", ("Boxing", "Asterix", "Seaquest")),
    "soap": ("SOAP, for Adam", "ppo_scobot.py --no-soap", PPO_GAMES[:4]),
}
CLOSE_CALLS = ("root", "soap")  # these are also left out of whole runs of Asterix, with every seed
ABLATIONS = {
    "nothing": "nothing",
    "race": "the race: every child plays to the end",
    "replays": "replays: one game each",
    "families": "families: only the best breeds",
    "large-moves": "the four large moves",
}
ADVISED = ("Pong", "Boxing", "Tennis", "Asterix")  # games in which the pretrained network beats the plain rules
ABLATED_GAMES = ("Bowling", "Skiing")
DETECTOR_ABLATIONS = {  # what is left out, and the command
    "nothing": ("nothing", "space_moc.py"),
    "elbo": ("the ELBO", "benchmarks/detector_ablations.py elbo"),
    "continuity": ("continuity", "benchmarks/detector_ablations.py continuity"),
    "pixel-losses": ("cross-entropy and pixels, for the paper's squared errors", "space_moc.py --no-pixel-losses"),
    "motion-floor": ("the floor under motion's weight", "space_moc.py --motion-floor 0"),
}
PIPELINES = ("Pong", "Boxing", "Tennis", "Kangaroo")  # from pixels to a network to rules
SHIPPED = {"Boxing": 3, "Bowling": 2, "Tennis": 2, "Kangaroo": "shipped"}  # the run of pretrained/'s rules, if not 1
# The NSRL paper's Table 2, in the order of nsrl_blocks.py's rows.
TABLE_2 = {
    "UNSTACK": {"abcd": 0.939, "abdc": 0.939, "ba/cd": 0.960, "abcde": 0.919, "abcdef": 0.894, "abcdefg": 0.864},
    "STACK": {
        "a/b/c/d": 0.940,
        "a/b/d/c": 0.940,
        "ab/dc": 0.939,
        "a/b/c/d/e": 0.917,
        "a/b/c/d/e/f": 0.878,
        "a/b/c/d/e/f/g": 0.826,
    },
    "ON": {"abcd": 0.917, "abdc": 0.907, "acbd": 0.916, "abcde": 0.888, "abcdef": 0.852, "abcdefg": 0.798},
}
# The bodies of that paper's rules for Blocks World, in Table 4, as nsrl_blocks.py would print them.
TABLE_4 = (
    "GoalOn(X,Y)",
    "Top(X) ∧ On(X,Z) ∧ On(Z,Y)",
    "On(X,Z) ∧ On(Z,W) ∧ On(W,Y)",
    "Top(X) ∧ GoalOn(X,Y) ∧ Top(Y)",
    "On(X,Z) ∧ GoalOn(Z,W) ∧ On(W,V) ∧ On(V,Y)",
)
SUREST = 3  # rules shown for each task
HIDDEN = 64  # units in each of an actor's two layers
SHAPES = {"pong": (22, 4), "boxing": (23, 18)}  # each actor's features and actions
SOLVED, MOST_GAMES = 400, 27  # the score for Montezuma's first room, and nine in ten of the 30 games

Get = Callable[[Any], Any]  # a figure of a results.json


class Audit(NamedTuple):
    """A policy in a changed game."""

    name: str
    policy: str  # its file, where @name is that run's folder
    learned_in: str  # the run that scored it in the normal game
    change: str
    repair: str = ""  # a command, to which the change is added


LAZY, STOPPED, SWITCHED = (f"--modification {name}" for name in ("lazy_enemy", "stopped_cars", "switched_sides"))
FREEWAY = "ppo_scobot.py --game Freeway --focus benchmarks/freeway_focus.toml --total-timesteps 200000"
BOXING = "ppo_scobot.py --game Boxing --total-timesteps 500000"


def shipped(game: str) -> str:
    """The run that found the game's pretrained rules."""
    return f"plain-{game.lower()}-{SHIPPED.get(game, 1)}"


def rules_audit(name: str, game: str, change: str) -> Audit:
    policy = f"pretrained/{game}/rules.txt"
    return Audit(name, policy, shipped(game), change, f"refine_rules.py --policy {policy} --total-timesteps 250000")


AUDITS = {
    "Pong: a network that sees the enemy": Audit(
        "audit-pong-enemy-lazy", "pretrained/Pong/sees_enemy.pt", "audit-pong-enemy", LAZY
    ),
    "Pong: the pruned network": Audit("audit-pong-pruned-lazy", "pretrained/Pong/agent.pt", "pong-1", LAZY),
    "Pong: plain rules": Audit("audit-pong-rules-lazy", "pretrained/Pong/rules.txt", shipped("Pong"), LAZY),
    "Pong: the same rules": rules_audit("audit-pong-rules-hard", "Pong", "--difficulty 3"),
    "Freeway: a network": Audit("audit-freeway-network", "@freeway/agent.pt", "freeway", STOPPED, FREEWAY),
    "Freeway: plain rules": rules_audit("audit-freeway-rules", "Freeway", STOPPED),
    "Boxing: the network": Audit("audit-boxing-network", "pretrained/Boxing/agent.pt", "boxing-1", SWITCHED, BOXING),
    "Boxing: plain rules": rules_audit("audit-boxing-rules", "Boxing", SWITCHED),
}


def score(run: Any) -> float:
    return float(np.mean(run["returns"]))


def key(*path: str) -> Get:
    def get(figure: Any) -> Any:
        for name in path:
            figure = figure[name]
        return figure

    return get


def constant(value: Any) -> Get:
    return lambda run: value


def mean_return(*path: str) -> Get:
    """Over the rows of a task in Table 2."""
    return lambda run: np.mean([*key(*path, "returns")(run).values()])


def number_form(game: str) -> str:
    """Large scores need no decimals."""
    return "z,.1f" if abs(SCOBOTS[game]) < 200 else ",.0f"


def network_size(inputs: int, actions: int) -> int:
    """Its weights and biases."""
    return (inputs + 1) * HIDDEN + (HIDDEN + 1) * (HIDDEN + actions)


def markdown(header: str, rows: Iterable[Iterable[Any]]) -> str:
    columns = header.split("|")
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


class Report:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.runs = {}
        for path in folder.glob("*/results.json"):
            self.runs[path.parent.name] = json.loads(path.read_bytes())

    def one(self, name: str, get: Get = score, form: str = ".1f") -> str:
        return format(get(self.runs[name]), form) if name in self.runs else EMPTY

    def each(self, name: str, get: Get = score, form: str = ".1f") -> str:
        """Every seed's figure. `name` has {} in place of the seed."""
        return ", ".join(self.one(name.format(seed), get, form) for seed in SEEDS)

    def one_or_each(self, name: str, get: Get = score, form: str = ".1f") -> str:
        show = self.each if "{}" in name else self.one
        return show(name, get, form)

    def mean(self, names: Iterable[str], get: Get = score, form: str = ".1f") -> str:
        runs = [self.runs.get(name) for name in names]
        if not all(runs):
            return EMPTY
        return format(np.mean([get(run) for run in runs]), form)

    def seeds(self, name: str, get: Get = score, form: str = ".1f") -> str:
        mean = self.mean(map(name.format, SEEDS), get, form)
        return f"**{mean}** ({self.each(name, get, form)})"

    def paper_pong(self) -> str:
        row = [self.interval(["pong-paper"]), "19.0 ± 1.9"]
        return markdown("`ppo_scobot.py --game Pong --pruned --paper`|Paper", [row])

    def over_seeds(self, name: str, form: str) -> list[str]:
        """The mean with its interval, and each seed's score. `name` has {} in place of the seed."""
        seeds = " / ".join(self.one(name.format(seed), form=form) for seed in SEEDS)
        return [self.interval(map(name.format, SEEDS), form), seeds]

    def scores(self) -> str:
        rows = []
        for game, (_, human) in PUBLISHED.items():
            form = number_form(game)
            ours = self.over_seeds(f"{game.lower()}-{{}}", form)
            rows.append([game, *ours, format(SCOBOTS[game], form), format(human, form)])
        return markdown("Game|Mean score (95% interval)|Each seed|SCoBots' best network|Human", rows)

    def ppo_ablations(self) -> str:
        rows = []
        for part, (label, _, games) in PPO_ABLATIONS.items():
            scores = {game: self.one(f"ppo-without-{part}-{game.lower()}", form=number_form(game)) for game in games}
            rows.append([label, *(scores.get(game, "") for game in PPO_GAMES)])
        return markdown("|".join(["Left out", *PPO_GAMES]), rows)

    def close_calls(self) -> str:
        rows = [["nothing", *self.over_seeds("asterix-{}", ",.0f")]]
        for part in CLOSE_CALLS:
            label, _, _ = PPO_ABLATIONS[part]
            rows.append([label, *self.over_seeds(f"ppo-long-{part}-asterix-{{}}", ",.0f")])
        return markdown("Left out|Asterix (95% interval)|Each seed", rows)

    def crossed(self) -> str:
        rows = []
        for game in GAMES:
            rows.append([game.title(), self.one(f"{game}-1"), self.one(f"cross-{game}")])
        return markdown("Seed 1's network|From RAM|From pixels", rows)

    def interval(self, names: Iterable[str], form: str = ",.1f") -> str:
        """The mean return and its 95% interval, as compare.py gives them."""
        runs = [compare.read_run(self.folder / name) for name in names if name in self.runs]
        if not runs:
            return EMPTY
        figures = compare.figures(runs, baseline=None)
        text = f"{figures['mean']:{form}} ({compare.interval(figures['low'], figures['high'], form)})"
        return f"{text}, {figures['cut_off']} cut off" if figures["cut_off"] else text

    def plain(self) -> str:
        rows = []
        for game, published in PUBLISHED.items():
            name = f"plain-{game.lower()}-{{}}"
            form = number_form(game)
            sizes = [self.each(name, key(size), "d") for size in ("rules", "conditions")]
            scores = self.over_seeds(name, form)
            rows.append([game, *sizes, *scores, *(format(figure, form) for figure in published)])
        header = "Game|Rules|Conditions|Mean score (95% interval)|Each seed|Published rules|Human"
        return markdown(header, rows)

    def gain(self, game: str, run: str, reference: str) -> str:
        """A run's gain over random play, as a share of another's."""
        names = run, reference, f"random-{game.lower()}"
        if not all(name in self.runs for name in names):
            return EMPTY
        ours, theirs, at_random = (score(self.runs[name]) for name in names)
        return f"{(ours - at_random) / (theirs - at_random):z.0%}"

    def plain_from_pixels(self) -> str:
        rows = []
        for game in PUBLISHED:
            form = number_form(game)
            at_random = self.one(f"random-{game.lower()}", form=form)
            ram, pixels = shipped(game), f"seen-{game.lower()}"
            scores = self.interval([ram], form), self.interval([pixels], form)
            rows.append([game, at_random, *scores, self.gain(game, pixels, ram)])
        return markdown("Game|Random play|Rules from RAM|The same from pixels|Share of the gain", rows)

    def advised(self) -> str:
        rows = []
        for game in ADVISED:
            form = number_form(game)
            alone = self.mean([f"plain-{game.lower()}-{seed}" for seed in SEEDS], form=form)
            rows.append([game, alone, *self.over_seeds(f"advised-{game.lower()}-{{}}", form)])
        return markdown("Game|No adviser|With it (95% interval)|Each seed", rows)

    def ablations(self) -> str:
        rows = []
        for part, label in ABLATIONS.items():
            rows.append([label, *(self.one(f"without-{part}-{game.lower()}", form=",.0f") for game in ABLATED_GAMES)])
        return markdown("|".join(["Left out", *ABLATED_GAMES]), rows)

    def audit(self) -> str:
        rows = []
        for label, row in AUDITS.items():
            change = f"`{row.change.removeprefix('--modification ')}`"
            repaired = self.interval([f"{row.name}-repaired"]) if row.repair else ""
            rows.append([label, change, self.one(row.learned_in), self.interval([row.name]), repaired])
        return markdown("Policy|Change|Normal game|Changed game|After repair", rows)

    def eclaire(self) -> str:
        methods = [("rules", "ECLAIRE", []), ("tree", "one tree", ["tree"])]
        columns = [("rules", ","), ("conditions", ","), ("fidelity", ".1%")]
        rows = []
        for game, (kind, label, path) in itertools.product(GAMES, methods):
            sizes = [self.one(f"eclaire-{game}", key(*path, name), form) for name, form in columns]
            rows.append([game.title(), label, *sizes, self.one(f"eclaire-{game}-{kind}")])
        return markdown("Game|Method|Rules|Conditions|Held-out fidelity|Score", rows)

    def table1(self, prefix: str = "table1") -> str:
        columns = list(itertools.product(["full", "pruned"], [2, 1]))
        rows = []
        for (game, source, policy), published in TABLE_1.items():
            row = [game.title(), "RAM" if source == "ram" else "detector", policy]
            for (kind, layers), paper in zip(columns, published, strict=True):
                name = f"{prefix}-{game}-{kind}-{layers}-{source}"
                if policy == "ECLAIRE":
                    name += "-eclaire-rules"
                row.append(f"{self.one(name)} ({paper})")
            rows.append(row)
        table = markdown("Game|Objects|Policy|Full, 2 layers|Full, 1 layer|Pruned, 2 layers|Pruned, 1 layer", rows)
        if prefix == "table1" and any(name.startswith("table1-paper") for name in self.runs):
            table += f"\n\nWith `--paper`:\n\n{self.table1('table1-paper')}"
        return table

    def pixels(self) -> str:
        rows = []
        for game in PIPELINES:
            name = game.lower()
            from_ram = {"network": f"{name}-1", "rules": f"plain-{name}-1", "alone": f"plain-{name}-1"}
            row = [game, self.one(f"pixels-{name}-network", lambda run: run["steps"] / 1e6)]
            for stage, ram in from_ram.items():
                pixels = f"pixels-{name}-{stage}"
                row.append(f"{self.one(pixels, form=number_form(game))} ({self.gain(game, pixels, ram)})")
            rows.append(row)
        return markdown(
            "Game|The network's million steps|Network|Rules, with it as adviser|Rules, with no adviser", rows
        )

    def detection(self, name: str) -> list[str]:
        """Of the objects that move."""
        forms = {"precision": ".3f", "recall": ".3f", "f_score": ".3f", "center_error": ".2f"}
        return [self.one(f"{name}-score", key("moving", figure), form) for figure, form in forms.items()]

    def detectors(self) -> str:
        rows = [[game, *self.detection(f"det-{game.lower()}")] for game in PUBLISHED]
        return markdown(f"Game|{DETECTION}", rows)

    def paper_detector(self) -> str:
        return markdown(f"Game|{DETECTION}", [["Pong", *self.detection("det-pong-paper")]])

    def detector_ablations(self) -> str:
        rows = []
        for part, (label, _) in DETECTOR_ABLATIONS.items():
            rows.append([label, *self.detection(f"det-tennis-without-{part}")])
        return markdown(f"Left out|{DETECTION}", rows)

    def blocks(self) -> str:
        def names(reasoner: str, tasks: Iterable[str] = TASKS, seeds: Iterable[int] = SEEDS) -> list[str]:
            return [f"blocks-{task}-{reasoner}-{seed}" for task, seed in itertools.product(tasks, seeds)]

        def overall(runs: list[str], figure: str = "returns") -> str:
            return self.mean(runs, lambda run: np.mean([*run[figure].values()]), ".3f")

        columns = {"paper": [1], "attention": SEEDS, "mlp": SEEDS}
        rows = []
        for task in TASKS:
            for start, paper in TABLE_2[task].items():
                optimum = self.one(f"blocks-{task}-attention-1", key("optimal", start), ".3f")
                row = [task, start, optimum, f"{paper:.3f}"]
                for reasoner, seeds in columns.items():
                    row.append(self.mean(names(reasoner, [task], seeds), key("returns", start), ".3f"))
                rows.append(row)

        optimum = overall(names("attention", seeds=[1]), "optimal")
        published = np.mean([list(starts.values()) for starts in TABLE_2.values()])
        means = ["Mean", "", optimum, f"{published:.3f}", overall(names("paper", seeds=[1]))]
        for reasoner in REASONERS:
            by_seed = [overall(names(reasoner, seeds=[seed])) for seed in SEEDS]
            means.append(f"**{overall(names(reasoner))}** ({', '.join(by_seed)})")
        return markdown("Task|Start|Optimum|Paper|`--paper`|attention|mlp", [*rows, means])

    def blocks_rules(self) -> str:
        def solved(run: Any) -> int:
            return sum(size["solved"] for size in run["large"].values())

        columns: list[tuple[Get, str]] = [
            (lambda run: len(run["rules"]), "d"),
            (key("agreement"), ".0%"),
            (mean_return(), ".3f"),
            (mean_return("rules_alone"), ".3f"),
            (mean_return("uniform_attention"), ".2f"),
            (solved, "d"),
        ]
        rows = []
        for task in TASKS:
            rows.append([task, *(self.each(f"blocks-{task}-attention-{{}}", get, form) for get, form in columns)])
        header = "Task|Rules|Agreement|Return|Rules alone|Uniform attention|Large worlds solved, of 90"
        return markdown(header, rows)

    def blocks_paper(self) -> str:
        def attended(run: Any) -> list[str]:
            return [line.strip() for line in run["rules"] if float(line.split()[0]) > 0]

        def surest(run: Any) -> str:
            return "<br>".join(f"`{line}`" for line in attended(run)[:SUREST])

        def in_table_4(run: Any) -> str:
            printed = [line.partition("← ")[2].removesuffix(" ∧ X ≠ Y") for line in attended(run)]
            found = [str(number) for number, body in enumerate(TABLE_4, 1) if body in printed]
            return ", ".join(found) or "none"

        columns: list[tuple[Get, str]] = [
            (lambda run: run["args"]["total_timesteps"], ","),
            (mean_return(), ".3f"),
            (mean_return("uniform_attention"), ".3f"),
            (key("agreement"), ".0%"),
            (surest, ""),
            (in_table_4, ""),
        ]
        rows = []
        for task in TASKS:
            rows.append([task, *(self.one(f"blocks-{task}-paper-1", get, form) for get, form in columns)])
        header = "Task|Moves|Return|Uniform attention|Agreement|Surest rules, with their attention|Of Table 4's"
        table_4 = [f"{number}. `Move(X,Y) ← {body}`" for number, body in enumerate(TABLE_4, 1)]
        return "\n".join([markdown(header, rows), "", "Table 4 of the paper, in our notation:", "", *table_4])

    def montezuma(self) -> str:
        def solved_at(*counted: str) -> Get:
            def get(run: Any) -> str:
                for point in run["curve"]:
                    if point["returns"].count(SOLVED) >= MOST_GAMES:
                        return f"{sum(point[name] for name in counted) // 1000}k"
                return "never"

            return get

        def agreement(run: Any) -> str:
            return format(run["agreement"], ".0%") if "agreement" in run else "n/a"

        columns: list[tuple[Get, str]] = [
            (solved_at("steps"), ""),
            (solved_at("steps", "selection_steps"), ""),
            (lambda run: run["curve"][-1]["returns"].count(SOLVED), "d"),
            (lambda run: run["returns"].count(SOLVED), "d"),
            (lambda run: run["late_start_returns"].count(SOLVED), "d"),
            (lambda run: np.mean(run["untrained_meta_returns"]), ".0f"),
            (agreement, ""),
        ]
        agents = [
            ("attention-{}", "NSRL"),
            ("mlp-1", "h-DQN: `--meta mlp`"),
            ("pixels", "NSRL, `--controller pixels`"),
        ]
        rows = []
        for name, label in agents:
            cells = [self.one_or_each(f"montezuma-{name}", get, form) for get, form in columns]
            rows.append([label, *cells])
        header = "Agent|Steps until 27 score 400|With the evaluations' steps|400s, last agent|400s, kept agent"
        header += "|400s, late starts|Untrained meta-controller|Agreement"
        return markdown(header, rows)

    def speed(self) -> str:
        path = self.folder / "speed.json"
        games = json.loads(path.read_bytes()) if path.exists() else {}
        rows = []
        for game, run in games.items():
            bare, ours = run["bare emulator, steps/s"], run["ours, steps/s"]
            baseline = run["stable-baselines3, steps/s"]
            row = [game, f"{bare:,.0f}", f"{ours:,.0f}", f"{ours / bare:.0%}", f"{ours / baseline:.1f}"]
            rows.append([*row, f"{run['ours, MB']:,}"])
        header = "Game|Bare emulator|`ppo_scobot.py`|Its share|Times stable-baselines3|MB"
        return markdown(header, rows)

    def speed_from_pixels(self) -> str:
        path = self.folder / "speed_pixels.json"
        games = json.loads(path.read_bytes()) if path.exists() else {}
        rows = []
        for game, run in games.items():
            bare, ours = run["bare emulator, steps/s"], run["ours from pixels, steps/s"]
            rows.append([game, f"{bare:,.0f}", f"{ours:,.0f}", f"{ours / bare:.0%}"])
        return markdown("Game|Bare emulator|From pixels|Its share", rows)

    def scaling(self) -> str:
        path = self.folder / "scaling.json"
        scripts = json.loads(path.read_bytes()) if path.exists() else {}
        rows = []
        for script, run in scripts.items():
            seconds = [f"{run[size]['s']:.1f}" for size in ("help", "least", "small", "large")]
            memory = f"{run['small']['MB']:.0f}, {run['large']['MB']:.0f}"
            rows.append([f"`{script}`", f"{run['size']:,} {run['unit']}", *seconds, memory])
        return markdown("Script|Small input|`--help`|Least input|Small|Ten times that|MB, small and ten times", rows)

    def plot_sizes(self, path: Path) -> None:
        figure = Figure(figsize=(9, 3.3), layout="constrained")
        for axes, game in zip(figure.subplots(1, 2), GAMES, strict=True):
            plain = shipped(game.title())
            network, extracted = f"{game}-1", f"eclaire-{game}"
            weights = network_size(*SHAPES[game])
            # A label, a marker, how to count the size, and for each point the runs with its size and with its score.
            kinds: list[tuple[str, str, Get, list[tuple[str, str]]]] = [
                ("plain rules", "o", key("numbers"), [(plain, plain)]),
                ("network", "s", constant(weights), [(network, network)]),
                ("one tree", "D", key("tree", "conditions"), [(extracted, f"{extracted}-tree")]),
                ("ECLAIRE", "^", key("conditions"), [(extracted, f"{extracted}-rules")]),
            ]
            for colour, (label, marker, count, points) in enumerate(kinds):
                sizes, scores = [], []
                for sized, scored in points:
                    if sized in self.runs and scored in self.runs:
                        sizes.append(count(self.runs[sized]))
                        scores.append(score(self.runs[scored]))
                axes.scatter(sizes, scores, color=f"C{colour}", marker=marker, label=label)
            paper = max(TABLE_1[game, "ram", "ECLAIRE"])
            axes.axhline(paper, color="grey", linestyle=":", label="the paper's best rules")
            axes.set(title=game.title(), xscale="log", xlim=(3, 1e5), ylabel="score")
            axes.set_xlabel("numbers in the policy")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.savefig(path, dpi=100)

    def plot_curves(self, path: Path) -> None:
        figure = Figure(figsize=(9, 3), layout="constrained")
        panels = {
            "NSRL, from RAM": [f"attention-{seed}" for seed in SEEDS],
            "h-DQN, from RAM": ["mlp-1"],
            "NSRL, from pixels": ["pixels"],
        }
        for axes, (title, names) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
            for seed, name in enumerate(names, 1):
                curve = self.runs.get(f"montezuma-{name}", {}).get("curve", [])
                thousands = [point["steps"] / 1000 for point in curve]
                axes.plot(thousands, list(map(score, curve)), ".-", label=f"seed {seed}")
            axes.set(title=title, xlabel="thousand steps", ylabel="mean score of 30 episodes", ylim=(-15, 415))
            axes.label_outer()
        figure.axes[0].legend(frameon=False, loc="upper left")
        figure.savefig(path, dpi=100)


def write_page(results: Path, folder: Path) -> Path:
    report = Report(results)
    page = (ROOT / "docs" / "results.md").read_text("utf-8")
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
