"""Neural symbolic reinforcement learning in Montezuma's Revenge (NSRL: Ma et al. 2021, sections 4, 5.1 and 5.3).

    python nsrl_montezuma.py
    python nsrl_montezuma.py --load pretrained/MontezumaRevenge/agent.pt --gif

Learns to fetch the key and open the door, which scores 400, in about four minutes on one core. Needs no sibling file.

A meta-controller reasons over the room's predicates and picks a location, as the atom Move(man, location). A controller
works the joystick until the man is there. Both learn by Double DQN with prioritised replay. No route is given.

Departures from the paper: the controller reads RAM, learns about every location from every step, widens the gaps
between its actions' values, and often restarts from a state that it has reached before, all of which `--paper` undoes.
With `--paper` too, an action is held while the man is in the air, the controller's values are bounded, κ is
standardised, WithObject holds both ways, and the meta-controller is paid the score and fined for failure.
"""

import copy
import gc
import itertools
import json
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from shlex import quote
from typing import Any, Literal, NamedTuple

import ale_py
import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw
from torch import Tensor, nn
from tqdm import tqdm


@dataclass
class Args:
    """Learn the first room of Montezuma's Revenge. The defaults are ours, unless you pass --paper."""

    meta: Literal["attention", "mlp"] = "attention"
    """the paper's reasoner, or the h-DQN baseline"""
    controller: Literal["ram", "pixels"] = "ram"
    """a small network on RAM, or the paper's convolutional one, which uses CUDA if there is any"""
    sticky: float = 0.0
    """the chance that a frame repeats the previous frame's action; 0 in the paper"""
    load: Path | None = None
    """an agent.pt to evaluate, in place of training"""
    paper: bool = False
    """take the paper's settings as the defaults"""
    seed: int = 1
    """seeds the weights, the actions and the emulators"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""
    resume: bool = False
    """continue the run in --out, with its settings"""

    total_timesteps: int = 300_000
    """agent steps, of four frames each"""
    num_envs: int = 16
    """games played side by side; the controller is updated once for each action that they all take"""
    buffer_size: int = 200_000
    """transitions in the controller's replay; with pixels, each takes 56 kB"""
    batch_size: int = 256
    """transitions in each of the controller's updates"""
    learning_rate: float = 2e-3
    """Adam's step size for the controller; it falls linearly to 0"""
    meta_learning_rate: float = 1e-3
    """the same for the meta-controller; its transformers take a hundredth of it"""
    target_network_frequency: int = 16
    """updates between copies to a target network"""
    hindsight: bool = True
    """learn about all six locations from each step, whichever was the goal"""
    restarts: float = 0.8
    """the share of training episodes that begin in a state reached earlier"""
    gap: float = 0.7
    """how much of an action's disadvantage is taken off its target; 0 is plain Double DQN"""

    episodes: int = 30
    """evaluation episodes, from a normal reset and on one life"""
    eval_frequency: int = 25_000
    """steps between the evaluations that make the learning curve; 0 skips them"""
    gif: bool = False
    """record an episode as play.gif, beside its subgoals and rules"""


PAPER: dict[str, Any] = dict(
    controller="pixels", total_timesteps=1_800_000, num_envs=4, buffer_size=100_000, batch_size=128,
    learning_rate=1e-4, meta_learning_rate=1e-4, target_network_frequency=500, hindsight=False, restarts=0.0, gap=0.0,
)  # fmt: skip
PIXELS: dict[str, Any] = dict(buffer_size=30_000, batch_size=64, learning_rate=5e-4)
FORMAT = 1
HOPS = 4  # T, the longest chain
ENTITIES = 8  # six locations, the man, and a blank so that four attention heads can share 8 x 8 numbers
STEP, SUCCESS, DEATH, DECISION = -0.1, 10.0, -5.0, -0.5  # the paper's training rewards (5.1.2)
POINT, FAILURE = 0.1, -1.0  # ours, for the meta-controller. Without them, dying at once would pay best.
GAMMA = 0.98  # any higher, and a lost controller would rather die than pay STEP for ever
META_GAMMA = 0.9
OPTION_STEPS, MAX_DECISIONS = 500, 20


