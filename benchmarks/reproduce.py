"""Run what the tables of docs/results.md still lack, as a user would, and then rewrite the tables and their plots.

python benchmarks/reproduce.py                                       # only rewrite the page
python benchmarks/reproduce.py --tables table1 montezuma             # on this machine's cores
python benchmarks/reproduce.py --tables table1 --partition my-queue  # as a Slurm array
"""

import itertools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import report
import submitit
import tyro
from report import ROOT, SEEDS

Table = Literal[
    "scores",
    "ppo-ablations",
    "plain",
    "ablations",
    "detectors",
    "detector-ablations",
    "pixels",
    "audit",
    "eclaire",
    "table1",
    "blocks",
    "montezuma",
]
Job = list[tuple[str, str]]  # runs in order, as a name and a command. In a command, @name is that run's folder.


@dataclass
class Args:
    """Reproduce the results page."""

    tables: tuple[Table, ...] = ()
    """the tables whose missing runs to make"""
    paper: bool = False
    """run table1 with the paper's settings and 10M steps"""
    results: Path = ROOT / "benchmarks" / "results"
    """where runs are kept; give a new folder to start from nothing, and the page is written there"""
    partition: str | None = None
    """a Slurm partition to submit to; without it, jobs run here"""
    jobs: int = os.cpu_count() or 1
    """jobs at a time, each on one core"""
    hours: int = 12
    """the time limit of a job"""


Stages = list[list[Job]]  # the jobs of a stage are independent, and may need those of the stage before
GAMES = ("Pong", "Boxing")
# These would start a process on each core.
SHARING_SCRIPTS = ("ppo_scobot.py", "refine_rules.py", "benchmarks/ppo_ablations.py", "benchmarks/search_ablations.py")


def training(game: str, script: str = "ppo_scobot.py") -> str:
    return f"{script} --game Pong --pruned" if game == "Pong" else f"{script} --game {game}"


def networks(games: Iterable[str], seeds: Iterable[int]) -> list[Job]:
    jobs = []
    for game, seed in itertools.product(games, seeds):
        jobs.append([(f"{game.lower()}-{seed}", f"{training(game)} --seed {seed}")])
    return jobs


def eclaire(name: str, agent: str, kinds: tuple[str, ...]) -> Job:
    plays = [(f"{name}-{kind}", f"play.py --policy @{name}/{kind}.json") for kind in kinds]
    return [(name, f"eclaire.py --network @{agent}/agent.pt"), *plays]


def clips() -> list[Job]:
    """Of each game's pretrained rules: some to learn from, and others to be scored on."""
    jobs = []
    for game in report.PUBLISHED:
        command = f"play.py --policy pretrained/{game}/rules.txt --episodes 0"
        jobs.append([(f"clips-{game.lower()}", f"{command} --save-frames 2500 --random-share 0.25 --seed 101")])
        jobs.append([(f"held-out-{game.lower()}", f"{command} --save-frames 500 --seed 201")])
    return jobs


def detector(name: str, game: str, command: str = "space_moc.py") -> Job:
    frames = f"--frames @clips-{game.lower()}/frames.npz"
    return [
        (name, f"{command} {frames}"),
        (f"{name}-clusters", f"kmeans_classifier.py --detector @{name} {frames} --clusters 256"),
        (f"{name}-score", f"eval_detector.py --detector @{name} --frames @held-out-{game.lower()}/frames.npz"),
    ]


def scores() -> Stages:
    paper = [("pong-paper", f"{training('Pong')} --paper")]
    crossed = []
    for game in GAMES:
        name = game.lower()
        crossed.append([(f"cross-{name}", f"play.py --policy @{name}-1/agent.pt --detector pretrained/{game}")])
    return [[*networks(report.PUBLISHED, SEEDS), paper], crossed]


def ppo_ablations() -> Stages:
    jobs = []
    for part, (_, script, games) in report.PPO_ABLATIONS.items():
        for game in games:
            command = f"{training(game, script)} --num-states 0 --total-timesteps 1000000"
            jobs.append([(f"ppo-without-{part}-{game.lower()}", command)])
    for part, seed in itertools.product(report.CLOSE_CALLS, SEEDS):
        _, script, _ = report.PPO_ABLATIONS[part]
        jobs.append(
            [(f"ppo-long-{part}-asterix-{seed}", f"{training('Asterix', script)} --num-states 0 --seed {seed}")]
        )
    return [jobs]


