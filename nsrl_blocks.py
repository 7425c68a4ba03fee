"""Neural symbolic reinforcement learning in Blocks World (NSRL: Ma et al. 2021, sections 4, 5.2 and 5.3).

    python nsrl_blocks.py --task ON                      # the paper's model
    python nsrl_blocks.py --task ON --reasoner chains    # our extension: the printed rules are the whole policy
    python nsrl_blocks.py --load pretrained/blocks/ON-chains.pt --start a,c,d/b,e

Both come close to the optimum on up to seven blocks: `attention` in under a minute, `chains` in seconds.
Needs no sibling file.

A predicate is a 0/1 matrix over the entities, so a chain of predicates is a matrix product, and entry (x, y) of the
product counts the ways in which the chain's clause proves Move(x, y).

Departures from the paper: the training starts and settings, of which `--paper` restores the paper's, and an action
head that starts at zero. `chains` is not in the paper: it enumerates rules, which the paper avoids, and adds the
predicates Above, Below, Floor, All and GoalOn's inverse.
"""

import gc
import itertools
import json
import math
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache, reduce
from importlib.metadata import version
from pathlib import Path
from shlex import quote
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm


@dataclass
class Args:
    """Learn rules that move blocks. The defaults are ours, unless you pass --paper."""

    task: Literal["UNSTACK", "STACK", "ON"] = "UNSTACK"
    """put every block on the floor, build one column, or put a on b"""
    reasoner: Literal["attention", "chains", "mlp"] = "attention"
    """the paper's model, our weighted rules, or the paper's baseline"""
    load: Path | None = None
    """an agent.pt to evaluate, in place of training"""
    start: str | None = None
    """an arrangement to solve move by move, such as a,b,c/d,e: columns bottom first, with / between them"""
    paper: bool = False
    """take the paper's settings as the defaults"""
    seed: int = 1
    """seeds the weights, the starts and the moves"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""

    total_timesteps: int = 160_000
    """moves to train on"""
    any_start: bool = True
    """train from every arrangement of four blocks, not only the paper's (in ON, for `chains` only)"""
    num_steps: int = 1000
    """moves between updates, at least: episodes are played to their end"""
    minibatch_size: int = 512
    """moves in each gradient step"""
    update_epochs: int = 3
    """passes over each batch"""
    learning_rate: float = 1e-5
    """Adam's step size for the transformers"""
    head_learning_rate: float = 0.2
    """Adam's step size for the action head, or the rules' weights"""
    small_learning_rate: float = 3e-3
    """Adam's step size for the critic and the MLP"""
    anneal_lr: bool = True
    """let the step sizes fall to 0 over the second half of training"""
    ent_coef: float = 0.05
    """the weight of the entropy bonus; it falls to 0 by half-way"""
    rule_cost: float = 0.01
    """the penalty on the weights of `chains`, which leaves few rules"""
    head_cost: float = 1e-5
    """the penalty on the weights of `attention`'s action head"""
    max_rules: int = 8
    """the most rules that `chains` keeps, and that `attention` prints"""
    episodes: int = 1000
    """evaluation episodes from each start"""


PAPER: dict[str, Any] = dict(
    total_timesteps=2_000_000, num_steps=100, minibatch_size=64, update_epochs=5, learning_rate=1e-4,
    head_learning_rate=1e-4, small_learning_rate=1e-4, ent_coef=0.0, head_cost=0.0,
    any_start=False, anneal_lr=False,
)  # fmt: skip
FORMAT = 1
GAMMA, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
HOPS = 4  # T, the longest chain
ENTITIES = 8  # what the paper's networks can take: the floor and seven blocks
MAX_BLOCKS = 100  # what `chains` is allowed
# The paper's Table 2: each row's start, and NSRL's return from it.
TABLE = {
    "UNSTACK": {"abcd": 0.939, "abdc": 0.939, "ba/cd": 0.960, "abcde": 0.919, "abcdef": 0.894, "abcdefg": 0.864},
    "STACK": {"a/b/c/d": 0.940, "a/b/d/c": 0.940, "ab/dc": 0.939, "a/b/c/d/e": 0.917,
              "a/b/c/d/e/f": 0.878, "a/b/c/d/e/f/g": 0.826},
    "ON": {"abcd": 0.917, "abdc": 0.907, "acbd": 0.916, "abcde": 0.888, "abcdef": 0.852, "abcdefg": 0.798},
}  # fmt: skip