# ---- The symbols (5.1.1) ----

# Each location as a box of the man's position in RAM: least and greatest x, then y, which grows upwards.
LOCATIONS = {
    "middle_ladder": (74, 80, 230, 235),
    "door": (130, 160, 235, 255),
    "left_of_skull": (28, 36, 148, 148),
    "lower_left_ladder": (18, 24, 148, 152),
    "lower_right_ladder": (130, 136, 148, 152),
    "key": (0, 19, 203, 215),
}
NAMES = [*LOCATIONS, "man"]
DOOR, KEY, MAN = map(NAMES.index, ["door", "key", "man"])
PREDICATES = ["AtSpot", "WithObject", "WithoutObject", "PathExist", "KeyToDoor"]
NEIGHBOURS = ["door", "middle_ladder", "lower_right_ladder", "left_of_skull", "lower_left_ladder", "key"]


def ground(spot: int, has_key: bool) -> Tensor:
    """A symbolic state as a matrix for each predicate: [predicates, entities, entities]."""
    matrices = torch.zeros(len(PREDICATES), ENTITIES, ENTITIES)
    at_spot, with_object, without_object, path_exist, key_to_door = matrices
    at_spot[MAN, spot] = key_to_door[KEY, DOOR] = 1
    # "With" holds both ways. If it had the same matrix as "without", the reasoner could not tell the two apart.
    with_object[MAN, KEY] = with_object[KEY, MAN] = has_key
    without_object[MAN, KEY] = not has_key
    for a, b in itertools.pairwise(map(NAMES.index, NEIGHBOURS)):
        path_exist[a, b] = path_exist[b, a] = 1
    return matrices


# There are only twelve symbolic states, so one pass values them all, and a state is its row: 2 * spot + has_key.
STATES = torch.stack([ground(spot, has_key) for spot in range(len(LOCATIONS)) for has_key in (False, True)])


# ---- The game ----

ACTIONS = [ale_py.Action(i) for i in (0, 1, 2, 3, 4, 5, 11, 12)]  # rest, jump, the four ways, and a jump to each side
X, Y, SKULL, INVENTORY, JUMP, FALL = 42, 43, 47, 65, 86, 88  # bytes of RAM


class Transition(NamedTuple):
    """One decision of either level. The controller's has a reward, a discount and a weight for each location."""

    obs: Any
    action: Any
    reward: Any
    discount: Any  # 0 if nothing follows
    next_obs: Any
    weight: Any = 1.0