def detectors() -> Stages:
    jobs = []
    for game in report.PUBLISHED:
        name = game.lower()
        seen = f"seen-{name}", f"play.py --policy pretrained/{game}/rules.txt --detector @det-{name}"
        jobs.append([*detector(f"det-{name}", game), seen])
        jobs.append([(f"random-{name}", f"play.py --game {game}")])
    paper = [
        ("det-pong-paper", "space_moc.py --game Pong --paper --batch-size 1 --glimpses 16 --pixels 2048"),
        ("det-pong-paper-clusters", "kmeans_classifier.py --detector @det-pong-paper"),
        ("det-pong-paper-score", "eval_detector.py --detector @det-pong-paper --frames @held-out-pong/frames.npz"),
    ]
    jobs.append(paper)
    return [clips(), jobs]


def detector_ablations() -> Stages:
    jobs = []
    for part, (_, command) in report.DETECTOR_ABLATIONS.items():
        jobs.append(detector(f"det-tennis-without-{part}", "Tennis", f"{command} --steps 1000"))
    return [clips(), jobs]


def extractions() -> Stages:
    jobs = []
    for name in map(str.lower, GAMES):
        jobs.append(eclaire(f"eclaire-{name}", f"{name}-1", ("rules", "tree")))
    return [networks(GAMES, [1]), jobs]


def plain() -> Stages:
    jobs = []
    for game, seed in itertools.product(report.PUBLISHED, SEEDS):
        jobs.append([(f"plain-{game.lower()}-{seed}", f"refine_rules.py --game {game} --seed {seed}")])
    for game, seed in itertools.product(report.ADVISED, SEEDS):
        command = f"refine_rules.py --policy pretrained/{game}/agent.pt --seed {seed}"
        jobs.append([(f"advised-{game.lower()}-{seed}", command)])
    jobs.append([(report.shipped("Kangaroo"), "play.py --policy pretrained/Kangaroo/rules.txt")])
    return [jobs]


def ablations() -> Stages:
    jobs = []
    for part, game in itertools.product(report.ABLATIONS, report.ABLATED_GAMES):
        command = f"benchmarks/search_ablations.py {part} --game {game} --total-timesteps 150000 --eval-episodes 10"
        jobs.append([(f"without-{part}-{game.lower()}", command)])
    return [jobs]


def audit() -> Stages:
    normal = [[("freeway", report.FREEWAY)], [("audit-pong-enemy", "play.py --policy pretrained/Pong/sees_enemy.pt")]]
    jobs = []
    for row in report.AUDITS.values():
        jobs.append([(row.name, f"play.py --policy {row.policy} {row.change}")])
        if row.repair:
            jobs.append([(f"{row.name}-repaired", f"{row.repair} {row.change}")])
    return [normal, jobs]


def table1(paper: bool) -> Stages:
    prefix = "table1-paper" if paper else "table1"
    focuses, jobs = [], []
    for game, kind in itertools.product(GAMES, ["pruned", "full"]):
        cell = f"{game.lower()}-{kind}"
        features = f"--game {game} --paper"
        if kind == "pruned":
            features += " --pruned"
        focuses.append([(f"table1-{cell}", f"relations.py {features}")])

        ours = f"--game {game} --focus @table1-{cell}/focus.toml --total-timesteps 1000000 --loss-aversion 1"
        for layers, source in itertools.product([2, 1], ["ram", "pixels"]):
            name = f"{prefix}-{cell}-{layers}-{source}"
            command = f"ppo_scobot.py {features if paper else ours} --hidden-layers {layers}"
            if source == "pixels":
                command += f" --detector pretrained/{game}"
            jobs.append([(name, command), *eclaire(f"{name}-eclaire", name, ("rules",))])
    averse = "ppo_scobot.py --game Boxing --focus @table1-boxing-pruned/focus.toml --total-timesteps 1000000"
    jobs.append([("table1-boxing-pruned-averse", averse)])
    return [focuses, jobs]


def pixels() -> Stages:
    jobs = []
    for game in report.PIPELINES:
        name = f"pixels-{game.lower()}"
        steps = 2_000_000 if game in ("Pong", "Tennis") else 1_000_000
        job = [
            (name, f"space_moc.py --game {game}"),
            (f"{name}-clusters", f"kmeans_classifier.py --detector @{name} --no-align"),
            (f"{name}-network", f"{training(game)} --detector @{name} --total-timesteps {steps}"),
            (f"{name}-rules", f"refine_rules.py --policy @{name}-network/agent.pt"),
            (f"{name}-alone", f"refine_rules.py --game {game} --detector @{name}"),
        ]
        jobs.append(job)
    return [jobs]


def blocks() -> Stages:
    jobs = []
    for task, reasoner, seed in itertools.product(report.TASKS, report.REASONERS, SEEDS):
        command = f"nsrl_blocks.py --task {task} --reasoner {reasoner} --seed {seed}"
        if reasoner == "mlp":  # the baseline needs longer
            command += " --total-timesteps 160000 --num-steps 1000"
            if task == "ON":
                command += " --no-any-start"
        jobs.append([(f"blocks-{task}-{reasoner}-{seed}", command)])
    for task in report.TASKS:
        jobs.append([(f"blocks-{task}-paper-1", f"nsrl_blocks.py --task {task} --paper")])
    return [jobs]


