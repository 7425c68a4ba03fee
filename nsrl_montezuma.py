"""Neural symbolic reinforcement learning in Montezuma's Revenge (NSRL: Ma et al. 2021, sections 4, 5.1 and 5.3).

    python nsrl_montezuma.py
    python nsrl_montezuma.py --controller pixels
    python nsrl_montezuma.py --load pretrained/MontezumaRevenge/agent.pt --gif

Learns in minutes to fetch the key and open the door, which scores 400. Needs no sibling file.

A meta-controller reasons over the room's predicates and picks a location, as the atom Move(man, location). A controller
works the joystick until the man is there. Both learn by Double DQN with prioritised replay. No route is given. The
meta-controller makes the move that its chains of predicates prove most strongly, so the printed rules are its reasons.

Departures from the paper: κ needs no MLP to turn it into values. The controller reads RAM, or the screen with a smaller
network. It learns about every location from every step, widens the gaps between its actions' values, and often restarts
from a state that it has reached before, as Go-Explore does (Ecoffet et al. 2019). `--paper` undoes all of these. With
`--paper` too, an action is held while the man is in the air, the controller's values are bounded, κ is standardised,
WithObject holds both ways, the meta-controller is paid the score and fined for failure, and the best agent is kept.

Shapes: N states, P predicates, E entities, T hops, L locations, A actions.
"""

import argparse
import contextlib
import copy
import gc
import io
import itertools
import json
import math
import shlex
import signal
import sys
import threading
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeGuard

import ale_py
import numpy as np
import torch
import tyro
from ale_py import Action
from filelock import FileLock, Timeout
from PIL import Image, ImageChops, ImageDraw
from torch import Tensor, nn
from tqdm import tqdm


@dataclass(init=False)
class Args:
    """Learn the first room of Montezuma's Revenge. The defaults are ours, unless you pass --paper."""

    meta: Literal["attention", "mlp"] = "attention"
    """the paper's reasoner, or the h-DQN baseline"""
    head: bool = False
    """let the paper's MLP turn κ into values; without it, κ is the policy"""
    controller: Literal["ram", "pixels"] = "ram"
    """what the controller sees; `--controller pixels --help` shows the defaults for the screen"""
    convolutional: bool = False
    """with pixels, the paper's network on four 84 x 84 frames, in place of our small one"""
    sticky: float = 0.0
    """the chance that a frame repeats the previous frame's action; 0 in the paper"""
    load: Path | None = None
    """an agent.pt to evaluate, in place of training; its settings become the defaults"""
    paper: bool = False
    """take the paper's settings as the defaults; `--paper --help` shows them"""
    seed: int = 1
    """seeds the weights, the actions and the emulators"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""
    resume: bool = False
    """continue the run in --out from its last agent; its settings become the defaults"""
    device: str = "auto"
    """where the controller runs, such as cpu or cuda:1; auto is CUDA for pixels if there is any, and else the CPU"""

    total_timesteps: int = 200_000
    """agent steps to learn from, of four frames each; those that select the best agent come on top"""
    num_envs: int = 16
    """games played side by side; the controller is updated once for each action that they all take"""
    buffer_size: int = 200_000
    """transitions in the controller's replay; a frame is stored once, in 1.3 kB, or 7 kB if --convolutional"""
    batch_size: int = 256
    """transitions in each of the controller's updates"""
    learning_rate: float = 2e-3
    """Adam's step size for the controller; it falls linearly to 0"""
    meta_learning_rate: float = 1e-3
    """the same for the meta-controller; its reasoner takes a third of it"""
    target_network_frequency: int = 16
    """updates between copies to a target network"""
    hindsight: bool = True
    """learn about all six locations from each step, whichever was the goal"""
    restarts: float = 0.8
    """the share of training episodes that begin in a state reached earlier, as in Go-Explore"""
    gap: float = 0.7
    """how much of an action's disadvantage is taken off its target; 0 is plain Double DQN"""

    episodes: int = 30
    """evaluation episodes, from a normal reset and on one life"""
    eval_frequency: int = 25_000
    """steps between the evaluations that make the learning curve and select the best agent; 0 keeps the last"""
    gif: bool = False
    """record an episode as play.gif, beside its subgoals and rules"""

    def __init__(self, **given: Any) -> None:
        """A preset or a saved run changes the defaults, and whatever is given still wins."""
        preset = {}
        if given.get("load"):
            preset = saved_settings(given["load"])
        elif given.get("resume") and given.get("out"):
            preset = saved_settings(Path(given["out"], "agent.pt"))
        elif given.get("paper"):
            preset = PAPER
        elif given.get("controller") == "pixels":
            preset = PIXELS
        for name, value in (preset | given).items():
            getattr(Args, name)  # a misspelt name fails here
            setattr(self, name, value)


PAPER: dict[str, Any] = {
    "head": True,
    "controller": "pixels",
    "convolutional": True,
    "total_timesteps": 1_800_000,
    "num_envs": 4,
    "buffer_size": 100_000,
    "batch_size": 128,
    "learning_rate": 1e-4,
    "meta_learning_rate": 1e-4,
    "target_network_frequency": 500,
    "hindsight": False,
    "restarts": 0.0,
    "gap": 0.0,
}
PIXELS: dict[str, Any] = {
    "total_timesteps": 400_000,
    "batch_size": 128,
    "learning_rate": 1e-3,
    "eval_frequency": 50_000,
}


# ---- The symbols (5.1.1) ----


class Location(NamedTuple):
    """A box of the man's position in RAM, where y grows upwards."""

    name: str
    left: int
    right: int
    low: int
    high: int

    def holds(self, x: int, y: int) -> bool:
        return self.left <= x <= self.right and self.low <= y <= self.high


LOCATIONS = [
    Location("middle_ladder", left=74, right=80, low=230, high=235),
    Location("door", left=130, right=160, low=235, high=255),
    Location("left_of_skull", left=28, right=36, low=148, high=148),
    Location("lower_left_ladder", left=18, right=24, low=148, high=152),
    Location("lower_right_ladder", left=130, right=136, low=148, high=152),
    Location("key", left=0, right=19, low=203, high=215),
]
NAMES = [location.name for location in LOCATIONS] + ["man"]
START, DOOR, KEY, MAN = map(NAMES.index, ["middle_ladder", "door", "key", "man"])
ENTITIES = 8  # six locations, the man, and a blank so that four attention heads can share 8 x 8 numbers
PREDICATES = ["AtSpot", "WithObject", "WithoutObject", "PathExist", "KeyToDoor"]
NEIGHBOURS = ["door", "middle_ladder", "lower_right_ladder", "left_of_skull", "lower_left_ladder", "key"]