class Room:
    """One game, on one life, and the option that is being carried out in it."""

    def __init__(self, args: Args, seed: int) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale, self.pixels = ale_py.ALEInterface(), args.controller == "pixels"
        self.ale.setInt("random_seed", seed)
        self.ale.setInt("frame_skip", 4)
        self.ale.setFloat("repeat_action_probability", args.sticky)
        self.ale.loadROM(str(ale_py.roms.get_rom_path("montezuma_revenge")))
        self.steps, self.over = 0, True
        self.screens: list[np.ndarray] | None = None  # a list, to record the game

    def reset(self, noops: int) -> None:
        self.ale.reset_game()
        self.begin(self.ale.cloneState(), NAMES.index("middle_ladder"), ())
        for _ in range(noops):
            self.press(0)

    def snapshot(self) -> tuple:
        return self.ale.cloneState(), self.spot, self.obs

    def begin(self, emulator: ale_py.ALEState, spot: int, obs: tuple) -> None:
        self.ale.restoreState(emulator)
        self.ram, self.spot, self.score, self.decisions, self.over = self.ale.getRAM().tolist(), spot, 0, 0, False
        self.obs = obs or self.observe(0, 0, ())
        self.goal: int | None = None

    def observe(self, action: int, skull_speed: int, before: tuple) -> tuple:
        """The controller's input. It is not shown the key: what to fetch first is the meta-controller's problem."""
        if not self.pixels:
            return self.ram[X], self.ram[Y], self.ram[SKULL], skull_speed, action
        frame = np.asarray(Image.fromarray(self.ale.getScreenGrayscale()).resize((84, 84), Image.Resampling.BOX))
        return (*before[1:], frame) if before else (frame,) * 4

    @property
    def state(self) -> int:
        return 2 * self.spot + (self.ram[INVENTORY] > 0)

    def press(self, action: int) -> np.ndarray:
        """One step of the game. Returns whether the man is now at each location."""
        before = self.ram
        self.score += self.ale.act(ACTIONS[action])
        self.ram, self.steps = self.ale.getRAM().tolist(), self.steps + 1
        self.obs = self.observe(action, self.ram[SKULL] - before[SKULL], self.obs)
        if self.screens is not None:
            self.screens.append(self.ale.getScreenRGB())
        x, y = self.ram[X], self.ram[Y]
        at = np.array([left <= x <= right and low <= y <= high for left, right, low, high in LOCATIONS.values()])
        at[DOOR] &= x == before[X] and "RIGHT" in ACTIONS[action].name  # a door has to be pushed
        return at

    def choose(self, goal: int) -> None:
        self.goal, self.decisions, self.chosen_at = goal, self.decisions + 1, (self.state, self.steps, self.score)

    def step(self, action: int) -> tuple[Transition, Transition | None]:
        """Hold an action until the man can move again. Returns the transition, and the option's if it has ended."""
        assert self.goal is not None
        obs, start, reached = self.obs, self.steps, self.press(action)
        while self.ale.lives() == 6 and self.score < 300 and (self.ram[JUMP] != 255 or self.ram[FALL]):
            reached |= self.press(action)
        died, steps = self.ale.lives() < 6, self.steps - start
        reached &= not died
        self.spot = int(reached.argmax()) if reached.any() else self.spot  # AtSpot is the last location reached
        reward = STEP * (1 - GAMMA**steps) / (1 - GAMMA) + GAMMA ** (steps - 1) * (SUCCESS * reached + DEATH * died)
        move = Transition(obs, action, reward, GAMMA**steps * ~(reached | died), self.obs)

        state, chosen_at, score = self.chosen_at
        failed = died or (not reached[self.goal] and self.steps - chosen_at >= OPTION_STEPS)
        opened = self.score - score >= 300  # either door leads out of the room that the symbols describe
        if not (reached[self.goal] or failed or opened):
            return move, None
        paid = DECISION + POINT * (self.score - score) + FAILURE * failed
        option = Transition(state, self.goal, paid, META_GAMMA * (not (failed or opened)), self.state)
        self.goal, self.over = None, failed or opened or self.decisions == MAX_DECISIONS
        return move, option


class Archive:
    """States that the agent has reached, one for each few pixels of the room, to restart from."""

    def __init__(self) -> None:
        self.snapshots: dict[tuple, tuple] = {}
        self.visits = Counter[tuple]()

    def add(self, room: Room) -> None:
        cell = room.ram[X] // 4, room.ram[Y] // 4, room.ram[INVENTORY]
        self.visits[cell] += 1
        self.snapshots[cell] = room.snapshot()  # the latest, so that the skull is met all along its path

    def sample(self, rng: np.random.Generator) -> tuple:
        """Rarely visited places are the likeliest."""
        cells, weights = list(self.visits), 1 / np.array(list(self.visits.values()))
        cell = cells[rng.choice(len(cells), p=weights / weights.sum())]
        self.visits[cell] += 1  # or a state that is always fatal would be tried for ever
        return self.snapshots[cell]


# ---- The meta-controller: symbolic states [N, P, E, E] to the value of each Move(man, location), [N, locations]. ----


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


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs)
    )


class Attention(nn.Module):
    """The paper's model."""

    def __init__(self) -> None:
        super().__init__()
        self.over_predicates, self.over_paths = Transformer(ENTITIES**2), Transformer(ENTITIES**2)
        self.head = mlp(ENTITIES**2, len(LOCATIONS))  # MLP_a of Eq. 13, for the row of the man, who alone can move

    def attend(self, matrices: Tensor) -> tuple[Tensor, Tensor]:
        tokens, on_predicates, summaries = matrices.flatten(2), [], []  # a predicate's matrix is its token
        for _ in range(HOPS):
            weights, tokens = self.over_predicates(tokens)
            on_predicates.append(weights)
            summaries.append(tokens.mean(1))
        return torch.stack(on_predicates, 1), self.over_paths(torch.stack(summaries, 1))[0]

    def forward(self, matrices: Tensor) -> Tensor:
        """Takes all of the states, so as to standardise κ over them: the key shows in one faint entry."""
        kappa = multi_hop(matrices, *self.attend(matrices))
        return self.head((kappa - kappa.mean(0)) / (kappa.detach().std(0) + 1e-4))


