"""Neural symbolic reinforcement learning in Blocks World (NSRL: Ma et al. 2021, sections 4, 5.2 and 5.3).

    python nsrl_blocks.py --task ON            # in half a minute: close to the optimum, and the rules that decided
    python nsrl_blocks.py --task ON --paper    # the paper's model and settings
    python nsrl_blocks.py --load pretrained/blocks/ON-rules.txt --start a,c,d/b,e --goal c,e

Needs no sibling file.

A predicate is a 0/1 matrix over the entities, so a chain of predicates is a matrix product, and entry (x, y) of the
product counts the ways in which the chain's clause proves Move(x, y). Transformers attend to the chains, and κ is the
sum of those counts, weighted by the attention.

Departures from the paper, which `--paper` undoes: κ is the policy, with no action head, so the chains are the cause of
the moves. That takes more predicates, since On and Top never leave a column. The tokens have embeddings, a penalty
sharpens the attention, and training starts from any arrangement.

Shapes: N states, P predicates, E entities, T hops, R rules.
"""

import argparse
import contextlib
import gc
import io
import itertools
import json
import math
import re
import shlex
import signal
import string
import sys
import textwrap
import threading
import time
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.distributions import Categorical
from tqdm import tqdm


@dataclass(init=False)
class Args:
    """Learn rules that move blocks. The defaults are ours, unless you pass --paper."""

    task: Literal["UNSTACK", "STACK", "ON"] | None = None
    """put every block on the floor, build one column, or put a on b; None is UNSTACK, or the loaded agent's"""
    reasoner: Literal["attention", "mlp"] | None = None
    """NSRL, or the paper's baseline; None is attention, or the loaded agent's"""
    load: Path | None = None
    """an agent.pt or a rules.txt to evaluate, in place of training"""
    start: str | None = None
    """an arrangement to solve move by move, such as abc/de or a,b,red/d,e: columns bottom first, with / between"""
    goal: str | None = None
    """with --start in ON, the block to move and the block to put it on; None is a,b"""
    paper: bool = False
    """take the paper's predicates and action head, and its settings as the defaults; `--paper --help` shows them"""
    seed: int = 1
    """seeds the weights, the starts and the moves"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""
    resume: bool = False
    """continue the run in --out; its settings become the defaults"""

    total_timesteps: int = 60_000
    """moves to train on"""
    any_start: bool = True
    """train from every arrangement of four blocks, not only the paper's"""
    num_steps: int = 500
    """moves between updates, at least: episodes are played to their end"""
    minibatch_size: int = 512
    """moves in each gradient step"""
    update_epochs: int = 3
    """passes over each batch"""
    learning_rate: float = 2e-4
    """Adam's step size for the transformers"""
    head_learning_rate: float = 1e-2
    """Adam's step size for what turns κ into scores: its exponent, or the paper's action head"""
    small_learning_rate: float = 3e-3
    """Adam's step size for the critic and the MLP"""
    anneal_lr: bool = True
    """let the step sizes fall to 0 over the second half of training"""
    ent_coef: float = 0.05
    """the weight of the bonus for the policy's entropy; it falls to 0 by half-way"""
    sharpen_coef: float = 0.03
    """the weight of the penalty on the attention's entropy; it rises from 0 at half-way"""
    max_rules: int = 8
    """the most rules to print"""
    episodes: int = 1000
    """evaluation episodes from each start"""

    def __init__(self, **given: Any) -> None:
        """A preset or a saved run changes the defaults, and whatever is given still wins."""
        preset = {}
        if given.get("resume") and given.get("out"):
            preset = read_training(Path(given["out"], "agent.pt"))["args"]
        elif given.get("paper"):
            preset = PAPER
        for name, value in (preset | given).items():
            getattr(Args, name)  # a misspelt name fails here
            setattr(self, name, value)


PAPER: dict[str, Any] = {
    "total_timesteps": 2_000_000,
    "any_start": False,
    "num_steps": 100,
    "minibatch_size": 64,
    "update_epochs": 5,
    "learning_rate": 1e-4,
    "head_learning_rate": 1e-4,
    "small_learning_rate": 1e-4,
    "anneal_lr": False,
    "ent_coef": 0.0,
    "sharpen_coef": 0.0,
}

# The paper's Table 2: each row's start, and NSRL's return from it. A task's first row is the one that it trains on.
TABLE = {
    "UNSTACK": [
        ("abcd", 0.939),
        ("abdc", 0.939),
        ("ba/cd", 0.960),
        ("abcde", 0.919),
        ("abcdef", 0.894),
        ("abcdefg", 0.864),
    ],
    "STACK": [
        ("a/b/c/d", 0.940),
        ("a/b/d/c", 0.940),
        ("ab/dc", 0.939),
        ("a/b/c/d/e", 0.917),
        ("a/b/c/d/e/f", 0.878),
        ("a/b/c/d/e/f/g", 0.826),
    ],
    "ON": [
        ("abcd", 0.917),
        ("abdc", 0.907),
        ("acbd", 0.916),
        ("abcde", 0.888),
        ("abcdef", 0.852),
        ("abcdefg", 0.798),
    ],
}


# ---- Blocks World (5.2) ----

FLOOR, A, B = 0, 1, 2  # entities are numbered: c is 3, and so on
ENTITIES = 8  # what a network can take: the floor and seven blocks
TRAINING_BLOCKS = 4
PREDICATES = ("On", "Top", "GoalOn")
ON, TOP, GOAL_ON = range(len(PREDICATES))
MOVE_COST = 0.02
TIME_LIMIT = 50  # steps; the paper's, for up to seven blocks
STEPS_PER_BLOCK = 7  # the limit for more

State = tuple[tuple[int, ...], ...]  # the columns, each bottom first, sorted


def arrange(columns: Iterable[Iterable[int]]) -> State:
    """The order of the columns means nothing, so they are sorted. Empty ones are dropped."""
    stacks = [tuple(map(int, column)) for column in columns]
    return tuple(sorted(stack for stack in stacks if stack))


def lettered(row: str) -> State:
    """Table 2's notation: in ba/cd, a is on b, and d is on c."""
    columns = []
    for column in row.split("/"):
        columns.append([A + string.ascii_lowercase.index(letter) for letter in column])
    return arrange(columns)


def count_blocks(state: State) -> int:
    return sum(len(column) for column in state)


def move(state: State, x: int, y: int) -> State:
    """Move(x, y) works if x is clear and y is the floor or another clear block. Anything else wastes a step."""
    tops = [column[-1] for column in state]
    if x == y or x not in tops or y not in [FLOOR, *tops]:
        return state
    columns = [list(column) for column in state]
    columns[tops.index(x)].pop()
    if y == FLOOR:
        columns.append([x])
    else:
        columns[tops.index(y)].append(x)
    return arrange(columns)


def successors(state: State) -> Iterator[State]:
    tops = [column[-1] for column in state]
    for x in tops:
        for y in [FLOOR, *tops]:
            yield move(state, x, y)


def all_states(blocks: int) -> list[State]:
    """Every arrangement. None is more than a move a block away from all blocks on the floor."""
    states = {arrange([block] for block in range(A, A + blocks))}
    for _ in range(blocks):
        for state in list(states):
            states.update(successors(state))
    return sorted(states)