# ---- Blocks World. Entity 0 is the floor, a is 1, b is 2, and so on. ----

State = tuple[tuple[int, ...], ...]  # the columns, each bottom first, sorted


def arrange(columns: Any) -> State:
    return tuple(sorted(tuple(map(int, column)) for column in columns if len(column)))


def lettered(row: str) -> State:
    return arrange([ord(letter) - 96 for letter in column] for column in row.split("/"))


def move(state: State, x: int, y: int) -> State:
    """Move(x, y) works if x is clear and y is the floor or another clear block. Anything else wastes a step."""
    tops = [column[-1] for column in state]
    if x == y or x not in tops or y not in [0, *tops]:
        return state
    columns = [each[:-1] if each[-1] == x else (*each, x) if each[-1] == y else each for each in state]
    return arrange([*columns, (x,) * (y == 0)])


def moves_needed(task: str, state: State) -> int:
    """A count of the moves that no plan can avoid. It is 0 exactly when the task is solved."""
    if task != "ON":
        return sum(map(len, state)) - (len(state) if task == "UNSTACK" else max(map(len, state)))
    if any((2, 1) in itertools.pairwise(column) for column in state):
        return 0
    on_top = {x for column in state for goal in (1, 2) if goal in column for x in column[column.index(goal) + 1 :]}
    return 1 + len(on_top)


def successors(state: State) -> Iterator[State]:
    return (move(state, x[-1], y[-1]) for x in state for y in [(0,), *state])


def fewest_moves(task: str, start: State) -> int:
    """The exact optimum, by iterative-deepening A* search."""

    def solvable(state: State, moves: int) -> bool:
        needed = moves_needed(task, state)
        return needed == 0 or (needed <= moves and any(solvable(each, moves - 1) for each in successors(state)))

    return next(moves for moves in itertools.count() if solvable(start, moves))


def ground(task: str, state: State, entities: int) -> np.ndarray:
    """The state as matrices of On, Top and, for ON, GoalOn: [predicates, entities, entities]. Top is diagonal."""
    matrices = np.zeros((3, entities, entities), np.float32)
    for column in state:
        matrices[0, column, (0, *column[:-1])] = matrices[1, column[-1], column[-1]] = 1
    matrices[2, 1:2, 2:3] = 1
    return matrices[: 3 if task == "ON" else 2]


class BlocksWorld(gym.Env):
    """NLRL's rules (Jiang and Luo 2019). Action x * entities + y is Move(x, y). A plan of k moves returns 1 - 0.02k."""

    def __init__(self, task: str, starts: list[State], entities: int | None = None) -> None:
        self.task, self.starts = task, starts
        self.entities = entities or 1 + max(map(max, starts[0]))
        self.limit = max(50, 7 * sum(map(len, starts[0])))  # the paper's 50, up to its seven blocks
        self.observation_space, self.action_space = spaces(task, self.entities)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.steps = self.starts[self.np_random.integers(len(self.starts))], 0
        return ground(self.task, self.state, self.entities), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.steps += 1
        timeout = self.steps >= self.limit
        solved = not timeout and moves_needed(self.task, self.state) == 0  # the state is judged before the move
        if not (solved or timeout):
            self.state = move(self.state, *divmod(int(action), self.entities))
        reward = 1.0 if solved else -0.02 * (not timeout)
        return ground(self.task, self.state, self.entities), reward, solved, timeout, {}


@cache
def spaces(task: str, entities: int) -> tuple[gym.Space, gym.Space]:
    return gym.spaces.Box(0, 1, (3 if task == "ON" else 2, entities, entities)), gym.spaces.Discrete(entities**2)


def all_states(blocks: int) -> list[State]:
    states = {arrange([x] for x in range(1, blocks + 1))}
    for _ in range(blocks):
        states |= {each for state in states for each in successors(state)}
    return sorted(states)