def ground(spot: int, has_key: bool) -> Tensor:
    """A symbolic state as a matrix for each predicate, [P, E, E]. Entry (x, y) is 1 if it holds of x and y."""
    matrices = torch.zeros(len(PREDICATES), ENTITIES, ENTITIES)
    at_spot, with_object, without_object, path_exist, key_to_door = matrices
    at_spot[MAN, spot] = 1
    if has_key:
        with_object[MAN, KEY] = 1
        with_object[KEY, MAN] = 1  # ours: without embeddings, a reasoner tells predicates by their matrices
    else:
        without_object[MAN, KEY] = 1
    for a, b in itertools.pairwise(map(NAMES.index, NEIGHBOURS)):
        path_exist[a, b] = 1
        path_exist[b, a] = 1
    key_to_door[KEY, DOOR] = 1
    return matrices


# There are only twelve symbolic states, so one pass values them all, and a state is its row in these two.
SITUATIONS = list(itertools.product(range(len(LOCATIONS)), (False, True)))
STATES = torch.stack([ground(spot, has_key) for spot, has_key in SITUATIONS])  # [12, P, E, E]


# ---- The game, and the rewards of its two levels (5.1.2) ----

ACTIONS = [
    Action.NOOP,
    Action.FIRE,  # jump
    Action.UP,
    Action.RIGHT,
    Action.LEFT,
    Action.DOWN,
    Action.RIGHTFIRE,
    Action.LEFTFIRE,
]
X, Y, SKULL, INVENTORY, JUMP, FALL = 42, 43, 47, 65, 86, 88  # bytes of RAM
NOT_JUMPING = 255
LIVES = 6
DOOR_POINTS = 300
FRAME_SKIP = 4
DQN_FRAMES, DQN_SIZE = 4, (84, 84)  # what the paper's controller sees
SMALL_FRAMES, SMALL_SIZE = 2, (32, 40)  # what ours sees; two frames show which way the skull rolls
ROOM_BOX = (0, 52, 160, 180)  # left, top, right and bottom: the screen without the score, the lives and the ground
SHRINK = 4  # each number of a small frame is the mean of 4 x 4 pixels of that box
NOOPS = range(31)  # the steps that an episode may wait at its start. Nothing else in the game is random.
OPTION_STEPS = 500  # an option that takes this long has failed
MAX_DECISIONS = 20  # in an episode

STEP, SUCCESS, DEATH = -0.1, 10.0, -5.0  # the controller's rewards
GAMMA = 0.98  # any higher, and a lost controller would rather die than pay STEP for ever
DECISION = -0.5  # the meta-controller's reward
POINT, FAILURE = 0.1, -1.0  # ours, for the meta-controller. Without them, dying at once would pay best.
META_GAMMA = 0.9


class Transition(NamedTuple):
    """One decision of either level, or a batch. The controller's has a reward, a discount and a weight a location."""

    obs: Any
    action: Any
    reward: Any
    discount: Any  # 0 if nothing follows
    next_obs: Any
    weight: Any = 1.0  # in the loss


class Option(NamedTuple):
    """A move of the meta-controller's, and how things stood when it was chosen."""

    goal: int
    state: int
    steps: int
    score: int


class Room:
    """One game, on one life, and the option that is being carried out in it."""

    def __init__(self, args: Args, seed: int) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setInt("random_seed", seed)
        self.ale.setInt("frame_skip", FRAME_SKIP)
        self.ale.setFloat("repeat_action_probability", args.sticky)
        self.ale.loadROM(str(ale_py.roms.get_rom_path("montezuma_revenge")))
        self.pixels = args.controller == "pixels"
        self.convolutional = args.convolutional
        self.first_screen = Image.fromarray(self.ale.getScreenGrayscale())
        self.steps = 0  # over all episodes
        self.over = True
        self.screens: list[np.ndarray] | None = None  # a list, to record the game

    def begin(self, spot: int) -> None:
        """Start an episode from wherever the emulator is."""
        self.ram = self.ale.getRAM().tolist()
        self.spot = spot  # of AtSpot: the last location reached
        self.option: Option | None = None
        self.score = 0
        self.decisions = 0
        self.first_step = self.steps
        self.over = False

    def reset(self, noops: int) -> None:
        self.ale.reset_game()
        self.begin(START)
        self.obs: tuple
        if self.pixels:
            frames = DQN_FRAMES if self.convolutional else SMALL_FRAMES
            self.obs = (self.frame(),) * frames
        else:
            self.obs = read_ram(self.ram, self.ram, ACTIONS.index(Action.NOOP))
        for _ in range(noops):
            self.press(ACTIONS.index(Action.NOOP))

    def frame(self) -> bytearray:
        screen = Image.fromarray(self.ale.getScreenGrayscale())
        if self.convolutional:
            return bytearray(screen.resize(DQN_SIZE, Image.Resampling.BOX).tobytes())
        changes = ImageChops.difference(screen, self.first_screen)  # ours: whatever stands still turns black
        return bytearray(changes.reduce(SHRINK, ROOM_BOX).tobytes())

    @property
    def state(self) -> int:
        has_key = self.ram[INVENTORY] > 0
        return SITUATIONS.index((self.spot, has_key))

    @property
    def goal(self) -> int:
        assert self.option is not None
        return self.option.goal

    @property
    def died(self) -> bool:
        return self.ale.lives() < LIVES

    @property
    def ended(self) -> bool:
        """By the game's own doing. Either door leads out of the room that the symbols describe."""
        return self.died or self.score >= DOOR_POINTS

    @property
    def in_the_air(self) -> bool:
        return self.ram[JUMP] != NOT_JUMPING or self.ram[FALL] > 0

    def press(self, action: int) -> np.ndarray:
        """One step of the game. Returns whether the man is now at each location, [L]."""
        before = self.ram
        self.score += self.ale.act(ACTIONS[action])
        self.ram = self.ale.getRAM().tolist()
        self.steps += 1
        if self.pixels:
            self.obs = (*self.obs[1:], self.frame())
        else:
            self.obs = read_ram(self.ram, before, action)
        if self.screens is not None:
            self.screens.append(self.ale.getScreenRGB())

        x, y = self.ram[X], self.ram[Y]
        at = np.array([location.holds(x, y) for location in LOCATIONS])
        pushing = x == before[X] and ACTIONS[action] in (Action.RIGHT, Action.RIGHTFIRE)
        if not pushing:
            at[DOOR] = False
        return at

    def choose(self, goal: int) -> None:
        self.option = Option(goal, self.state, self.steps, self.score)
        self.decisions += 1

    def step(self, action: int) -> tuple[Transition, Transition | None]:
        """Returns the controller's transition, and the meta-controller's if its option has ended."""
        obs, start = self.obs, self.steps
        reached = self.press(action)
        while self.in_the_air and not self.ended:  # ours: the joystick does nothing, so a flight is one transition
            reached |= self.press(action)
        if self.died:
            reached[:] = False
        if reached.any():
            self.spot = int(reached.argmax())

        # The controller's reward and discount, had each location been its goal: [L].
        steps = self.steps - start
        step_costs = STEP * (1 - GAMMA**steps) / (1 - GAMMA)
        outcome = np.where(reached, SUCCESS, 0.0)
        discount = np.where(reached, 0.0, GAMMA**steps)
        if self.died:
            outcome[:] = DEATH
            discount[:] = 0
        reward = step_costs + GAMMA ** (steps - 1) * outcome
        transition = Transition(obs, action, reward.tolist(), discount.tolist(), self.obs)
        return transition, self.end_option(reached[self.goal])

    def end_option(self, arrived: bool) -> Transition | None:
        """The meta-controller's transition, or None if the option goes on."""
        option = self.option
        assert option is not None
        timed_out = not arrived and self.steps - option.steps >= OPTION_STEPS
        if not (arrived or timed_out or self.ended):
            return None
        reward = DECISION + POINT * (self.score - option.score)
        if self.died or timed_out:
            reward += FAILURE
        terminal = self.ended or timed_out
        discount = 0.0 if terminal else META_GAMMA
        self.option = None
        self.over = terminal or self.decisions == MAX_DECISIONS
        return Transition(option.state, option.goal, reward, discount, self.state)