def is_solved(task: str, state: State) -> bool:
    if task == "UNSTACK":
        return len(state) == count_blocks(state)
    if task == "STACK":
        return len(state) == 1
    return any((B, A) in itertools.pairwise(column) for column in state)


def count_predicates(task: str) -> int:
    """Only ON has the last predicate, GoalOn."""
    return len(PREDICATES) if task == "ON" else len(PREDICATES) - 1


def ground(task: str, state: State, entities: int) -> np.ndarray:
    """The state as a matrix for each predicate, [P, E, E]. Entry (x, y) is 1 if the predicate holds of x and y."""
    matrices = np.zeros((count_predicates(task), entities, entities), np.float32)
    for column in state:
        for below, block in itertools.pairwise((FLOOR, *column)):
            matrices[ON, block, below] = 1
        top = column[-1]
        matrices[TOP, top, top] = 1  # a predicate of one entity is diagonal
    if task == "ON":
        matrices[GOAL_ON, A, B] = 1
    return matrices


@cache
def sample_states(task: str) -> Tensor:
    """Every arrangement of five blocks, grounded: [501, P, E, E]."""
    states = all_states(1 + TRAINING_BLOCKS)
    return torch.from_numpy(np.stack([ground(task, state, ENTITIES) for state in states]))


@cache  # spaces are slow to build, and evaluation makes thousands of worlds
def spaces(task: str, entities: int) -> tuple[gym.Space, gym.Space]:
    shape = (count_predicates(task), entities, entities)
    return gym.spaces.Box(0, 1, shape), gym.spaces.Discrete(entities**2)


class BlocksWorld(gym.Env):
    """NLRL's rules (Jiang and Luo 2019). Action x * entities + y is Move(x, y). A plan of k moves returns 1 - 0.02k."""

    def __init__(self, task: str, starts: list[State], entities: int | None = None) -> None:
        blocks = count_blocks(starts[0])
        self.task = task
        self.starts = starts
        self.entities = entities or 1 + blocks
        self.limit = max(TIME_LIMIT, STEPS_PER_BLOCK * blocks)
        self.observation_space, self.action_space = spaces(task, self.entities)

    def observe(self) -> np.ndarray:
        return ground(self.task, self.state, self.entities)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.starts[self.np_random.integers(len(self.starts))]
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """The state is judged before the move, so an episode's last move is never made."""
        self.steps += 1
        terminated = truncated = False
        if self.steps >= self.limit:
            reward, truncated = 0.0, True
        elif is_solved(self.task, self.state):
            reward, terminated = 1.0, True
        else:
            reward = -MOVE_COST
            x, y = divmod(int(action), self.entities)
            self.state = move(self.state, x, y)
        return self.observe(), reward, terminated, truncated, {}


def renamings(task: str, state: State) -> Iterator[State]:
    """A state of four blocks under every choice of four of the seven names, so that a network meets them all."""
    for names in itertools.permutations(range(A, ENTITIES), TRAINING_BLOCKS):
        if task == "ON" and (names[0] != A or B not in names):  # the goal is a on b
            continue
        renamed = (FLOOR, *names)
        yield arrange([renamed[block] for block in column] for column in state)


def training_starts(task: str, any_start: bool) -> list[State]:
    """Four blocks, in the paper's first arrangement or (ours) in any. Never another row of the table."""
    first, *test_rows = [lettered(row) for row, _ in TABLE[task]]
    arrangements = all_states(TRAINING_BLOCKS) if any_start else [first]
    starts: set[State] = set()
    for state in arrangements:
        starts.update(renamings(task, state))
    held_out = set(test_rows) - {first}
    return sorted(state for state in starts - held_out if not is_solved(task, state))


def by_names(starts: list[State]) -> list[list[State]]:
    """The starts, in a group for each choice of four names."""
    groups = defaultdict(list)
    for state in starts:
        groups[frozenset(itertools.chain(*state))].append(state)
    return list(groups.values())


def present(obs: Tensor) -> Tensor:
    """Whether both x and y are in the world, [N, E, E]. A network sees eight entities, however few there are."""
    entities = obs[:, ON].any(dim=2)  # [N, E]: a block is present if it is on something
    entities[:, FLOOR] = True
    return entities[:, :, None] & entities[:, None, :]


def derive(obs: Tensor) -> dict[str, Tensor]:
    """The paper's predicates, and those that we derive from them. Each is [N, E, E]."""
    _, predicates, entities, _ = obs.shape
    above = obs[:, ON]
    for _ in range(entities.bit_length()):  # On's transitive closure: each pass doubles the reach
        above = (above + above @ above).clamp(max=1)
    anywhere = present(obs).float()
    to_floor = torch.zeros_like(anywhere)
    to_floor[:, :, FLOOR] = anywhere[:, :, FLOOR]
    named = {
        "On": obs[:, ON],
        "Top": obs[:, TOP],
        "Above": above,
        "Below": above.mT,
        "Floor": to_floor,  # a hop from anything to the floor
        "All": anywhere,  # a hop from anything to anything
    }
    if predicates > GOAL_ON:
        named["GoalOn"] = obs[:, GOAL_ON]
        named["GoalUnder"] = obs[:, GOAL_ON].mT
    return named


# ---- The reasoner (4.2 and 4.3). nsrl_montezuma.py has a copy. ----

HOPS = 4  # T, the longest chain
HEADS = 4

Chain = tuple[int, ...]  # the predicate of each hop


class Transformer(nn.Module):
    """Two layers of self-attention. The second has one head, whose scores weigh the tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.TransformerEncoderLayer(width, HEADS, width, dropout=0.0, batch_first=True)
        self.query_key_value = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.query_key_value.weight[:width])  # with no queries, attention starts uniform
        nn.init.zeros_(self.query_key_value.bias[:width])

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """From tokens [N, tokens, width] to a score for each [N, tokens], and new tokens."""
        tokens = self.first(tokens)
        query, key, value = self.query_key_value(tokens).chunk(3, dim=-1)  # Eq. 9 and 11
        scores = query @ key.mT / math.sqrt(key.shape[-1])  # Eq. 8: [N, queries, tokens]
        attended = scores.softmax(dim=-1) @ value
        return scores.sum(dim=1), tokens + attended


class Attention(NamedTuple):
    on_predicates: Tensor  # S_φ: at each hop, [N, T, P]
    on_lengths: Tensor  # S_ψ: on paths of 1 to T hops, [N, T]

    def on_chain(self, chain: Chain) -> Tensor:
        """The chain's confidence (5.3) in each state, [N]: the attention on its length times that on each hop."""
        on_hops = self.on_predicates[:, range(len(chain)), chain]
        return self.on_lengths[:, len(chain) - 1] * on_hops.prod(dim=1)

    def entropy(self) -> Tensor:
        """In each state, [N]. It is 0 when one chain has all the attention, so a penalty on it sharpens."""
        of_hops = Categorical(self.on_predicates).entropy()
        return of_hops.sum(dim=1) + Categorical(self.on_lengths).entropy()


