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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import report
import submitit
import tyro
from report import ROOT, SEEDS

Table = Literal["scores", "detectors", "rules", "table1", "unseen", "blocks", "montezuma"]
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


def stages(table: Table, paper: bool) -> list[list[Job]]:
    """A table's jobs. Those of a stage are independent, and may need those of the stage before."""
    pong, boxing = "ppo_scobot.py --game Pong --pruned", "ppo_scobot.py --game Boxing"
    teachers = [
        [(f"{game}-{s}", f"{run} --seed {s}")] for game, run in [("pong", pong), ("boxing", boxing)] for s in SEEDS
    ]
    teachers += [
        [("pong-pixels", f"{pong} --detector pretrained/Pong --total-timesteps 2000000")],
        [("boxing-pixels", f"{boxing} --detector pretrained/Boxing --total-timesteps 1000000")],
    ]
    games = [(game, game.lower()) for game in ("Pong", "Boxing")]

    def eclaire(name: str, agent: str, kinds: tuple[str, ...]) -> Job:
        plays = [(f"{name}-{kind}", f"play.py --policy @{name}/{kind}.json") for kind in kinds]
        return [(name, f"eclaire.py --network @{agent}/agent.pt"), *plays]

    def detector(name: str, game: str, flags: str = "") -> Job:
        return [
            (name, f"space_moc.py --game {game} {flags}"),
            (f"{name}-clusters", f"kmeans_classifier.py --detector @{name}"),
            (f"{name}-random", f"eval_detector.py --detector @{name}"),
        ]

    if table == "scores":
        others = [[("boxing-pruned", f"{boxing} --pruned")], [("pong-paper", f"{pong} --paper")]]
        crossed = [[(f"cross-{g}", f"play.py --policy @{g}-1/agent.pt --detector pretrained/{G}")] for G, g in games]
        return [teachers + others, crossed]
    if table == "detectors":
        clips = [
            [(f"clips-{g}", f"play.py --policy pretrained/{G}/agent.pt --episodes 0 --save-frames 500")]
            for G, g in games
        ]
        jobs = [detector("plain-pong", "Pong", "--no-moc")]
        for (game, g), s in itertools.product([*games, ("Skiing", "skiing")], SEEDS):
            on_clips = f"det-{g}-{s}-agent", f"eval_detector.py --detector @det-{g}-{s} --frames @clips-{g}/frames.npz"
            jobs.append(detector(f"det-{g}-{s}", game, f"--seed {s}") + [on_clips] * (game != "Skiing"))
        return [clips, jobs]
    if table == "rules":
        jobs = [eclaire(f"eclaire-{g}", f"{g}-1", ("rules", "tree")) for _, g in games]
        for game, g in games:
            refine = "refine_rules.py" + " --total-timesteps 1000000" * (game == "Boxing")
            jobs.append([(f"refine-{g}-pixels", f"{refine} --policy @{g}-pixels/agent.pt")])
            for s in SEEDS:
                seen = f"play.py --policy @refine-{g}-{s}/rules.json --detector pretrained/{game}"
                made = f"{refine} --policy @{g}-{s}/agent.pt --seed {s}"
                jobs.append([(f"refine-{g}-{s}", made), (f"refine-{g}-{s}-seen", seen)])
        return [teachers, jobs]
    if table == "table1":
        focuses, jobs = [], []
        for (game, g), kind in itertools.product(games, ["pruned", "full"]):
            features = f"--game {game} --paper" + " --pruned" * (kind == "pruned")
            focuses.append([(f"table1-{g}-{kind}", f"relations.py {features}")])
            ours = f"--game {game} --focus @table1-{g}-{kind}/focus.toml --total-timesteps 1000000"
            if (game, kind) == ("Boxing", "pruned"):  # positions alone cannot foresee a punch; see the results page
                jobs += [[("table1-boxing-pruned-averse", f"ppo_scobot.py {ours}")]] * (not paper)
                ours += " --loss-aversion 1 --no-clip-reward"
            for layers, source in itertools.product([2, 1], ["ram", "pixels"]):
                name = f"table1{'-paper' * paper}-{g}-{kind}-{layers}-{source}"
                flags = f"--hidden-layers {layers}" + f" --detector pretrained/{game}" * (source == "pixels")
                agent = name, f"ppo_scobot.py {features if paper else ours} {flags}"
                jobs.append([agent, *eclaire(f"{name}-eclaire", name, ("rules",))])
        return [focuses, jobs]
    if table == "unseen":
        jobs = [[("bowling-ram", "ppo_scobot.py --game Bowling --pruned --total-timesteps 1000000")]]
        for game, g in ("Freeway", "freeway"), ("Bowling", "bowling"):
            agent = f"{g}-pixels", f"ppo_scobot.py --game {game} --detector @det-{g}-1"
            rules = f"refine-{g}-pixels", f"refine_rules.py --policy @{g}-pixels/agent.pt"
            jobs.append([*detector(f"det-{g}-1", game), agent, rules])
        again = "refine_rules.py --policy @refine-bowling-pixels/rules.json --total-timesteps 200000"
        jobs[-1].append(("refine-bowling-again", again))
        return [jobs]
    if table == "blocks":
        runs = itertools.product(report.TASKS, report.REASONERS, SEEDS)
        return [[[(f"blocks-{t}-{r}-{s}", f"nsrl_blocks.py --task {t} --reasoner {r} --seed {s}")] for t, r, s in runs]]
    flags_of = {f"{meta}-{s}": f"--meta {meta} --seed {s}" for meta in ("attention", "mlp") for s in SEEDS} | {
        "sticky": "--sticky 0.25",
        "sticky-long": "--sticky 0.25 --total-timesteps 600000 --eval-frequency 50000",
        "pixels": "--controller pixels --total-timesteps 160000 --eval-frequency 0 --episodes 10",
    }
    return [[[(f"montezuma-{name}", f"nsrl_montezuma.py {flags}")] for name, flags in flags_of.items()]]