def make_meta(args: Args) -> nn.Module:
    return Attention() if args.meta == "attention" else mlp(STATES[0].numel(), len(LOCATIONS))


# ---- The controller: observations to a logit for each location and action, [N, locations, actions]. ----


class RamFeatures(nn.Module):
    """Positions as waves of several lengths: a jump hangs on a few pixels, and a route on the whole room."""

    size = 4 * 12 + 1 + len(ACTIONS)

    def forward(self, obs: Tensor) -> Tensor:
        x, y, skull, skull_speed, action = obs.unbind(1)
        phases = torch.stack([x, y, skull, skull - x], 1)[..., None] * (2 * math.pi / 2 ** torch.arange(3.0, 9))
        held = nn.functional.one_hot(action, len(ACTIONS))  # it can stick, and a jump needs a fresh press of fire
        return torch.cat([phases.sin().flatten(1), phases.cos().flatten(1), skull_speed[:, None], held], 1)


class Scale(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return frames / 255


def make_controller(args: Args) -> nn.Module:
    outputs, split = len(LOCATIONS) * len(ACTIONS), nn.Unflatten(1, (len(LOCATIONS), len(ACTIONS)))
    if args.controller == "ram":
        return nn.Sequential(RamFeatures(), mlp(RamFeatures.size, outputs), split)
    return nn.Sequential(
        Scale(), nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(),
        nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, outputs), split,
    ).to("cuda" if torch.cuda.is_available() else "cpu")  # fmt: skip