class Reasoner(nn.Module):
    """From a matrix for each predicate, [N, P, E, E], to attention on the chains of predicates."""

    first_value = 0  # Eq. 11 reads V^(0) to V^(T); networks saved in format 1 began at V^(1)

    def __init__(self, predicates: int, entities: int, embed: bool) -> None:
        super().__init__()
        width = entities**2
        self.over_predicates = nn.ModuleList(Transformer(width) for _ in range(HOPS))  # Eq. 9: one for each hop
        self.over_paths = Transformer(width)
        # Ours: a learned vector tells a transformer which predicate, or which length, a token stands for.
        initial = torch.randn if embed else torch.zeros
        self.predicate_embeddings = nn.Parameter(initial(predicates, width), requires_grad=embed)
        self.length_embeddings = nn.Parameter(initial(1 + HOPS, width), requires_grad=embed)

    def forward(self, matrices: Tensor) -> Attention:
        tokens = matrices.flatten(2) + self.predicate_embeddings  # V^(0): a token for each predicate, [N, P, E * E]
        values = [tokens]
        predicate_scores = []
        for transformer in self.over_predicates:
            scores, tokens = transformer(tokens)  # Eq. 10
            predicate_scores.append(scores)
            values.append(tokens)

        path_tokens = torch.stack(values, dim=1).mean(dim=2) + self.length_embeddings  # V_φ: [N, 1 + T, E * E]
        length_scores, _ = self.over_paths(path_tokens[:, self.first_value :])  # Eq. 12
        return Attention(
            on_predicates=torch.stack(predicate_scores, dim=1).softmax(dim=-1),
            on_lengths=length_scores[:, -HOPS:].softmax(dim=-1),  # there is no path of no hops
        )


def multi_hop(matrices: Tensor, attention: Attention) -> Tensor:
    """κ of Eq. 5, [N, E, E]: the sum over all chains of a chain's attention times its number of proofs."""
    hops = torch.einsum("ntp,npxy->tnxy", attention.on_predicates, matrices)  # each hop is a blend of the predicates
    first, *later = hops
    paths = [first]  # of length 1, 2, ... T
    for hop in later:
        paths.append(paths[-1] @ hop)
    return torch.einsum("nt,tnxy->nxy", attention.on_lengths, torch.stack(paths))


def strongest_chain(matrices: Tensor, attention: Attention, state: int, x: int, y: int) -> tuple[Chain, float]:
    """Of the chains in Eq. 5, the one that adds most to κ[state, x, y], and how much it adds."""
    predicates = range(matrices.shape[1])
    reached = torch.eye(matrices.shape[-1])[[x]]  # Eq. 2: [chains so far, E]
    terms: dict[Chain, float] = {}
    for hop in range(HOPS):
        weighted = attention.on_predicates[state, hop, :, None, None] * matrices[state]  # [P, E, E]
        reached = torch.einsum("cx,pxy->cpy", reached, weighted).flatten(0, 1)  # Eq. 3, by every predicate
        added = attention.on_lengths[state, hop] * reached[:, y]
        chains = itertools.product(predicates, repeat=hop + 1)
        terms.update(zip(chains, added.tolist(), strict=True))
    return max(terms.items(), key=lambda term: term[1])


# ---- The policy, the baseline and the critic (4.4) ----

FIRST_EXPONENT = 2
UNPROVED = 0.05  # added to κ: a chain needs about this much attention to matter
HIDDEN = 20  # units in a layer
IMPOSSIBLE = -1e9  # a score; minus infinity would make the entropy NaN


class Power(nn.Module):
    """Ours, in place of a head: a move's probability goes as κ to a learned power, so κ ranks the moves."""

    def __init__(self) -> None:
        super().__init__()
        self.log_exponent = nn.Parameter(torch.tensor(math.log(FIRST_EXPONENT)))

    def forward(self, kappa: Tensor) -> Tensor:
        return self.log_exponent.exp() * torch.log(UNPROVED + without_diagonal(kappa))


def without_diagonal(scores: Tensor) -> Tensor:
    """The X ≠ Y of every rule: nothing proves Move(x, x)."""
    return scores.masked_fill(torch.eye(scores.shape[-1], dtype=torch.bool), 0)


class Head(nn.Linear):
    """MLP_a of Eq. 13. Every entry of κ has a say in every move."""

    def __init__(self) -> None:
        super().__init__(ENTITIES**2, ENTITIES**2)
        nn.init.zeros_(self.weight)  # weights that four blocks never train would be noise with seven
        nn.init.zeros_(self.bias)

    def forward(self, kappa: Tensor) -> Tensor:
        return super().forward(kappa.flatten(1)).view_as(kappa)


class NSRL(nn.Module):
    """From states [N, P, E, E] to a score for every Move(x, y), [N, E, E]."""

    def __init__(self, task: str, paper: bool) -> None:
        super().__init__()
        self.paper = paper
        if paper:
            self.names = list(PREDICATES[: count_predicates(task)])
        else:
            self.names = list(derive(sample_states(task)))
        self.reasoner = Reasoner(len(self.names), ENTITIES, embed=not paper)
        self.head = Head() if paper else Power()

    def matrices(self, obs: Tensor) -> Tensor:
        named = derive(obs)
        return torch.stack([named[name] for name in self.names], dim=1)

    def forward(self, obs: Tensor) -> Tensor:
        matrices = self.matrices(obs)
        self.attention = self.reasoner(matrices)  # kept, for training to sharpen
        return self.head(multi_hop(matrices, self.attention))


def make_mlp(task: str) -> nn.Module:
    """The paper's baseline."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(count_predicates(task) * ENTITIES**2, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, ENTITIES**2),
        nn.Unflatten(1, (ENTITIES, ENTITIES)),
    )


def make_critic(task: str) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(count_predicates(task) * ENTITIES**2, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, 1),
        nn.Flatten(0),
    )


def make_agent(task: str, kind: str, paper: bool) -> nn.Module:
    return NSRL(task, paper) if kind == "attention" else make_mlp(task)


def log_policy(agent: nn.Module, obs: Tensor) -> Tensor:
    """Log-probabilities of the moves, [N, E * E]. Only moves that name an absent block are ruled out."""
    states, rows = obs.unique(dim=0, return_inverse=True)  # states recur, and each is scored once
    scores = agent(states).masked_fill(~present(states), IMPOSSIBLE)
    return scores.flatten(1).log_softmax(dim=1)[rows]


# ---- PPO ----

GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP_COEF = 0.2
MAX_GRAD_NORM = 0.5  # without it, one rare move can throw all the attention onto one chain for good
MOVES_PER_ENV = 16  # a guess at an episode's length, which sets how many are played side by side
SAVE_PERIOD = 50  # batches


class Step(NamedTuple):
    obs: np.ndarray
    action: int
    reward: float
    terminated: bool  # the task is solved
    truncated: bool  # time ran out


class Batch(NamedTuple):
    obs: Tensor  # [N, P, E, E]
    actions: Tensor  # [N], like the rest
    logprobs: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass
class Run:
    """What a checkpoint holds. The optimiser is not saved."""

    agent: nn.Module
    critic: nn.Module
    steps: int = 0
    train_seconds: float = 0.0


@torch.no_grad()
def play(
    agent: nn.Module, envs: list[BlocksWorld], rng: np.random.Generator | None, known: dict | None = None
) -> list[list[Step]]:
    """One episode in each environment, sampling moves with `rng`, or greedily without it."""
    episodes: list[list[Step]] = [[] for _ in envs]
    obs = [env.reset()[0] for env in envs]
    playing = list(range(len(envs)))
    if known is None:
        known = {}  # the policy in each state met so far: states recur
    while playing:
        states = [envs[i].state for i in playing]
        new = {}
        for i, state in zip(playing, states, strict=True):
            if state not in known:
                new[state] = obs[i]
        if new:
            matrices = np.stack(list(new.values()))
            logprobs = log_policy(agent, torch.from_numpy(matrices))
            known.update(zip(new, logprobs.numpy(), strict=True))

        scores = np.stack([known[state] for state in states])  # [playing, E * E]
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)  # the greatest is then a sample of the policy
        actions = scores.argmax(axis=1).tolist()

        still_playing = []
        for i, action in zip(playing, actions, strict=True):
            next_obs, reward, terminated, truncated, _ = envs[i].step(action)
            episodes[i].append(Step(obs[i], action, reward, terminated, truncated))
            obs[i] = next_obs
            if not (terminated or truncated):
                still_playing.append(i)
        playing = still_playing
    return episodes


def episode_return(episode: list[Step]) -> float:
    return sum(step.reward for step in episode)


def gae(rewards: np.ndarray, values: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Advantages of episodes laid end to end, where `last` marks each one's final step. A timeout is a real loss."""
    next_values = np.roll(values, -1)
    next_values[last] = 0
    advantages = rewards + GAMMA * next_values - values
    for t in reversed(range(len(rewards))):
        if not last[t]:
            advantages[t] += GAMMA * GAE_LAMBDA * advantages[t + 1]
    return advantages