# ---- The meta-controller's reasoner (4.2 and 4.3). nsrl_blocks.py has a copy. ----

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


# ---- The meta-controller's values (4.4) ----

VALUE_UNIT = 100  # Adam's steps are small, and a state is worth up to 36
TINY = 1e-30  # keeps log κ finite. Any larger, and a move that is shunned early gets no gradient to return by.


class Dueling(nn.Module):
    """Ours, in place of a head: Q(s, Move(man, x)) = V(s) + log κ[man, x] - max log κ. So κ ranks the moves."""

    def __init__(self) -> None:
        super().__init__()
        self.state_values = nn.Parameter(torch.zeros(len(STATES), 1))

    def forward(self, kappa: Tensor) -> Tensor:
        scores = torch.log(of_moves(kappa) + TINY)  # [12, L]
        advantages = scores - scores.amax(dim=1, keepdim=True)
        return VALUE_UNIT * self.state_values + advantages


class Head(nn.Module):
    """MLP_a of Eq. 13. Every entry of κ has a say in every move."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = mlp(ENTITIES**2, len(LOCATIONS))

    def forward(self, kappa: Tensor) -> Tensor:
        # Ours: standardise κ over the states, because the key shows in one faint entry.
        centred = kappa - kappa.mean(dim=0)
        spread = kappa.detach().std(dim=0) + 1e-4
        return self.mlp(centred / spread)


def of_moves(kappa: Tensor) -> Tensor:
    """κ[man, x] for each location x, [N, L]. The man alone can move."""
    return kappa[:, MAN, : len(LOCATIONS)]


class NSRL(nn.Module):
    """From all the symbolic states [12, P, E, E] to the value of each Move(man, x), [12, L]."""

    def __init__(self, head: bool) -> None:
        super().__init__()
        self.reasoner = Reasoner(len(PREDICATES), ENTITIES, embed=not head)
        self.head = Head() if head else Dueling()

    def forward(self, matrices: Tensor) -> Tensor:
        attention = self.reasoner(matrices)
        return self.head(multi_hop(matrices, attention))


def kappa_decides(meta: nn.Module) -> TypeGuard[NSRL]:
    return isinstance(meta, NSRL) and isinstance(meta.head, Dueling)


# ---- The controller, and the two levels as one agent ----

HIDDEN = 256


def mlp(inputs: int, outputs: int, first: int = HIDDEN) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(inputs, first),
        nn.ReLU(),
        nn.Linear(first, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, outputs),
    )


def make_meta(args: Args) -> nn.Module:
    if args.meta == "attention":
        return NSRL(args.head)
    return mlp(STATES[0].numel(), len(LOCATIONS))  # h-DQN, the paper's baseline


class Frames(nn.Module):
    """From the bytes of each frame [N, frames, height * width] to brightness [N, frames, height, width]."""

    def __init__(self, size: tuple[int, int], unit: int) -> None:
        super().__init__()
        self.size = size
        self.unit = unit

    def forward(self, frames: Tensor) -> Tensor:
        return frames.unflatten(-1, self.size) / self.unit


def small_controller() -> nn.Sequential:
    """Ours: the room never scrolls, so a dense layer can learn what a change at each place means."""
    return nn.Sequential(
        Frames(SMALL_SIZE, unit=64),  # shrinking dims a sprite
        mlp(SMALL_FRAMES * math.prod(SMALL_SIZE), len(LOCATIONS) * len(ACTIONS), first=HIDDEN // 2),
        nn.Unflatten(1, (len(LOCATIONS), len(ACTIONS))),
    )


def dqn_controller() -> nn.Sequential:
    """The paper's: DQN's network, with a head for each location."""
    return nn.Sequential(
        Frames(DQN_SIZE, unit=255),
        nn.Conv2d(DQN_FRAMES, 32, 8, stride=4),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, stride=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 512),
        nn.ReLU(),
        nn.Linear(512, len(LOCATIONS) * len(ACTIONS)),
        nn.Unflatten(1, (len(LOCATIONS), len(ACTIONS))),
    )


def to_tensor(values: Sequence) -> Tensor:
    tensor = torch.from_numpy(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor


def device_of(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


class Agent(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.meta = make_meta(args)  # it stays on the CPU: there are only twelve states
        if args.controller == "ram":  # each controller maps observations to logits [N, L, A]
            self.controller = ram_controller()
        elif args.convolutional:
            self.controller = dqn_controller()
        else:
            self.controller = small_controller()

    @torch.no_grad()
    def best_goals(self) -> list[int]:
        """The meta-controller's greedy move in each of the twelve states."""
        return self.meta(STATES).argmax(dim=1).tolist()

    @torch.no_grad()
    def act(self, rooms: list[Room], rng: np.random.Generator, epsilon: np.ndarray | float = 0) -> list[int]:
        """An ε-greedy action towards each room's goal."""
        obs = to_tensor([room.obs for room in rooms])
        logits = self.controller(obs.to(device_of(self.controller)))  # [N, L, A]
        goals = [room.goal for room in rooms]
        greedy = logits[range(len(rooms)), goals].argmax(dim=1)
        explore = rng.random(len(rooms)) < epsilon
        random_actions = rng.integers(len(ACTIONS), size=len(rooms))
        return np.where(explore, random_actions, greedy.cpu().numpy()).tolist()


def choose_goals(rooms: list[Room], best_goals: list[int], rng: np.random.Generator, epsilon: float = 0) -> None:
    """ε-greedily, in each room that has no option under way."""
    for room in rooms:
        if room.option is not None:
            continue
        if rng.random() < epsilon:
            room.choose(int(rng.integers(len(LOCATIONS))))
        else:
            room.choose(best_goals[room.state])