class Agent(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.meta, self.controller = make_meta(args), make_controller(args)
        self.device = next(self.controller.parameters()).device

    @torch.no_grad()
    def act(self, rooms: list[Room], rng: np.random.Generator, meta_epsilon: float, epsilons: Any) -> list[int]:
        """Choose a goal in each room that needs one, and then an action in every room. Both are ε-greedy."""
        if idle := [room for room in rooms if room.goal is None]:
            best = self.meta(STATES).argmax(1).tolist()
            for room in idle:
                room.choose(int(rng.integers(len(LOCATIONS))) if rng.random() < meta_epsilon else best[room.state])
        logits = self.controller(torch.from_numpy(np.array([room.obs for room in rooms])).to(self.device))
        greedy = logits[range(len(rooms)), [room.goal for room in rooms]].argmax(1).cpu().numpy()
        return np.where(rng.random(len(rooms)) < epsilons, rng.integers(len(ACTIONS), size=len(rooms)), greedy).tolist()


# ---- Double DQN with prioritised replay ----


class Replay:
    """Transitions, drawn in proportion to the square root of their last error (Schaul et al. 2015)."""

    def __init__(self, capacity: int) -> None:
        self.columns: list[np.ndarray] = []  # allocated once: lasting small arrays would fragment the heap
        self.priorities, self.added, self.highest = np.zeros(capacity), 0, 1.0

    def add(self, transition: Transition) -> None:
        row = self.added % len(self.priorities)
        values = list(map(np.asarray, transition))
        self.columns = self.columns or [np.zeros((len(self.priorities), *x.shape), x.dtype) for x in values]
        for column, value in zip(self.columns, values, strict=True):
            column[row] = value
        self.priorities[row], self.added = self.highest, self.added + 1  # so that it is soon replayed

    def sample(self, size: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, Transition]:
        """Rows, and their transitions as tensors. With beta = 1, the weights undo the bias of the draw in full."""
        totals = self.priorities[: self.added].cumsum()
        rows = totals.searchsorted(rng.random(size) * totals[-1])
        batch = Transition(*(column[rows] for column in self.columns))
        weights = self.priorities[rows] ** -beta
        batch = batch._replace(weight=(batch.weight.T * weights / weights.mean()).T)
        return rows, Transition(*(torch.from_numpy(x.astype(np.float32) if x.dtype == float else x) for x in batch))

    def update(self, rows: np.ndarray, errors: Tensor) -> None:
        self.priorities[rows] = (errors.abs().numpy(force=True) + 1e-3) ** 0.5
        self.highest = max(self.highest, self.priorities[rows].max())


def double_dqn_target(reward: Tensor, discount: Tensor, next_online: Tensor, next_target: Tensor) -> Tensor:
    """One network picks the next action and the other values it, so noise is not taken for merit (van Hasselt 2016)."""
    return reward + discount * next_target.gather(-1, next_online.argmax(-1, keepdim=True))[..., 0]


def meta_loss(online: nn.Module, target: nn.Module, batch: Transition) -> tuple[Tensor, Tensor]:
    """The loss below Eq. 13, and each transition's error."""
    values = online(STATES)
    with torch.no_grad():
        wanted = double_dqn_target(batch.reward, batch.discount, values[batch.next_obs], target(STATES)[batch.next_obs])
    errors = values[batch.obs, batch.action] - wanted
    return (batch.weight * errors**2).mean(), errors


def controller_loss(online: nn.Module, target: nn.Module, batch: Transition, gap: float) -> tuple[Tensor, Tensor]:
    """The same for all six locations at once.

    A value lies between dying and arriving, and the network gives its place on that scale as a logit. A fatal step is
    then easy to fit. A wasted step is only 2% worse than a good one, which is within the network's error, so `gap`
    widens such differences without changing the best action (advantage learning, Bellemare et al. 2016).
    """
    worst, best = STEP + DEATH, STEP + SUCCESS
    rows = torch.arange(len(batch.obs))
    logits = online(batch.obs)[rows, :, batch.action]  # [N, locations]
    with torch.no_grad():
        next_values = worst + (best - worst) * target(batch.next_obs).sigmoid()
        wanted = double_dqn_target(batch.reward, batch.discount, online(batch.next_obs), next_values)
        wanted = (wanted - worst) / (best - worst)
        now = target(batch.obs).sigmoid()
        wanted = (wanted - gap * (now.amax(-1) - now[rows, :, batch.action])).clamp(0, 1)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, wanted, batch.weight)
    return loss, ((logits.sigmoid() - wanted) * (batch.weight > 0)).abs().amax(1)


class Learner:
    """One level's replay, target network and optimiser."""

    def __init__(self, network: nn.Module, loss: Callable, capacity: int, batch_size: int, rate: float) -> None:
        self.network, self.target, self.loss = network, copy.deepcopy(network), loss
        self.replay, self.batch_size, self.updates = Replay(capacity), batch_size, 0
        # Attention must move slowly: once its softmax saturates, the predicates that it has dropped are lost for good.
        slow = [each for name, each in network.named_parameters() if name.startswith("over_")]
        fast = [each for name, each in network.named_parameters() if not name.startswith("over_")]
        groups = [{"params": fast, "first_lr": rate}, {"params": slow, "first_lr": rate / 100}]
        self.optimizer = torch.optim.Adam(groups, fused=True)

    def update(self, progress: float, target_frequency: int, rng: np.random.Generator) -> float:
        rows, batch = self.replay.sample(self.batch_size, 0.5 + 0.5 * progress, rng)
        device = next(self.network.parameters()).device
        loss, errors = self.loss(self.network, self.target, Transition(*(each.to(device) for each in batch)))
        for group in self.optimizer.param_groups:
            group["lr"] = group["first_lr"] * (1 - progress)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.replay.update(rows, errors)
        self.updates += 1
        if self.updates % target_frequency == 0:
            self.target.load_state_dict(self.network.state_dict())
        return loss.item()


# ---- Checkpoints ----


def save(out: Path, agent: Agent, args: Args, figures: dict[str, Any]) -> None:
    settings = {name: value for name, value in asdict(args).items() if name not in ("load", "out", "resume", "gif")}
    torch.save({"format": FORMAT, "args": settings, "weights": agent.state_dict(), **figures}, out / "agent.tmp")
    (out / "agent.tmp").replace(out / "agent.pt")  # atomic: a crash leaves the old file or the new one