def clipped_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017, Eq. 7), negated: nothing is gained by moving the ratio past the clip."""
    surrogate = ratio * advantages
    clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages
    return -torch.min(surrogate, clipped).mean()


def taken(logprobs: Tensor, actions: Tensor) -> Tensor:
    """From the log-probabilities of all moves [N, E * E], those of the moves taken [N]."""
    return logprobs.gather(1, actions[:, None]).squeeze(1)


@torch.no_grad()
def make_batch(agent: nn.Module, critic: nn.Module, steps: list[Step]) -> Batch:
    obs = torch.from_numpy(np.stack([step.obs for step in steps]))
    actions = torch.tensor([step.action for step in steps])
    rewards = np.array([step.reward for step in steps])
    last = np.array([step.terminated or step.truncated for step in steps])
    values = critic(obs)
    advantages = torch.from_numpy(gae(rewards, values.numpy(), last)).float()
    return Batch(
        obs=obs,
        actions=actions,
        logprobs=taken(log_policy(agent, obs), actions),
        advantages=(advantages - advantages.mean()) / (advantages.std() + 1e-8),
        returns=advantages + values,
    )


def make_optimizer(agent: nn.Module, critic: nn.Module, args: Args) -> torch.optim.Adam:
    parts: list[tuple[nn.Module, float]] = [(critic, args.small_learning_rate)]
    if isinstance(agent, NSRL):
        parts.append((agent.reasoner, args.learning_rate))
        parts.append((agent.head, args.head_learning_rate))
    else:
        parts.append((agent, args.small_learning_rate))
    groups = [{"params": part.parameters(), "lr": rate, "initial_lr": rate} for part, rate in parts]
    return torch.optim.Adam(groups, fused=True)


def update(
    agent: nn.Module, critic: nn.Module, optimizer: torch.optim.Adam, batch: Batch, args: Args, progress: float
) -> float:
    """A few epochs of PPO on one batch. `progress` runs from 0 to 1. Returns the policy's entropy."""
    # Ours: explore in the first half of training, and settle in the second.
    ent_coef = args.ent_coef * max(1 - 2 * progress, 0)
    sharpen_coef = args.sharpen_coef * max(2 * progress - 1, 0)
    if args.anneal_lr:
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(2 - 2 * progress, 1)

    num_minibatches = max(len(batch.obs) // args.minibatch_size, 1)
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch.obs)).tensor_split(num_minibatches):
            logprobs = log_policy(agent, batch.obs[rows])
            log_ratio = taken(logprobs, batch.actions[rows]) - batch.logprobs[rows]
            entropy = -(logprobs.exp() * logprobs).sum(dim=1).mean()
            policy_loss = clipped_loss(log_ratio.exp(), batch.advantages[rows], CLIP_COEF)
            value_loss = nn.functional.mse_loss(critic(batch.obs[rows]), batch.returns[rows])
            loss = policy_loss - ent_coef * entropy + value_loss
            if isinstance(agent, NSRL) and sharpen_coef > 0:
                loss = loss + sharpen_coef * agent.attention.entropy().mean()

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRAD_NORM, foreach=True)
            optimizer.step()
    return entropy.item()