# ---- Double DQN with prioritised replay ----

PRIORITY_ALPHA = 0.5  # the power of the error that a priority is
PRIORITY_FLOOR = 1e-3  # added to every error, so that no transition is forgotten
FIRST_BETA = 0.5  # it rises to 1 by the end of training
REASONER_SLOWDOWN = 3  # ours: the reasoner's learning rate is the meta-controller's divided by this
SHARPENING = 0.003  # ours: the weight of a penalty on idle attention


class Replay:
    """Transitions, drawn in proportion to a power of their last error (Schaul et al. 2015).

    Nothing is copied, so a frame is stored once, however many observations show it. A transition holds bytes and
    lists, because lasting NumPy arrays fragment the heap until it is many times their size.
    """

    def __init__(self, capacity: int) -> None:
        self.transitions: dict[int, Transition] = {}
        self.priorities = np.zeros(capacity)
        self.highest = 1.0
        self.added = 0

    def add(self, transition: Transition) -> None:
        row = self.added % len(self.priorities)
        self.transitions[row] = transition
        self.priorities[row] = self.highest  # so that it is soon replayed
        self.added += 1

    def sample(self, size: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, Transition]:
        """Rows, and their transitions as tensors. With beta = 1, the weights undo the bias of the draw in full."""
        priorities = self.priorities[: self.added]
        totals = priorities.cumsum()
        rows = totals.searchsorted(rng.random(size) * totals[-1])
        drawn = [self.transitions[row] for row in rows]
        batch = Transition(*map(to_tensor, zip(*drawn, strict=True)))
        odds = priorities[rows] / priorities.min()  # against the least likely, so that no weight is above 1
        importance = to_tensor(odds**-beta)
        if batch.weight.ndim == 2:  # the controller's: [N, L]
            importance = importance[:, None]
        return rows, batch._replace(weight=batch.weight * importance)

    def update(self, rows: np.ndarray, errors: Tensor) -> None:
        sizes = errors.abs().numpy(force=True)
        self.priorities[rows] = (sizes + PRIORITY_FLOOR) ** PRIORITY_ALPHA
        self.highest = max(self.highest, self.priorities[rows].max())


def double_dqn_target(reward: Tensor, discount: Tensor, next_online: Tensor, next_target: Tensor) -> Tensor:
    """One network picks the next action and the other values it, so noise is not taken for merit (van Hasselt 2016)."""
    next_action = next_online.argmax(dim=-1, keepdim=True)
    next_value = next_target.gather(-1, next_action).squeeze(-1)
    return reward + discount * next_value


def meta_loss(online: nn.Module, target: nn.Module, batch: Transition) -> tuple[Tensor, Tensor]:
    """The loss below Eq. 13, and each transition's error."""
    if kappa_decides(online):
        attention = online.reasoner(STATES)
        kappa = multi_hop(STATES, attention)
        q_values = online.head(kappa)  # [12, L]
        proved = of_moves(kappa).sum(dim=1)  # ours: draw the attention away from chains that prove no move
        penalty = -SHARPENING * torch.log(proved + TINY).mean()
    else:
        q_values = online(STATES)
        penalty = torch.zeros(())
    with torch.no_grad():
        next_online = q_values[batch.next_obs]
        next_target = target(STATES)[batch.next_obs]
        td_target = double_dqn_target(batch.reward, batch.discount, next_online, next_target)
    errors = q_values[batch.obs, batch.action] - td_target
    return (batch.weight * errors**2).mean() + penalty, errors


def controller_loss(online: nn.Module, target: nn.Module, batch: Transition, gap: float) -> tuple[Tensor, Tensor]:
    """The same for all six locations at once.

    Ours: a value lies between dying and arriving, and the network gives its place on that scale as a logit. A fatal
    step is then easy to fit. A wasted step is only 2% worse than a good one, which is within the network's error, so
    `gap` widens such differences without changing the best action (advantage learning, Bellemare et al. 2016).
    """
    worst, best = STEP + DEATH, STEP + SUCCESS
    rows = torch.arange(len(batch.obs))
    logits = online(batch.obs)[rows, :, batch.action]  # [N, L]
    with torch.no_grad():
        next_online = online(batch.next_obs)  # [N, L, A]
        next_target = worst + (best - worst) * target(batch.next_obs).sigmoid()
        td_target = double_dqn_target(batch.reward, batch.discount, next_online, next_target)
        td_target = (td_target - worst) / (best - worst)  # on the scale from 0 to 1

        values = target(batch.obs).sigmoid()
        disadvantage = values.amax(dim=-1) - values[rows, :, batch.action]
        td_target = (td_target - gap * disadvantage).clamp(0, 1)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, td_target, batch.weight)
    errors = (logits.sigmoid() - td_target).abs()
    errors = errors.masked_fill(batch.weight == 0, 0)  # locations that the step does not teach
    return loss, errors.amax(dim=1)


def make_optimizer(network: nn.Module, rate: float) -> torch.optim.Adam:
    parts: list[tuple[nn.Module, float]] = [(network, rate)]
    if isinstance(network, NSRL):
        parts = [(network.head, rate), (network.reasoner, rate / REASONER_SLOWDOWN)]
    groups = [{"params": part.parameters(), "initial_lr": lr} for part, lr in parts]
    return torch.optim.Adam(groups, fused=True)


class Learner:
    """One level's replay, target network and optimiser."""

    def __init__(self, network: nn.Module, loss: Callable, capacity: int, batch_size: int, rate: float) -> None:
        self.network = network
        self.target = copy.deepcopy(network)
        self.loss = loss
        self.replay = Replay(capacity)
        self.batch_size = batch_size
        self.optimizer = make_optimizer(network, rate)
        self.updates = 0

    def update(self, progress: float, target_frequency: int, rng: np.random.Generator) -> float:
        """One gradient step. `progress` runs from 0 to 1. Returns the loss."""
        beta = FIRST_BETA + (1 - FIRST_BETA) * progress
        rows, batch = self.replay.sample(self.batch_size, beta, rng)
        device = device_of(self.network)
        batch = Transition(*(tensor.to(device) for tensor in batch))
        loss, errors = self.loss(self.network, self.target, batch)

        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * (1 - progress)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

        self.replay.update(rows, errors)
        self.updates += 1
        if self.updates % target_frequency == 0:
            self.target.load_state_dict(self.network.state_dict())
        return loss.item()


# ---- Training ----

EPSILON_MOST, EPSILON_LEAST = 0.5, 0.01  # some rooms explore, and some show what the controller can do
META_EPSILON_LEAST = 0.3
META_BUFFER_SIZE = 1000  # small, because old options had a worse controller
META_BATCH_SIZE = 128
LEARNING_STARTS = 2000  # steps
REFILL = 0.1  # on resuming, this share of the steps so far is played first: a trained network has more to forget
META_PERIOD, LOG_PERIOD, SAVE_PERIOD = 8, 64, 1000  # iterations