def load(path: Path) -> tuple[Agent, Args, dict[str, Any]]:
    """The agent, the settings that it was trained with, and how far training got."""
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
            if saved["format"] == FORMAT:
                agent = Agent(args := Args(**saved["args"]))
                agent.load_state_dict(saved["weights"])
                return agent, args, {name: saved[name] for name in ("steps", "train_seconds", "curve")}
        except Exception:  # torch raises many kinds of error on a damaged file
            raise ValueError(f"{path} is damaged, or is not a checkpoint of nsrl_montezuma.py") from None
    raise ValueError(f"{path} has format {saved['format']}, and this release reads format {FORMAT}")


# ---- Training ----


def train(agent: Agent, args: Args, out: Path, figures: dict[str, Any]) -> None:
    """Train on from `figures`, which holds the steps, the seconds and the learning curve so far, and is kept up."""
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

    start, first_step = time.perf_counter() - figures["train_seconds"], figures["steps"]
    rng, archive = np.random.default_rng([args.seed, first_step]), Archive()
    rooms = [Room(args, int(rng.integers(2**31))) for _ in range(args.num_envs)]
    epsilons = np.geomspace(0.5, 0.01, args.num_envs)  # some rooms explore, and some show what the controller can do
    low_loss = partial(controller_loss, gap=args.gap)
    low = Learner(agent.controller, low_loss, args.buffer_size, args.batch_size, args.learning_rate)
    high = Learner(agent.meta, meta_loss, 1000, 128, args.meta_learning_rate)  # old options had a worse controller
    checks = make_rooms(args) if args.eval_frequency else []

    with (
        SummaryWriter(str(out), purge_step=first_step + 1) as writer,
        tqdm(total=args.total_timesteps, initial=first_step, unit="step", unit_scale=True, mininterval=1) as bar,
    ):
        for tick in itertools.count(1):
            before, progress = figures["steps"], figures["steps"] / args.total_timesteps
            if progress >= 1:
                break

            # Play.
            for room in rooms:
                if room.over and archive.visits and rng.random() < args.restarts:
                    room.begin(*archive.sample(rng))
                elif room.over:
                    room.reset(noops=rng.integers(31))
            for room, action in zip(rooms, agent.act(rooms, rng, max(1 - 2 * progress, 0.3), epsilons), strict=True):
                taught = (np.arange(len(LOCATIONS)) == room.goal) | args.hindsight
                move, option = room.step(action)
                low.replay.add(move._replace(weight=taught))
                if option:
                    high.replay.add(option)
                if not room.over:
                    archive.add(room)
            figures["steps"] = steps = first_step + sum(room.steps for room in rooms)
            figures["train_seconds"] = time.perf_counter() - start

            # Learn, once the replay has some variety. It is not saved, and a trained network has more to forget.
            if steps - first_step > 2000 + first_step / 10 and progress < 1:
                losses = {"controller": low.update(progress, args.target_network_frequency, rng)}
                if tick % 8 == 0 and high.replay.added:
                    losses["meta"] = high.update(progress, args.target_network_frequency, rng)
                for name, loss in losses.items() if tick % 64 == 0 else ():
                    writer.add_scalar(f"losses/{name}", loss, steps)

            # Measure. These episodes teach and select nothing.
            if checks and steps // args.eval_frequency > before // args.eval_frequency:
                returns, _ = evaluate(agent, checks, args.seed)
                figures["curve"].append({"steps": steps, "returns": returns})
                writer.add_scalar("eval/episodic_return", np.mean(returns), steps)
                bar.set_postfix_str(f"return {np.mean(returns):.0f}", refresh=False)
            if tick % 1000 == 0:
                writer.add_scalar("charts/SPS", steps / figures["train_seconds"], steps)
                writer.add_scalar("charts/places_reached", len(archive.visits), steps)
                save(out, agent, args, figures)
            bar.update(steps - before)


# ---- Evaluation, and rules ----


def make_rooms(args: Args) -> list[Room]:
    seeds = np.random.SeedSequence([args.seed, 2**32]).generate_state(args.episodes) >> 1  # none that training uses
    return [Room(args, int(seed)) for seed in seeds]


