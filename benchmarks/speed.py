"""Time the bare emulator, our training and today's baseline side by side. Run it on a quiet machine.

python benchmarks/speed.py                        # every game
python benchmarks/speed.py --parts environment    # in CPU time, so this part can share a machine
"""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
import tyro
from tqdm import tqdm

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
import relations  # noqa: E402
import tracker  # noqa: E402

Part = Literal["environment", "training", "detector", "pixels", "eclaire", "refine"]
Figures = dict[str, Any]  # numbers, and a list for a trace of memory
NINE_GAMES = ("Asterix", "Bowling", "Boxing", "Freeway", "Kangaroo", "Pong", "Seaquest", "Skiing", "Tennis")
CROWDED_GAMES = ("Breakout", "MsPacman")


@dataclass
class Args:
    games: tuple[str, ...] = NINE_GAMES + CROWDED_GAMES
    parts: tuple[Part, ...] = ("environment", "training", "detector", "pixels")
    """those that need a pretrained detector or agent pass over a game without one"""
    steps: int = 200_000
    """agent steps in each of our training runs; refining takes 20,000 or more"""
    states: tuple[int, ...] = (50_000,)
    """the sizes to time ECLAIRE at"""
    max_leaves: int = 256
    """ECLAIRE's"""
    out: Path | None = None
    """a JSON file for the figures, and for the memory of each run at every second"""


def play_bare(ale: Any, moves: np.ndarray) -> None:
    """An emulator with nothing read from it."""
    actions = ale.getMinimalActionSet()
    for move in moves.tolist():
        ale.act(actions[move % len(actions)])
        if ale.game_over():
            ale.reset_game()


def random_moves(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**30, size=shape)


def bare(game: str, steps: int) -> float:
    """Steps a second of one emulator under random actions."""
    ale = tracker.make_emulator(game, 0)
    moves = random_moves(steps)
    start = time.perf_counter()
    play_bare(ale, moves)
    return steps / (time.perf_counter() - start)


def bare_on_all_cores(game: str, cores: int) -> float:
    with multiprocessing.Pool(cores) as pool:
        return sum(pool.starmap(bare, [(game, 10_000)] * cores))


def environment(game: str, games: int = 32, turns: int = 10, steps: int = 30) -> float:
    """The speed of one worker's games, as a share of a bare emulator's. They take turns, so both meet the same load."""
    focus = relations.make_focus(game, pruned=game == "Pong")
    envs = relations.VectorEnv(focus, games, workers=1)
    envs.reset(seed=0)
    ale = tracker.make_emulator(game, 0)
    bare_seconds = our_seconds = 0.0
    for moves in random_moves(turns, steps, games):
        start = time.process_time()
        play_bare(ale, moves.ravel())
        middle = time.process_time()
        for actions in moves % len(focus.actions):
            envs.step(actions)
        bare_seconds += middle - start
        our_seconds += time.process_time() - middle
    return bare_seconds / our_seconds


def measure(script: str, *flags: Any) -> Figures:
    """Run a script as a user would. Returns its seconds, and the memory of all its processes: the peak, and a trace."""
    command = [sys.executable, str(ROOT / script), *map(str, flags)]
    start = time.perf_counter()
    trace: dict[int, int] = {}  # the most megabytes in each second
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children()]
            megabytes = sum(member.memory_info().rss for member in family) // 2**20
            second = int(time.perf_counter() - start)
            trace[second] = max(megabytes, trace.get(second, 0))
        time.sleep(0.05)
    if process.wait():
        raise RuntimeError(f"{' '.join(command)} failed")
    return {"s": time.perf_counter() - start, "MB": max(trace.values()), "MB by second": list(trace.values())}


def write_states(network: Path, count: int, path: Path) -> None:
    """The states.npz that the network's training run would have written."""
    import ppo_scobot  # only now: torch would swell the processes that time the emulator

    policy, focus, seed = relations.load_policy(network)
    args = ppo_scobot.Args(num_states=count, seed=seed)
    path.write_bytes(ppo_scobot.collect_states(policy, focus, args))


def extracting(game: str, states: int, max_leaves: int) -> Figures:
    """eclaire.py on the pretrained agent."""
    network = ROOT / "pretrained" / game / "agent.pt"
    with tempfile.TemporaryDirectory() as out:
        path = Path(out, "states.npz")
        write_states(network, states, path)
        return measure("eclaire.py", "--network", network, "--states", path, "--max-leaves", max_leaves, "--out", out)


def refining(game: str, steps: int) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        budget = "--total-timesteps", steps, "--eval-episodes", 0
        return measure("refine_rules.py", "--policy", ROOT / "pretrained" / game / "agent.pt", "--out", out, *budget)