@dataclass
class Run:
    """What a checkpoint holds. The replays and optimisers are not saved."""

    last: Agent  # the one that learns
    best: Agent  # a copy that an evaluation selected; until one has, `last` itself
    steps: int = 0  # learned from
    best_steps: int = 0  # the steps that `best` had learned from
    selection_steps: int = 0  # played to select it
    train_seconds: float = 0.0
    curve: list[dict[str, Any]] = field(default_factory=list)


def train(run: Run, args: Args, out: Path) -> None:
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

    agent = run.last
    first_step = run.steps
    start_time = time.perf_counter() - run.train_seconds
    rng = np.random.default_rng([args.seed, first_step])
    seeds = [rng.integers(2**31) for _ in range(args.num_envs)]
    rooms = [Room(args, int(seed)) for seed in seeds]
    epsilons = np.geomspace(EPSILON_MOST, EPSILON_LEAST, args.num_envs)
    loss = partial(controller_loss, gap=args.gap)
    controller = Learner(agent.controller, loss, args.buffer_size, args.batch_size, args.learning_rate)
    meta = Learner(agent.meta, meta_loss, META_BUFFER_SIZE, META_BATCH_SIZE, args.meta_learning_rate)
    learning_starts = first_step + LEARNING_STARTS + REFILL * first_step
    best_goals = agent.best_goals()
    archive = Archive()
    selection = Selection(run, args)

    with (
        SummaryWriter(str(out), purge_step=first_step + 1) as writer,
        tqdm(total=args.total_timesteps, initial=first_step, unit="step", unit_scale=True, mininterval=1) as bar,
    ):
        iteration = 0
        while run.steps < args.total_timesteps:
            iteration += 1
            progress = run.steps / args.total_timesteps
            before = run.steps

            # Start new episodes.
            for room in rooms:
                if not room.over:
                    continue
                if archive.cells and rng.random() < args.restarts:  # ours, from Go-Explore
                    archive.restart(room, rng)
                else:
                    room.reset(rng.choice(NOOPS))

            # Play.
            choose_goals(rooms, best_goals, rng, epsilon=max(1 - 2 * progress, META_EPSILON_LEAST))
            actions = agent.act(rooms, rng, epsilons)
            for room, action in zip(rooms, actions, strict=True):
                taught = [args.hindsight or goal == room.goal for goal in range(len(LOCATIONS))]  # hindsight is ours
                transition, meta_transition = room.step(action)
                controller.replay.add(transition._replace(weight=taught))
                if meta_transition:
                    meta.replay.add(meta_transition)
                if not room.over:
                    archive.add(room)
            run.steps = first_step + sum(room.steps for room in rooms)
            run.train_seconds = time.perf_counter() - start_time

            # Learn, once the replay has some variety.
            if run.steps > learning_starts:
                losses = {"controller": controller.update(progress, args.target_network_frequency, rng)}
                if iteration % META_PERIOD == 0 and meta.replay.added:
                    losses["meta"] = meta.update(progress, args.target_network_frequency, rng)
                    best_goals = agent.best_goals()
                if iteration % LOG_PERIOD == 0:
                    for level, value in losses.items():
                        writer.add_scalar(f"losses/{level}", value, run.steps)

            # Evaluate, save and report.
            if selection.is_due(before):
                evaluation = selection.select()
                save(out / "agent.pt", run, args)
                writer.add_scalar("eval/episodic_return", np.mean(evaluation.returns), run.steps)
                bar.set_postfix_str(evaluation.summary(), refresh=False)
            if iteration % SAVE_PERIOD == 0:
                save(out / "agent.pt", run, args)
                writer.add_scalar("charts/SPS", run.steps / run.train_seconds, run.steps)
                writer.add_scalar("charts/places_reached", len(archive.cells), run.steps)
            bar.update(run.steps - before)
    selection.finish()


# ---- Evaluation, and reading rules from the attention (5.3) ----

LEAST_SHARE = 0.05  # of its move's κ, for a rule to be printed


class Split(NamedTuple):
    """A set of episodes. Those that select the best agent are never those that it is scored on."""

    stream: int  # of random numbers; training's is the step that it starts from
    noops: range


TEST = Split(2**32, noops=NOOPS[1::2])
SELECTION = Split(2**32 + 1, noops=NOOPS[0::2])


class Move(NamedTuple):
    state: int
    goal: int


class Evaluation(NamedTuple):
    returns: list[int]
    lengths: list[int]  # steps, with the no-ops
    cut_off: list[bool]  # stopped by our limits, before a death or a door
    moves: Counter[Move]  # the meta-controller's

    def figures(self) -> dict[str, Any]:
        return {"returns": self.returns, "lengths": self.lengths, "cut_off": self.cut_off}

    def summary(self) -> str:
        return f"return {np.mean(self.returns):.1f}, {sum(self.cut_off)} of {len(self.cut_off)} cut off"