def evaluate(agent: Agent, rooms: list[Room], seed: int) -> tuple[list[int], list[Transition]]:
    """Play one greedy episode in each room, after 0 to 30 no-ops. Returns the scores, and all the options."""
    rng, options = np.random.default_rng([seed, 2**32]), []
    for room in rooms:
        room.reset(noops=rng.integers(31))
    while playing := [room for room in rooms if not room.over]:
        options += [room.step(action)[1] for room, action in zip(playing, agent.act(playing, rng, 0, 0), strict=True)]
    return [room.score for room in rooms], [option for option in options if option]


def reach(agent: Agent, rooms: list[Room], seed: int) -> dict[str, int]:
    """In how many rooms the controller alone gets from the start to each location."""
    rng, counts = np.random.default_rng([seed, 2**32]), {}
    for goal, name in list(enumerate(LOCATIONS))[1:]:
        for room in rooms:
            room.reset(noops=rng.integers(31))
            room.choose(goal)
        while playing := [room for room in rooms if room.goal is not None]:
            for room, action in zip(playing, agent.act(playing, rng, 0, 0), strict=True):
                room.step(action)
        counts[name] = sum(room.spot == goal for room in rooms)
    return counts


def paths(matrices: Tensor, start: int, hops: int) -> Iterator[list[list[int]]]:
    """Every chain of at most `hops` true atoms that leads on from `start`. An atom is [predicate, from, to]."""
    for predicate, to in matrices[:, start].nonzero().tolist() if hops else []:
        for rest in [[], *paths(matrices, to, hops - 1)]:
            yield [[predicate, start, to], *rest]


@torch.no_grad()
def rules(meta: nn.Module, state: int, goal: int) -> list[tuple[float, str]]:
    """The chains that prove Move(man, goal), surest first: attention on the length times that on each hop (5.3)."""
    if not isinstance(meta, Attention):
        return []
    (on_predicates,), (on_lengths,) = meta.attend(STATES[state, None])
    found = []
    for path in paths(STATES[state], MAN, HOPS):
        if path[-1][2] == goal:
            confidence = on_lengths[len(path) - 1] * on_predicates[range(len(path)), [p for p, _, _ in path]].prod()
            atoms = (f"{PREDICATES[p]}({NAMES[a]},{NAMES[b]})" for p, a, b in path)
            found.append((confidence.item(), " ∧ ".join(atoms)))
    return sorted(found, reverse=True)


def explain(meta: nn.Module, options: list[Transition]) -> list[str]:
    lines = []
    for (state, goal), count in Counter((option.obs, option.action) for option in options).items():
        move = f"Move(man,{NAMES[goal]})"
        lines.append(f"At {NAMES[state // 2]}, {'with' if state % 2 else 'without'} the key ({count} times): {move}")
        lines += [f"  {confidence:7.2g}  {move} ← {body}" for confidence, body in rules(meta, state, goal)[:3]]
    return lines


def record_gif(agent: Agent, args: Args, path: Path) -> None:
    room, rng, images = Room(args, args.seed), np.random.default_rng(args.seed), []
    room.reset(noops=0)
    while not room.over:
        (action,), room.screens = agent.act([room], rng, 0, 0), []
        assert room.goal is not None
        text, (left, right, low, high) = f"Move(man,{NAMES[room.goal]})", LOCATIONS[NAMES[room.goal]]
        for _, body in rules(agent.meta, room.chosen_at[0], room.goal)[:1]:
            text += "\n  if " + body.replace(" ∧ ", "\n  and ")
        room.step(action)
        for screen in room.screens:
            images.append(Image.fromarray(np.pad(screen.repeat(2, 0).repeat(2, 1), ((0, 76), (0, 0), (0, 0)))))
            pen = ImageDraw.Draw(images[-1])  # on the screen, the man's 8 x 20 pixels start at (x - 1, 308 - y)
            pen.rectangle((2 * (left - 1), 2 * (308 - high), 2 * (right + 7), 2 * (328 - low)), outline="yellow")
            pen.text((10, 420), text, "yellow")
    images[0].save(path, save_all=True, append_images=images[1:], duration=70, loop=0)  # about the game's own speed