def montezuma() -> Stages:
    runs = [(f"attention-{seed}", f"--seed {seed}") for seed in SEEDS]
    runs.append(("mlp-1", "--meta mlp"))
    runs.append(("pixels", "--controller pixels"))
    jobs = [[(f"montezuma-{name}", f"nsrl_montezuma.py {flags}")] for name, flags in runs]
    return [jobs]


def stages(table: Table, paper: bool) -> Stages:
    """A table's jobs."""
    tables = {
        "scores": scores(),
        "ppo-ablations": ppo_ablations(),
        "detectors": detectors(),
        "detector-ablations": detector_ablations(),
        "eclaire": extractions(),
        "plain": plain(),
        "ablations": ablations(),
        "audit": audit(),
        "table1": table1(paper),
        "pixels": pixels(),
        "blocks": blocks(),
        "montezuma": montezuma(),
    }
    return tables[table]


def is_finished(folder: Path) -> bool:
    return (folder / "results.json").exists()


def run(job: Job, results: Path) -> None:
    """Make a job's missing runs, each on one core."""
    for name, command in job:
        out = Path(os.path.relpath(results / name, ROOT))  # runs record their paths, which should suit any clone
        if is_finished(ROOT / out):
            continue
        script, *flags = command.split()
        for index, word in enumerate(flags):
            if word.startswith("@"):
                flags[index] = str(out.parent / word.removeprefix("@"))
        if script in SHARING_SCRIPTS:
            flags += ["--workers", "1"]
        if script == "kmeans_classifier.py":
            flags.append("--overwrite")
        checkpoints = [*(ROOT / out).glob("*.pt"), *(ROOT / out).glob("search.json")]
        if checkpoints:
            flags.append("--resume")
        elif (ROOT / out).exists():
            shutil.rmtree(ROOT / out)  # what an interrupted run left, and cannot be continued
        words = [script, *flags, "--out", str(out)]
        print("python", shlex.join(words), file=sys.stderr, flush=True)
        one_core = os.environ | {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1"}
        subprocess.run([sys.executable, *words], cwd=ROOT, env=one_core, check=True)
        if script.startswith("nsrl_"):
            ablate = [sys.executable, "benchmarks/nsrl_ablations.py", str(out)]
            subprocess.run(ablate, cwd=ROOT, env=one_core, check=True)


def run_stage(jobs: list[Job], args: Args) -> list[str]:
    """Run jobs side by side. Returns a line for each one that failed."""
    results = args.results.resolve()

    def missing(job: Job) -> list[str]:
        return [name for name, _ in job if not is_finished(results / name)]

    def last_name(job: Job) -> str:
        name, _ = job[-1]
        return name

    jobs = [job for job in jobs if not is_finished(results / last_name(job))]
    cluster = "slurm" if args.partition else "local"
    executor = submitit.AutoExecutor(ROOT / "runs" / "logs", cluster=cluster)
    executor.update_parameters(timeout_min=60 * args.hours, cpus_per_task=1, mem_gb=4)
    executor.update_parameters(slurm_partition=args.partition, slurm_array_parallelism=args.jobs)
    waiting = []

    def outcome(job: Job, submitted: submitit.Job | None) -> str:
        submitted = submitted or executor.submit(run, job, results)
        waiting.append(submitted)
        first_name, _ = job[0]
        if submitted.exception() is None:
            print(f"finished {first_name}", flush=True)
            return ""
        failed, *_ = missing(job) or [first_name]
        return f"{failed} failed; its log is {submitted.paths.stderr}"

    # Slurm queues an array. The local executor would start every job at once, so threads feed it a few at a time.
    array = [None] * len(jobs)
    if args.partition and jobs:
        array = executor.map_array(run, jobs, [results] * len(jobs))
    pool = ThreadPoolExecutor(args.jobs)
    try:
        return [line for line in pool.map(outcome, jobs, array) if line]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for submitted in filter(None, [*waiting, *array]):
            if not submitted.done():
                submitted.cancel(check=False)


def main(args: Args) -> None:
    if min(args.jobs, args.hours) < 1:
        sys.exit("error: --jobs and --hours must be at least 1")
    if args.partition and not shutil.which("sbatch"):
        sys.exit("error: --partition needs Slurm, and sbatch was not found")
    failures = []
    for table in args.tables:
        for jobs in stages(table, args.paper):
            failures += run_stage(jobs, args)
    own = args.results.resolve() == Args.results
    print(f"Wrote {report.write_page(args.results, ROOT / 'docs' if own else args.results)}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(tyro.cli(Args))