def make_rooms(args: Args, split: Split) -> list[Room]:
    seeds = np.random.SeedSequence([args.seed, split.stream]).generate_state(args.episodes)
    return [Room(args, int(seed) // 2) for seed in seeds]  # the emulator's seed has 31 bits


def evaluate(agent: Agent, rooms: list[Room], seed: int, split: Split) -> Evaluation:
    """Play one greedy episode in each room."""
    rng = np.random.default_rng([seed, split.stream])
    for room in rooms:
        room.reset(rng.choice(split.noops))
    best_goals = agent.best_goals()
    moves: Counter[Move] = Counter()
    playing = rooms
    while playing:
        choose_goals(playing, best_goals, rng)
        for room, action in zip(playing, agent.act(playing, rng), strict=True):
            _, meta_transition = room.step(action)
            if meta_transition:
                moves[Move(meta_transition.obs, meta_transition.action)] += 1
        playing = [room for room in playing if not room.over]
    return Evaluation(
        returns=[room.score for room in rooms],
        lengths=[room.steps - room.first_step for room in rooms],
        cut_off=[not room.ended for room in rooms],
        moves=moves,
    )


class Atom(NamedTuple):
    predicate: int
    source: int
    target: int

    def __str__(self) -> str:
        return f"{PREDICATES[self.predicate]}({NAMES[self.source]},{NAMES[self.target]})"


def paths(matrices: Tensor, source: int, hops: int) -> Iterator[list[Atom]]:
    """Every chain of at most `hops` true atoms that leads on from `source`."""
    if hops == 0:
        return
    for predicate, target in matrices[:, source].nonzero().tolist():
        atom = Atom(predicate, source, target)
        yield [atom]
        for rest in paths(matrices, target, hops - 1):
            yield [atom, *rest]


def without_loops(path: list[Atom]) -> list[Atom]:
    """Atoms that only lead back to where the path has been are idle: it proves the same without them."""
    kept: list[Atom] = []
    for atom in path:
        kept.append(atom)
        sources = [earlier.source for earlier in kept]
        if atom.target in sources:
            del kept[sources.index(atom.target) :]
    return kept


class Rule(NamedTuple):
    confidence: float  # what it adds to κ[man, goal]
    body: str


@torch.no_grad()
def rules(meta: nn.Module, state: int, goal: int) -> list[Rule]:
    """The chains that prove Move(man, goal), surest first. There are none to offer if κ favours another move."""
    if not isinstance(meta, NSRL):
        return []
    attention = meta.reasoner(STATES)
    kappa = of_moves(multi_hop(STATES, attention))[state]  # [L]
    if not kappa_decides(meta) and kappa.argmax() != goal:
        return []
    confidences: defaultdict[str, float] = defaultdict(float)
    for path in paths(STATES[state], MAN, HOPS):
        if path[-1].target == goal:
            chain = tuple(atom.predicate for atom in path)
            body = " ∧ ".join(map(str, without_loops(path)))
            confidences[body] += attention.on_chain(chain)[state].item()
    found = [Rule(confidence, body) for body, confidence in confidences.items()]
    return sorted(found, reverse=True)


def move_name(goal: int) -> str:
    return f"Move(man,{NAMES[goal]})"


def explain(meta: nn.Module, moves: Counter[Move]) -> list[str]:
    """Each move that was made, in the order of their first making, with the chains that its κ is the sum of."""
    lines = []
    for (state, goal), count in moves.items():
        spot, has_key = SITUATIONS[state]
        holding = "with" if has_key else "without"
        lines.append(f"At {NAMES[spot]}, {holding} the key ({count / moves.total():.0%} of moves): {move_name(goal)}")
        found = rules(meta, state, goal)
        kappa = sum(rule.confidence for rule in found) + TINY
        for rule in found:
            share = rule.confidence / kappa
            if share >= LEAST_SHARE:
                lines.append(f"  {share:4.0%} of κ = {kappa:.2g}  {move_name(goal)} ← {rule.body}")
    return lines


@torch.no_grad()
def agreement(meta: NSRL, moves: Counter[Move]) -> float:
    """The share of moves whose first rule decides alone: it outweighs all the chains for any other move."""
    kappa = of_moves(multi_hop(STATES, meta.reasoner(STATES)))  # [12, L]
    decided = 0
    for (state, goal), count in moves.items():
        rivals = np.delete(kappa[state].numpy(), goal)
        found = rules(meta, state, goal)
        if found and found[0].confidence > rivals.max():
            decided += count
    return decided / moves.total()


# ---- Ours: a controller that reads RAM ----

WAVELENGTHS = (8, 16, 32, 64, 128, 256)  # pixels


class RamObs(NamedTuple):
    """It does not show the key: what to fetch first is the meta-controller's problem."""

    x: int
    y: int
    skull: int
    skull_speed: int
    action: int  # the last one: it can stick, and a jump needs a fresh press of fire


def read_ram(ram: list[int], before: list[int], action: int) -> RamObs:
    skull_speed = ram[SKULL] - before[SKULL]
    return RamObs(ram[X], ram[Y], ram[SKULL], skull_speed, action)


class RamFeatures(nn.Module):
    """Positions as waves of several lengths: a jump hangs on a few pixels, and a route on the whole room."""

    size = 2 * 4 * len(WAVELENGTHS) + 1 + len(ACTIONS)  # sines and cosines of 4 positions, a speed, and an action

    def forward(self, obs: Tensor) -> Tensor:
        x, y, skull, skull_speed, action = obs.long().unbind(dim=1)  # NumPy's integers have 32 bits on Windows
        positions = torch.stack([x, y, skull, skull - x], dim=1)  # [N, 4]
        frequencies = 2 * math.pi / torch.tensor(WAVELENGTHS, device=obs.device)
        phases = (positions[:, :, None] * frequencies).flatten(1)  # [N, 24]
        held = nn.functional.one_hot(action, len(ACTIONS))
        waves = torch.cat([phases.sin(), phases.cos()], dim=1)
        return torch.cat([waves, skull_speed[:, None], held], dim=1)


def ram_controller() -> nn.Sequential:
    """From a batch of RamObs [N, 5] to logits [N, L, A]."""
    return nn.Sequential(
        RamFeatures(),
        mlp(RamFeatures.size, len(LOCATIONS) * len(ACTIONS)),
        nn.Unflatten(1, (len(LOCATIONS), len(ACTIONS))),
    )


# ---- Ours, after Go-Explore (Ecoffet et al. 2019): first return to a state reached before, then explore ----

CELL_SIZE = 4  # pixels


class Cell(NamedTuple):
    column: int
    row: int
    inventory: int


class Snapshot(NamedTuple):
    emulator: ale_py.ALEState
    spot: int
    obs: tuple


class Archive:
    """States that the agent has reached, one for each cell of the room, to restart from."""

    def __init__(self) -> None:
        self.cells: list[Cell] = []
        self.visits: Counter[Cell] = Counter()
        self.snapshots: dict[Cell, Snapshot] = {}

    def add(self, room: Room) -> None:
        column = room.ram[X] // CELL_SIZE
        row = room.ram[Y] // CELL_SIZE
        cell = Cell(column, row, room.ram[INVENTORY])
        if cell not in self.snapshots:
            self.cells.append(cell)
        self.visits[cell] += 1
        # Keep the latest, so that the skull is met all along its path.
        self.snapshots[cell] = Snapshot(room.ale.cloneState(), room.spot, room.obs)

    def restart(self, room: Room, rng: np.random.Generator) -> None:
        """Begin an episode in one of the cells. Rarely visited ones are the likeliest."""
        weights = 1 / np.array([self.visits[cell] for cell in self.cells])
        cell = self.cells[rng.choice(len(weights), p=weights / weights.sum())]
        self.visits[cell] += 1  # or a state that is always fatal would be tried for ever
        snapshot = self.snapshots[cell]
        room.ale.restoreState(snapshot.emulator)
        room.begin(snapshot.spot)
        room.obs = snapshot.obs


# ---- Ours: keep the best agent, because a long run can unlearn the door ----


def merit(evaluation: Evaluation) -> tuple[float, int]:
    """The higher score is better, and then the fewer games cut off."""
    return float(np.mean(evaluation.returns)), -sum(evaluation.cut_off)


class Selection:
    """Evaluations during training."""

    def __init__(self, run: Run, args: Args) -> None:
        self.run = run
        self.args = args
        self.rooms: list[Room] = []
        self.best_merit: tuple[float, int] | None = None
        if args.eval_frequency == 0:
            run.best = run.last

    def is_due(self, before: int) -> bool:
        """Whether training has passed a multiple of --eval-frequency since step `before`."""
        frequency = self.args.eval_frequency
        return frequency > 0 and self.run.steps // frequency > before // frequency

    def play(self, agent: Agent) -> Evaluation:
        if not self.rooms:
            self.rooms = make_rooms(self.args, SELECTION)
        evaluation = evaluate(agent, self.rooms, self.args.seed, SELECTION)
        self.run.selection_steps += sum(evaluation.lengths)
        return evaluation

    def select(self) -> Evaluation:
        """Evaluate the last agent, and keep it unless the best so far is better."""
        run = self.run
        if self.best_merit is None and run.best is not run.last:
            self.best_merit = merit(self.play(run.best))  # a resumed run's: --sticky or --episodes may have changed
        evaluation = self.play(run.last)
        if self.best_merit is None or merit(evaluation) >= self.best_merit:
            self.best_merit = merit(evaluation)
            run.best, run.best_steps = copy.deepcopy(run.last), run.steps
        run.curve.append({"steps": run.steps, "selection_steps": run.selection_steps, **evaluation.figures()})
        return evaluation

    def finish(self) -> None:
        """The agent that training ends with gets its turn too."""
        run = self.run
        if run.best is run.last:
            run.best_steps = run.steps
        elif run.steps not in [point["steps"] for point in run.curve]:
            self.select()


# ---- Ours: what the controller can do alone, and a film of an episode ----

ZOOM = 2
CAPTION_HEIGHT, CAPTION_INDENT = 76, 10  # pixels of the film
FRAME_MILLISECONDS = 70  # about the game's own speed
MAN_WIDTH, MAN_HEIGHT = 8, 20
SCREEN_X, SCREEN_Y = -1, 308  # at (x, y) in RAM, the man's top left pixel is at (SCREEN_X + x, SCREEN_Y - y)


def reach(agent: Agent, rooms: list[Room], seed: int) -> dict[str, int]:
    """In how many rooms the controller alone gets from the start to each location."""
    rng = np.random.default_rng([seed, TEST.stream])
    counts = {}
    for goal, location in enumerate(LOCATIONS):
        if goal == START:
            continue
        for room in rooms:
            room.reset(rng.choice(TEST.noops))
            room.choose(goal)
        playing = rooms
        while playing:
            for room, action in zip(playing, agent.act(playing, rng), strict=True):
                room.step(action)
            playing = [room for room in playing if room.option is not None]
        counts[location.name] = sum(room.spot == goal for room in rooms)
    return counts


def draw(screen: np.ndarray, goal: Location, caption: str) -> Image.Image:
    """The screen, with a box round the goal and the caption below."""
    zoomed = screen.repeat(ZOOM, axis=0).repeat(ZOOM, axis=1)
    height, width, _ = zoomed.shape
    image = Image.new("RGB", (width, height + CAPTION_HEIGHT))
    image.paste(Image.fromarray(zoomed))
    left = ZOOM * (SCREEN_X + goal.left)
    right = ZOOM * (SCREEN_X + goal.right + MAN_WIDTH)
    top = ZOOM * (SCREEN_Y - goal.high)
    bottom = ZOOM * (SCREEN_Y - goal.low + MAN_HEIGHT)
    pen = ImageDraw.Draw(image)
    pen.rectangle((left, top, right, bottom), outline="yellow")
    pen.text((CAPTION_INDENT, height), caption, "yellow")
    return image


def record_gif(agent: Agent, args: Args, path: Path) -> None:
    rng = np.random.default_rng(args.seed)
    room = Room(args, args.seed % 2**31)
    room.reset(noops=0)
    images = []
    while not room.over:
        if room.option is None:
            room.choose(agent.best_goals()[room.state])
            goal = LOCATIONS[room.goal]
            caption = move_name(room.goal)
            for _, body in rules(agent.meta, room.state, room.goal)[:1]:
                caption += "\n  if " + body.replace(" ∧ ", "\n  and ")
        room.screens = []
        (action,) = agent.act([room], rng)
        room.step(action)
        images += [draw(screen, goal, caption) for screen in room.screens]
    first, *later = images
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=later, duration=FRAME_MILLISECONDS, loop=0)
    write_file(path, buffer.getvalue())


# ---- Checkpoints ----

FORMAT = 2
NOT_SAVED = ("load", "out", "resume", "device", "gif")  # these settings belong to one command


def save(path: Path, run: Run, args: Args) -> None:
    checkpoint = {
        "format": FORMAT,
        "args": {name: value for name, value in asdict(args).items() if name not in NOT_SAVED},
        "weights": run.best.state_dict(),
        "steps": run.steps,
        "selection_steps": run.selection_steps,
        "train_seconds": run.train_seconds,
        "curve": run.curve,
    }
    if isinstance(run.best.meta, NSRL):
        checkpoint["first_value"] = run.best.meta.reasoner.first_value
    if run.best is not run.last:
        checkpoint["best_steps"] = run.best_steps
        checkpoint["last_weights"] = run.last.state_dict()
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_file(path, buffer.getvalue())


def read_checkpoint(path: Path | str) -> dict[str, Any]:
    data = Path(path).read_bytes()
    foreign = ValueError(f"{path} is not a checkpoint of nsrl_montezuma.py")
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
    settings = saved.get("args") if isinstance(saved, dict) else None
    if not isinstance(settings, dict) or "controller" not in settings:
        raise foreign
    found = saved.get("format")
    if type(found) is not int:
        raise ValueError(f"{path} has format {found!r}, which is not a whole number")
    if found not in (1, FORMAT):
        raise ValueError(f"{path} has format {found!r}, and this release reads formats 1 and {FORMAT}")
    if found == 1:  # it had only the paper's networks
        settings |= {"head": True, "convolutional": True}
        saved["first_value"] = 1
    return saved


def from_format_1(weights: dict[str, Tensor], agent: Agent) -> dict[str, Tensor]:
    """One transformer served all the hops, so each gets a copy. There were no embeddings, so they stay at 0."""
    renamed = {name: value for name, value in agent.state_dict().items() if name.endswith("embeddings")}
    for name, value in weights.items():
        name = name.replace("meta.head.", "meta.head.mlp.")
        name = name.replace("meta.over_", "meta.reasoner.over_")
        for hop in range(HOPS):
            renamed[name.replace("over_predicates.", f"over_predicates.{hop}.")] = value
    return renamed


def load_agent(saved: dict[str, Any], weights: dict[str, Tensor]) -> Agent:
    agent = Agent(Args(**saved["args"]))
    if saved["format"] == 1:
        weights = from_format_1(weights, agent)
    agent.load_state_dict(weights)
    if isinstance(agent.meta, NSRL):
        agent.meta.reasoner.first_value = int(bool(saved["first_value"]))
    return agent


def saved_settings(path: Path | str) -> dict[str, Any]:
    settings = read_checkpoint(path)["args"]
    for name, value in settings.items():
        default = getattr(Args, name, None)
        if default is None or not isinstance(value, str if isinstance(default, str) else (int, float)):
            raise ValueError(f"{path} is damaged: it has the setting {name} = {value!r}")
    return settings


def load(path: Path | str) -> Run:
    saved = read_checkpoint(path)
    try:
        best = load_agent(saved, saved["weights"])
        last = load_agent(saved, saved.get("last_weights", saved["weights"]))
        run = Run(
            last=last,
            best=best if saved["curve"] else last,  # with no evaluation, nothing has been selected
            steps=int(saved["steps"]),
            best_steps=int(saved.get("best_steps", saved["steps"])),
            selection_steps=int(saved.get("selection_steps", 0)),
            train_seconds=float(saved["train_seconds"]),
            curve=list(saved["curve"]),
        )
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        raise ValueError(f"{path} is damaged: its settings, figures and weights do not fit together") from None
    for weights in [*best.parameters(), *last.parameters()]:
        if not weights.isfinite().all():
            raise ValueError(f"{path} has weights that are not finite numbers")
    return run


# ---- The run ----

LIBRARIES = ("ale-py", "numpy", "torch")
OUTPUTS = ("results.json", "rules.txt", "play.gif")
FULL_SCORE = 400
MAX_PIXEL_TRANSITIONS = 1_000_000  # DQN's replay; with its frames, 7 GB or more
# The least and the greatest value of each setting.
RANGES = {
    "sticky": (0, 0.99),
    "seed": (0, 2**63 - 1),
    "total_timesteps": (1, 10**9),
    "num_envs": (1, 1024),
    "buffer_size": (1, 10_000_000),
    "batch_size": (1, 16_384),
    "learning_rate": (0, 1),
    "meta_learning_rate": (0, 1),
    "target_network_frequency": (1, 10**9),
    "restarts": (0, 1),
    "gap": (0, 1),
    "episodes": (1, 1000),
    "eval_frequency": (0, 10**9),
}


def check(args: Args) -> None:
    for name, (least, most) in RANGES.items():
        value = getattr(args, name)
        if not least <= value <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be between {least} and {most:,}, not {value}")
    if args.meta not in ("attention", "mlp") or args.controller not in ("ram", "pixels"):
        raise ValueError("--meta must be attention or mlp, and --controller must be ram or pixels")
    if args.controller == "pixels" and args.buffer_size > MAX_PIXEL_TRANSITIONS:
        raise ValueError(f"with pixels, --buffer-size must be at most {MAX_PIXEL_TRANSITIONS:,}")
    if args.resume and (args.load or not args.out):
        raise ValueError("--resume needs --out, the folder of the run to continue, and no --load")
    if args.load or args.resume:
        path = args.load or Path(args.out or "", "agent.pt")
        saved = Args(load=path)
        for name in "meta", "head", "controller", "convolutional", "paper":
            if getattr(args, name) != getattr(saved, name):
                raise ValueError(f"{path} was trained with --{name} {getattr(saved, name)}, which cannot change")


def choose_device(args: Args) -> str:
    if args.device == "auto":
        return "cuda" if args.controller == "pixels" and torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=args.device).cpu()
    except (RuntimeError, AssertionError, ImportError):  # which one depends on the kind of device
        raise ValueError(f"there is no device {args.device!r} here; use auto or cpu") from None
    return args.device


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