def random_state(blocks: int, rng: np.random.Generator) -> State:
    """The blocks shuffled into three to seven columns."""
    cuts = rng.choice(range(1, blocks), rng.integers(2, 7), replace=False)
    return arrange(np.split(rng.permutation(blocks) + 1, np.sort(cuts)))


def training_starts(task: str, reasoner: str, any_start: bool) -> list[State]:
    """Four blocks, in the paper's first arrangement or in any. The networks see them under all seven names."""
    first, *others = map(lettered, TABLE[task])
    # In ON, a head that has learned which blocks to leave alone goes on to fail on taller towers.
    any_start = any_start and (task != "ON" or reasoner == "chains")
    shapes = [state for state in all_states(4) if moves_needed(task, state)] if any_start else [first]
    if reasoner == "chains":  # names mean nothing to it
        return shapes
    names = [(0, *each) for each in itertools.permutations(range(1, ENTITIES), 4)]
    names = [each for each in names if task != "ON" or (each[1] == 1 and 2 in each)]  # the goal is a on b
    starts = {arrange([name[x] for x in column] for column in shape) for shape in shapes for name in names}
    return sorted(state for state in starts - (set(others) - {first}) if moves_needed(task, state))


# ---- Reasoners: each maps predicates [N, P, E, E] to a score for every Move(x, y), [N, E, E]. ----


def multi_hop(matrices: Tensor, on_predicates: Tensor, on_lengths: Tensor) -> Tensor:
    """κ of Eq. 5, given attention on predicates at each hop [N, T, P] and on path lengths [N, T]."""
    hops = torch.einsum("ntp,npxy->tnxy", on_predicates, matrices)
    paths = torch.stack(list(itertools.accumulate(hops, torch.matmul)))  # paths of length 1, 2, ... T
    return torch.einsum("nt,tnxy->nxy", on_lengths, paths)


class Transformer(nn.Module):
    """Two layers of self-attention (Eq. 7 to 12). The second has one head, whose scores weigh the tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.TransformerEncoderLayer(width, 4, width, dropout=0.0, batch_first=True)
        self.query_key_value = nn.Linear(width, 3 * width)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.first(tokens)
        query, key, value = self.query_key_value(tokens).chunk(3, -1)
        scores = query @ key.mT / math.sqrt(key.shape[-1])  # [N, queries, tokens]
        return scores.sum(1).softmax(-1), tokens + scores.softmax(-1) @ value


class Attention(nn.Module):
    """The paper's model."""

    def __init__(self) -> None:
        super().__init__()
        self.over_predicates, self.over_paths = Transformer(ENTITIES**2), Transformer(ENTITIES**2)
        self.head = nn.Linear(ENTITIES**2, ENTITIES**2)  # MLP_a of Eq. 13
        nn.init.zeros_(self.head.weight)  # weights that four blocks never train would be noise with seven
        nn.init.zeros_(self.head.bias)

    def attend(self, matrices: Tensor) -> tuple[Tensor, Tensor]:
        tokens, on_predicates, summaries = matrices.flatten(2), [], []  # a predicate's matrix is its token
        for _ in range(HOPS):
            weights, tokens = self.over_predicates(tokens)
            on_predicates.append(weights)
            summaries.append(tokens.mean(1))
        return torch.stack(on_predicates, 1), self.over_paths(torch.stack(summaries, 1))[0]

    def forward(self, matrices: Tensor) -> Tensor:
        kappa = multi_hop(matrices, *self.attend(matrices))
        return self.head(kappa.flatten(1)).view_as(kappa)


class Mlp(nn.Sequential):
    """The paper's baseline."""

    def __init__(self, inputs: int) -> None:
        layers = nn.Linear(inputs, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, ENTITIES**2)
        super().__init__(nn.Flatten(), *layers, nn.Unflatten(1, (ENTITIES, ENTITIES)))


Chain = tuple[str, ...]
# How each predicate reads in a clause, as a step from one variable to the next.
ATOMS = {
    "On": "On({0},{1})", "Top": "Top({0})", "GoalOn": "GoalOn({0},{1})",  # the paper's
    "Above": "Above({0},{1})", "Below": "Below({0},{1})", "Floor": "Floor({1})", "All": "",
    "GoalUnder": "GoalOn({1},{0})",
}  # fmt: skip


