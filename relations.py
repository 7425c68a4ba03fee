"""Tracked objects as named features: the Gymnasium environment (SCoBots, sections 3.2 and A.2).

    python relations.py --game Pong --pruned    # list the features with live values, and write a focus file to edit

    env = make_env("Pong", pruned=True)                      # one game
    envs = VectorEnv(make_focus("Pong", pruned=True), 64)    # many, on every core
    policy, focus, _ = load_policy(Path("pretrained/Pong/rules.json"))    # a saved policy, and the focus that it needs

Needs tracker.py.

Departures from the paper: the trajectory is bounded; velocity points forwards; a colour's index is that of the
nearest CSS colour in RGB. Unless `paper` is set, we add recent actions and rewards, presence, the sign of each
velocity and a trajectory that bounces off the walls, and leave out colours and features that repeat others.
"""

import contextlib
import difflib
import inspect
import itertools
import json
import multiprocessing
import os
import re
import signal
import sys
import tomllib
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import tyro
from PIL import ImageColor
from tqdm import tqdm

import tracker
from tracker import Objects, choose


@dataclass
class Args:
    """List a game's features with their values in random play, and write them as a focus file to edit."""

    game: str = "Pong"
    """the Atari game, such as Pong or ALE/Pong-v5"""
    pruned: bool = False
    """use the game's pruned set of features and actions"""
    paper: bool = False
    """use exactly the paper's features"""
    focus: Path | None = None
    """a TOML file of your own objects, relations and actions"""
    detector: Path | None = None
    """a folder with detector.onnx and classifier.json; without it, objects come from RAM"""
    seed: int = 1
    """seeds the emulator and the actions"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""


# ---- The relations ----


class Scene(NamedTuple):
    """What a relation may know besides its objects."""

    past: np.ndarray  # the latest steps, newest first, as joystick right, down, fire, and reward: [5, 4, games, 1]
    walls: tuple[float, float]  # the least and greatest y of something that bounces


WALLS = {"Pong": (33.0, 194.0)}  # in other games, the edges of the screen
CSS_COLOURS = np.array([ImageColor.getrgb(name) for name in sorted(ImageColor.colormap)], np.float32)


def slope(b: Objects) -> np.ndarray:
    return b.vy / nonzero(b.vx - 0.1)  # the paper's 0.1 keeps vertical motion finite


def line_dx(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """How far a must move sideways to be on b's line of motion."""
    return np.clip(b.x + (a.y - b.y) / nonzero(slope(b)) - a.x, -160, 160)


