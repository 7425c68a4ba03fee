"""Ablations of finished NSRL runs. Each prints its figures, and adds them to the run's results.json.

    python benchmarks/nsrl_ablations.py runs/montezuma runs/blocks

Montezuma's Revenge   untrained_meta_returns, _lengths and _cut_off: the controller under new meta-controllers;
                      late_start_returns: episodes that wait longer at the start than any in training
Blocks World          uniform_attention: Table 2 with the attention made uniform; rules_alone: Table 2 played by the
                      printed rules; large: those rules on 10 to 50 blocks
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent.parent))
import nsrl_blocks as blocks  # noqa: E402
import nsrl_montezuma as montezuma  # noqa: E402

EPISODES = 100  # from each row of Table 2, at most
LARGE_SIZES = (10, 20, 50)  # blocks
LARGE_TRIES = 30
FEWEST_COLUMNS, MOST_COLUMNS = 3, 7


def untrained_meta(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What the meta-controller adds: the same controller under new ones, a different one each episode."""
    args = montezuma.Args(**settings | {"load": path, "resume": False})
    agent = montezuma.load(path).best
    torch.manual_seed(args.seed)
    returns, lengths, cut_off = [], [], []
    for episode, room in enumerate(montezuma.make_rooms(args, montezuma.TEST)):
        agent.meta = montezuma.make_meta(args)
        evaluation = montezuma.evaluate(agent, [room], args.seed + episode, montezuma.TEST)
        returns += evaluation.returns
        lengths += evaluation.lengths
        cut_off += evaluation.cut_off
    print(f"With an untrained meta-controller: {np.mean(returns):.1f}; {sum(cut_off)} of {len(returns)} cut off")
    return {"untrained_meta_returns": returns, "untrained_meta_lengths": lengths, "untrained_meta_cut_off": cut_off}


def late_starts(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Episodes that wait longer than any in training, so that the skull is elsewhere."""
    args = montezuma.Args(**settings | {"load": path, "resume": False})
    late = montezuma.TEST._replace(noops=range(31, 61))
    evaluation = montezuma.evaluate(montezuma.load(path).best, montezuma.make_rooms(args, late), args.seed, late)
    print(f"After 31 to 60 no-ops: {evaluation.summary()}")
    return {"late_start_returns": evaluation.returns}


class Uniform(blocks.Reasoner):
    def forward(self, matrices: Tensor) -> blocks.Attention:
        states, predicates, _, _ = matrices.shape
        on_predicates = torch.full((states, blocks.HOPS, predicates), 1 / predicates)
        on_lengths = torch.full((states, blocks.HOPS), 1 / blocks.HOPS)
        return blocks.Attention(on_predicates, on_lengths)


def table_2(agent: torch.nn.Module, args: blocks.Args, task: str, label: str) -> dict[str, Any]:
    figures, _ = blocks.evaluate(agent, task, args)
    print(f"{label}: {np.mean(list(figures['returns'].values())):.3f}")
    return figures


def random_state(size: int, rng: np.random.Generator) -> blocks.State:
    columns = rng.integers(FEWEST_COLUMNS, MOST_COLUMNS + 1)
    cuts = rng.choice(range(1, size), columns - 1, replace=False)
    shuffled = blocks.A + rng.permutation(size)
    return blocks.arrange(np.split(shuffled, np.sort(cuts)))


def many_blocks(agent: torch.nn.Module, args: blocks.Args, task: str) -> dict[str, Any]:
    """Greedy play from random arrangements of far more blocks than training had."""
    rng = np.random.default_rng(args.seed)
    large = {}
    for size in LARGE_SIZES:
        starts = [random_state(size, rng) for _ in range(LARGE_TRIES)]
        envs = [blocks.make_env(agent, task, start) for start in starts]
        solved = extra_moves = 0
        for start, episode in zip(starts, blocks.play(agent, envs, rng=None), strict=True):
            *moves, last = episode
            if last.terminated:
                solved += 1
                extra_moves += len(moves) - blocks.fewest_moves(task, start)
        cut_off = LARGE_TRIES - solved
        large[size] = {"tried": LARGE_TRIES, "solved": solved, "cut_off": cut_off, "extra_moves": extra_moves}
        print(f"{size} blocks at random: {solved} solved, with {extra_moves} needless moves; {cut_off} cut off")
    return {"large": large}


def ablate(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    path = Path(settings["load"] or folder / "agent.pt")
    if "controller" in settings:
        return untrained_meta(path, settings) | late_starts(path, settings)
    args = blocks.Args(seed=settings["seed"], reasoner="ablated", episodes=min(settings["episodes"], EPISODES))
    agent, task, _ = blocks.load(path, settings["task"])
    if isinstance(agent, blocks.Rules):
        return many_blocks(agent, args, task)
    if not isinstance(agent, blocks.NSRL):
        return {}

    figures = {}
    if not agent.paper and settings["start"] is None:  # a head's chains are no policy, and a trace saves no rules
        rules, _, _ = blocks.load(folder / "rules.txt")
        figures["rules_alone"] = table_2(rules, args, task, "With the printed rules alone")
        figures |= many_blocks(rules, args, task)
    agent.reasoner = Uniform(len(agent.names), blocks.ENTITIES, embed=False)
    figures["uniform_attention"] = table_2(agent, args, task, "With uniform attention")
    return figures


def main(folders: list[Path], /) -> None:
    """Ablate runs of nsrl_blocks.py or nsrl_montezuma.py, whether they trained an agent or loaded one."""
    torch.set_num_threads(1)
    for folder in folders:
        if not (folder / "results.json").exists():
            raise ValueError(f"{folder} is not a finished run: it has no results.json")
        with blocks.claim_folder(folder):
            results = json.loads((folder / "results.json").read_bytes())
            settings = results["args"]
            if "controller" not in settings and "reasoner" not in settings:
                raise ValueError(f"{folder} is not a run of nsrl_blocks.py or nsrl_montezuma.py")
            results |= ablate(folder, settings)
            blocks.write_file(folder / "results.json", json.dumps(results, indent=1).encode() + b"\n")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