def predicates(matrices: Tensor) -> dict[str, Tensor]:
    """The paper's predicates, and those that `chains` derives from them. Each is [N, E, E]."""
    named = dict(zip(ATOMS, matrices.unbind(1), strict=False))
    above = named["On"]
    for _ in range(above.shape[-1].bit_length()):  # the transitive closure: each pass doubles the reach
        above = (above + above @ above).clamp(max=1)
    floor = torch.zeros_like(above).index_fill(2, torch.tensor(0), 1)
    named |= {"Above": above, "Below": above.mT, "Floor": floor, "All": torch.ones_like(above)}
    return named | ({"GoalUnder": named["GoalOn"].mT} if "GoalOn" in named else {})


def proofs(chains: list[Chain], matrices: Tensor) -> Tensor:
    """In how many ways each chain proves each Move(x, y) with x other than y (Eq. 4): [N, chains, E, E]."""
    named = predicates(matrices)
    counts = torch.stack([reduce(torch.matmul, (named[name] for name in chain)) for chain in chains], 1)
    return counts * (1 - torch.eye(counts.shape[-1]))


class Chains(nn.Module):
    """Our extension: a move's score is a weighted count of its proofs. Nothing else acts."""

    def __init__(self, chains: list[Chain], weights: Tensor) -> None:
        super().__init__()
        self.chains, self.weights = chains, nn.Parameter(weights)

    def forward(self, matrices: Tensor) -> Tensor:
        return torch.einsum("c,ncxy->nxy", self.weights, proofs(self.chains, matrices))


class Candidates(nn.Module):
    """`Chains` in training: every distinct chain, with its proofs in every four-block state worked out once."""

    def __init__(self, task: str) -> None:
        super().__init__()
        matrices = torch.from_numpy(np.stack([ground(task, state, 5) for state in all_states(4)]))
        self.row = {each.numpy().tobytes(): i for i, each in enumerate(matrices)}
        chains = [each for n in range(1, HOPS + 1) for each in itertools.product(predicates(matrices), repeat=n)]
        counts = proofs(chains, matrices)
        self.scales = counts.amax((0, 2, 3))  # so that no chain wins by its sheer number of proofs
        distinct: dict[bytes, int] = {}
        for i in self.scales.nonzero()[:, 0].tolist():  # of chains that agree everywhere, the first and shortest
            distinct.setdefault((counts[:, i] / self.scales[i]).numpy().tobytes(), i)
        kept = list(distinct.values())
        self.chains, self.scales = [chains[i] for i in kept], self.scales[kept]
        scaled = counts[:, kept] / self.scales[:, None, None]
        self.table = scaled.permute(0, 2, 3, 1).contiguous()  # [73 states, 5, 5, chains]
        self.costs = torch.tensor([1 + 0.1 * len(chain) for chain in self.chains])
        self.weights, self.alive = nn.Parameter(torch.zeros(len(kept))), torch.ones(len(kept), dtype=torch.bool)

    def forward(self, matrices: Tensor) -> Tensor:
        return (self.table @ self.weights)[[self.row[each.tobytes()] for each in matrices.numpy()]]

    @torch.no_grad()
    def prune(self, progress: float, max_rules: int) -> None:
        """Keep weights non-negative. From 30% to 70% of training, retire the lightest rules until few are left."""
        self.weights.clamp_(min=0)
        late = min(max((progress - 0.3) / 0.4, 0), 1)
        keep = round(len(self.chains) ** (1 - late) * max_rules**late)
        self.alive[self.weights.argsort(descending=True)[keep:]] = False
        self.alive &= self.weights >= 0.05 * self.weights.max() * (late == 1)
        self.weights.mul_(self.alive)

    def survivors(self) -> Chains:
        """The rules that are left, with weights rounded as they are printed."""
        order = [i for i in self.weights.argsort(descending=True).tolist() if self.weights[i] > 0] or [0]
        return Chains([self.chains[i] for i in order], (self.weights / self.scales)[order].detach().round(decimals=2))