def train(run: Run, task: str, args: Args, out: Path) -> None:
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

    agent, critic = run.agent, run.critic
    start_time = time.perf_counter() - run.train_seconds
    rng = np.random.default_rng([args.seed, run.steps])
    optimizer = make_optimizer(agent, critic, args)

    starts = training_starts(task, args.any_start)
    # Ours, for speed: a batch keeps to one choice of names, so that the transformers meet at most 73 states in it.
    groups = by_names(starts) if isinstance(agent, NSRL) and not agent.paper else [starts]
    num_envs = max(args.num_steps // MOVES_PER_ENV, 1)
    envs = [BlocksWorld(task, starts, ENTITIES) for _ in range(num_envs)]
    for env in envs:
        env.reset(seed=int(rng.integers(2**31)))

    with (
        SummaryWriter(str(out), purge_step=run.steps + 1) as writer,
        tqdm(total=args.total_timesteps, initial=run.steps, unit="move", mininterval=1) as bar,
    ):
        iteration = 0
        while run.steps < args.total_timesteps:
            iteration += 1

            # Play whole episodes.
            group = groups[rng.integers(len(groups))]
            for env in envs:
                env.starts = group
            steps: list[Step] = []
            returns = []
            known: dict[State, np.ndarray] = {}
            while len(steps) < args.num_steps:
                for episode in play(agent, envs, rng, known):
                    steps += episode
                    returns.append(episode_return(episode))

            # Learn from them.
            batch = make_batch(agent, critic, steps)
            progress = run.steps / args.total_timesteps
            entropy = update(agent, critic, optimizer, batch, args, progress)
            run.steps += len(steps)
            run.train_seconds = time.perf_counter() - start_time

            # Save and report.
            if iteration % SAVE_PERIOD == 0:
                save(out / "agent.pt", run, args)
            writer.add_scalar("charts/episodic_return", np.mean(returns), run.steps)
            writer.add_scalar("losses/entropy", entropy, run.steps)
            bar.set_postfix_str(f"return {np.mean(returns):.3f}", refresh=False)
            bar.update(len(steps))


# ---- Rules as text (5.3), which can also act alone ----

VARIABLES = "XYZWV"  # X and Y are the move's
# The atom for a hop from variable x to variable y. All has none, since it joins any two entities.
HOP_ATOMS = {
    "On": "On({x},{y})",
    "Top": "Top({x})",
    "Above": "Above({x},{y})",
    "Below": "Below({x},{y})",
    "Floor": "Floor({y})",
    "All": "",
    "GoalOn": "GoalOn({x},{y})",
    "GoalUnder": "GoalOn({y},{x})",
}
ATOM = r"(\w+)\(([A-Z](?:,[A-Z])?)\)"  # a predicate, and its one or two variables
ARITY = {"On": 2, "Top": 1, "Above": 2, "Below": 2, "Floor": 1, "GoalOn": 2}
RULE_WEIGHT = 10  # of a rule written without one: it makes a proved move e¹⁰ times as likely
MAX_WEIGHT = 1_000_000  # keeps every score finite

Atom = tuple[str, str]  # On(X,Z) is ("On", "XZ")
Body = tuple[Atom, ...]  # what must hold for Move(X,Y)
STAY: Body = (("Top", "XY"),)  # a chain of Top alone ends where it began, so it proves no move


def chain_body(chain: list[str]) -> Body:
    """Eq. 1: the chain Top, GoalOn, Top reads Top(X) ∧ GoalOn(X,Y) ∧ Top(Y)."""
    hops = len(chain) - chain.count("Top")  # Top stays where it is
    if hops == 0:
        return STAY
    x, *ahead = ["X", *VARIABLES[2 : hops + 1], "Y"]
    text = ""
    for name in chain:
        y = x if name == "Top" else ahead.pop(0)
        text += HOP_ATOMS[name].format(x=x, y=y)
        x = y
    return find_atoms(text)


def find_atoms(text: str) -> Body:
    atoms = re.findall(ATOM, text)
    return tuple((name, variables.replace(",", "")) for name, variables in atoms)


def clause(body: Body) -> str:
    if body == STAY:
        return "Move(X,X) ← Top(X)"
    atoms = [f"{name}({','.join(variables)})" for name, variables in body]
    return "Move(X,Y) ← " + " ∧ ".join([*atoms, "X ≠ Y"])


def count_groundings(body: Body, obs: Tensor, moves: Tensor, variables: str) -> Tensor:
    """In how many ways the body holds of these moves [N, E, E], for each value of the variables: [N, E, ...]."""
    facts = derive(obs)
    subscripts = []
    tensors = []
    for name, arguments in body:
        subscripts.append("n" + arguments)
        if len(arguments) == 2:
            tensors.append(facts[name])
        else:
            tensors.append(facts[name].diagonal(dim1=1, dim2=2))
    equation = ",".join([*subscripts, "nXY"]) + "->n" + variables  # for a chain, the matrix product of Eq. 4
    return torch.einsum(equation, *tensors, without_diagonal(moves))


def proofs(body: Body, obs: Tensor) -> Tensor:
    """In how many ways the body proves each Move(x, y), [N, E, E]."""
    return count_groundings(body, obs, present(obs).float(), "XY")


@cache
def without_idle_atoms(body: Body, task: str) -> Body:
    """An atom is idle if every move has as many proofs without it, in every arrangement of five blocks."""
    states = sample_states(task)
    counts = proofs(body, states)
    for i in reversed(range(len(body))):
        shorter = body[:i] + body[i + 1 :]
        if counts.any() and torch.equal(proofs(shorter, states), counts):
            body = shorter
    return body


class Rules(nn.Module):
    """A move's score is a weighted count of its proofs. There is no network, so any number of blocks will do."""

    def __init__(self, bodies: list[Body], weights: list[float]) -> None:
        super().__init__()
        self.bodies = bodies
        self.weights = torch.tensor(weights)  # [R]

    def terms(self, obs: Tensor) -> Tensor:
        """What each rule adds to each move's score, [N, E, E, R]."""
        counts = [proofs(body, obs) for body in self.bodies]
        return self.weights * torch.stack(counts, dim=-1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.terms(obs).sum(dim=-1)


def parse_rule(line: str, task: str) -> tuple[Body, float]:
    """As printed, in any letter case. The weight may be left out, <- or :- may stand for ←, and & or AND for ∧."""
    if block := re.search(r"[(,]\s*([a-g])\s*[,)]", line):  # it would pass for a variable
        raise ValueError(f"{block[1]} names a block, and a rule has only variables; reach the goal's blocks by GoalOn")
    if re.search(r"\b(OR|NOT)\b", line.upper()):
        raise ValueError("a rule has no OR or NOT; write two rules, or one with a negative weight")
    text = "".join(line.upper().replace(" AND ", "&").split())
    parts = re.fullmatch(r"([-+]?\d*\.?\d+)?MOVE\(X,([XY])\)(?:←|<-|:-)(.+?)\.?", text)
    if not parts:
        raise ValueError("a rule reads like 10 Move(X,Y) <- Top(X) & Floor(Y)")
    weight, target, conditions = parts.groups(default=str(RULE_WEIGHT))
    if abs(float(weight)) > MAX_WEIGHT:
        raise ValueError(f"a weight must be between -{MAX_WEIGHT} and {MAX_WEIGHT}")
    if target == "X":
        return STAY, float(weight)
    unread = re.sub(f"{ATOM}|X(≠|!=)Y|TRUE|[∧&,]", "", conditions)
    if unread:
        raise ValueError(f"cannot read {unread}; a condition reads like On(X,Z), with one letter for each variable")

    body = []
    for spelling, variables in find_atoms(conditions):
        name = spelling.title().replace("Goalon", "GoalOn")
        if name not in ARITY or (name == "GoalOn" and task != "ON"):
            raise ValueError(f"{name} is no predicate; there are On, Top, Above, Below, Floor and, in ON, GoalOn")
        if len(variables) != ARITY[name]:
            raise ValueError(f"{name} is written like {HOP_ATOMS[name].format(x='X', y='Z')}")
        body.append((name, variables))
    if len(variables_of(tuple(body))) > len(VARIABLES):
        raise ValueError(f"a rule can have at most {len(VARIABLES)} variables")
    return tuple(body), float(weight)


def variables_of(body: Body) -> str:
    """X, Y and then the others, each once."""
    used = "".join(variables for _, variables in body)
    return "".join(dict.fromkeys("XY" + used))


# ---- Evaluation (Table 2), and the rules that decided (Table 4) ----

EPISODES_EXPLAINED = 50  # from each row, the episodes whose states the rules are read in
WEIGHT_SCALE = 50  # a printed weight, for a chain that has all the attention
TIE = 1e-3  # moves whose log-probabilities are this close are equally good


def make_env(agent: nn.Module, task: str, start: State) -> BlocksWorld:
    """A network needs all eight entities, present or not. Rules take any number."""
    return BlocksWorld(task, [start], None if isinstance(agent, Rules) else ENTITIES)


def evaluate(agent: nn.Module, task: str, args: Args) -> tuple[dict, list[np.ndarray]]:
    """Print the task's rows of Table 2. Returns their figures, and some of the states visited."""
    rng = np.random.default_rng([args.seed, 1])  # not training's stream
    figures: dict[str, Any] = defaultdict(dict)
    visited = []
    print(f"{task:16}{args.reasoner:>16}{'optimum':>10}{'paper':>8}{'cut off':>10}")
    for row, published in TABLE[task]:
        start = lettered(row)
        envs = [make_env(agent, task, start) for _ in range(args.episodes)]
        episodes = play(agent, envs, rng)
        returns = [episode_return(episode) for episode in episodes]
        cut_off = sum(episode[-1].truncated for episode in episodes)
        optimal = optimal_return(task, start)
        score = f"{np.mean(returns):.3f} ± {np.std(returns):.3f}"
        print(f"{row:16}{score:>16}{optimal:10.3f}{published:8.3f}{cut_off:10}")

        figures["returns"][row] = float(np.mean(returns))
        figures["lengths"][row] = float(np.mean([len(episode) for episode in episodes]))
        figures["cut_off"][row] = cut_off
        figures["optimal"][row] = optimal
        for episode in episodes[:EPISODES_EXPLAINED]:
            visited += [step.obs for step in episode[:-1]]  # the last move is never made
    return dict(figures), visited


@torch.no_grad()
def cause(agent: NSRL, task: str, state: Tensor, x: int, y: int) -> tuple[Body, float]:
    """The rule of the chain that adds most to κ(x, y) in one state [1, P, E, E], and the attention on that chain."""
    matrices = agent.matrices(state)
    attention = agent.reasoner(matrices)
    chain, _ = strongest_chain(matrices, attention, 0, x, y)
    body = chain_body([agent.names[predicate] for predicate in chain])
    return without_idle_atoms(body, task), attention.on_chain(chain).item()


@torch.no_grad()
def deciding_rules(agent: NSRL, task: str, visited: Tensor, count: int) -> tuple[Rules, list[float]]:
    """The rules that cause most of the greedy moves, and each one's share of those moves."""
    states, visits = visited.unique(dim=0, return_counts=True)
    moves = log_policy(agent, states).argmax(dim=1).tolist()
    decided: Counter[Body] = Counter()
    confidences: dict[Body, list[float]] = defaultdict(list)
    for state, action, times in zip(states, moves, visits.tolist(), strict=True):
        x, y = divmod(action, ENTITIES)
        body, confidence = cause(agent, task, state[None], x, y)
        decided[body] += times
        confidences[body].append(confidence)

    bodies = [body for body, _ in decided.most_common(count)]
    weights = [round(WEIGHT_SCALE * float(np.mean(confidences[body])), 2) for body in bodies]
    return Rules(bodies, weights), [decided[body] / len(visited) for body in bodies]


@torch.no_grad()
def best_moves(agent: nn.Module, obs: Tensor) -> Tensor:
    """Which moves are greedy, [N, E * E]. Several are, when the blocks are interchangeable."""
    logprobs = log_policy(agent, obs)
    return logprobs >= logprobs.amax(dim=1, keepdim=True) - TIE


def agreement(rules: Rules, agent: nn.Module, obs: Tensor) -> float:
    """How often the rules alone pick a greedy move of the agent's, breaking their own ties at random."""
    picked = best_moves(rules, obs)
    agreed = picked & best_moves(agent, obs)
    return (agreed.sum(dim=1) / picked.sum(dim=1)).mean().item()


@torch.no_grad()
def surest_rules(agent: NSRL, visited: Tensor, count: int) -> Rules:
    """As the paper reads rules: by the attention on their chains, averaged over the states, whatever the moves."""
    attention = agent.reasoner(agent.matrices(visited))
    weights: dict[Body, float] = defaultdict(float)
    for hops in range(1, HOPS + 1):
        for chain in itertools.product(range(len(agent.names)), repeat=hops):
            body = chain_body([agent.names[predicate] for predicate in chain])
            body = tuple(dict.fromkeys(body))  # each atom once
            weights[body] += attention.on_chain(chain).mean().item()
    bodies = sorted(weights, key=lambda body: -weights[body])[:count]
    return Rules(bodies, [weights[body] for body in bodies])


def report(agent: nn.Module, task: str, args: Args) -> dict[str, Any]:
    """Print the table, and then the rules of an agent that attends to chains."""
    figures, observations = evaluate(agent, task, args)
    if not isinstance(agent, NSRL):
        return figures

    visited = torch.from_numpy(np.stack(observations))
    if agent.paper:
        rules = surest_rules(agent, visited, args.max_rules)
        notes = [""] * len(rules.bodies)
        print("The chains with the most attention. The head chooses the moves, so these need not explain them:")
    else:
        rules, shares = deciding_rules(agent, task, visited, args.max_rules)
        notes = [f"  # decides {share:.1%} of the moves" for share in shares]
        print("The rules that decided, with their weights:")
    figures["rules"] = []
    for weight, body, note in zip(rules.weights, rules.bodies, notes, strict=True):
        figures["rules"].append(f"{weight:6.2f}  {clause(body)}{note}")
    figures["agreement"] = agreement(rules, agent, visited)
    print(*figures["rules"], sep="\n")
    print(f"Alone, they pick the network's greedy move {figures['agreement']:.0%} of the time.")
    return figures


# ---- Ours: the exact optimum, and solving an arrangement move by move ----

MAX_BLOCKS = 100  # for rules
PROOFS_SHOWN = 3
INDENT = " " * 5


def moves_needed(task: str, state: State) -> int:
    """A count of the moves that no plan can avoid. It is 0 exactly when the task is solved."""
    if is_solved(task, state):
        return 0
    if task == "UNSTACK":
        return count_blocks(state) - len(state)
    if task == "STACK":
        return count_blocks(state) - max(len(column) for column in state)
    in_the_way: set[int] = set()
    for column in state:
        for height, block in enumerate(column):
            if block in (A, B):
                in_the_way.update(column[height + 1 :])
    return len(in_the_way) + 1


def solvable(task: str, state: State, moves: int) -> bool:
    if is_solved(task, state):
        return True
    if moves_needed(task, state) > moves:
        return False
    return any(solvable(task, after, moves - 1) for after in successors(state))


def fewest_moves(task: str, start: State) -> int:
    """By iterative-deepening A* search."""
    moves = 0
    while not solvable(task, start, moves):
        moves += 1
    return moves


def optimal_return(task: str, start: State) -> float:
    return round(1 - MOVE_COST * fewest_moves(task, start), 2)


def split_start(text: str) -> list[list[str]]:
    """The names in each column. Letters and / alone are Table 2's notation, in which each letter is a block."""
    columns = [column.strip() for column in text.lower().split("/")]
    if all(column.isalpha() for column in columns):
        return [list(column) for column in columns]
    names = []
    for column in columns:
        words = column.removesuffix(",").split(",")  # red,/blue is two blocks
        names.append([word.strip() for word in words])
    return names


def parse_start(text: str, task: str, kind: str, goal: str | None = None) -> tuple[State, list[str]]:
    """The arrangement, and each entity's name. In ON, the goal's blocks become entities A and B."""
    columns = split_start(text)
    blocks = [name for column in columns for name in column]
    hint = "write columns bottom first, as in abc/de; longer names need a comma, as in red,blue/green or red,/blue"
    for name in blocks:
        if not re.fullmatch(r"\w+", name) or name == "floor":
            raise ValueError(f"{name!r} in --start is not a block's name; {hint}")
        if blocks.count(name) > 1:
            raise ValueError(f"--start names block {name} twice; {hint}")
    most = MAX_BLOCKS if kind == "rules" else ENTITIES - 1
    if len(blocks) > most:
        raise ValueError(f"--start has {len(blocks)} blocks; a network takes at most 7, and a rules.txt {MAX_BLOCKS}")

    pair = ["a", "b"]
    if goal is not None:
        pair = [name.strip() for name in goal.lower().split(",")]
    if len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(f"--goal must be two different blocks, as in c,e, not {goal!r}")
    goal_blocks = [name for name in pair if name in blocks]
    if task == "ON" and goal_blocks != pair:
        raise ValueError(f"ON puts {pair[0]} on {pair[1]}, so --start needs both; --goal names another pair")

    names = ["floor", *goal_blocks, *sorted(set(blocks) - set(goal_blocks))]
    state = arrange([names.index(name) for name in column] for column in columns)
    return state, names


def draw(state: State, names: list[str]) -> str:
    """The columns side by side, on the floor."""
    width = 1 + max(len(name) for name in names[A:])
    columns = [[names[block] for block in column] for column in state]
    levels = []
    for level in itertools.zip_longest(*columns, fillvalue=""):
        levels.append("".join(name.ljust(width) for name in level).rstrip())
    floor = "-" * (width * len(state) - 1)
    return textwrap.indent("\n".join([*reversed(levels), floor]), INDENT)


def find_bindings(body: Body, state: Tensor, x: int, y: int) -> list[dict[str, int]]:
    """Every proof of Move(x, y) by this body in one state, as an entity for each variable."""
    move_only = torch.zeros_like(state[:, ON])
    move_only[0, x, y] = 1
    variables = variables_of(body)
    holds = count_groundings(body, state, move_only, variables[2:])[0]  # an axis for each variable but X and Y
    groundings = [[x, y, *others] for others in holds.nonzero().tolist()]
    return [dict(zip(variables, entities, strict=True)) for entities in groundings]


def explain(agent: nn.Module, task: str, obs: np.ndarray, x: int, y: int, names: list[str]) -> list[str]:
    """The rule that adds most to the score of Move(x, y), and the bindings of its variables that prove it."""
    state = torch.from_numpy(obs)[None]
    if isinstance(agent, Rules):
        terms = agent.terms(state)[0, x, y]  # [R]
        body = agent.bodies[int(terms.argmax())]
    elif isinstance(agent, NSRL) and not agent.paper:
        body, _ = cause(agent, task, state, x, y)
    else:
        return []  # a head or an MLP chose the move, and no rule is its cause

    bindings = find_bindings(body, state, x, y)
    if not bindings:
        return ["No rule proves it."]
    lines = [clause(body), "1 proof:" if len(bindings) == 1 else f"{len(bindings)} proofs:"]
    for binding in bindings[:PROOFS_SHOWN]:
        pairs = [f"{variable} = {names[entity]}" for variable, entity in binding.items()]
        lines.append("  " + ", ".join(pairs))
    if len(bindings) > PROOFS_SHOWN:
        lines.append("  ...")
    return lines


def solve(agent: nn.Module, task: str, text: str, start: State, names: list[str]) -> dict[str, Any]:
    """Play greedily from the arrangement that `text` describes, and show each move with its reason."""
    env = make_env(agent, task, start)
    (episode,) = play(agent, [env], rng=None)
    *moves, last = episode
    state = start
    print(draw(state, names))
    for number, step in enumerate(moves, 1):
        x, y = divmod(step.action, env.entities)
        print(f"{number:3}. Move({names[x]},{names[y]})")
        for line in explain(agent, task, step.obs, x, y, names):
            print(INDENT + line)
        before, state = state, move(state, x, y)
        if state == before:
            print(f"{INDENT}That changes nothing, so it is chosen again until time runs out.")
            break
        print(draw(state, names))

    outcome = "Solved in" if last.terminated else "Not solved: cut off after"
    print(f"{outcome} {len(moves)} moves; the optimum is {fewest_moves(task, start)}.")
    return {
        "returns": {text: last.reward - MOVE_COST * len(moves)},
        "lengths": {text: len(episode)},
        "cut_off": {text: int(last.truncated)},
        "optimal": {text: optimal_return(task, start)},
    }


# ---- Checkpoints and rule files ----

FORMAT = 2
NOT_SAVED = ("load", "start", "goal", "out", "resume")  # these settings belong to one command


def save(path: Path, run: Run, args: Args) -> None:
    training = {
        "args": {name: value for name, value in asdict(args).items() if name not in NOT_SAVED},
        "critic": run.critic.state_dict(),
        "steps": run.steps,
        "train_seconds": run.train_seconds,
    }
    checkpoint = {
        "format": FORMAT,
        "task": args.task,
        "reasoner": args.reasoner,
        "paper": args.paper,
        "weights": run.agent.state_dict(),
        "training": training,
    }
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_file(path, buffer.getvalue())


def read_checkpoint(path: Path | str) -> dict[str, Any]:
    data = Path(path).read_bytes()
    foreign = ValueError(f"{path} is not a checkpoint of nsrl_blocks.py")
    if not data.startswith(b"PK"):  # torch saves a zip archive
        raise foreign
    try:
        intact = zipfile.ZipFile(io.BytesIO(data)).testzip() is None  # torch does not read the checksums
    except Exception:  # zipfile and torch raise many kinds of error
        intact = False
    if not intact:
        raise ValueError(f"{path} is damaged")
    try:
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        raise foreign from None
    if not isinstance(saved, dict) or "reasoner" not in saved:
        raise foreign
    found = saved.get("format")
    if type(found) is not int:
        raise ValueError(f"{path} has format {found!r}, which is not a whole number")
    if found not in (1, FORMAT):
        raise ValueError(f"{path} has format {found!r}, and this release reads formats 1 and {FORMAT}")
    return saved


def read_training(path: Path) -> dict[str, Any]:
    """The part of a checkpoint that only --resume needs."""
    saved = read_checkpoint(path)
    if "training" not in saved:
        raise ValueError(f"{path} has no critic or settings, so it is for --load and cannot be resumed")
    return saved["training"]


def read_rules(path: Path | str, task: str | None) -> tuple[nn.Module, Any, Any]:
    """A line such as `task: ON`, and then a rule on each line. # begins a comment."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text, or was not saved as UTF-8") from None
    text = unicodedata.normalize("NFC", text)  # ≠ can be saved as two characters
    bodies = []
    weights = []
    for number, commented in enumerate(text.splitlines(), 1):
        line = commented.partition("#")[0].strip()
        if header := re.fullmatch(r"TASK\s*:\s*(UNSTACK|STACK|ON)", line.upper()):
            task = header[1]
        elif line and task:
            try:
                body, weight = parse_rule(line, task)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            bodies.append(body)
            weights.append(weight)
        elif line:
            raise ValueError(f"{path} must begin with task: UNSTACK, task: STACK or task: ON; or give --task")
    if not bodies:
        raise ValueError(f"{path} has no rules")
    return Rules(bodies, weights), task, "rules"


def from_format_1(saved: dict[str, Any]) -> tuple[nn.Module, str]:
    """Format 1 has rules as chains, and NSRL with the paper's head and one transformer for all the hops."""
    if saved["reasoner"] == "chains":
        weights = saved["weights"]["weights"].view(len(saved["chains"]))
        return Rules([chain_body(chain) for chain in saved["chains"]], weights.tolist()), "rules"
    agent = NSRL(saved["task"], paper=True)
    agent.reasoner.first_value = 1
    released = nn.ModuleDict({"over_predicates": Transformer(ENTITIES**2), "over_paths": agent.reasoner.over_paths})
    released["head"] = agent.head
    released.load_state_dict(saved["weights"])
    agent.reasoner.over_predicates = nn.ModuleList([released["over_predicates"]] * HOPS)
    return agent, "attention"


def load(path: Path | str, task: str | None = None) -> tuple[nn.Module, Any, Any]:
    """The agent in a checkpoint or a rules.txt, its task and its kind. `task` is for rules that do not name theirs."""
    if Path(path).suffix.lower() == ".txt":
        return read_rules(path, task)
    saved = read_checkpoint(path)
    try:
        task, kind = str(saved["task"]), saved["reasoner"]
        if saved["format"] == 1 and kind in ("attention", "chains"):
            agent, kind = from_format_1(saved)
        else:
            agent = make_agent(task, kind, saved.get("paper", False))
            agent.load_state_dict(saved["weights"])
        first_row, _ = TABLE[task][0]
        obs = ground(task, lettered(first_row), ENTITIES)
        scores = agent(torch.from_numpy(obs)[None])
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise ValueError(f"{path} is damaged: its task, reasoner, rules and weights do not fit together") from None
    if not scores.isfinite().all():
        raise ValueError(f"{path} has weights that are not finite numbers")
    return agent, task, kind


def load_run(path: Path, args: Args) -> Run:
    training = read_training(path)
    for name in "task", "reasoner", "paper":
        if getattr(args, name) != training["args"][name]:
            raise ValueError(f"{path} was trained with --{name} {training['args'][name]}, which cannot change")
    agent, task, _ = load(path)
    critic = make_critic(task)
    critic.load_state_dict(training["critic"])
    return Run(agent, critic, training["steps"], training["train_seconds"])


# ---- The run ----

LIBRARIES = ("gymnasium", "numpy", "torch")
OUTPUTS = ("rules.txt", "results.json")
# The least and the greatest value of each setting.
RANGES = {
    "seed": (0, 2**63 - 1),
    "total_timesteps": (1, 10**10),
    "num_steps": (1, 100_000),
    "minibatch_size": (1, 1_000_000),
    "update_epochs": (1, 1000),
    "learning_rate": (0, 100),
    "head_learning_rate": (0, 100),
    "small_learning_rate": (0, 100),
    "ent_coef": (0, 100),
    "sharpen_coef": (0, 100),
    "max_rules": (1, 10_000),
    "episodes": (1, 100_000),
}


def check(args: Args) -> None:
    for name, (least, most) in RANGES.items():
        value = getattr(args, name)
        if not least <= value <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be between {least} and {most:,}, not {value}")
    if args.total_timesteps < args.num_steps:
        raise ValueError(f"--total-timesteps must be at least one batch: --num-steps = {args.num_steps}")
    if args.task not in (None, *TABLE):
        raise ValueError(f"--task must be UNSTACK, STACK or ON, not {args.task!r}")
    if args.reasoner not in (None, "attention", "mlp"):
        raise ValueError(f"--reasoner must be attention or mlp, not {args.reasoner!r}")
    if args.resume and (args.load or not args.out):
        raise ValueError("--resume needs --out, the folder of the run to continue, and no --load")


@contextlib.contextmanager
def claim_folder(out: Path, *files: str) -> Iterator[None]:
    """Hold a run's folder, which must not have these files yet. The system frees the lock if the run is killed."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another run is writing to {out}; choose another --out") from None
    with lock:
        for file in files:
            if (out / file).exists():
                raise ValueError(f"{out / file} exists; choose another --out")
        yield


def write_file(path: Path, data: bytes) -> None:
    """Atomically: a crash or a full disk leaves the old file or the new one."""
    draft = path.with_name(path.name + ".tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_results(out: Path, args: Args, **figures: Any) -> None:
    versions = {name: version(name) for name in LIBRARIES}
    results = {"args": asdict(args), "versions": versions, **figures}
    write_file(out / "results.json", json.dumps(results, indent=1, default=str).encode() + b"\n")


def quote(path: Path) -> str:
    """A path as one word of a command. cmd.exe knows only double quotes."""
    return f'"{path}"' if sys.platform == "win32" else shlex.quote(str(path))


def start_run(task: str, kind: str, args: Args, out: Path) -> Run:
    torch.manual_seed(args.seed)
    if not args.resume:
        return Run(make_agent(task, kind, args.paper), make_critic(task))
    run = load_run(out / "agent.pt", args)
    for file in OUTPUTS:  # they would pass for this run's
        (out / file).unlink(missing_ok=True)
    return run


def main(args: Args) -> None:
    check(args)
    torch.set_num_threads(1)  # the tensors are too small to share out
    if args.load:
        agent, task, kind = load(args.load, args.task)
        if args.task not in (None, task):
            raise ValueError(f"{args.load} is for --task {task}, not {args.task}")
        if args.reasoner not in (None, kind):
            raise ValueError(f"{args.load} holds {kind}, not --reasoner {args.reasoner}")
    else:
        task = args.task or "UNSTACK"
        kind = args.reasoner or "attention"
    args = replace(args, task=task, reasoner=kind)
    if args.goal is not None and (task != "ON" or args.start is None):
        raise ValueError("--goal needs --task ON, and a --start with its two blocks")
    if args.start is not None:
        start, names = parse_start(args.start, task, kind, args.goal)

    name = f"{task}__nsrl_blocks__{args.seed}"
    out = Path(args.out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}")
    in_the_way = [] if args.resume else ["agent.pt", *OUTPUTS]
    with claim_folder(out, *in_the_way):
        print(f"Writing to {out}")
        figures: dict[str, Any] = {}
        if not args.load:
            run = start_run(task, kind, args, out)
            try:
                train(run, task, args, out)
            finally:
                if run.steps > 0:
                    save(out / "agent.pt", run, args)
            agent = run.agent
            figures = {"steps": run.steps, "train_seconds": run.train_seconds}
        if args.start is None:
            figures |= report(agent, task, args)
        else:
            figures |= solve(agent, task, args.start, start, names)
        try:
            if "rules" in figures:
                lines = [f"task: {task}", "", *figures["rules"], ""]
                write_file(out / "rules.txt", "\n".join(lines).encode())
            save_results(out, args, **figures)
        except OSError:  # a full disk: leave nothing in the way of the same --load
            (out / "rules.txt").unlink(missing_ok=True)
            raise
    print(f"Next: python nsrl_blocks.py --load {quote(args.load or out / 'agent.pt')} --start a,c,d/b,e")


def parse_args() -> Args:
    """Read first the flags that choose the defaults, so that --help shows those that the run would take."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--paper", action="store_true")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--out", type=Path)
    given, _ = parser.parse_known_args()
    return tyro.cli(Args, default=Args(**vars(given)))


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # Windows pipes have no ← or ∧
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    threading.excepthook = lambda _: None  # TensorBoard's thread would print an error that it also hands to this one
    try:
        main(parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, continue with --resume --out, and the folder named above.")