# ---- The run ----


def new_run(out: Path | None, name: str, *files: str, resume: bool = False) -> Path:
    """The folder for a run. Unless it resumes one, it must not hold a results.json, or any of these files."""
    out = out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}"
    for file in [] if resume else [*files, "results.json"]:
        if (out / file).exists():
            raise ValueError(f"{out / file} exists; choose another --out" + ", or add --resume" * file.endswith(".pt"))
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):  # found out now, not after the work
        raise ValueError(f"{out} is read-only; choose another --out")
    return out


def save_results(out: Path, args: Args, **figures: Any) -> None:
    versions = {name: version(name) for name in ("ale-py", "numpy", "torch")}
    results = {"args": asdict(args), "versions": versions, **figures}
    (out / "results.json").write_text(json.dumps(results, indent=1, default=str) + "\n")


def parse_args() -> tuple[Args, Agent | None, dict[str, Any]]:
    """The arguments, and any saved agent with its figures. Whatever changes the defaults, given flags still win."""
    args = tyro.cli(Args)
    if not (args.load or args.resume):
        defaults = PAPER if args.paper else PIXELS if args.controller == "pixels" else {}
        return tyro.cli(Args, default=Args(**defaults)), None, {}
    if args.resume and (args.load or not args.out):
        raise ValueError("--resume needs --out, the folder of the run to continue, and no --load")
    agent, saved, figures = load(path := args.load or Path(args.out or "", "agent.pt"))
    args = tyro.cli(Args, default=saved)
    if (args.meta, args.controller) != (saved.meta, saved.controller):
        raise ValueError(f"{path} has --meta {saved.meta} and --controller {saved.controller}, which cannot change")
    return args, agent, figures


def main(args: Args, agent: Agent | None = None, figures: dict[str, Any] | None = None) -> None:
    for name in "total_timesteps", "num_envs", "buffer_size", "batch_size", "learning_rate", "target_network_frequency":
        if not getattr(args, name) > 0:
            raise ValueError(f"--{name.replace('_', '-')} must be positive")
    if not (0 <= args.sticky < 1 and 0 <= args.restarts <= 1):
        raise ValueError("--sticky and --restarts must be between 0 and 1")
    if min(args.seed, args.eval_frequency) < 0 or not 1 <= args.episodes <= 1000:
        raise ValueError("--seed and --eval-frequency cannot be negative, and --episodes must be between 1 and 1000")
    if args.controller == "ram":
        torch.set_num_threads(1)  # the networks are too small to share out
    out = new_run(args.out, f"MontezumaRevenge__nsrl_montezuma__{args.seed}", "agent.pt", resume=args.resume)
    print(f"Writing to {out}")

    torch.manual_seed(args.seed)
    agent, figures = agent or Agent(args), figures or {"steps": 0, "train_seconds": 0.0, "curve": []}
    if not args.load:
        try:
            train(agent, args, out, figures)
        finally:
            save(out, agent, args, figures)

    rooms = make_rooms(args)
    returns, options = evaluate(agent, rooms, args.seed)
    lines = explain(agent.meta, options)
    (out / "rules.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")
    if args.gif:
        record_gif(agent, args, out / "play.gif")
    figures["reached"] = reach(agent, rooms, args.seed)
    print(f"The controller alone reaches, in {len(rooms)} tries each: {figures['reached']}")
    untrained = []  # what the meta-controller adds: the same controller under new ones, a different one each episode
    for episode, room in enumerate(rooms):
        agent.meta = make_meta(args)
        untrained += evaluate(agent, [room], args.seed + episode)[0]

    save_results(out, args, returns=returns, untrained_meta_returns=untrained, **figures)
    print(f"Return: {np.mean(returns):.1f}, with 400 in {returns.count(400)} of {len(returns)} episodes")
    print(f"With an untrained meta-controller: {np.mean(untrained):.1f}")
    print(f"Next: python nsrl_montezuma.py --load {quote(str(args.load or out / 'agent.pt'))} --gif")


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # Windows pipes have no ← or ∧
    try:
        main(*parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, continue with --resume --out, and the folder named above.")