def log_policy(reasoner: nn.Module, matrices: Tensor) -> Tensor:
    """Log-probabilities of the moves [N, E * E]. Only moves that name an absent block are ruled out."""
    exists = matrices[:, 0].sum(2).index_fill(1, torch.tensor(0), 1) > 0  # the floor, and whatever is on something
    return reasoner(matrices).masked_fill(~(exists[:, :, None] & exists[:, None]), -1e9).flatten(1).log_softmax(1)


# ---- Checkpoints ----


def save(out: Path, agent: nn.Module, args: Args) -> None:
    header = {"format": FORMAT, "task": args.task, "reasoner": args.reasoner, "chains": getattr(agent, "chains", [])}
    torch.save(header | {"weights": agent.state_dict()}, out / "agent.tmp")
    (out / "agent.tmp").replace(out / "agent.pt")  # atomic: a crash leaves the old file or the new one


def load(path: Path) -> tuple[nn.Module, Any, Any]:
    """The agent, its task and its kind of reasoner."""
    with path.open("rb") as file:
        try:
            saved = torch.load(file, weights_only=True)
            if saved["format"] == FORMAT:
                builders: dict[str, Callable[[], nn.Module]] = {
                    "attention": Attention,
                    "chains": lambda: Chains(saved["chains"], saved["weights"]["weights"]),
                    "mlp": lambda: Mlp(ground(saved["task"], (), ENTITIES).size),
                }
                agent = builders[saved["reasoner"]]()
                agent.load_state_dict(saved["weights"])
                return agent, saved["task"], saved["reasoner"]
        except Exception:  # torch raises many kinds of error on a damaged file
            raise ValueError(f"{path} is damaged, or is not a checkpoint of nsrl_blocks.py") from None
    raise ValueError(f"{path} has format {saved['format']}, and this release reads format {FORMAT}")


# ---- Training ----

Step = tuple[np.ndarray, int, float]  # what was seen, the move, and the reward


def play(reasoner: nn.Module, envs: list[BlocksWorld], rng: np.random.Generator | None) -> list[list[Step]]:
    """One episode in each environment, sampling moves with `rng`, or greedily without it."""
    episodes: list[list[Step]] = [[] for _ in envs]
    seen = {i: env.reset()[0] for i, env in enumerate(envs)}
    known: dict[State, np.ndarray] = {}  # states recur, and the policy is fixed meanwhile
    while seen:
        if new := {envs[i].state: obs for i, obs in seen.items() if envs[i].state not in known}:
            with torch.no_grad():
                logprobs = log_policy(reasoner, torch.from_numpy(np.stack(list(new.values()))))
            known.update(zip(new, logprobs.numpy(), strict=True))
        scores = np.stack([known[envs[i].state] for i in seen])
        actions = (scores + (rng.gumbel(size=scores.shape) if rng else 0)).argmax(1)
        for i, action in zip(list(seen), actions.tolist(), strict=True):
            obs, reward, solved, timeout, _ = envs[i].step(action)
            episodes[i].append((seen.pop(i), action, reward))
            if not (solved or timeout):
                seen[i] = obs
    return episodes


def gae(rewards: np.ndarray, values: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Advantages of episodes laid end to end, where `last` marks each one's final step. A timeout is a real loss."""
    advantages = rewards + GAMMA * np.roll(values, -1) * ~last - values
    for t in reversed(np.flatnonzero(~last)):
        advantages[t] += GAMMA * GAE_LAMBDA * advantages[t + 1]
    return advantages


def clipped_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017, Eq. 7), negated: nothing is gained by moving the ratio past the clip."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages).mean()