def run(job: Job, results: Path) -> None:
    """Make a job's missing runs, each on one core. A run is finished once it has a results.json."""
    for name, command in job:
        out = Path(os.path.relpath(results / name, ROOT))  # runs record their paths, which should suit any clone
        if (ROOT / out / "results.json").exists():
            continue
        script, *flags = (str(out.parent / word[1:]) if word[0] == "@" else word for word in command.split())
        flags += ["--workers", "1"] * (script in ("ppo_scobot.py", "refine_rules.py"))
        flags += ["--overwrite"] * (script == "kmeans_classifier.py")
        if script != "nsrl_blocks.py" and any((ROOT / out).glob("*.pt")):
            flags.append("--resume")
        elif (ROOT / out).exists():
            shutil.rmtree(ROOT / out)  # what an interrupted run left, and cannot be continued
        words = [script, *flags, "--out", str(out)]
        print("python", shlex.join(words), file=sys.stderr, flush=True)
        one_core = os.environ | {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1"}
        subprocess.run([sys.executable, *words], cwd=ROOT, env=one_core, check=True)


def run_stage(jobs: list[Job], args: Args) -> list[str]:
    """Run jobs side by side. Returns a line for each one that failed."""
    jobs = [job for job in jobs if not (args.results / job[-1][0] / "results.json").exists()]
    executor = submitit.AutoExecutor(ROOT / "runs" / "logs", cluster="slurm" if args.partition else "local")
    executor.update_parameters(timeout_min=60 * args.hours, cpus_per_task=1, mem_gb=4)
    executor.update_parameters(slurm_partition=args.partition, slurm_array_parallelism=args.jobs)
    results, waiting = args.results.resolve(), []

    def outcome(job: Job, submitted: submitit.Job | None) -> str:
        waiting.append(submitted := submitted or executor.submit(run, job, results))
        if submitted.exception() is None:
            print(f"finished {job[0][0]}", flush=True)
            return ""
        failed = next((name for name, _ in job if not (results / name / "results.json").exists()), job[0][0])
        return f"{failed} failed; its log is {submitted.paths.stderr}"

    # Slurm queues an array. The local executor would start every job at once, so threads feed it a few at a time.
    array = executor.map_array(run, jobs, [results] * len(jobs)) if args.partition and jobs else [None] * len(jobs)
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
    failures = [line for table in args.tables for jobs in stages(table, args.paper) for line in run_stage(jobs, args)]
    own = args.results.resolve() == Args.results
    print(f"Wrote {report.write_page(args.results, ROOT / 'docs' if own else args.results)}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(tyro.cli(Args))
