"""Tracked objects as named features: the Gymnasium environment (SCoBots, sections 3.2 and A.2).

    python relations.py --game Pong --pruned    # list the features with live values, and write a focus file to edit

    env = make_env("Pong", pruned=True)                          # one game
    envs = VectorEnv(make_focus("Pong", pruned=True), 64)        # many, on every core
    policy, focus, _ = load_policy("pretrained/Pong/agent.pt")   # a saved policy, and the focus that it needs

Needs tracker.py. Loading a rule file also takes rules.py.

Departures from the paper: the trajectory is bounded; velocity points forwards; a colour's index is that of the
nearest CSS colour in RGB. Unless `paper` is set, the features are the game as the player sees it: see default_features.
"""

import contextlib
import io
import itertools
import json
import math
import multiprocessing
import os
import re
import shlex
import signal
import sys
import time
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import tyro
from filelock import FileLock, Timeout
from PIL import ImageColor
from tqdm import tqdm

import tracker
from tracker import UNCHANGED, Objects, Outcome, Variant, choose, game_name, legal_actions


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

    mode: int | None = None
    """ALE's game mode (default: the game's first)"""
    difficulty: int | None = None
    """ALE's difficulty (default: the game's first)"""
    sticky: float = 0.25
    """the chance that a frame repeats the previous action"""
    modification: str | None = None
    """a change to the game, such as Pong's lazy_enemy"""


WIDTH, HEIGHT = 160, 210  # of the screen
MEMORY = 5  # steps of actions and rewards that relations can look back on
MOST_OF_A_CLASS, MOST_OBJECTS = 2, 24  # in the default features of a crowded game
PROBE_STEPS = 1000  # of random play, which show what is constant
MAX_FEATURES = 10_000
MAX_ENVS = 4096
STALL_STEPS = 3000  # a game with no reward for this long has stalled, as when a server never serves
EVALUATION_SEEDS = 2**32  # added to a run's seed, so that no evaluation game is one that the run trained on
FIRST_DETECTORS = ("9edc749b3b1fef81", "cd212d324ceb24a3", "f007aa60ad9304ff")  # fingerprints: see saved_detector
LIBRARIES = ("ale-py", "gymnasium", "numpy", "ocatari", "onnxruntime")


# ---- Facts about games ----

WALLS = {"Pong": (33.0, 194.0)}  # the least and greatest y of something that bounces; elsewhere, the screen's edges
SELF_SERVING = ("Pong",)  # these never wait for the player, so a long time without a reward is a rally, not a stall
# Where ALE's names mislead: what a player would call an action, and ALE's name for it.
ALE_NAMES = {"Pong": {"UP": "RIGHT", "DOWN": "LEFT", "UPFIRE": "RIGHTFIRE", "DOWNFIRE": "LEFTFIRE"}}
# The orientation that is neither left nor right, and the heading that one unit more adds.
HEADINGS = {"Skiing": (7.5, 1.0), "Seaquest": (8.0, -0.25), "Kangaroo": (8.0, -0.25)}


class Selection(NamedTuple):
    """A pruned set or a focus file. A bare relation applies to all of the objects. No actions means all of them."""

    objects: Sequence[str] = ()
    relations: Sequence[str] = ()
    actions: Sequence[str] = ()


def applied(relations: str, *arguments: str) -> list[str]:
    """`applied("dx dy", "Player,Ball")` is dx(Player,Ball) and dy(Player,Ball)."""
    return [f"{relation}({objects})" for relation in relations.split() for objects in arguments]


HISTORY = ["x", "y", "now_x", "now_y", "prev_x", "prev_y"]  # the paper's P and H
PRUNED = {
    "Pong": Selection(
        objects=["Player", "Ball"],
        relations=[
            *HISTORY,
            *applied("line_dx line_dy dx dy distance mid_x mid_y", "Player,Ball"),
            *["speed", "vx", "vy"],
        ],
        actions=["NOOP", "FIRE", "RIGHT", "LEFT"],
    ),
    "Boxing": Selection(objects=["Player", "Enemy"], relations=["x", "y", "dx", "dy"]),
    "Skiing": Selection(
        objects=["Player", "Mogul1", "Flag1", "Flag2", "Tree1", "Tree2"],
        relations=[
            *["x", "y", "orientation(Player)"],
            *applied("dx dy", "Player,Flag1"),
            *applied("mid_x mid_y", "Flag1,Flag2"),
            *applied("now_x now_y prev_x prev_y vx vy", "Player", "Flag1"),
        ],
    ),
    "Freeway": Selection(
        objects=["Chicken1", "Car1", "Car2", "Car3", "Car4"],
        relations=[
            *HISTORY,
            "speed",
            *applied("dx dy", "Chicken1,Car1", "Chicken1,Car2", "Chicken1,Car3", "Chicken1,Car4"),
        ],
    ),
    "Bowling": Selection(
        objects=["Player", "Ball", "Pin1", "Pin2", "Pin3", "Pin4"],
        relations=[
            *HISTORY,
            *applied("dx dy", "Player,Ball"),
            *applied("dx dy", *(f"{thrown},Pin{pin}" for thrown in ("Player", "Ball") for pin in "1234")),
        ],
    ),
}


# ---- The paper's relations (A.2). Each is a function of the scene s, and of the objects that it relates. ----