def line_dy(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """How far a must move down to be on b's line of motion."""
    return np.clip(b.y + (a.x - b.x) * slope(b) - a.y, -210, 210)


def steps_to_meet(a: Objects, b: Objects) -> np.ndarray:
    """Steps until b draws level with a in x, or 0 unless it is approaching."""
    return np.where(np.abs(b.vx) > 0.5, (a.x - b.x) / nonzero(b.vx), 0).clip(min=0)


def bounce_dy(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """How far a must move down to meet b, which bounces off the walls. Just `dy` unless b is approaching."""
    top, bottom = s.walls
    unfolded = (b.y + steps_to_meet(a, b) * b.vy - top) % (2 * (bottom - top))  # there and back again is one period
    return bottom - np.abs(unfolded - (bottom - top)) - a.y


def colour(s: Scene, a: Objects) -> np.ndarray:
    """The index of the nearest CSS colour."""
    return ((CSS_COLOURS**2).sum(1) - 2 * np.stack([a.red, a.green, a.blue], -1) @ CSS_COLOURS.T).argmin(-1)


def nonzero(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < 1e-6, np.float32(1e-6), x)


def sign(velocity: np.ndarray) -> np.ndarray:
    return np.sign(velocity) * (np.abs(velocity) > 0.4)  # a detector's jitter is not motion


# To add a relation, add a line: a function of the scene s, and of objects a and b if it needs them.
# The paper's symbols are on the right.
RELATIONS: dict[str, Callable[..., np.ndarray]] = {
    "x": lambda s, a: a.x,  # P
    "y": lambda s, a: a.y,
    "now_x": lambda s, a: a.x,  # H, whose first half repeats P
    "now_y": lambda s, a: a.y,
    "prev_x": lambda s, a: a.x - a.vx,
    "prev_y": lambda s, a: a.y - a.vy,
    "orientation": lambda s, a: a.orientation,  # O
    "red": lambda s, a: a.red,  # RGB
    "green": lambda s, a: a.green,
    "blue": lambda s, a: a.blue,
    "line_dx": line_dx,  # LT
    "line_dy": line_dy,
    "dx": lambda s, a, b: b.x - a.x,  # D
    "dy": lambda s, a, b: b.y - a.y,
    "distance": lambda s, a, b: np.hypot(b.x - a.x, b.y - a.y),  # ED
    "mid_x": lambda s, a, b: (a.x + b.x) / 2,  # C
    "mid_y": lambda s, a, b: (a.y + b.y) / 2,
    "speed": lambda s, a: np.hypot(a.vx, a.vy),  # V
    "vx": lambda s, a: a.vx,  # DV
    "vy": lambda s, a: a.vy,
    "colour": colour,  # COL
    # Ours. Sticky actions repeat the previous action, which makes it part of the state.
    "joy_x": lambda s: s.past[0, 0],
    "joy_y": lambda s: s.past[0, 1],
    "joy_fire": lambda s: s.past[0, 2],
    # No box shows how far a punch has got, or that a boxer is stunned. What happened a few steps ago does.
    **{f"fire_{n}_ago": lambda s, n=n: s.past[n - 1, 2] for n in (2, 3, 4)},
    **{f"reward_{n}_ago": lambda s, n=n: np.sign(s.past[n - 1, 3]) for n in (1, 2, 3, 4, 5)},
    "present": lambda s, a: a.present,
    "sign_vx": lambda s, a: sign(a.vx),
    "sign_vy": lambda s, a: sign(a.vy),
    # Tight bounds keep the last few pixels and steps, which decide a rally, from drowning in standardisation.
    "bounce_dy": lambda s, a, b: bounce_dy(s, a, b).clip(-32, 32),
    "meet_in": lambda s, a, b: steps_to_meet(a, b).clip(max=8),
}
PAPER = list(RELATIONS)[: list(RELATIONS).index("joy_x")]
OURS = ["vx", "vy", *list(RELATIONS)[len(PAPER) :]]
REDUNDANT = ["now_x", "now_y", "prev_x", "prev_y", "red", "green", "blue", "colour"]
HISTORY = "x y now_x now_y prev_x prev_y"

# The paper's pruned sets, as objects, relations and actions. A bare relation applies to all of the objects.
PRUNED = {
    "Pong": (
        "Player Ball",
        f"{HISTORY} line_dx(Player,Ball) line_dy(Player,Ball) dx(Player,Ball) dy(Player,Ball) distance(Player,Ball) "
        "mid_x(Player,Ball) mid_y(Player,Ball) speed vx vy",
        "NOOP FIRE RIGHT LEFT",
    ),
    "Boxing": ("Player Enemy", "x y dx dy", ""),
    "Skiing": (
        "Player Mogul1 Flag1 Flag2 Tree1 Tree2",
        "x y orientation(Player) dx(Player,Flag1) dy(Player,Flag1) mid_x(Flag1,Flag2) mid_y(Flag1,Flag2) "
        + " ".join(
            f"{r}({a})" for r in ["now_x", "now_y", "prev_x", "prev_y", "vx", "vy"] for a in ["Player", "Flag1"]
        ),
        "",
    ),
    "Freeway": (
        "Chicken1 Car1 Car2 Car3 Car4",
        f"{HISTORY} speed " + " ".join(f"{r}(Chicken1,Car{i})" for r in ["dx", "dy"] for i in "1234"),
        "",
    ),
    "Bowling": (
        "Player Ball Pin1 Pin2 Pin3 Pin4",
        f"{HISTORY} dx(Player,Ball) dy(Player,Ball) "
        + " ".join(f"{r}({a},Pin{i})" for r in ["dx", "dy"] for a in ["Player", "Ball"] for i in "1234"),
        "",
    ),
}


# ---- The focus: which features and actions an agent has ----

MAX_FEATURES = 10_000


@dataclass
class Focus:
    """Everything that defines the environment. A policy file records it."""

    game: str
    features: list[str]
    actions: list[str]
    detector: Path | None = None

    def saved_in(self, folder: Path) -> dict[str, Any]:
        """As plain data for a file in `folder`. The detector's path is relative, so the two can move together."""
        return asdict(self) | {"detector": self.detector and Path(os.path.relpath(self.detector, folder)).as_posix()}

    @staticmethod
    def read_from(folder: Path, saved: dict[str, Any]) -> "Focus":
        detector = folder / saved["detector"] if saved.get("detector") else None
        return Focus(tracker.game_name(saved["game"]), saved["features"], saved["actions"], detector)


def arity(relation: str) -> int:
    return len({"a", "b"} & set(inspect.signature(RELATIONS[relation]).parameters))


def object_name(name: str, known: list[str]) -> str:
    """`Chicken1` also names a class of one: RAM has two chickens in Freeway, and a detector sees the one that moves."""
    alone = [each for each in known if f"{each}1".lower() == name.lower()]
    return alone[0] if alone and name not in known else choose(name, known, "object")


def parse(feature: str, objects: list[str]) -> tuple[str, list[str]]:
    """`DY(player, ball)` as `("dy", ["Player", "Ball"])`."""
    name, *arguments = re.findall(r"[^\s(),]+", feature) or [""]
    relation = choose(name, RELATIONS, "relation")
    if arguments and len(arguments) != arity(relation):
        raise ValueError(f"{feature}: {relation} takes {arity(relation)} object(s)")
    return relation, [object_name(argument, objects) for argument in arguments]


def spell(relation: str, arguments: Any) -> str:
    return f"{relation}({','.join(arguments)})" if arguments else relation


def expand(relations: list[str], objects: list[str], pairs: list[tuple[str, str]], known: list[str]) -> list[str]:
    """Feature names, each once. A bare relation is applied to each of `objects`, or to each of `pairs`."""
    features = []
    choices: list[list[Any]] = [[()], [(each,) for each in objects], pairs]
    for relation, arguments in (parse(each, known) for each in relations):
        every = choices[arity(relation)]
        if not (arguments or every):
            raise ValueError(f"a bare {relation} needs `objects` to list at least {arity(relation)}")
        features += [spell(relation, each) for each in ([arguments] if arguments else every)]
    return list(dict.fromkeys(features))


def read_focus_file(path: Path) -> list[list[str]]:
    """A focus file's objects, relations and actions."""
    keys = ["objects", "relations", "actions"]
    table = {choose(key, keys, "key"): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    for key, value in table.items():
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise ValueError(f"{key} must be a list of names in quotes")
    return [table.get(key, []) for key in keys]


def make_focus(
    game: str, pruned: bool = False, paper: bool = False, focus: Path | None = None, detector: Path | None = None
) -> Focus:
    """The game's full set of features, its pruned set, or the set in a focus file."""
    game = tracker.game_name(game)
    games = tracker.TrackedGames(game, 1, detector)
    known = games.slot_names()
    legal = [action.name for action in tracker.make_emulator(game, 0).getMinimalActionSet()]
    if pruned and focus:
        raise ValueError("--pruned and --focus each choose the features; give one of them")
    if pruned and game not in PRUNED:
        raise ValueError(
            f"{game} has no pruned set (these do: {', '.join(PRUNED)}). Run `python relations.py --game {game}`, "
            "edit the focus.toml that it writes, and pass that with --focus"
        )
    try:
        if focus:
            objects, relations, actions = read_focus_file(focus)
        elif pruned:
            objects, relations, actions = (text.split() for text in PRUNED[game])
        else:  # a crowded game keeps the nearest objects of each class: up to four of a class, and 24 in all
            rank = [i for most in games.source.classes.values() for i in range(most)]
            few = [slot for slot in np.argsort(rank, kind="stable")[:24] if rank[slot] < 4]
            objects, relations, actions = known if paper else [known[slot] for slot in sorted(few)], PAPER, []
        objects = list(dict.fromkeys(object_name(name, known) for name in objects))
        actions = list(dict.fromkeys(choose(name, legal, "action") for name in actions)) or legal
        pairs = list(itertools.permutations(objects, 2))
        if paper or focus:
            features = expand(relations, objects, pairs, known)
            if not (pruned or focus):  # the paper's full set even has each object's offset to its own line of motion
                features += expand(["line_dx", "line_dy"], [], [(each, each) for each in objects], known)
        else:
            from_player = [(objects[0], each) for each in objects[1:]]
            pairs = pairs if len(objects) <= 5 else from_player
            relations = [each for each in relations if each.split("(")[0] not in REDUNDANT]
            features = expand(expand(relations, objects, pairs, known) + OURS, objects, from_player, known)
        if not 0 < len(features) <= MAX_FEATURES:
            raise ValueError(f"there are {len(features)} features; choose 1 to {MAX_FEATURES} in a focus file")
    except ValueError as error:
        raise ValueError(f"{focus or game}: {error}") from None
    return Focus(game, features, actions, detector)


# ---- The environment ----


def joystick(action: str) -> tuple[int, int, int]:
    """An action's name as right, down and fire."""
    return ("RIGHT" in action) - ("LEFT" in action), ("DOWN" in action) - ("UP" in action), int("FIRE" in action)


class FeatureGames:
    """A batch of games in one process, seen as feature vectors [games, features]."""

    def __init__(self, focus: Focus, count: int) -> None:
        self.games = tracker.TrackedGames(focus.game, count, focus.detector)
        self.names = self.games.slot_names()
        buttons = ale_py.Action.__members__
        self.actions = [buttons[choose(name, buttons, "action")] for name in focus.actions]
        self.joysticks = np.array([joystick(name) for name in focus.actions], np.float32).T  # [3, actions]
        self.scene = Scene(np.zeros((5, 4, count, 1)), WALLS.get(focus.game, (0, 210)))
        self.shape = count, len(focus.features)
        # Group the features by relation, so that each function runs once a step, on all of its objects together.
        groups: dict[str, list[list[int]]] = {}
        self.needs = np.full((2, len(focus.features)), -1)  # each feature's objects; -1 for none
        for column, feature in enumerate(focus.features):
            relation, arguments = parse(feature, self.names)
            if len(arguments) != arity(relation):
                raise ValueError(f"{feature}: {relation} takes {arity(relation)} object(s)")
            self.needs[: len(arguments), column] = slots = [self.names.index(each) for each in arguments]
            groups.setdefault(relation, []).append([column, *slots])
        self.groups = []
        for relation, rows in groups.items():
            columns, *slots_by_argument = zip(*rows, strict=True)
            self.groups.append((RELATIONS[relation], np.array(columns), slots_by_argument))
        self.selections = {slots: np.array(slots) for _, _, each in self.groups for slots in each}

    def objects(self) -> np.ndarray:
        """The tracks [13, games, objects], renumbered within each class by distance to the player, who is first."""
        tracks = self.games.tracks
        now = Objects(*tracks)
        distance = np.hypot(now.x - now.x[:, :1], now.y - now.y[:, :1]) * now.present[:, :1]
        order = np.argsort(self.games.slot_class * 1e4 + np.where(now.present, distance, 1e3), kind="stable")
        return tracks[:, np.arange(len(order))[:, None], order]

    def features(self) -> np.ndarray:
        table, features = self.objects(), np.empty(self.shape, np.float32)
        selected = {slots: Objects(*table.take(index, axis=2)) for slots, index in self.selections.items()}
        for function, columns, arguments in self.groups:
            features[:, columns] = function(self.scene, *map(selected.get, arguments))
        present = np.hstack([Objects(*table).present, np.ones((len(features), 1), np.float32)])
        return features * present[:, self.needs[0]] * present[:, self.needs[1]]  # what needs an absent object is 0

    def reset(self, games: list[int], seeds: list[int] | None = None) -> np.ndarray:
        self.games.reset(games, seeds)
        self.scene.past[:, :, games] = 0
        return self.features()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Features, and reward, terminated and truncated as [3, games]. An action of -1 leaves its game paused."""
        outcome = self.games.step({i: self.actions[a] for i, a in enumerate(actions.tolist()) if a >= 0})
        latest = np.vstack([self.joysticks[:, actions], outcome[0]])[None, :, :, None]
        np.copyto(self.scene.past, np.concatenate([latest, self.scene.past[:-1]]), where=actions[:, None] >= 0)
        return self.features(), outcome

    def seed(self, seeds: np.ndarray) -> np.ndarray:
        return self.reset(list(range(len(seeds))), seeds.tolist())

    def step_and_reset(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The features after any resets, those before them, and the outcome as [games, 3]."""
        final, outcome = self.step(actions)
        ended = np.flatnonzero(outcome[1] + outcome[2]).tolist()
        return self.reset(ended) if ended else final, final, outcome.T


def emulator_seeds(seed: int | None, count: int) -> np.ndarray:
    """Hashed, so that runs with neighbouring seeds share no game."""
    return np.random.SeedSequence(seed).generate_state(count) >> 1


def spaces(focus: Focus) -> tuple[gym.spaces.Box, gym.spaces.Discrete]:
    return gym.spaces.Box(-1000, 1000, (len(focus.features),), np.float32), gym.spaces.Discrete(len(focus.actions))


class Env(gym.Env):
    """One game."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}

    def __init__(self, focus: Focus, render_mode: str | None = None) -> None:
        self.focus, self.render_mode, self.batch = focus, render_mode, FeatureGames(focus, 1)
        self.observation_space, self.action_space = spaces(focus)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is None and self.batch.games.emulators:
            return self.batch.reset([0])[0], {}
        return self.batch.seed(emulator_seeds(seed, 1))[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        features, (reward, terminated, truncated) = self.batch.step(np.array([action]))
        return features[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        return self.batch.games.emulators[0].getScreenRGB()


def make_env(
    game: str,
    pruned: bool = False,
    paper: bool = False,
    focus: str | Path | None = None,
    detector: str | Path | None = None,
    render_mode: str | None = None,
) -> Env:
    paths = [Path(each) if each else None for each in (focus, detector)]
    return Env(make_focus(game, pruned, paper, *paths), render_mode)


def work(pipe: Connection, parent_end: Connection, focus: Focus, count: int) -> None:
    """A worker process: run methods of a batch of games until the parent closes the pipe, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which has something to save
    parent_end.close()  # a forked copy would keep the pipe open for ever
    batch = FeatureGames(focus, count)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, argument = pipe.recv()
            pipe.send(getattr(batch, method)(argument))


class VectorEnv(gym.vector.VectorEnv):
    """Many games, shared among `workers` processes (this one included; by default one a core).

    A game that ends is reset in the same step, and `info["final_obs"]` holds the features from before the reset.
    An action of -1 leaves its game paused. No result depends on the number of workers.
    """

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, focus: Focus, num_envs: int, workers: int | None = None) -> None:
        self.focus, self.num_envs = focus, num_envs
        self.single_observation_space, self.single_action_space = spaces(focus)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.shares = np.array_split(range(num_envs), min(workers or cores, num_envs))
        self.batch = FeatureGames(focus, len(self.shares[0]))
        self.pipes, self.processes = [], []
        for share in self.shares[1:]:
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(target=work, args=(theirs, ours, focus, len(share)), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def everywhere(self, method: str, argument: np.ndarray) -> list[Any]:
        """Run a method of FeatureGames in every process, each on its share of the argument."""
        try:
            for pipe, share in zip(self.pipes, self.shares[1:], strict=True):
                pipe.send((method, argument[share]))
            return [getattr(self.batch, method)(argument[self.shares[0]]), *(pipe.recv() for pipe in self.pipes)]
        except (EOFError, ConnectionError):
            raise ChildProcessError("an environment worker died") from None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        seeds = emulator_seeds(int(self.np_random.integers(2**31)) if seed is None else seed, self.num_envs)
        return np.concatenate(self.everywhere("seed", seeds)), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        parts = self.everywhere("step_and_reset", np.asarray(actions))
        features, final, outcome = map(np.concatenate, zip(*parts, strict=True))
        reward, terminated, truncated = outcome[:, 0], outcome[:, 1] > 0, outcome[:, 2] > 0
        return features, reward, terminated, truncated, {"final_obs": final, "_final_obs": terminated | truncated}

    def close_extras(self, **kwargs: Any) -> None:
        for process in self.processes:
            process.kill()
            process.join()


# ---- Policies over the features, as the other scripts save them ----

Policy = Callable[[np.ndarray], np.ndarray]  # features [games, features] to actions [games]
MEANINGS = {"Pong": {"RIGHT": "up", "LEFT": "down", "RIGHTFIRE": "up", "LEFTFIRE": "down"}}  # where ALE's names mislead
PAGE = 25  # the most rules that are shown at once, the default among them


def check_format(saved: dict[str, Any]) -> None:
    if saved["format"] != 1:
        raise ValueError(f"it has format {saved['format']!r}, and this release reads format 1")


class Network:
    """The actor of an agent.pt."""

    def __init__(self, saved: dict[str, Any]) -> None:
        check_format(saved)
        self.training = saved.get("training", {})  # the critic and the settings
        self.tensors = [each.numpy() for each in saved["actor"].values()]  # weight, bias, weight, bias, ...
        self.mean, self.std, self.clip = (np.asarray(saved["normaliser"][key], "f") for key in ("mean", "std", "clip"))
        if (self.tensors[0].shape[1], len(self.tensors[-1])) != (len(saved["features"]), len(saved["actions"])):
            raise ValueError("its network does not fit its features and actions")

    def logits(self, features: np.ndarray) -> np.ndarray:
        x = ((features - self.mean) / self.std).clip(-self.clip, self.clip)
        for layer, (weight, bias) in enumerate(zip(self.tensors[::2], self.tensors[1::2], strict=True)):
            x = (x.clip(min=0) if layer else x) @ weight.T + bias
        return x

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.logits(features).argmax(-1)


def read_checkpoint(path: Path) -> dict[str, Any]:
    import torch  # slow to import, and rules do not need it

    with path.open("rb") as file:
        try:
            return torch.load(file, weights_only=True)
        except Exception:  # torch raises many kinds of error on a damaged file
            raise ValueError("it is damaged, or is not a checkpoint of ppo_scobot.py") from None


def describe(game: str, action: str) -> str:
    meaning = MEANINGS.get(game, {}).get(action)
    return f"{action} ({meaning})" if meaning else action


def check_keys(table: Any, keys: list[str]) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"expected an object with {', '.join(keys)}, not {json.dumps(table)[:40]}")
    for key in keys:
        if key not in table:
            typos = difflib.get_close_matches(key, set(table) - set(keys), n=1, cutoff=0.4)
            raise ValueError(f'"{key}" is missing' + "".join(f'; is "{typo}" meant to be it?' for typo in typos))


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. The json module would silently keep the last of two equal keys."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'"{key}" is given twice in one pair of braces')
    return dict(pairs)


def number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise ValueError(f"{json.dumps(value)} is not a finite number; write one without quotes")
    return value


def sparse(rows: list[dict[int, float]], columns: int) -> Any:
    from scipy.sparse import csr_array  # slow to import, and --help does not need it

    values, indices = [x for row in rows for x in row.values()], [i for row in rows for i in row]
    return csr_array((np.array(values, float), indices, np.cumsum([0, *map(len, rows)])), (len(rows), columns))


class Rules:
    """A rules.json: the first rule whose conditions all hold decides. Calling it counts how often each one did."""

    def __init__(self, saved: dict[str, Any]) -> None:
        check_keys(saved, ["format", "features", "actions", "default", "rules"])
        check_format(saved)
        self.features, self.actions = saved["features"], saved["actions"]
        self.listed = {"default": saved["default"], "rules": saved["rules"]}
        self.rules: list[list[tuple[dict[str, float], str, float]]] = []  # each a list of (terms, op, value)
        self.then: list[int] = []
        for i, rule in enumerate(saved["rules"], 1):
            try:
                check_keys(rule, ["if", "then"])
                if not isinstance(rule["if"], list):
                    raise ValueError('"if" must be a list of conditions, in square brackets')
                self.rules.append([self.read_condition(each) for each in rule["if"]])
                self.then.append(self.read_action(rule["then"]))
            except ValueError as error:
                raise ValueError(f"rule {i}: {error}") from None
        self.rules.append([])  # the default is a last rule, with no conditions
        self.then.append(self.read_action(saved["default"]))
        self.fired = np.zeros(len(self.rules), int)

        # Sparse matrices of weights [conditions, features] and of membership [rules, conditions]: two products
        # then try thousands of rules. Terms stay in their order, so they add up as they do in an export.
        conditions = [condition for rule in self.rules for condition in rule]
        column = {name: i for i, name in enumerate(self.features)}
        self.weights = sparse([{column[name]: w for name, w in each[0].items()} for each in conditions], len(column))
        self.greater = np.array([op == ">" for _, op, _ in conditions], bool)[:, None]
        self.values = np.array([value for _, _, value in conditions], float)[:, None]
        row = itertools.count()
        self.members = sparse([{next(row): 1 for _ in rule} for rule in self.rules], len(conditions)).astype(bool)

    def read_action(self, name: Any) -> int:
        return self.actions.index(choose(str(name).strip(), self.actions, "action"))

    def read_condition(self, condition: Any) -> tuple[dict[str, float], str, float]:
        check_keys(condition, ["terms", "op", "value"])
        if condition["op"] not in (">", "<="):
            raise ValueError(f'"op" is {json.dumps(condition["op"])}; write ">" or "<="')
        if not isinstance(condition["terms"], dict) or not condition["terms"]:
            raise ValueError('"terms" must give at least one feature its weight, as in {"vy(Ball)": 1}')
        terms: dict[str, float] = {}
        for name, weight in condition["terms"].items():
            name = name if name in self.features else choose(name.replace(" ", ""), self.features, "feature")
            terms[name] = terms.get(name, 0) + number(weight)
        return terms, condition["op"], number(condition["value"])

    def deciding(self, features: np.ndarray) -> np.ndarray:
        """The index of the rule that decides, for each row of features."""
        fails = (self.weights @ features.T > self.values) != self.greater  # [conditions, games]
        return (self.members @ fails).argmin(0)  # the first rule with no condition that fails

    def __call__(self, features: np.ndarray) -> np.ndarray:
        deciding = self.deciding(features)
        np.add.at(self.fired, deciding, 1)
        return np.array(self.then)[deciding]

    def text(self, i: int, game: str, features: np.ndarray | None = None) -> list[str]:
        """Rule i as lines of IF/THEN. Given a state, each feature is followed by its value."""
        lines: list[str] = []
        for terms, op, value in self.rules[i]:
            total = ""
            for name, weight in terms.items():
                filled = "" if features is None else f"[{features[self.features.index(name)] + 0:.3g}]"
                total += f" {'-' if weight < 0 else '+'} {f'{abs(weight):g} ' * (abs(weight) != 1)}{name}{filled}"
            lines.append(f"{'AND' if lines else 'IF'} {total.removeprefix(' +').strip()} {op} {value:g}")
        return [*lines, f"{'THEN' if lines else 'OTHERWISE'} {describe(game, self.actions[self.then[i]])}"]

    def listing(self, game: str) -> str:
        """The rules that have decided most often, each with its share of the decisions."""
        lines = []
        for i in sorted(np.argsort(-self.fired, kind="stable")[:PAGE]):
            share = f"{self.fired[i] / self.fired.sum():6.1%}" if self.fired.any() else ""
            lines.append(f"{i + 1:4}. {share:6}  " + ("\n" + " " * 14).join(self.text(i, game)))
        return "\n".join(lines + [f"... and {len(self.rules) - PAGE} that fired less often"] * (len(self.rules) > PAGE))

    def size(self) -> dict[str, int]:
        """Without the default. Every weight, 1 included, and every threshold counts as a number."""
        conditions = len(self.values)
        return {"rules": len(self.rules) - 1, "conditions": conditions, "numbers": conditions + self.weights.nnz}


def load_policy(
    path: Path, game: str | None = None, detector: Path | None = None
) -> tuple[Network | Rules, Focus, int]:
    """An agent.pt or a rules.json, its environment, and the seed that chooses its games."""
    try:
        is_rules = path.suffix.lower() == ".json"
        saved = json.loads(path.read_bytes(), object_pairs_hook=without_repeats) if is_rules else read_checkpoint(path)
        policy = Rules(saved) if is_rules else Network(saved)
        if not (game or saved.get("game")):
            raise ValueError("it does not record its game, so give --game")
        focus = Focus.read_from(path.parent, {"game": game} | saved)
        if game and tracker.game_name(game) != focus.game:
            raise ValueError(f"it plays {focus.game}, not {game}")
        focus.detector = detector or focus.detector
        Env(focus)  # fails here, with the file's name, if the objects are not the policy's
        return policy, focus, int(saved.get("seed", 1))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a policy file ({error!r})") from None


EVALUATION_SEEDS = 2**32  # added to a run's seed, so that no evaluation game is one that the run trained on


def score(
    focus: Focus, policy: Policy, episodes: int, seed: int, workers: int | None = None, patience: float = np.inf
) -> list[float]:
    """The raw return of whole games, one an emulator. They stop early if none has a reward for `patience` steps."""
    if not episodes:
        return []
    returns, playing, waited = np.zeros(episodes), np.ones(episodes, bool), 0
    with (
        contextlib.closing(VectorEnv(focus, episodes, workers)) as envs,
        tqdm(desc=f"playing {episodes} games", unit="step", leave=False, delay=1, mininterval=1) as bar,
    ):
        features, _ = envs.reset(seed=EVALUATION_SEEDS + seed)
        while playing.any() and waited < patience:
            actions = np.full(episodes, -1)
            actions[playing] = policy(features[playing])
            features, reward, terminated, truncated, _ = envs.step(actions)
            returns += reward
            waited = 0 if reward.any() else waited + 1
            bar.update(playing.sum())
            playing &= ~(terminated | truncated)
    return returns.tolist()


# ---- The run ----


def main(args: Args) -> None:
    env = make_env(args.game, args.pruned, args.paper, args.focus, args.detector)
    focus = env.focus
    out = tracker.new_run(args.out, f"{focus.game}__relations__{args.seed}", "focus.toml")
    env.action_space.seed(args.seed)
    history = [env.reset(seed=args.seed)[0]]
    for _ in range(500):
        features, _, terminated, truncated, _ = env.step(env.action_space.sample())
        history.append(env.reset()[0] if terminated or truncated else features)
    print(f"{'feature':40}{'now':>9}{'least':>9}{'most':>9}")
    for name, values in zip(focus.features, np.array(history).T + 0.0, strict=True):
        print(f"{name:40}{values[-1]:9.1f}{values.min():9.1f}{values.max():9.1f}")

    used = {name for feature in focus.features for name in parse(feature, env.batch.names)[1]}
    (out / "focus.toml").write_text(
        f"# {focus.game} has these objects: {', '.join(env.batch.names)}\n"
        f"# These are the relations: {', '.join(RELATIONS)}\n"
        '# A bare relation, such as "vx" or "dy", applies to each of `objects`, or to each ordered pair of them.\n'
        f"objects = {json.dumps([name for name in env.batch.names if name in used])}\n"
        f"actions = {json.dumps(focus.actions)}\n"
        f"relations = {json.dumps(focus.features, indent=4)}\n"
    )
    tracker.save_results(out, args, features=focus.features, actions=focus.actions)
    print(f"{len(focus.features)} features and {len(focus.actions)} actions, in {out / 'focus.toml'}")
    print(f"Next: edit it, then python ppo_scobot.py --game {focus.game} --focus {quote(str(out / 'focus.toml'))}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