def ours(game: str, steps: int, *flags: str) -> Figures:
    """ppo_scobot.py as a user runs it: its steps a second after start-up, and its memory."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as out:
        budget = "--total-timesteps", steps, "--eval-episodes", 0, "--num-states", 0
        figures = measure("ppo_scobot.py", "--game", game, "--out", out, *flags, *budget)
        first, *_, last = EventAccumulator(out).Reload().Scalars("charts/SPS")
    del figures["s"]  # which includes start-up
    return {"steps/s": (last.step - first.step) / (last.wall_time - first.wall_time), **figures}


def ocatari_env(game: str) -> Any:
    import gymnasium as gym
    from ocatari.core import OCAtari

    return gym.wrappers.FlattenObservation(OCAtari(f"ALE/{game}-v5", create_buffer_stacks=[]))


def baseline(game: str) -> float:
    """stable-baselines3 on OCAtari with the paper's settings: one whole batch and its update, after start-up."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    torch.set_num_threads(1)  # faster than its default here
    makers: list[Callable[[], Any]] = [partial(ocatari_env, game)] * 8
    envs = VecNormalize(SubprocVecEnv(makers), norm_reward=False)
    settings: dict[str, Any] = dict(n_steps=2048, batch_size=256, n_epochs=3, clip_range=0.1, vf_coef=1, ent_coef=0.01)
    model = PPO("MlpPolicy", envs, 1e-3, policy_kwargs={"activation_fn": torch.nn.ReLU}, device="cpu", **settings)
    start = time.perf_counter()
    model.learn(8 * 2048)
    seconds = time.perf_counter() - start
    envs.close()
    return model.num_timesteps / seconds


def detecting(game: str) -> float:
    """Seconds to detect and classify a frame on one core, in batches of a worker's size."""
    source = tracker.PixelObjects(game, ROOT / "pretrained" / game)
    batches = tracker.labelled_frames(None, game, 128, 0)["frames"].reshape(4, 32, 210, 160, 3)
    start = time.perf_counter()
    for frames in [*batches] * 40:
        source.in_frames(frames)
    return (time.perf_counter() - start) / (40 * 128)


def named(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix}, {unit}": value for unit, value in figures.items()}


def time_game(game: str, cores: int, args: Args) -> Figures:
    limit = bare_on_all_cores(game, cores)
    row: Figures = {"bare emulator, steps/s": limit}
    flags = ["--pruned"] if game == "Pong" else []
    if "environment" in args.parts:
        row["environment, % of the emulator"] = 100 * environment(game)
    if "training" in args.parts:
        row |= named("ours", ours(game, args.steps, *flags))
        limit = (limit + bare_on_all_cores(game, cores)) / 2  # before and after, since a machine's speed drifts
        row["bare emulator, steps/s"] = limit
        row["ours, % of the emulator"] = 100 * row["ours, steps/s"] / limit
        row["stable-baselines3, steps/s"] = baseline(game)

    folder = ROOT / "pretrained" / game
    if (folder / "detector.onnx").exists():
        if "detector" in args.parts:
            seconds = detecting(game)
            row["detector, ms a frame"] = 1000 * seconds
            row["detector, in emulator steps"] = seconds * bare(game, 5000)
        if "pixels" in args.parts:
            row |= named("ours from pixels", ours(game, args.steps // 4, *flags, "--detector", str(folder)))
    if (folder / "agent.pt").exists():
        if "eclaire" in args.parts:
            for states in args.states:
                row |= named(f"ECLAIRE, {states} states", extracting(game, states, args.max_leaves))
        if "refine" in args.parts:
            row |= named("refining", refining(game, args.steps))
    return row


def table(figures: dict[str, Figures]) -> str:
    """A row for each game and a column for each number, in Markdown."""
    names = [name for row in figures.values() for name, value in row.items() if not isinstance(value, list)]
    columns = list(dict.fromkeys(names))
    lines = [["Game", *columns], ["---"] * (len(columns) + 1)]
    for game, row in figures.items():
        lines.append([game, *(as_cell(row.get(name)) for name in columns)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_cell(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def main(args: Args) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    figures = {}
    for game in tqdm([tracker.game_name(name) for name in args.games], unit="game"):
        figures[game] = time_game(game, cores, args)
        if args.out:  # after each game, so that a failure loses only one
            args.out.write_text(json.dumps(figures, indent=1) + "\n")
    print(f"On {cores} cores:\n\n{table(figures)}")


if __name__ == "__main__":
    main(tyro.cli(Args))