def train(args: Args, out: Path) -> nn.Module:
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

    torch.manual_seed(args.seed)
    rng, starts = np.random.default_rng(args.seed), training_starts(args.task, args.reasoner, args.any_start)
    entities = 5 if args.reasoner == "chains" else ENTITIES
    envs = [BlocksWorld(args.task, starts, entities) for _ in range(max(args.num_steps // 16, 1))]
    for env in envs:
        env.reset(seed=int(rng.integers(2**31)))
    inputs = ground(args.task, starts[0], entities).size

    reasoner: nn.Module
    groups: list[tuple[Any, float]]  # parameters, and their learning rate
    if args.reasoner == "attention":
        reasoner = Attention()
        transformers = [*reasoner.over_predicates.parameters(), *reasoner.over_paths.parameters()]
        groups = [(transformers, args.learning_rate), (reasoner.head.parameters(), args.head_learning_rate)]
    elif args.reasoner == "chains":
        reasoner = Candidates(args.task)
        groups = [(reasoner.parameters(), args.head_learning_rate)]
    else:
        reasoner = Mlp(inputs)
        groups = [(reasoner.parameters(), args.small_learning_rate)]
    critic = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 20), nn.ReLU(), nn.Linear(20, 1), nn.Flatten(0))
    groups.append((critic.parameters(), args.small_learning_rate))
    optimizer = torch.optim.Adam([{"params": each, "lr": rate} for each, rate in groups], fused=True)

    steps = 0
    with SummaryWriter(str(out)) as writer, tqdm(total=args.total_timesteps, unit="move", mininterval=1) as bar:
        while steps < args.total_timesteps:
            progress = steps / args.total_timesteps
            for group, (_, rate) in zip(optimizer.param_groups, groups, strict=True):
                group["lr"] = rate * min(1, 2 - 2 * progress * args.anneal_lr)
            episodes: list[list[Step]] = []
            while sum(map(len, episodes)) < args.num_steps:
                episodes += play(reasoner, envs, rng)
            seen, moved, rewards = map(np.array, zip(*itertools.chain(*episodes), strict=True))
            obs, actions = torch.from_numpy(seen), torch.from_numpy(moved)[:, None]
            last = np.isin(np.arange(len(obs)), np.cumsum([len(each) for each in episodes]) - 1)
            with torch.no_grad():
                old_logprobs, values = log_policy(reasoner, obs).gather(1, actions)[:, 0], critic(obs)
            advantages = torch.from_numpy(gae(rewards, values.numpy(), last)).float()
            returns, advantages = advantages + values, (advantages - advantages.mean()) / (advantages.std() + 1e-8)

            for _ in range(args.update_epochs):
                for rows in torch.randperm(len(obs)).tensor_split(max(len(obs) // args.minibatch_size, 1)):
                    logprobs = log_policy(reasoner, obs[rows])
                    ratio = (logprobs.gather(1, actions[rows])[:, 0] - old_logprobs[rows]).exp()
                    entropy = -(logprobs.exp() * logprobs).sum(1).mean()
                    ent_coef = args.ent_coef * max(1 - 2 * progress, 0)
                    loss = clipped_loss(ratio, advantages[rows], CLIP) - ent_coef * entropy
                    loss = loss + nn.functional.mse_loss(critic(obs[rows]), returns[rows])
                    if isinstance(reasoner, Candidates) and progress < 0.7:  # rules cost, and long ones cost more
                        loss = loss + args.rule_cost * reasoner.costs @ reasoner.weights.log1p()
                    if isinstance(reasoner, Attention):  # stray weights add up when there are more blocks
                        loss = loss + args.head_cost * reasoner.head.weight.abs().sum()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    if isinstance(reasoner, Candidates):
                        reasoner.prune(progress, args.max_rules)

            agent = reasoner.survivors() if isinstance(reasoner, Candidates) else reasoner
            save(out, agent, args)
            steps += len(obs)
            writer.add_scalar("charts/episodic_return", rewards.sum() / len(episodes), steps)
            writer.add_scalar("losses/entropy", entropy.item(), steps)
            bar.set_postfix_str(f"return {rewards.sum() / len(episodes):.3f}", refresh=False)
            bar.update(len(obs))
    return agent


# ---- Evaluation, and rules ----


def clause(chain: Chain) -> str:
    """("Top", "GoalOn", "Top") as Move(X,Y) ← Top(X) ∧ GoalOn(X,Y) ∧ Top(Y)."""
    hops = sum(name != "Top" for name in chain)  # Top stays where it is
    variables, at, body = ["X", *"ZWV"[: max(hops - 1, 0)], "Y", ""], 0, []
    for name in chain:
        body.append(ATOMS[name].format(*variables[at:]))
        at += name != "Top"
    return f"Move(X,{'Y' if hops else 'X'}) ← {' ∧ '.join(filter(None, dict.fromkeys(body))) or 'true'}"


@torch.no_grad()
def confident_rules(agent: Attention, matrices: Tensor, count: int) -> Chains:
    """A chain's confidence is the attention on its length times that on each hop (5.3), averaged over the states."""
    on_predicates, on_lengths = agent.attend(matrices)
    names, confidence = list(ATOMS), defaultdict[str, float](float)
    chains: dict[str, Chain] = {}
    for hops in (each for n in range(1, HOPS + 1) for each in itertools.product(range(matrices.shape[1]), repeat=n)):
        chain = tuple(names[i] for i in hops)
        chains.setdefault(clause(chain), chain)  # Top twice is Top once
        share = on_lengths[:, len(hops) - 1] * on_predicates[:, range(len(hops)), hops].prod(1)
        confidence[clause(chain)] += share.mean().item()
    best = sorted(confidence, key=lambda text: -confidence[text])[:count]
    return Chains([chains[text] for text in best], torch.tensor([confidence[text] for text in best]))


def make_env(agent: nn.Module, task: str, start: State) -> BlocksWorld:
    return BlocksWorld(task, [start], None if isinstance(agent, Chains) else ENTITIES)


@torch.no_grad()
def evaluate(agent: nn.Module, args: Args, out: Path) -> dict[str, Any]:
    """Print the task's rows of Table 2, and the rules."""
    rng, visited = np.random.default_rng([args.seed, 1]), []
    figures: dict[str, Any] = {"returns": {}, "optimal": {}}
    print(f"{args.task:16}{args.reasoner:>16}{'optimum':>10}{'paper':>8}")
    for row, published in TABLE[args.task].items():
        episodes = play(agent, [make_env(agent, args.task, lettered(row)) for _ in range(args.episodes)], rng)
        returns = [sum(reward for _, _, reward in each) for each in episodes]
        figures["returns"][row] = float(np.mean(returns))
        figures["optimal"][row] = round(1 - 0.02 * fewest_moves(args.task, lettered(row)), 2)
        print(f"{row:16}{np.mean(returns):8.3f} ± {np.std(returns):.3f}{figures['optimal'][row]:10.3f}{published:8.3f}")
        visited += [obs for each in episodes[:50] for obs, _, _ in each[:-1]]  # the last move is never made

    rules = agent
    if isinstance(agent, Attention):
        matrices = torch.from_numpy(np.stack(visited))
        rules = confident_rules(agent, matrices, args.max_rules)
        scores = log_policy(rules, matrices)
        best = (scores == scores.amax(1, keepdim=True)).float()  # a tie among k moves earns 1/k
        moves = log_policy(agent, matrices).argmax(1, keepdim=True)
        figures["agreement"] = (best.gather(1, moves)[:, 0] / best.sum(1)).mean().item()
        print(f"These rules alone pick the network's move {figures['agreement']:.0%} of the time:")
    if isinstance(agent, Chains):
        figures["large"] = {}
        for blocks in 10, 20, 50:
            starts = [random_state(blocks, rng) for _ in range(30)]
            episodes = play(agent, [make_env(agent, args.task, start) for start in starts], None)
            solved = [(start, len(each) - 1) for start, each in zip(starts, episodes, strict=True) if each[-1][2] == 1]
            extra = [moves - fewest_moves(args.task, start) for start, moves in solved]
            figures["large"][blocks] = {"tried": len(starts), "solved": len(extra), "extra_moves": sum(extra)}
            print(f"{blocks} blocks at random: {len(extra)} of {len(starts)} solved, {sum(extra)} needless moves")
    if isinstance(rules, Chains):
        weighted = zip(rules.weights, rules.chains, strict=True)
        figures["rules"] = [f"{weight:6.2f}  {clause(chain)}" for weight, chain in weighted]
        (out / "rules.txt").write_text("\n".join(figures["rules"]) + "\n", encoding="utf-8")
        print(*figures["rules"], sep="\n")
    return figures


def parse_start(text: str, task: str, reasoner: str) -> tuple[State, list[str]]:
    """The arrangement, and each entity's name."""
    columns = [[name.strip() for name in column.split(",")] for column in text.lower().split("/")]
    blocks = [name for column in columns for name in column]
    if len(blocks) > (most := MAX_BLOCKS if reasoner == "chains" else ENTITIES - 1):
        raise ValueError(f"--start has {len(blocks)} blocks, and a model of kind {reasoner} takes at most {most}")
    for name in blocks:
        if not re.fullmatch(r"\w+", name) or name == "floor":
            raise ValueError(f"{name!r} in --start is not a block's name; write columns bottom first, as in a,b,c/d,e")
        if blocks.count(name) > 1:
            raise ValueError(f"--start names block {name} twice")
    if task == "ON" and not {"a", "b"} <= set(blocks):
        raise ValueError("ON puts a on b, so --start needs both")
    names = ["floor", *sorted(blocks, key=lambda name: (name not in ("a", "b"), name))]
    return arrange([names.index(name) for name in column] for column in columns), names


@torch.no_grad()
def solve(agent: nn.Module, args: Args, start: State, names: list[str]) -> dict[str, Any]:
    """Play greedily, and show each move with the rule that adds most to its score."""
    env = make_env(agent, args.task, start)
    *steps, (_, _, reward) = play(agent, [env], None)[0]
    for i, (obs, action, _) in enumerate(steps, 1):
        (x, y), matrices, reason = divmod(action, env.entities), torch.from_numpy(obs)[None], "no rule proves it"
        rules = confident_rules(agent, matrices, 100) if isinstance(agent, Attention) else agent
        if isinstance(rules, Chains) and (shares := rules.weights * proofs(rules.chains, matrices)[0, :, x, y]).any():
            reason = clause(rules.chains[int(shares.argmax())])
        print(f"{i:3}. {f'Move({names[x]},{names[y]})':20}{reason}")
    fewest = fewest_moves(args.task, start)
    print(f"{'Solved in' if reward == 1 else 'Not solved after'} {len(steps)} moves; the optimum is {fewest}.")
    return {"returns": {args.start: reward - 0.02 * len(steps)}, "optimal": {args.start: 1 - 0.02 * fewest}}


# ---- The run ----


def new_run(out: Path | None, name: str, *files: str) -> Path:
    """The folder for a run. It must not hold a results.json, or any of these files."""
    out = out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}"
    for file in [*files, "results.json"]:
        if (out / file).exists():
            raise ValueError(f"{out / file} exists; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):  # found out now, not after the work
        raise ValueError(f"{out} is read-only; choose another --out")
    return out


def save_results(out: Path, args: Args, **figures: Any) -> None:
    versions = {name: version(name) for name in ("gymnasium", "numpy", "torch")}
    results = {"args": asdict(args), "versions": versions, **figures}
    (out / "results.json").write_text(json.dumps(results, indent=1, default=str) + "\n")


def parse_args() -> Args:
    """--paper changes the defaults, and given flags still win."""
    args = tyro.cli(Args)
    return tyro.cli(Args, default=Args(**PAPER)) if args.paper else args


def main(args: Args) -> None:
    for name in "num_steps", "minibatch_size", "update_epochs", "max_rules", "episodes":
        if not getattr(args, name) > 0:
            raise ValueError(f"--{name.replace('_', '-')} must be positive")
    if args.total_timesteps < args.num_steps:
        raise ValueError(f"--total-timesteps must be at least one batch: --num-steps = {args.num_steps}")
    torch.set_num_threads(1)  # the tensors are too small to share out
    if args.load:
        agent, args.task, args.reasoner = load(args.load)
    start = None if args.start is None else parse_start(args.start, args.task, args.reasoner)
    out = new_run(args.out, f"{args.task}__nsrl_blocks__{args.seed}", "agent.pt", "rules.txt")
    print(f"Writing to {out}")

    figures: dict[str, Any] = {}
    if not args.load:
        began = time.perf_counter()
        agent = train(args, out)
        figures["train_seconds"] = time.perf_counter() - began
    figures |= solve(agent, args, *start) if start else evaluate(agent, args, out)
    save_results(out, args, **figures)
    print(f"Next: python nsrl_blocks.py --load {quote(str(args.load or out / 'agent.pt'))} --start a,c,d/b,e")


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # Windows pipes have no ← or ∧
    try:
        main(parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, the folder named above has the latest agent.pt, for --load.")