def report(run: Run, args: Args, out: Path) -> None:
    """Score the best agent, and print and save what it does."""
    rooms = make_rooms(args, TEST)
    evaluation = evaluate(run.best, rooms, args.seed, TEST)
    meta = run.best.meta
    lines = explain(meta, evaluation.moves)
    print(*lines, sep="\n")
    figures = evaluation.figures()
    if isinstance(meta, NSRL):
        figures["agreement"] = agreement(meta, evaluation.moves)
        print(f"Agreement: the first rule alone would pick {figures['agreement']:.0%} of the moves")
    if args.meta == "attention" and args.head:
        print("The head chooses the moves. Rules are shown only where κ favours the same move, and are not its cause.")
    reached = reach(run.best, rooms, args.seed)
    print(f"The controller alone reaches, in {args.episodes} tries each: {reached}")

    total_steps = run.steps + run.selection_steps
    print(f"Steps: {total_steps:,}, of which {run.steps:,} to learn and {run.selection_steps:,} to select")
    print(f"The agent that is kept is that of step {run.best_steps:,}")
    returns = evaluation.returns
    solved = f"{FULL_SCORE} in {returns.count(FULL_SCORE)} of {len(returns)} episodes"
    print(f"Return: {np.mean(returns):.1f}, with {solved}; {sum(evaluation.cut_off)} cut off")

    try:
        write_file(out / "rules.txt", "\n".join(lines).encode() + b"\n")
        if args.gif:
            record_gif(run.best, args, out / "play.gif")
        save_results(
            out,
            args,
            **figures,
            reached=reached,
            steps=run.steps,
            selection_steps=run.selection_steps,
            total_steps=total_steps,
            best_steps=run.best_steps,
            train_seconds=run.train_seconds,
            curve=run.curve,
        )
    except (OSError, KeyboardInterrupt):  # leave nothing in the way of the same command
        (out / "rules.txt").unlink(missing_ok=True)
        raise