class Scene(NamedTuple):
    """What a relation may know besides its objects. The arrays are [MEMORY, games, 1], the latest step first."""

    walls: tuple[float, float]
    headings: tuple[float, float]
    joy_x: np.ndarray  # the joystick: right and down are 1
    joy_y: np.ndarray
    push_x: np.ndarray  # the way that it pushes the player, which differs in Pong
    push_y: np.ndarray
    fire: np.ndarray
    reward: np.ndarray


Relation = Callable[..., np.ndarray]  # the objects' fields and the result are [games, features of this relation]
CSS_COLOURS = np.array([ImageColor.getrgb(name) for name in sorted(ImageColor.colormap)], np.float32)


def nonzero(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < 1e-6, np.float32(1e-6), x)


def slope(b: Objects) -> np.ndarray:
    return b.vy / nonzero(b.vx - 0.1)  # the paper's 0.1 keeps vertical motion finite


def line_dx(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """How far a must move sideways to be on b's line of motion."""
    crossing = b.x + (a.y - b.y) / nonzero(slope(b))
    return np.clip(crossing - a.x, -WIDTH, WIDTH)


def line_dy(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """How far a must move down to be on b's line of motion."""
    crossing = b.y + (a.x - b.x) * slope(b)
    return np.clip(crossing - a.y, -HEIGHT, HEIGHT)


def colour(s: Scene, a: Objects) -> np.ndarray:
    """The index of the nearest CSS colour."""
    rgb = np.stack([a.red, a.green, a.blue], -1)
    distances = (CSS_COLOURS**2).sum(1) - 2 * rgb @ CSS_COLOURS.T  # |c - rgb|², less |rgb|²
    return distances.argmin(-1)


PAPER_RELATIONS: dict[str, Relation] = {  # the paper's symbols are on the right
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
}


# ---- Our relations ----


def sign(velocity: np.ndarray) -> np.ndarray:
    return np.where(np.abs(velocity) > 0.4, np.sign(velocity), 0)  # a detector's jitter is not motion


def steps_to_close(gap: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """Steps until something has covered a gap, or 0 unless it is approaching."""
    steps = np.where(np.abs(velocity) > 0.5, gap / nonzero(velocity), 0)
    return steps.clip(min=0)


def reflect(position: np.ndarray, low: float, high: float) -> np.ndarray:
    """Where something that flies straight to `position` ends up, if it bounces between two walls."""
    span = high - low
    phase = (position - low) % (2 * span)  # there and back again is one period
    return high - np.abs(phase - span)


# Tight bounds keep the last few pixels and steps, which decide a rally, from drowning in standardisation.
def bounce_dy(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """How far a must move down to meet b, which bounces off the walls. Just `dy` unless b is approaching."""
    top, bottom = s.walls
    steps = steps_to_close(a.x - b.x, b.vx)
    arrival = reflect(b.y + steps * b.vy, top, bottom)
    return (arrival - a.y).clip(-32, 32)


def bounce_dx(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """The same sideways, for a b that comes from above or below."""
    steps = steps_to_close(a.y - b.y, b.vy)
    arrival = reflect(b.x + steps * b.vx, 0, WIDTH)
    return (arrival - a.x).clip(-32, 32)


def meet_in(s: Scene, a: Objects, b: Objects) -> np.ndarray:
    """Steps until b draws level with a in x."""
    return steps_to_close(a.x - b.x, b.vx).clip(max=8)


def heading(s: Scene, a: Objects) -> np.ndarray:
    """Which way the player faces: right is positive, and 0 is straight ahead or unknown."""
    straight, unit = s.headings
    return (a.orientation - straight) * unit


# To add a relation, add a line. It joins the default features.
OUR_RELATIONS: dict[str, Relation] = {
    # Sticky actions repeat the previous action, which makes it part of the state.
    "push_x": lambda s: s.push_x[0],
    "push_y": lambda s: s.push_y[0],
    "joy_fire": lambda s: s.fire[0],
    # No box shows how far a punch has got, or that a boxer is stunned. What happened a few steps ago does.
    "fire_2_ago": lambda s: s.fire[1],
    "fire_3_ago": lambda s: s.fire[2],
    "fire_4_ago": lambda s: s.fire[3],
    "reward_1_ago": lambda s: np.sign(s.reward[0]),
    "reward_2_ago": lambda s: np.sign(s.reward[1]),
    "reward_3_ago": lambda s: np.sign(s.reward[2]),
    "reward_4_ago": lambda s: np.sign(s.reward[3]),
    "reward_5_ago": lambda s: np.sign(s.reward[4]),
    # What a player sees at a glance, and a plain rule cannot compute.
    "present": lambda s, a: a.present,
    "width": lambda s, a: a.width,
    "height": lambda s, a: a.height,
    "heading": heading,
    "abs_dx": lambda s, a, b: np.abs(b.x - a.x),
    "abs_dy": lambda s, a, b: np.abs(b.y - a.y),
    "bounce_dx": bounce_dx,
    "bounce_dy": bounce_dy,
    "gap_dx": lambda s, a, b, c: (b.x + c.x) / 2 - a.x,  # from a to the middle of the gap between b and c
    "gap_dy": lambda s, a, b, c: (b.y + c.y) / 2 - a.y,
}
# These are in no default set. Rules, focus files and saved policies may name them.
RULE_RELATIONS: dict[str, Relation] = {
    "joy_x": lambda s: s.joy_x[0],
    "joy_y": lambda s: s.joy_y[0],
    "sign_vx": lambda s, a: sign(a.vx),
    "sign_vy": lambda s, a: sign(a.vy),
    "meet_in": meet_in,
}
RELATIONS = PAPER_RELATIONS | OUR_RELATIONS | RULE_RELATIONS
YES_NO = ("present", "joy_fire", "fire_2_ago", "fire_3_ago", "fire_4_ago")


# ---- The names of features and actions ----

Names = list[str]


def arity(relation: str) -> int:
    """How many objects it relates."""
    return RELATIONS[relation].__code__.co_argcount - 1


def object_name(name: str, known: list[str]) -> str:
    """`Chicken1` also names a class of one: RAM has two chickens in Freeway, and a detector sees the one that moves."""
    is_known = name.lower() in map(str.lower, known)
    singles = {f"{single}1".lower(): single for single in known if not single[-1].isdigit()}  # Car11 is not Car1
    if not is_known and name.lower() in singles:
        return singles[name.lower()]
    return choose(name, known, "object")


def parse(feature: str, known: Names, bare: bool = False) -> tuple[str, Names]:
    """`DY(player, ball)` as `("dy", ["Player", "Ball"])`. A bare relation names no objects."""
    name, *arguments = re.findall(r"[^\s(),]+", feature) or [""]
    relation = choose(name, RELATIONS, "relation")
    if len(arguments) != arity(relation) and (arguments or not bare):
        raise ValueError(f"{feature}: {relation} takes {arity(relation)} object(s)")
    objects = [object_name(argument, known) for argument in arguments]
    if relation == "heading" and objects not in ([], known[:1]):
        raise ValueError(f"{feature}: only the player, {known[0]}, has a heading")
    return relation, objects


def spell(relation: str, arguments: Sequence[str]) -> str:
    return f"{relation}({','.join(arguments)})" if arguments else relation


def player_name(game: str, action: str) -> str:
    """What a player would call one of ALE's actions."""
    names = {ale: player for player, ale in ALE_NAMES.get(game, {}).items()}
    return names.get(action, action)


def ale_name(game: str, action: str) -> str:
    """ALE's name for an action, given either name in any letter case."""
    renamed = ALE_NAMES.get(game, {})
    name = choose(action.strip(), [*legal_actions(game), *renamed], f"{game} action")
    return renamed.get(name, name)


# ---- The focus: which features and actions an agent has ----


@dataclass
class Focus:
    """Everything that defines the environment. A policy file records it."""

    game: str
    features: list[str]
    actions: list[str]
    detector: Path | None = None
    fingerprint: str | None = None  # of the detector and classifier, which must still have it
    variant: Variant = UNCHANGED
    floor: int | None = None  # the y at which things bounce, if it is not the screen's last row
    hidden: tuple[str, ...] = ()  # objects or classes to treat as absent; this alone is not recorded

    def changed(self, **changes: Any) -> "Focus":
        """The same in a changed game. `changes` are fields of Variant, and None leaves one as it is."""
        given = {name: value for name, value in changes.items() if value is not None}
        variant = self.variant._replace(**given)
        if variant != UNCHANGED:
            tracker.make_emulator(self.game, 0, variant)  # an impossible one fails here, and not in a worker
        return replace(self, variant=variant)

    def saved_in(self, folder: Path) -> dict[str, Any]:
        """As plain data for a file in `folder`. The detector's path is relative, so the two can move together."""
        variant = {}
        for name, value, usual in zip(Variant._fields, self.variant, UNCHANGED, strict=True):
            if value != usual:
                variant[name] = getattr(value, "__name__", value)  # of a user's function, only the name is data
        return {
            "game": self.game,
            "features": self.features,
            "actions": self.actions,
            "detector": relative_path(self.detector, folder) if self.detector else None,
            "fingerprint": self.fingerprint,
            "variant": variant,
        }

    @staticmethod
    def read_from(folder: Path, saved: dict[str, Any]) -> "Focus":
        game = game_name(saved["game"])
        return Focus(
            game=game,
            features=saved.get("features", []),
            actions=[ale_name(game, action) for action in saved.get("actions", legal_actions(game))],
            detector=saved_detector(folder, saved) if saved.get("detector") else None,
            fingerprint=saved.get("fingerprint"),
            variant=Variant(**saved.get("variant", {})),
        )


def saved_detector(folder: Path, saved: dict[str, Any]) -> Path:
    """The detector that a policy in `folder` learned with. The first pretrained ones have moved down, to `first`."""
    detector = (folder.resolve() / saved["detector"]).resolve()  # links are followed first, as relative_path did
    is_early = "features" in saved and "fingerprint" not in saved  # the first release recorded none
    if (is_early or saved.get("fingerprint") in FIRST_DETECTORS) and (detector / "first").is_dir():
        return detector / "first"
    return detector


def relative_path(path: Path, folder: Path) -> str:
    """The way from a folder to a path. Links are followed first, since `..` leaves the folder that a link leads to."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:  # Windows has no way from one drive to another
        return path.resolve().as_posix()


def expand(relations: Sequence[str], objects: Names, known: Names) -> Names:
    """Feature names, each once. A bare relation is applied to all of `objects`."""
    features = []
    for text in relations:
        relation, arguments = parse(text, known, bare=True)
        if arguments:
            features.append(spell(relation, arguments))
            continue
        if len(objects) < arity(relation):
            raise ValueError(f"a bare {relation} needs `objects` to list at least {arity(relation)}")
        if math.perm(len(objects), arity(relation)) > MAX_FEATURES:
            raise ValueError(f"{relation} of {len(objects)} objects gives over {MAX_FEATURES} features; choose fewer")
        for chosen in itertools.permutations(objects, arity(relation)):
            features.append(spell(relation, chosen))
    return list(dict.fromkeys(features))


def nearest_objects(games: tracker.TrackedGames) -> list[str]:
    """The nearest object of each class, then the second nearest and so on, until there are enough."""
    ranks = [rank for most in games.source.classes.values() for rank in range(most)]
    slots = np.argsort(ranks, kind="stable")[:MOST_OBJECTS]
    names = games.slot_names()
    return [names[slot] for slot in sorted(slots) if ranks[slot] < MOST_OF_A_CLASS]


def class_of(name: str) -> str:
    """`Car2` as `Car`, and `vx(Car2)` as `vx(Car)`."""
    return re.sub(r"(?<=[A-Za-z])\d+\b", "", name)


def default_features(objects: Names) -> Names:
    """The game as the player, who is first, sees it. Each offset is from the player, and so has only one name."""
    player, *others = objects
    singles = [(name,) for name in objects]
    pairs = [(player, other) for other in others]
    gaps = []
    for nearer, further in itertools.pairwise(others):
        if class_of(nearer) == class_of(further):
            gaps.append((player, nearer, further))
    no_objects = [()]
    by_arity: list[Any] = [no_objects, singles, pairs, gaps]

    features = []
    for relation in "x", "y", "vx", "vy", "dx", "dy", *OUR_RELATIONS:
        choices = [(player,)] if relation in ("x", "y", "heading") else by_arity[arity(relation)]
        features += [spell(relation, arguments) for arguments in choices]
    return features


def without_constants(focus: Focus) -> Names:
    """Leave out the features that keep one value in random play. The members of a class are judged together."""
    env = Env(focus)
    columns = random_play(env, PROBE_STEPS, seed=0).T
    history = dict(zip(focus.features, columns, strict=True))
    values = defaultdict(set)
    for feature, column in history.items():
        relation, arguments = parse(feature, env.batch.names)
        telling = np.ones(len(column), bool)  # the steps in which all of its objects are there
        for name in arguments:
            telling &= history[f"present({name})"] > 0
        if relation == "present" and telling.any():
            telling[:] = True
        if not relation.startswith("reward"):  # random play may never score
            values[class_of(feature)].update(column[telling].tolist())
    return [feature for feature in focus.features if len(values[class_of(feature)]) != 1]  # with 0, it was never met


def read_focus_file(path: Path, known: list[str]) -> Selection:
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not TOML in UTF-8 ({error})") from None
    table = {}
    for spelling, names in written.items():
        key = choose(spelling, Selection._fields, "key")
        if key in table:
            raise ValueError(f"{key} is given twice")
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key} must be a list of names in quotes")
        table[key] = names
    selection = Selection(**table)
    if "objects" not in table:
        return selection

    # Deleting an object deletes its features. Beside a bare relation, `objects` may have been meant for that alone.
    objects = {object_name(name, known) for name in selection.objects}
    parsed = [parse(text, known, bare=True) for text in selection.relations]
    has_bare = any(arity(relation) > len(arguments) for relation, arguments in parsed)
    kept = []
    for relation, arguments in parsed:
        if objects.issuperset(arguments):
            kept.append(spell(relation, arguments))
        elif has_bare:
            raise ValueError(f"{spell(relation, arguments)} names an object that `objects` lacks; list or delete it")
    return selection._replace(relations=kept)


def make_focus(
    game: str,
    pruned: bool = False,
    paper: bool = False,
    focus: str | Path | None = None,
    detector: str | Path | None = None,
    **changes: Any,
) -> Focus:
    """The game's full set of features, its pruned set, or the set in a focus file. `changes` change the game."""
    game = game_name(game)
    if pruned and focus:
        raise ValueError("--pruned and --focus each choose the features; give one of them")
    if pruned and game not in PRUNED:
        raise ValueError(
            f"{game} has no pruned set (these do: {', '.join(PRUNED)}). Run `python relations.py --game {game}`, "
            "edit the focus.toml that it writes, and pass that with --focus"
        )
    folder = Path(detector) if detector else None
    games = tracker.TrackedGames(game, 1, folder)
    known = games.slot_names()
    try:
        if focus:
            selection = read_focus_file(Path(focus), known)
        elif pruned:
            selection = PRUNED[game]
        else:
            selection = Selection(known if paper else nearest_objects(games), list(PAPER_RELATIONS))
        objects = list(dict.fromkeys(object_name(name, known) for name in selection.objects))
        actions = [ale_name(game, name) for name in selection.actions or legal_actions(game)]

        if focus or (paper and pruned):
            features = expand(selection.relations, objects, known)
        elif paper:  # the full set even has each object's offset to its own line of motion
            features = expand(selection.relations, objects, known)
            features += applied("line_dx line_dy", *(f"{name},{name}" for name in objects))
        else:
            features = without_constants(Focus(game, default_features(objects), actions, folder))
        if not 0 < len(features) <= MAX_FEATURES:
            raise ValueError(f"there are {len(features)} features; choose 1 to {MAX_FEATURES} in a focus file")
    except ValueError as error:
        raise ValueError(f"{focus or game}: {error}") from None
    actions = list(dict.fromkeys(actions))
    return Focus(game, features, actions, folder, games.source.fingerprint).changed(**changes)


# ---- The environment ----


def direction(action: str) -> tuple[int, int]:
    """An action's name as right and down."""
    right = int("RIGHT" in action) - int("LEFT" in action)
    down = int("DOWN" in action) - int("UP" in action)
    return right, down


class FeatureGames:
    """A batch of games in one process, seen as feature vectors [games, features]."""

    def __init__(self, focus: Focus, count: int) -> None:
        self.games = tracker.TrackedGames(focus.game, count, focus.detector, focus.variant)
        if focus.fingerprint not in (None, self.games.source.fingerprint):
            raise ValueError(
                f"the detector or classifier in {focus.detector} is not the one that the policy learned with; "
                "put that back, or give --detector to play with this one"
            )
        self.names = self.games.slot_names()
        self.hidden = [slot for name in focus.hidden for slot in self.slots_of(name)]

        # Each action, and what Scene remembers of it.
        self.actions, controls = [], []
        for spelling in focus.actions:
            name = ale_name(focus.game, spelling)
            self.actions.append(ale_py.Action.__members__[name])
            joy_x, joy_y = direction(name)
            push_x, push_y = direction(player_name(focus.game, name))
            controls.append([joy_x, joy_y, push_x, push_y, "FIRE" in name])
        self.controls = np.array(controls, float).T  # [5, actions]
        self.past = np.zeros((len(self.controls) + 1, MEMORY, count, 1))  # the controls and the reward, as in Scene
        walls = WALLS.get(focus.game, (0, focus.floor or tracker.screen_height(focus.game)))
        headings = (0.0, 0.0)
        if self.games.source.oriented:
            headings = HEADINGS.get(focus.game, headings)
        self.scene = Scene(walls, headings, *self.past)

        # Group the features by relation, so that each function runs once a step, on all of its objects together.
        self.num_features = len(focus.features)
        needs = np.zeros((len(self.names), self.num_features), np.float32)
        rows = defaultdict(list)
        for column, feature in enumerate(focus.features):
            relation, arguments = parse(feature, self.names)
            slots = [self.names.index(name) for name in arguments]
            needs[slots, column] = 1
            rows[relation].append((column, *slots))
        self.needed = np.flatnonzero(needs.any(1))
        self.needs = needs[self.needed]  # [needed objects, features]
        self.games.need_only(self.needed)

        # A group's arguments are views of tables that each step refills. Groups of the same objects share one.
        self.tables: dict[tuple[int, ...], np.ndarray] = {}
        self.groups = []
        for relation, group in rows.items():
            columns, *argument_slots = zip(*group, strict=True)
            views = []
            for chosen in argument_slots:
                table = np.zeros((len(Objects._fields), count, len(chosen)), np.float32)
                views.append(Objects(*self.tables.setdefault(chosen, table)))
            self.groups.append((RELATIONS[relation], views, np.array(columns)))
        self.classes = np.tile(self.games.slot_class, (count, 1))  # [games, slots]
        self.rows = np.arange(count)[:, None]

    def slots_of(self, name: str) -> list[int]:
        """Of one object, or of a whole class."""
        for index, category in enumerate(self.games.source.classes):
            if name.lower() == category.lower():
                return np.flatnonzero(self.games.slot_class == index).tolist()
        return [self.names.index(object_name(name, self.names))]

    def objects(self) -> np.ndarray:
        """The tracks [fields, games, objects], renumbered within each class by distance to the player, who is first."""
        now = Objects(*self.games.tracks)
        players = np.where(self.classes == 0, now.present, 0)  # a detector's mistake can push the player out of slot 0
        player = self.rows, players.argmax(1, keepdims=True)
        distance = np.hypot(now.x - now.x[player], now.y - now.y[player])
        distance = np.where(now.present[player], distance, 0)
        distance = np.where(now.present, distance, np.inf)  # absent objects come last
        order = np.lexsort([distance, self.classes])  # [games, objects]: by class, and then by distance
        order += self.rows * len(self.names)  # as places among the slots of all games
        table = self.games.tracks.reshape(-1, order.size).take(order, axis=1)
        if self.hidden:
            table[:, :, self.hidden] = 0
        return table

    def features(self) -> np.ndarray:
        objects = self.objects()
        for slots, table in self.tables.items():
            objects.take(slots, axis=2, out=table)
        features = np.empty((self.games.count, self.num_features), np.float32)
        for relation, arguments, columns in self.groups:
            features[:, columns] = relation(self.scene, *arguments)
        absent = 1 - Objects(*objects).present.take(self.needed, axis=1)
        return np.where(absent @ self.needs, 0, features)  # what needs an absent object is 0

    def reset(self, games: list[int], seeds: list[int] | None = None) -> np.ndarray:
        self.games.reset(games, seeds)
        self.past[:, :, games] = 0
        return self.features()

    def reset_all(self, seeds: np.ndarray | None) -> np.ndarray:
        games = list(range(self.games.count))
        return self.reset(games, None if seeds is None else seeds.tolist())

    def reset_some(self, mask: np.ndarray) -> np.ndarray:
        games = np.flatnonzero(mask).tolist()
        return self.reset(games) if games else self.features()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, Outcome]:
        """An action of -1 leaves its game paused."""
        pressed = {}
        for game, action in enumerate(actions.tolist()):
            if action >= 0:
                pressed[game] = self.actions[action]
        outcome = self.games.step(pressed)
        latest = np.concatenate([self.controls.take(actions, axis=1), outcome.reward[None]])
        latest = latest[:, None, :, None]  # [fields, 1, games, 1]
        past = np.concatenate([latest, self.past[:, :-1]], axis=1)
        np.copyto(self.past, past, where=actions[:, None] >= 0)  # in place, since the scene is a view of it
        return self.features(), outcome

    def step_and_reset(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """The features after any resets, those before them, and the fields of the outcome."""
        final, outcome = self.step(actions)
        ended = np.flatnonzero(outcome.terminated | outcome.truncated).tolist()
        features = self.reset(ended) if ended else final
        return features, final, *outcome


Start = tuple[np.ndarray, dict]  # features and info
Steps = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]  # features, reward, terminated, truncated and info


def emulator_seeds(seed: int | None, count: int) -> np.ndarray:
    """Hashed, so that runs with neighbouring seeds share no game."""
    return np.random.SeedSequence(seed).generate_state(count) >> 1


def spaces(focus: Focus) -> tuple[gym.spaces.Box, gym.spaces.Discrete]:
    observations = gym.spaces.Box(-1000, 1000, (len(focus.features),), np.float32)
    return observations, gym.spaces.Discrete(len(focus.actions))


class Env(gym.Env, gym.utils.EzPickle):
    """One game. As with ALE's own environment, a pickled copy is a fresh one, to be reset."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}

    def __init__(self, focus: Focus, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(
                f'render_mode must be None or "rgb_array", not {render_mode!r}; '
                "gymnasium.wrappers.HumanRendering shows the latter in a window"
            )
        gym.utils.EzPickle.__init__(self, focus, render_mode)
        self.focus = focus
        self.render_mode = render_mode
        self.batch = FeatureGames(focus, 1)
        self.observation_space, self.action_space = spaces(focus)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Start:
        super().reset(seed=seed)
        goes_on = seed is None and self.batch.games.emulators
        seeds = None if goes_on else emulator_seeds(seed, 1)
        return self.batch.reset_all(seeds)[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.batch.games.emulators:
            raise gym.error.ResetNeeded("call reset() before step()")
        features, outcome = self.batch.step(np.array([action]))
        reward, terminated, truncated, life_lost = (field.item() for field in outcome)
        return features[0], reward, terminated, truncated, {"life_lost": life_lost}

    def render(self) -> Any:
        return self.batch.games.emulators[0].getScreenRGB()


def make_env(
    game: str | Focus,
    pruned: bool = False,
    paper: bool = False,
    focus: str | Path | None = None,
    detector: str | Path | None = None,
    render_mode: str | None = None,
    **changes: Any,
) -> Env:
    """Takes what make_focus takes or, in place of the game, the focus that load_policy returns."""
    if not isinstance(game, Focus):
        return Env(make_focus(game, pruned, paper, focus, detector, **changes), render_mode)
    if pruned or paper or focus or detector:
        raise ValueError("a Focus has its features and detector already; give only render_mode and changes beside it")
    return Env(game.changed(**changes), render_mode)


def work(pipe: Connection, parent_end: Connection, focus: Focus, count: int) -> None:
    """A worker process: run methods of a batch of games until the parent closes the pipe, or dies."""
    for stop in signal.SIGINT, signal.SIGTERM:  # these are for the parent, which has something to save
        signal.signal(stop, signal.SIG_IGN)
    parent_end.close()  # a forked copy would keep the pipe open for ever
    batch = FeatureGames(focus, count)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, argument = pipe.recv()
            pipe.send(method(batch, argument))


class VectorEnv(gym.vector.VectorEnv):
    """Many games, shared among `workers` processes (this one included; by default one a core).

    A game that ends is reset in the same step, and `info["final_obs"]` holds the features from before the reset.
    An action of -1 leaves its game paused. No result depends on the number of workers.
    """

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, focus: Focus, num_envs: int, workers: int | None = None) -> None:
        if not 1 <= num_envs <= MAX_ENVS:
            raise ValueError(f"1 to {MAX_ENVS} games can be played side by side, not {num_envs}")
        self.focus = focus
        self.num_envs = num_envs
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
            Finalize(self, process.kill, exitpriority=0)  # even if nobody calls close()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def everywhere(self, method: Callable[..., Any], argument: np.ndarray | None) -> list[Any]:
        """Run a method of FeatureGames in every process, each on its share of the argument."""
        ours, *theirs = (None if argument is None else argument[share] for share in self.shares)
        try:
            for pipe, share in zip(self.pipes, theirs, strict=True):
                pipe.send((method, share))
            results = [method(self.batch, ours)]  # while the others work
            return results + [pipe.recv() for pipe in self.pipes]
        except (EOFError, ConnectionError):
            raise ChildProcessError("an environment worker died") from None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Start:
        """As in Gymnasium, `options={"reset_mask": mask}` starts only some of the games again."""
        super().reset(seed=seed)
        goes_on = seed is None and self.batch.games.emulators
        if options and "reset_mask" in options:
            if not goes_on:
                raise ValueError("a reset_mask takes no seed, and must follow a reset of all the games")
            return np.concatenate(self.everywhere(FeatureGames.reset_some, options["reset_mask"])), {}
        seeds = None if goes_on else emulator_seeds(seed, self.num_envs)
        return np.concatenate(self.everywhere(FeatureGames.reset_all, seeds)), {}

    def step(self, actions: np.ndarray) -> Steps:
        if not self.batch.games.emulators:
            raise gym.error.ResetNeeded("call reset() before step()")
        parts = self.everywhere(FeatureGames.step_and_reset, np.asarray(actions))
        features, final, reward, terminated, truncated, life_lost = map(np.concatenate, zip(*parts, strict=True))
        info = {"final_obs": final, "_final_obs": terminated | truncated, "life_lost": life_lost}
        return features, reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        for process in self.processes:
            process.kill()
            process.join()


# ---- Policies over the features, as the other scripts save them ----

Policy = Callable[[np.ndarray], np.ndarray]  # features [games, features] to actions [games]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """An agent.pt of ppo_scobot.py."""
    import torch  # slow to import, and rules do not need it

    data = path.read_bytes()
    if not data.startswith(b"PK") or b"/data.pkl" not in data:  # torch.save writes a zip file, which holds that
        raise ValueError("it is not a checkpoint of ppo_scobot.py, and a rule file's name ends in .txt or .json")
    try:
        saved = torch.load(io.BytesIO(data), weights_only=True)
    except Exception:  # torch raises many kinds of error on a damaged file
        raise ValueError("it is damaged, or holds more than tensors and plain data") from None
    if not isinstance(saved, dict) or not {"format", "actor", "features"} <= saved.keys():
        raise ValueError("it is not a checkpoint of ppo_scobot.py")
    if type(saved["format"]) is not int:
        raise ValueError(f"its format is {saved['format']!r}, which is not a whole number")
    if saved["format"] != 1:
        raise ValueError(f"it has format {saved['format']}, and this release reads format 1")
    return saved


class Network:
    """The actor of an agent.pt: Linear layers, with a ReLU between each two."""

    def __init__(self, saved: dict[str, Any]) -> None:
        actor = {name: tensor.numpy() for name, tensor in saved["actor"].items()}
        places = range(0, len(actor), 2)  # in the nn.Sequential, whose odd places are the ReLUs
        self.weights = [actor[f"{place}.weight"] for place in places]
        self.biases = [actor[f"{place}.bias"] for place in places]
        self.mean = np.asarray(saved["normaliser"]["mean"], np.float32)
        self.std = np.asarray(saved["normaliser"]["std"], np.float32)
        self.clip = saved["normaliser"]["clip"]
        inputs, outputs = self.weights[0].shape[1], len(self.biases[-1])
        if inputs != len(saved["features"]) or outputs != len(saved["actions"]):
            raise ValueError("its network does not fit its features and actions")
        for numbers in *actor.values(), self.mean, self.std:
            if not np.isfinite(numbers).all():
                raise ValueError("its network holds NaN or infinity")

    def logits(self, features: np.ndarray) -> np.ndarray:
        x = ((features - self.mean) / self.std).clip(-self.clip, self.clip)
        *hidden, last = zip(self.weights, self.biases, strict=True)
        for weight, bias in hidden:
            x = (x @ weight.T + bias).clip(min=0)
        weight, bias = last
        return x @ weight.T + bias

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.logits(features).argmax(-1)


def bind_rules(file: Any, focus: Focus, known: list[str]) -> Policy:
    """Check a rules.RuleFile against a game's objects and actions, and give the focus the features that it uses."""
    import rules

    def feature(name: str) -> str:
        return spell(*parse(name, known))

    def action(name: str) -> str:
        return player_name(focus.game, ale_name(focus.game, name))

    lists = rules.respell(file.lists, feature, action)
    for rule in rules.all_rules(lists):
        for terms, op, _ in rule.conditions:
            name = terms[0].feature
            if op in (rules.YES, rules.NO) and name.split("(")[0] not in YES_NO:
                raise ValueError(f"{rule.place}: {name} is not a yes/no feature; compare it with a number")
    focus.features = [feature(name) for name in focus.features] or rules.features_used(lists)
    header = file.header | {"game": focus.game}
    return rules.Policy(file._replace(header=header, lists=lists), focus.features, focus.actions)


def load_policy(
    path: str | Path, game: str | None = None, detector: str | Path | None = None, **changes: Any
) -> tuple[Policy, Focus, int]:
    """An agent.pt, rules.txt or rules.json; its environment; and the seed that chooses its games."""
    path = Path(path)
    is_rules = path.suffix.lower() in (".txt", ".json")
    try:
        if is_rules:
            import rules  # only here, so that a copy of ppo_scobot.py can do without it

            file = rules.read(path)
            saved = file.header
        else:
            saved = read_checkpoint(path)
        if not (game or saved.get("game")):
            raise ValueError("it does not record its game, so give --game")
        focus = Focus.read_from(path.parent, {"game": game} | saved).changed(**changes)
        if not is_rules:
            focus.floor = saved.get("floor", HEIGHT)  # the first networks learned with this in every game
        if game and game_name(game) != focus.game:
            raise ValueError(f"it plays {focus.game}, not {game}")
        if detector:
            focus = replace(focus, detector=Path(detector), fingerprint=None)
        if not focus.detector:
            focus.fingerprint = None
        elif not focus.detector.is_dir():
            raise ValueError(f"there is no detector in {focus.detector}; say where it is with --detector")

        batch = FeatureGames(focus, 1)  # fails here, with the file's name, if the objects are not the policy's
        focus.fingerprint = batch.games.source.fingerprint
        policy = bind_rules(file, focus, batch.names) if is_rules else Network(saved)
        seed = int(saved.get("seed", 1))
        if seed < 0:
            raise ValueError("its seed cannot be negative")
        return policy, focus, seed
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a policy file ({error!r})") from None


# ---- Scoring ----


class Returns(list[float]):
    """The raw return of each game, with its steps, and whether it was cut off before its end."""

    lengths: list[int]
    cut_off: list[bool]

    def figures(self) -> dict[str, list[Any]]:
        """For a results.json."""
        return {"returns": list(self), "lengths": self.lengths, "cut_off": self.cut_off}

    def summary(self) -> str:
        text = f"Return: {np.mean(self):.1f} ± {np.std(self):.1f} over {len(self)} games"
        text += f" (mean ± standard deviation), which lasted {min(self.lengths):,} to {max(self.lengths):,} steps"
        if any(self.cut_off):
            text += f"\n{sum(self.cut_off)} of {len(self)} games were cut off, having stalled or run out of time."
            text += " Their returns are not final scores."
        return text


def stall_steps(game: str) -> float:
    """The steps without a reward after which a game is cut off."""
    return np.inf if game in SELF_SERVING else STALL_STEPS


def score(
    focus: Focus,
    policy: Policy,
    episodes: int,
    seed: int,
    workers: int | None = None,
    watch: Callable[..., None] | None = None,
) -> Returns:
    """Play whole games, one an emulator. `watch` is given each step's features, actions and rewards."""
    if not 0 <= episodes <= MAX_ENVS:
        raise ValueError(f"0 to {MAX_ENVS} games can be scored, not {episodes}")
    totals = np.zeros(episodes)
    lengths = np.zeros(episodes, int)
    idle = np.zeros(episodes, int)  # steps since the last reward
    playing = np.ones(episodes, bool)
    finished = np.zeros(episodes, bool)
    if episodes:
        with (
            contextlib.closing(VectorEnv(focus, episodes, workers)) as envs,
            tqdm(desc=f"playing {episodes} games", unit="step", leave=False, delay=1, mininterval=1) as bar,
        ):
            features, _ = envs.reset(seed=EVALUATION_SEEDS + seed)
            while playing.any():
                actions = np.full(episodes, -1)
                actions[playing] = policy(features[playing])
                next_features, reward, terminated, truncated, _ = envs.step(actions)
                if watch:
                    watch(features, actions, reward)
                features = next_features
                totals += reward
                lengths[playing] += 1
                idle = np.where(reward == 0, idle + 1, 0)
                bar.update(playing.sum())
                finished |= terminated
                playing &= ~terminated & ~truncated & (idle < stall_steps(focus.game))
    returns = Returns(totals.tolist())
    returns.lengths = lengths.tolist()
    returns.cut_off = (~finished).tolist()
    return returns


# ---- The run ----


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


def random_play(env: Env, steps: int, seed: int) -> np.ndarray:
    """The features that it meets: [steps + 1, features]."""
    env.action_space.seed(seed)
    features, _ = env.reset(seed=seed)
    history = [features]
    for _ in range(steps):
        features, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            features, _ = env.reset()
        history.append(features)
    return np.array(history) + 0.0  # which turns -0.0 into 0.0


def focus_file(focus: Focus, known: list[str]) -> str:
    """It lists every object, used or not, so that one is missing only if it was deleted."""
    return (
        f"# These are the relations: {', '.join(RELATIONS)}\n"
        f"# `objects` lists all of {focus.game}'s. Delete one, and its features go with it.\n"
        '# A bare relation, such as "vx" or "dy", applies to each of `objects`, or to each ordered pair of them.\n'
        f"objects = {json.dumps(known)}\n"
        f"actions = {json.dumps(focus.actions)}\n"
        f"relations = {json.dumps(focus.features, indent=4)}\n"
    )


def main(args: Args) -> None:
    if args.seed < 0:
        raise ValueError("--seed cannot be negative")
    focus = make_focus(args.game, args.pruned, args.paper, args.focus, args.detector)
    focus = focus.changed(
        mode=args.mode, difficulty=args.difficulty, sticky=args.sticky, modification=args.modification
    )
    env = Env(focus)

    out = Path(args.out or f"runs/{focus.game}__relations__{args.seed}__{time.time_ns() // 1_000_000}")
    path = out / "focus.toml"
    with claim_folder(out, "focus.toml", "results.json"):
        history = random_play(env, 500, args.seed)
        write_file(path, focus_file(focus, env.batch.names).encode())
        save_results(out, args, features=focus.features, actions=focus.actions)

    print(f"{'feature':40}{'now':>9}{'least':>9}{'most':>9}")
    for name, values in zip(focus.features, history.T, strict=True):
        print(f"{name:40}{values[-1]:9.1f}{values.min():9.1f}{values.max():9.1f}")
    print(f"{len(focus.features)} features and {len(focus.actions)} actions, in {path}")
    flags = f"--game {focus.game} --focus {quote(path)}"
    if focus.detector:
        flags += f" --detector {quote(focus.detector)}"
    for name, value in focus.saved_in(out)["variant"].items():
        flags += f" --{name} {value}"
    print(f"Next: edit it, then python ppo_scobot.py {flags}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