def main(args: Args) -> None:
    check(args)
    device = choose_device(args)
    if args.controller == "ram" or not args.convolutional:
        torch.set_num_threads(1)  # the networks are too small to share out
    torch.manual_seed(args.seed)
    if args.load:
        run = load(args.load)
    elif not args.resume:
        agent = Agent(args)
        run = Run(last=agent, best=agent)

    name = f"MontezumaRevenge__nsrl_montezuma__{args.seed}"
    out = Path(args.out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}")
    in_the_way = [] if args.resume else ["agent.pt", "results.json", "rules.txt"]
    with claim_folder(out, *in_the_way):
        print(f"Writing to {out}")
        if args.resume:
            run = load(out / "agent.pt")  # only now can no other run be writing it
            for file in OUTPUTS:  # they would pass for this run's
                (out / file).unlink(missing_ok=True)
        run.last.controller.to(device)
        run.best.controller.to(device)
        if not args.load:
            try:
                train(run, args, out)
            finally:
                if run.steps > 0:
                    save(out / "agent.pt", run, args)
        report(run, args, out)
    print(f"Next: python nsrl_montezuma.py --load {quote(args.load or out / 'agent.pt')} --gif")


def parse_args() -> Args:
    """Read first the flags that choose the defaults, so that --help shows those that the run would take."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--paper", action="store_true")
    parser.add_argument("--controller", choices=["ram", "pixels"])
    parser.add_argument("--load", type=Path)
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
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, continue with --resume --out, and the folder named above.")
