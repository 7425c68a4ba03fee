"""An Atari game as tracked objects (SCoBots, sections 3.1.3 and A.1.4).

    python tracker.py --game Skiing                            # objects decoded from RAM
    python tracker.py --game Pong --detector pretrained/Pong   # objects seen in the pixels

Each writes a GIF of boxes and identities in a few seconds. Needs no sibling file.

Coordinates are screen pixels: x runs right, y runs down, and an object's position is the centre of its box.

Departures from the paper: a track keeps its class; detections are matched by optimal assignment within a distance
gate, not greedily; a track survives a detector's brief misses; and a reset clears every track.
"""

import contextlib
import difflib
import hashlib
import importlib.util
import io
import json
import math
import os
import shlex
import signal
import struct
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import tyro
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw
from tqdm import trange


@dataclass
class Args:
    """Play at random, and draw the tracked objects."""

    game: str = "Pong"
    """the Atari game, such as Pong or ALE/Pong-v5"""
    detector: Path | None = None
    """a folder with detector.onnx and classifier.json; without it, objects come from RAM"""
    steps: int = 300
    """agent steps to record"""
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


FRAME_SKIP = 4  # frames in an agent step
MAX_FRAMES = 108_000  # a game is cut off after half an hour
# After 2**16 frames Pong's cartridge stops play and rewrites the scores, which ALE would report as a reward.
GIVES_UP = {"Pong": 65_200}  # frames, not counting those of the reset
SCREEN = (210, 160, 3)  # what a detector sees; a few games have more rows
GATE = 40.0  # pixels. Nothing moves further in one step (Pong's paddle manages 25), so a longer jump is a new object.
UNUSED = -1  # the class of a detection that only pads its table
NO_MATCH = -1  # of a box that has found no true object
LIBRARIES = ("ale-py", "gymnasium", "numpy", "ocatari", "onnxruntime")
PRESENT = 0.5  # a detector's box is an object if its presence is higher
SEQUENCE_GAP = 16  # steps between recorded sequences, so that they differ
MOST_SLOTS = 1000  # that a classifier.json may ask for; matching takes cubic time in them

# What is wrong with OCAtari's decoders, as benchmarks/decoders.py finds it. See also CORRECTIONS.
REFUSED = {
    "BattleZone": "puts tanks where none is drawn",
    "BeamRider": "puts saucers where none is drawn",
    "Frogger": "finds no logs or turtles, and cars that do not exist",
    "Galaxian": "puts enemy ships where none is drawn",
    "KeystoneKapers": "is empty",
    "KingKong": "is empty",
    "MiniatureGolf": "is empty",
    "Robotank": "is empty",
    "TimePilot": "fails on every frame",
}
# These remember earlier frames in their module's globals, so each game needs its own copy of the module.
STATEFUL = {"Assault", "Carnival", "Centipede", "Hero", "MsPacman", "Pacman", "Pitfall", "Pooyan", "Qbert", "Riverraid"}
SIGNED_BYTES = {"Enduro": [46]}  # addresses that the decoder expects to wrap round
STILL = {"MsPacman": "Pill"}  # these come in hundreds and never move, so an agent need only see the nearest few
# Boxes of these classes outlive their objects or stray from them, so they count only where something is drawn.
FILTERED = {
    "AirRaid": {"Player"},
    "Assault": {"Enemy", "EnemyMissile", "PlayerMissileHorizontal"},
    "Atlantis": {"Projectile"},
    "Berzerk": {"Enemy"},
    "Centipede": {"CentipedeSegment", "Projectile"},
    "ChopperCommand": {"Bomb"},
    "Hero": {"LaserBeam"},
    "Jamesbond": {"Enemy_Shot"},
    "Phoenix": {"Player", "Player_Projectile", "Boss", "Boss_Block_Blue", "Boss_Block_Green", "Boss_Block_Red"},
    "Qbert": {"Sam"},
    "StarGunner": {"Bomb", "PlayerMissile"},
    "YarsRevenge": {"Player_Bullet"},
}


# ---- The tracker (A.1.4). The rest of the file finds it something to track. ----


class Detections(NamedTuple):
    """What is seen in one frame of each game, in any order. Each field is [games, detections]."""

    x: np.ndarray
    y: np.ndarray
    width: np.ndarray
    height: np.ndarray
    orientation: np.ndarray
    red: np.ndarray
    green: np.ndarray
    blue: np.ndarray
    category: np.ndarray  # the index of the class, or UNUSED


class Objects(NamedTuple):
    """The rows of a table of tracks, by name. Each is [games, slots], and an object keeps its slot while it lives."""

    x: np.ndarray
    y: np.ndarray
    width: np.ndarray
    height: np.ndarray
    orientation: np.ndarray
    red: np.ndarray
    green: np.ndarray
    blue: np.ndarray
    vx: np.ndarray  # pixels moved in the last step; 0 for a new track
    vy: np.ndarray
    present: np.ndarray  # 1 or 0; an absent object is 0 in every row
    missed: np.ndarray  # steps since the last detection
    age: np.ndarray  # steps since the track began


def assign(old: Objects, slot_class: np.ndarray, seen: Detections) -> tuple[np.ndarray, ...]:
    """Match slots to detections. For each match: its game, slot and detection, and whether it continues a track."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and --help does not need it

    # Everything here is [games, slots, detections].
    dx = old.x[:, :, None] - seen.x[:, None]
    dy = old.y[:, :, None] - seen.y[:, None]
    distance = np.sqrt(dx * dx + dy * dy)
    alive = old.present[:, :, None] > 0
    continues = alive & (distance <= GATE)
    same_class = slot_class[:, None] == seen.category[:, None]

    # Continuing a track is cheapest, then filling an empty slot, then replacing a track that has lost its object.
    cost = np.where(alive, GATE + 2, GATE + 1)
    cost = np.where(continues, distance, cost)
    cost = np.where(same_class, cost, 2 * GATE)

    matched = np.zeros(cost.shape, bool)
    for game, categories in enumerate(seen.category.tolist()):
        while categories and categories[-1] == UNUSED:  # padding depends on the other games, and could break a tie
            categories.pop()
        matched[game][linear_sum_assignment(cost[game, :, : len(categories)])] = True
    matches = np.flatnonzero(matched & same_class)
    return *np.unravel_index(matches, cost.shape), continues.take(matches)


def coast(tracks: np.ndarray, patience: int) -> np.ndarray:
    """The tracks a step later if nothing is seen: each goes on at its old speed, or ends when missed too often."""
    if patience == 0:
        return np.zeros(tracks.shape, tracks.dtype)
    result = tracks.copy()
    now = Objects(*result)
    now.x[:] += now.vx
    now.y[:] += now.vy
    now.missed[:] += 1
    now.age[:] += 1
    ended = (now.present == 0) | (now.missed > patience)
    result[:, ended] = 0
    return result


def track(tracks: np.ndarray, slot_class: np.ndarray, seen: Detections, patience: int) -> np.ndarray:
    """One step of the centroid tracker. `tracks` is [fields of Objects, games, slots]."""
    games, slots, detections, continued = assign(Objects(*tracks), slot_class, seen)
    before = Objects(*tracks[:, games, slots])  # each field is [matches]
    found = Detections(*np.array(seen, np.float32)[:, games, detections])

    # After a miss, the surprise has built up over several steps. Without one, velocity is the change in position.
    steps = before.missed + 1
    surprise_x = found.x - before.x - before.vx
    surprise_y = found.y - before.y - before.vy
    vx = np.where(continued, before.vx + surprise_x / steps, 0)
    vy = np.where(continued, before.vy + surprise_y / steps, 0)
    age = np.where(continued, before.age + 1, 0)

    # A track that was matched takes what was seen, and the others coast.
    *observed, _ = found  # a slot knows its class
    present, missed = np.ones(len(games)), np.zeros(len(games))
    result = coast(tracks, patience)
    result[:, games, slots] = *observed, vx, vy, present, missed, age
    return result


# ---- Changed games. These follow HackAtari (Delfosse et al. 2024), which found the addresses in RAM. ----

# A modification runs after a reset and after each frame. It is given the emulator, and the RAM before that frame.
Modification = Callable[[ale_py.ALEInterface, np.ndarray], None]


def lazy_enemy(ale: ale_py.ALEInterface, before: np.ndarray) -> None:
    """Pong's enemy stops following the ball while the ball flies away from it."""
    timer, enemy_y, ball_x = 11, 21, 49
    ram = ale.getRAM()
    if 0 < ram[timer] < 5:  # the ball is about to be served, so both go to the middle
        ale.setRAM(enemy_y, 127)
        ale.setRAM(ball_x, 130)
    if ram[ball_x] > before[ball_x]:
        ale.setRAM(enemy_y, before[enemy_y])


def stopped_cars(ale: ale_py.ALEInterface, before: np.ndarray) -> None:
    """Freeway's cars stand on either side of the chicken's path."""
    first_timer, first_x = 33, 108
    for car in range(10):
        ale.setRAM(first_timer + car, 100)
        ale.setRAM(first_x + car, 35 if car < 5 else 55)


def switched_sides(ale: ale_py.ALEInterface, before: np.ndarray) -> None:
    """The boxers start in each other's corners."""
    player_x, enemy_x, player_y, enemy_y = 32, 33, 34, 35
    if ale.getEpisodeFrameNumber() <= 1:  # the game places them again in its first frame
        ale.setRAM(player_x, 105)
        ale.setRAM(enemy_x, 30)
        ale.setRAM(player_y, 85)
        ale.setRAM(enemy_y, 4)


MODIFICATIONS: dict[str, dict[str, Modification]] = {
    "Boxing": {"switched_sides": switched_sides},
    "Freeway": {"stopped_cars": stopped_cars},
    "Pong": {"lazy_enemy": lazy_enemy},
}


class Variant(NamedTuple):
    """How a game differs from `ALE/<game>-v5`. By default it does not."""

    mode: int | None = None
    difficulty: int | None = None
    sticky: float = 0.25
    modification: str | Modification | None = None  # a name in MODIFICATIONS, or your own function


UNCHANGED = Variant()


def find_modification(game: str, modification: str | Modification | None) -> Modification | None:
    if not isinstance(modification, str):
        return modification
    choices = MODIFICATIONS.get(game, {}) | {"none": None}
    if modification.lower() not in choices:
        raise ValueError(f"{game} has no modification {modification!r}; the choices are {', '.join(choices)}")
    return choices[modification.lower()]


# ---- The emulator ----


def choose(name: str, known: Iterable[str], what: str) -> str:
    """The known name that `name` spells in any letter case, or an error that suggests the nearest ones."""
    spellings = {spelling.lower(): spelling for spelling in known}
    if name.lower() not in spellings:
        nearest = difflib.get_close_matches(name.lower(), spellings, cutoff=0)
        suggestions = ", ".join(spellings[match] for match in nearest)
        raise ValueError(f"unknown {what} {name!r}; the nearest are {suggestions}")
    return spellings[name.lower()]


def game_name(text: str) -> str:
    """`pong` or `ALE/Pong-v5` as `Pong`."""
    registered = [name for name in gym.registry if name.startswith("ALE/")]
    games = [name.removeprefix("ALE/").removesuffix("-v5") for name in registered]
    name = text.strip().lower().replace("_", "")
    return choose(name.removeprefix("ale/").removesuffix("-v5"), games, "game")


def make_emulator(game: str, seed: int, variant: Variant = UNCHANGED, blended: bool = False) -> ale_py.ALEInterface:
    """The emulator of `ALE/<game>-v5`, without the Gymnasium layers, which copy the screen at every step."""
    if not 0 <= variant.sticky <= 1:
        raise ValueError(f"sticky is a chance, between 0 and 1, not {variant.sticky}")
    modified = find_modification(game, variant.modification) is not None
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", (int(seed) + 2**31) % 2**32 - 2**31)  # as a 32-bit integer
    ale.setInt("frame_skip", 1 if modified else FRAME_SKIP)  # a modification acts between frames
    ale.setBool("color_averaging", blended)  # the screen mixes the last two frames, for sprites that flicker
    ale.setFloat("repeat_action_probability", variant.sticky)
    ale.setInt("max_num_frames_per_episode", min(MAX_FRAMES, GIVES_UP.get(game, MAX_FRAMES)))
    rom = gym.spec(f"ALE/{game}-v5").kwargs["game"]
    ale.loadROM(str(ale_py.roms.get_rom_path(rom)))

    if variant.mode is not None:
        if variant.mode not in ale.getAvailableModes():
            raise ValueError(f"{game} has no mode {variant.mode}; the choices are {ale.getAvailableModes()}")
        ale.setMode(variant.mode)
    if variant.difficulty is not None:
        choices = ale.getAvailableDifficulties()
        if variant.difficulty not in choices:
            raise ValueError(f"{game} has no difficulty {variant.difficulty}; the choices are {choices}")
        ale.setDifficulty(variant.difficulty)
    ale.reset_game()
    return ale


@cache
def legal_actions(game: str) -> tuple[str, ...]:
    """ALE's names for the actions that do something in this game."""
    actions = make_emulator(game, 0).getMinimalActionSet()
    return tuple(action.name for action in actions)


@cache
def screen_height(game: str) -> int:
    rows, _ = make_emulator(game, 0).getScreenDims()
    return rows


def act(ale: ale_py.ALEInterface, action: ale_py.Action, modification: Modification | None) -> int:
    """Play one agent step, and return its reward."""
    if modification is None:
        return ale.act(action)
    reward = 0
    for _ in range(FRAME_SKIP):
        before = ale.getRAM()
        reward += ale.act(action)
        modification(ale, before)
    return reward


# ---- Corrections to OCAtari's decoders. Each is given the decoded objects, in OCAtari's order, and the RAM. ----


def correct_asterix(objects: list[Any], ram: list[int]) -> None:
    """A lane that has been emptied keeps its last enemy or consumable, though it draws a blank sprite."""
    top_sprite, player_x, sprite_rows = 18, 41, 12
    started = bool(ram[player_x])
    objects[0].visible = started
    for lane in range(8):
        blank = ram[top_sprite - lane] % sprite_rows == sprite_rows - 1  # it points at a sprite's empty last row
        for found in objects[1 + lane :: 8]:  # the lane's reward, enemy and consumable
            found.visible = started and not blank


def correct_kangaroo(objects: list[Any], ram: list[int]) -> None:
    """A dying player falls out of the picture, a coconut has a place before it is thrown, and the bell returns."""
    player_row, in_flight, below_the_floor = 16, 31, 22
    player, thrown_coconut, bell = 0, 7, 13
    objects[player].visible = bool(ram[player_row] < below_the_floor)
    objects[thrown_coconut].visible = bool(ram[in_flight])
    if not objects[bell]:
        objects[bell] = None  # OCAtari brings it back only into a place that holds None


def correct_krull(objects: list[Any], ram: list[int]) -> None:
    """Part of the spider's web is left behind in the other rooms."""
    room, web, first_uncleared = 34, 2, 500
    for found in objects[first_uncleared:]:
        if found.category == "Line":
            found.visible = bool(ram[room] == web)


def correct_pong(objects: list[Any], ram: list[int]) -> None:
    """A difficulty halves a paddle, and only its upper half is drawn."""
    switches, enemy_y, player_y = 15, 50, 51
    enemy_switch, player_switch = 0x40, 0x80
    player, _, enemy = objects
    if ram[switches] & player_switch:
        bottom = ram[player_y] - 6
        player.h = min(max(bottom - player.y, 1), player.h)  # it can leave the screen, and must still be steered
    if ram[switches] & enemy_switch:
        bottom = ram[enemy_y] - 8
        enemy.h = min(bottom - enemy.y, enemy.h)


CORRECTIONS = {"Asterix": correct_asterix, "Kangaroo": correct_kangaroo, "Krull": correct_krull, "Pong": correct_pong}


def is_drawn(screen: np.ndarray, left: float, top: float, width: float, height: float) -> bool:
    """Whether the colour changes along a row, in the box or just round it. An Atari's background seldom does."""
    rows = slice(max(int(top) - 1, 0), int(top + height) + 1)
    columns = slice(max(int(left) - 2, 0), int(left + width) + 2)
    patch = screen[rows, columns]
    return bool((patch != patch[:, :1]).any())


# ---- Objects from RAM ----


class NoDecoder(ValueError):
    """The game's objects cannot be read from RAM."""


class NoObject:
    """Stands in for OCAtari's own, which is slow to make, and is made for every empty place at every step."""

    def __init__(self, nslen: int = 0) -> None:
        pass

    def __bool__(self) -> bool:
        return False


def hasten(game: str, module: Any) -> None:
    """Spare a decoder the work that it repeats at every step. It finds the same objects."""
    if game in ("Asterix", "Breakout", "Kangaroo", "MsPacman", "Seaquest"):  # these never read from a NoObject
        module.NoObject = NoObject
    if game == "Kangaroo":
        platforms = cache(module.manage_platforms)
        module.manage_platforms = lambda level, objects: platforms(level, None)
    if game == "Breakout":
        unpack, wall_bytes = module._make_block_bitmap, 36
        bricks = lru_cache(1024)(lambda *wall: unpack(np.array(wall)).astype(object))
        module._make_block_bitmap = lambda ram: bricks(*ram[:wall_bytes])


def ram_decoder(game: str) -> Any:
    """A new copy of OCAtari's module for the game, with globals of its own."""
    advice = "train a detector with space_moc.py, and give it as --detector"
    if game in REFUSED:
        raise NoDecoder(f"OCAtari's RAM decoder for {game} {REFUSED[game]}; {advice}")
    try:  # imported late: it takes a second, and playing from pixels never needs it
        importlib.import_module("ocatari.ram")
    except ImportError as error:
        raise ValueError(
            f"OCAtari cannot be imported ({error.__context__ or error}). If libGL or glib is missing, run "
            "`apt-get install libgl1 libglib2.0-0`, or install with uv, which takes OpenCV without them"
        ) from None
    spec = importlib.util.find_spec(f"ocatari.ram.{game.lower()}")
    if spec is None or spec.loader is None:
        raise NoDecoder(f"OCAtari has no RAM decoder for {game}; {advice}")
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if game == "RoadRunner":
        module.BirdSeeds = module.Seed  # the decoder uses a name that it never defines
    hasten(game, module)
    return module


def keep_nearest(objects: list[Any], kind: Any, most: int) -> list[Any]:
    """The objects of other kinds, and the few of this kind that are nearest to the player, who is first."""
    others = [found for found in objects if type(found) is not kind]
    crowd = [found for found in objects if type(found) is kind]
    if crowd:
        x, y = objects[0].center
        width, height = crowd[0].wh
        corner = x - width / 2, y - height / 2  # of one that lay right under the player
        crowd.sort(key=lambda found: math.dist(found._xy, corner))
    return others + crowd[:most]


class Decoder:
    """Follows the objects of one game from its first frame."""

    def __init__(self, game: str, module: Any, limits: dict[str, int] | None = None) -> None:
        self.limits = limits or {}  # of these classes, only so many of the nearest are visible
        self.module = ram_decoder(game) if game in STATEFUL else module
        self.signed = SIGNED_BYTES.get(game, [])
        self.correct = CORRECTIONS.get(game)
        self.filtered = FILTERED.get(game, set())
        self.objects = self.module._init_objects_ram(False)  # without scores and lives; OCAtari updates it in place

    def update(self, ale: ale_py.ALEInterface) -> None:
        ram = ale.getRAM().tolist()  # Python's integers are quick, and do not wrap round as bytes would
        for address in self.signed:
            ram[address] = (ram[address] + 128) % 256 - 128
        self.module._detect_objects_ram(self.objects, ram, False)
        if self.correct:
            self.correct(self.objects, ram)

    def visible(self, ale: ale_py.ALEInterface) -> Iterable[Any]:
        objects = self.objects
        for name, most in self.limits.items():
            objects = keep_nearest(objects, getattr(self.module, name), most)
        present = filter(None, objects)  # an absent object is false
        if not self.filtered:
            return present
        screen = ale.getScreen()
        return [found for found in present if found.category not in self.filtered or is_drawn(screen, *found.xywh)]


@cache
def ram_classes(game: str) -> dict[str, int]:
    """The most objects of each class that the game shows at once: the player first, then the classes met early."""
    decoder = Decoder(game, ram_decoder(game))
    ale = make_emulator(game, 0)
    actions = ale.getMinimalActionSet()
    seen = Counter[str]()
    for action in np.random.default_rng(0).integers(len(actions), size=1000):  # some of OCAtari's lists are incomplete
        ale.act(actions[action])
        decoder.update(ale)
        seen |= Counter(found.category for found in decoder.objects if found)
    counts = Counter(getattr(decoder.module, "MAX_NB_OBJECTS", {})) | seen
    order = sorted(counts, key=lambda name: (name not in seen, name != "Player"))
    return {name: counts[name] for name in order}


class RamObjects:
    """Objects decoded from the console's memory by OCAtari."""

    patience = 0  # memory misses nothing, so an object that is not found is gone
    fingerprint: str | None = None
    blended = False
    oriented = True
    row = struct.Struct(f"{len(Detections._fields)}f")  # much the quickest way from Python's numbers to an array

    def __init__(self, game: str) -> None:
        self.game = game
        self.classes = ram_classes(game)
        self.index = {name: i for i, name in enumerate(self.classes)}
        self.module = ram_decoder(game)
        self.decoders: dict[int, Decoder] = {}  # of each game in the batch
        self.limits: dict[str, int] = {}  # for each Decoder

    def decode(self, game: int, ale: ale_py.ALEInterface, first_frame: bool) -> list[bytes]:
        """A row of Detections' fields for each object."""
        if first_frame:
            self.decoders[game] = Decoder(self.game, self.module, self.limits)
        decoder = self.decoders[game]
        try:
            decoder.update(ale)
        except Exception as error:  # a decoder may fail on a rare screen, which should not end a long run
            warnings.warn(f"OCAtari failed on a frame, so its objects are stale: {error!r}", stacklevel=1)
        bottom, right = ale.getScreenDims()
        rows = []
        for found in decoder.visible(ale):  # its private attributes are much quicker to read than its properties
            left, top = found._xy
            width, height = found.wh
            x, y = left + width / 2, top + height / 2
            orientation = found._orientation or 0  # None, a number or an enum
            orientation = getattr(orientation, "_value_", orientation)
            red, green, blue = found._rgb
            across = width > 0 and -width < left < right  # OCAtari keeps some boxes that have no pixel on the screen
            down = height > 0 and -height < top < bottom
            category = self.index.get(type(found).__name__, UNUSED) if across and down else UNUSED
            rows.append(self.row.pack(x, y, width, height, orientation, red, green, blue, category))
        return rows

    def detect(self, emulators: dict[int, ale_py.ALEInterface], first_frame: bool) -> Detections:
        decoded = [self.decode(game, ale, first_frame) for game, ale in emulators.items()]
        most = max(1, *map(len, decoded))
        padding = self.row.pack(*[UNUSED] * len(Detections._fields))
        data = bytearray()
        for rows in decoded:
            data += b"".join(rows) + padding * (most - len(rows))
        table = np.frombuffer(data, np.float32).reshape(len(decoded), most, -1)
        return Detections(*table.transpose(2, 0, 1))


# ---- Objects from pixels (3.1.1 and 3.1.2) ----


class Detector:
    """A folder's detector.onnx: frames [N, 210, 160, 3] to boxes [N, K, 4], presence [N, K], encodings [N, K, D]."""

    def __init__(self, folder: Path | str) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to its makers; it reads this as it is imported
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # some Windows builds ignore the variable
        path = Path(folder) / "detector.onnx"
        model = read_model(path)
        self.sha256 = hashlib.sha256(model).hexdigest()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # each core runs its own games
        options.log_severity_level = 4  # its errors are raised, and need not be printed too
        try:
            self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            self(np.zeros((1, *SCREEN), np.uint8))
            boxes, presence, encodings = self(np.zeros((2, *SCREEN), np.uint8))  # N must be free to vary
        except Exception as error:  # onnxruntime's errors share no base class
            cause = " ".join(str(error).split())
            raise ValueError(f"{path} is not a working detector of uint8 frames [N, 210, 160, 3]: {cause}") from None

        metadata = self.session.get_modelmeta().custom_metadata_map  # empty in other people's detectors
        if metadata.get("format", "1") != "1":
            raise ValueError(f"{path} has format {metadata['format']!r}, and this release reads format 1")
        n_by_k = presence.shape
        shapes_agree = boxes.shape == (*n_by_k, 4) and encodings.shape[:-1] == n_by_k
        if presence.ndim != 2 or not shapes_agree:
            shapes = f"{boxes.shape}, {presence.shape} and {encodings.shape}"
            raise ValueError(f"{path} must give boxes [N, K, 4], presence [N, K] and encodings [N, K, D], not {shapes}")
        if np.isnan(presence).any():
            raise ValueError(f"{path} gives NaN for presence; train it again")
        self.game = game_name(metadata["game"]) if metadata.get("game") else None
        self.blended = metadata.get("blended") == "true"  # it learned from frames that mix the last two
        self.dimensions = encodings.shape[-1]

    def __call__(self, frames: np.ndarray) -> list[np.ndarray]:
        chunk = 4  # a few frames at a time stay in the cache
        parts = []
        for start in range(0, len(frames), chunk):
            inputs = {"frames": frames[start : start + chunk]}
            parts.append(self.session.run(["boxes", "presence", "encodings"], inputs))
        return [np.concatenate(output, dtype=np.float32) for output in zip(*parts, strict=True)]


class Classifier(NamedTuple):
    """What a classifier.json says."""

    game: str | None
    classes: dict[str, int]  # how many of each are tracked at once, the player's class first
    centroids: np.ndarray  # [clusters, D]
    colours: np.ndarray  # [clusters, 3]
    offsets: np.ndarray  # [clusters, 4]: what to add to a box
    orientations: np.ndarray  # [clusters]
    categories: np.ndarray  # [clusters], the index of the class, or UNUSED for a cluster that is ignored


class PixelObjects:
    """Objects found on the screen by a detector, and named after the nearest centroid in classifier.json."""

    patience = 2  # steps that a track outlives its detections

    def __init__(self, game: str | None, folder: Path | str) -> None:
        self.detector = Detector(folder)
        path = Path(folder) / "classifier.json"
        if not path.exists():
            raise ValueError(f"{folder} holds no classifier.json; make one with kmeans_classifier.py")
        try:
            self.classifier = parse_classifier(path.read_bytes(), self.detector)
        except ValueError as error:
            raise ValueError(f"{path} cannot be used: {error}") from None
        self.game = self.classifier.game or self.detector.game
        if game and self.game not in (game, None):
            raise ValueError(f"the detector in {folder} belongs to {self.game}, not {game}")
        self.classes = self.classifier.classes
        self.blended = self.detector.blended
        self.oriented = self.classifier.orientations.any()
        self.fingerprint = fingerprint(self.detector, self.classifier)

    def in_frames(self, frames: np.ndarray) -> tuple[Detections, np.ndarray]:
        """What is in each frame, and the detector's confidence in it, [N, K]."""
        boxes, presence, encodings = self.detector(frames)
        centroids = self.classifier.centroids
        distances = (centroids**2).sum(1) - 2 * encodings @ centroids.T  # |c - e|², less |e|²
        nearest = distances.argmin(-1)  # [N, K]

        if self.classifier.offsets.any():
            boxes += self.classifier.offsets[nearest]
            boxes[..., 2:] = boxes[..., 2:].clip(min=0)  # an offset may shrink a small box past nothing
            boxes = np.round(2 * boxes) / 2  # a sprite lies on whole pixels, and its centre at most half way between
        x, y, width, height = boxes.transpose(2, 0, 1)
        red, green, blue = self.classifier.colours[nearest].transpose(2, 0, 1)
        category = np.where(presence > PRESENT, self.classifier.categories[nearest], UNUSED)
        orientation = self.classifier.orientations[nearest]
        return Detections(x, y, width, height, orientation, red, green, blue, category), presence

    def detect(self, emulators: dict[int, ale_py.ALEInterface], first_frame: bool) -> Detections:
        if first_frame:  # the picture is not ready yet: Pong's has other colours
            nothing = np.full((len(emulators), 1), UNUSED, np.float32)
            return Detections(*[nothing] * len(Detections._fields))
        rows, columns = next(iter(emulators.values())).getScreenDims()
        frames = np.empty((len(emulators), rows, columns, 3), np.uint8)
        for frame, ale in zip(frames, emulators.values(), strict=True):
            ale.getScreenRGB(frame)  # drawn in place, which spares two copies
        seen, _ = self.in_frames(frames[:, : SCREEN[0]])
        return seen


# ---- Reading detector.onnx, and classifier.json, which people edit ----


def read_model(path: Path) -> bytes:
    """An ONNX model as one piece, with any weights that were exported to a second file."""
    import onnx

    if not path.is_file():
        raise ValueError(f"{path.parent} holds no detector.onnx; give the folder that space_moc.py wrote")
    data = path.read_bytes()
    try:
        model = onnx.load_from_string(data)
    except Exception:  # protobuf's own
        raise ValueError(f"{path} is not an ONNX model, or not a whole one") from None
    try:
        whole = onnx.load(path)
    except Exception as error:
        raise ValueError(f"{path} keeps its weights in a second file, which cannot be read: {error}") from None
    return data if whole == model else whole.SerializeToString()


def fingerprint(detector: Detector, classifier: Classifier) -> str:
    """A policy records this, and so notices a change to what it sees. Layout, letter case and line order are none."""
    classes = [(name.lower(), most) for name, most in classifier.classes.items()]
    clusters: dict[tuple[float, ...], list[float]] = {}
    for cluster, centroid in enumerate(classifier.centroids):
        category = int(classifier.categories[cluster])
        pose = [*classifier.offsets[cluster].tolist(), classifier.orientations[cluster].item()]
        looks = [category, *classifier.colours[cluster].tolist()]
        if any(pose):
            looks += [value + 0.0 for value in pose]
        if category == UNUSED:
            looks = []
        clusters.setdefault(tuple((centroid + 0.0).tolist()), looks)  # adding 0 turns -0 into 0
    meaning = detector.sha256, classes, sorted(clusters.items())
    return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]


def check_format(found: Any) -> None:
    if type(found) not in (int, float) or found % 1 != 0:
        raise ValueError(f"its format is {found!r}, which is not a whole number")
    if found != 1:
        raise ValueError(f"it has format {found!r}, and this release reads format 1")


def check_keys(table: Any, keys: tuple[str, ...], where: str) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be an object with the keys {', '.join(keys)}")
    for key in table:
        if key not in keys:
            raise ValueError(f"{where} has the unknown key {key!r}; the keys are {', '.join(keys)}")
    for key in keys:
        if key not in table:
            raise ValueError(f"{where} has no key {key!r}")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would let the last of two equal keys win."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def are_numbers(values: Any, length: int, least: float, most: float) -> bool:
    if not isinstance(values, list) or len(values) != length:
        return False
    return all(type(value) in (int, float) and least <= value <= most for value in values)  # NaN is in no range


def check_cluster(cluster: Any, dimensions: int, where: str) -> None:
    if isinstance(cluster, dict):  # these two may be left out
        cluster.setdefault("offset", [0, 0, 0, 0])
        cluster.setdefault("orientation", 0)
    check_keys(cluster, ("name", "most", "rgb", "offset", "orientation", "centroid"), where)
    name, most = cluster["name"], cluster["most"]
    if name is not None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"{where} has the name {name!r}, which must be one word that starts with a letter")
        if name.lower() in ("null", "none"):
            raise ValueError(f"{where} has the name {name!r}; to ignore a cluster, write null without quotes")
    if not are_numbers([most], 1, 1, MOST_SLOTS) or most != int(most):
        raise ValueError(f"`most` of {where} must be a whole number from 1 to {MOST_SLOTS}, not {most!r}")
    if not are_numbers(cluster["rgb"], 3, 0, 255):
        raise ValueError(f"`rgb` of {where} must be three numbers from 0 to 255, not {cluster['rgb']!r}")
    if not are_numbers(cluster["offset"], 4, -210, 210):
        raise ValueError(f"`offset` of {where} must be four numbers from -210 to 210, not {cluster['offset']!r}")
    if not are_numbers([cluster["orientation"]], 1, -1000, 1000):
        raise ValueError(f"`orientation` of {where} must be from -1000 to 1000, not {cluster['orientation']!r}")
    largest = 1e15  # its square must fit in 32 bits
    if not are_numbers(cluster["centroid"], dimensions, -largest, largest):
        raise ValueError(f"`centroid` of {where} must be {dimensions} finite numbers, like the detector's encodings")


def count_classes(clusters: list[dict[str, Any]], player: Any) -> dict[str, int]:
    """How many of each class are tracked: the player's first, then by the alphabet. `ball` and `Ball` are one class."""
    named = [cluster for cluster in clusters if cluster["name"] is not None]
    if not named:
        raise ValueError("no cluster has a name, so nothing would be seen")
    classes = {}
    for lower in sorted({cluster["name"].lower() for cluster in named}):
        members = [cluster for cluster in named if cluster["name"].lower() == lower]
        spelling = min(cluster["name"] for cluster in members)  # capitals come first
        classes[spelling] = max(int(cluster["most"]) for cluster in members)
    if sum(classes.values()) > MOST_SLOTS:
        raise ValueError(f"it tracks {sum(classes.values())} objects at once, and the most is {MOST_SLOTS}")

    # Features call objects Car1, Car2 and so on, and each such name must mean one object.
    owners: dict[str, str] = {}
    for name, most in classes.items():
        for suffix in ["", *range(1, most + 1)]:
            owner = owners.setdefault(f"{name}{suffix}".lower(), name)
            if owner != name:
                raise ValueError(f"{name}{suffix} could be of the class {owner} or {name}; rename one of them")

    # A detector may never have found the player, so a name like none of the classes is no mistake.
    spellings = {name.lower(): name for name in classes}
    if player is not None and difflib.get_close_matches(str(player).lower(), spellings, cutoff=0.8):
        name = choose(str(player), classes, "`player`")
        return {name: classes[name]} | classes
    return classes


def parse_classifier(text: bytes, detector: Detector) -> Classifier:
    try:
        saved = json.loads(text, object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(saved, dict) or "format" not in saved:
        raise ValueError("it is not a classifier, since it has no key 'format'")
    check_format(saved["format"])
    saved.setdefault("player", "Player")
    check_keys(saved, ("format", "game", "player", "detector_sha256", "clusters"), "it")
    if saved["detector_sha256"] != detector.sha256:
        raise ValueError("it belongs to another detector; run kmeans_classifier.py again, with --overwrite")
    game = None if saved["game"] is None else game_name(str(saved["game"]))

    clusters = saved["clusters"]
    if not isinstance(clusters, list):
        raise ValueError("`clusters` must be a list")
    for number, cluster in enumerate(clusters, 1):
        check_cluster(cluster, detector.dimensions, f"cluster {number}")
    classes = count_classes(clusters, saved["player"])

    index = {name.lower(): i for i, name in enumerate(classes)}
    categories = [index[cluster["name"].lower()] if cluster["name"] else UNUSED for cluster in clusters]

    def column(key: str) -> np.ndarray:
        return np.array([cluster[key] for cluster in clusters], np.float32)

    return Classifier(
        game=game,
        classes=classes,
        centroids=column("centroid"),
        colours=column("rgb"),
        offsets=column("offset"),
        orientations=column("orientation"),
        categories=np.array(categories),
    )


# ---- A batch of games ----


class Outcome(NamedTuple):
    """Of one step. Each field is [games]."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    life_lost: np.ndarray


class TrackedGames:
    """A batch of emulators, stepped together so that numpy's overhead is paid once for all of them."""

    def __init__(self, game: str, count: int, detector: Path | str | None = None, variant: Variant = UNCHANGED) -> None:
        self.game = game
        self.count = count
        self.variant = variant
        self.modification = find_modification(game, variant.modification)
        self.source = PixelObjects(game, detector) if detector else RamObjects(game)
        most = list(self.source.classes.values())
        self.slot_class = np.repeat(range(len(most)), most)  # the player has slot 0
        self.tracks = np.zeros((len(Objects._fields), count, sum(most)), np.float32)
        self.emulators: dict[int, ale_py.ALEInterface] = {}
        self.tracked: slice | np.ndarray = slice(None)  # the slots in use
        self.renewed = slice(0)  # slots whose tracks begin again at every step

    def need_only(self, needed: np.ndarray) -> None:
        """Of a STILL class, track only the nearest. `needed` are slots, as if each class were sorted by distance."""
        name = STILL.get(self.game)
        if name and isinstance(self.source, RamObjects):
            slots = np.flatnonzero(self.slot_class == self.source.index[name])
            most = len(np.trim_zeros(np.isin(slots, needed), "b"))  # up to the last that is needed
            self.source.limits[name] = most
            self.tracked = np.setdiff1d(range(len(self.slot_class)), slots[most:])
            self.renewed = slice(slots[0], slots[-1] + 1)  # or one that came near would continue another's track

    def reset(self, games: list[int], seeds: list[int] | None = None) -> None:
        """Start these games again. Seeding reloads the ROM, which is slow, so do it once."""
        for n, game in enumerate(games):
            if seeds is None:
                self.emulators[game].reset_game()
            else:
                self.emulators[game] = make_emulator(self.game, seeds[n], self.variant, self.source.blended)
            if self.modification:  # so that the first objects are those of the changed game
                self.modification(self.emulators[game], self.emulators[game].getRAM())
        self.tracks[:, games] = 0
        self.look(games, first_frame=True)

    def step(self, actions: dict[int, ale_py.Action]) -> Outcome:
        """Step the games that have an action."""
        reward = np.zeros(self.count)
        terminated = np.zeros(self.count, bool)
        truncated = np.zeros(self.count, bool)
        life_lost = np.zeros(self.count, bool)
        for game, action in actions.items():
            ale = self.emulators[game]
            lives = ale.lives()
            reward[game] = act(ale, action, self.modification)
            life_lost[game] = ale.lives() < lives
            if ale.game_over():
                terminated[game] = ale.game_over(with_truncation=False)
                truncated[game] = ale.game_truncated()
        if actions:
            self.look(list(actions), first_frame=False)
        return Outcome(reward, terminated, truncated, life_lost)

    def look(self, games: list[int], first_frame: bool) -> None:
        emulators = {game: self.emulators[game] for game in games}
        seen = self.source.detect(emulators, first_frame)
        tracks = self.tracks.take(games, axis=1)
        tracks[:, :, self.renewed] = 0
        slots = self.tracked
        old = tracks[:, :, slots]
        tracks[:, :, slots] = track(old, self.slot_class[slots], seen, self.source.patience)
        self.tracks[:, games] = tracks

    def slot_names(self) -> list[str]:
        """`Ball` for a class of one, otherwise `Car1`, `Car2` and so on."""
        names = []
        for name, most in self.source.classes.items():
            if most == 1:
                names.append(name)
            else:
                names += [f"{name}{number}" for number in range(1, most + 1)]
        return names


# ---- Frames with their true objects, for naming and scoring what a detector finds ----


def record_frames(
    game: str, ale: ale_py.ALEInterface, advance: Callable[[], bool], sequences: int, length: int
) -> dict[str, Any]:
    """The contents of a frames.npz. `advance` plays one step on `ale`, and says whether a new game began."""
    try:
        ram = RamObjects(game)
        ram.detect({0: ale}, first_frame=True)
    except NoDecoder:
        ram = None  # the frames go without their true objects

    frames = np.zeros((sequences, length, *SCREEN), np.uint8)
    truths: dict[tuple[int, int], Detections] = {}
    for sequence in trange(sequences, desc="sequences"):
        position = -SEQUENCE_GAP
        while position < length:
            new_game = advance()
            truth = ram.detect({0: ale}, new_game) if ram else None  # at every step: some decoders follow objects
            if new_game:  # a sequence stays within one game
                position = -SEQUENCE_GAP
                continue
            if position >= 0:
                frames[sequence, position] = ale.getScreenRGB()[: SCREEN[0]]
                if truth:
                    truths[sequence, position] = truth
            position += 1

    data = {"format": 1, "game": game, "frames": frames, "blended": ale.getBool("color_averaging")}
    if ram:
        data |= pad_truths(truths, list(ram.classes), sequences, length)
    return data


def pad_truths(
    truths: dict[tuple[int, int], Detections], names: list[str], sequences: int, length: int
) -> dict[str, np.ndarray]:
    """Each array is [sequences, length, objects], with four numbers for a box. Padding has no class."""
    most = max(np.count_nonzero(truth.category != UNUSED) for truth in truths.values())
    boxes = np.full((sequences, length, most, 4), UNUSED, np.float32)
    orientations = np.zeros((sequences, length, most), np.float32)
    categories = np.full((sequences, length, most), UNUSED)
    for frame, truth in truths.items():
        used = truth.category != UNUSED
        boxes[frame][: used.sum()] = boxes_of(truth)[used]
        orientations[frame][: used.sum()] = truth.orientation[used]
        categories[frame][: used.sum()] = truth.category[used]
    classes = np.where(categories == UNUSED, "", np.array(names)[categories])
    return {"boxes": boxes, "classes": classes, "orientations": orientations}


def boxes_of(seen: Detections) -> np.ndarray:
    """[games, detections, 4]: the centre's x and y, the width and the height."""
    return np.stack([seen.x, seen.y, seen.width, seen.height], axis=-1)


def match_boxes(boxes: np.ndarray, confidence: np.ndarray, true_boxes: np.ndarray) -> np.ndarray:
    """For each box, the true box that it found, or NO_MATCH (A.1.5). A box is x, y, width and height."""
    matches = np.full(len(boxes), NO_MATCH)
    if len(true_boxes) == 0:
        return matches
    screen = np.array([160, 210])
    centres = boxes[:, :2]
    true_centres, true_sizes = np.hsplit(true_boxes, 2)
    offset = np.linalg.norm((centres[:, None] - true_centres) / screen, axis=-1)  # [boxes, true boxes]
    diagonal = np.linalg.norm(true_sizes / screen, axis=-1)
    similarity = 1 - offset / diagonal  # one less the centre divergence

    for box in np.argsort(-confidence, kind="stable"):  # the surest box chooses first, and has no second choice
        best = similarity[box].argmax()
        if similarity[box, best] > 0.5 and best not in matches:
            matches[box] = best
    return matches


def random_frames(game: str, count: int, seed: int, blended: bool) -> dict[str, Any]:
    ale = make_emulator(game, seed, blended=blended)
    actions = ale.getMinimalActionSet()
    rng = np.random.default_rng(seed)

    def advance() -> bool:
        ale.act(actions[rng.integers(len(actions))])
        over = ale.game_over()
        if over:
            ale.reset_game()
        return over

    return record_frames(game, ale, advance, count, length=1)


def read_frames(path: Path) -> dict[str, Any]:
    """The arrays of a frames.npz."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # as every zip archive begins
            raise ValueError("it is not an .npz file")
        file.seek(0)
        try:
            data = dict(np.load(file).items())
        except Exception as error:  # numpy and zipfile raise many kinds of error
            raise ValueError(f"it is damaged, or holds more than plain arrays ({error})") from None
    check_format(np.asarray(data.get("format", 1)).tolist())

    if "frames" not in data:
        raise ValueError("it has no array called `frames`")
    frames = data["frames"]
    if frames.dtype != np.uint8:
        raise ValueError(f"`frames` must be uint8, from 0 to 255, not {frames.dtype}")
    if frames.shape[2:] != SCREEN or not frames.size:
        raise ValueError(f"`frames` must be [sequences, length, 210, 160, 3], not {list(frames.shape)}")

    if ("boxes" in data) != ("classes" in data):
        raise ValueError("it must have both `boxes` and `classes`, or neither")
    if "boxes" in data:
        check_truths(data["boxes"], data["classes"], frames)
        orientations = data.setdefault("orientations", np.zeros(data["classes"].shape))
        if orientations.shape != data["classes"].shape or orientations.dtype.kind not in "iuf":
            raise ValueError("`orientations` must have a number for each of `classes`")
    return data


def check_truths(boxes: np.ndarray, classes: np.ndarray, frames: np.ndarray) -> None:
    if classes.dtype.kind != "U":
        raise ValueError(f"`classes` must be strings, not {classes.dtype}")
    if classes.shape[:-1] != frames.shape[:2]:
        raise ValueError(f"`classes` must be [sequences, length, objects], not {list(classes.shape)}")
    if boxes.shape != (*classes.shape, 4):
        raise ValueError(f"`boxes` must be {[*classes.shape, 4]}, to go with `classes`, not {list(boxes.shape)}")
    used = boxes[classes != ""]
    if not np.issubdtype(boxes.dtype, np.number) or not np.isfinite(used).all():
        raise ValueError("`boxes` must be finite numbers")
    _, _, width, height = used.T
    if (width <= 0).any() or (height <= 0).any():
        raise ValueError("`boxes` must hold the centre's x and y, and a positive width and height")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be between 0 and {2**32 - 1}, not {seed}")


def labelled_frames(
    path: Path | str | None, game: str | None, count: int, seed: int, blended: bool = False
) -> dict[str, Any]:
    """A frames.npz, or else fresh frames of random play, with the sequences joined: `frames` is [N, 210, 160, 3]."""
    if path:
        try:
            data = read_frames(Path(path))
            shown = game_name(str(data["game"])) if "game" in data else game
        except ValueError as error:
            raise ValueError(f"{path} cannot be used: {error}") from None
        if game and shown != game:
            raise ValueError(f"{path} shows {shown}, not {game}")
        if blended and not data.get("blended"):
            raise ValueError(f"the detector needs blended frames, unlike {path}; give it to play.py as --detector")
        game = shown
    elif not game:
        raise ValueError("the detector does not record its game, so give --game or --frames")
    elif not 1 <= count <= 50_000:
        raise ValueError("--num-frames must be between 1 and 50000")
    else:
        data = random_frames(game, count, seed, blended)

    joined: dict[str, Any] = {"game": game}
    for key in ("frames", "boxes", "classes", "orientations"):
        if key in data:
            sequences, length, *rest = data[key].shape
            joined[key] = data[key].reshape(sequences * length, *rest)
    return joined


# ---- Pictures ----


def draw(screen: np.ndarray, tracks: np.ndarray, labels: list[str], scale: int = 2) -> Image.Image:
    """The screen with a labelled box round each object in `tracks` [fields of Objects, slots]."""
    image = Image.fromarray(screen.repeat(scale, 0).repeat(scale, 1))
    pen = ImageDraw.Draw(image)
    for label, fields in zip(labels, tracks.T.tolist(), strict=True):
        box = Objects(*fields)
        if box.present:
            left = scale * (box.x - box.width / 2) - 2
            top = scale * (box.y - box.height / 2) - 2
            right = left + scale * box.width + 3
            bottom = top + scale * box.height + 3
            pen.rectangle((left, top, right, bottom), outline="yellow")
            left = min(left, image.width - pen.textlength(label))
            pen.text((left, top - 12), label, "white", stroke_width=1, stroke_fill="black")
    return image


def as_gif(images: list[Image.Image]) -> bytes:
    first, *rest = images
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=70, loop=0)  # about the game's own speed
    return file.getvalue()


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


def watch(games: TrackedGames, steps: int, seed: int) -> tuple[list[Image.Image], int]:
    """Pictures of random play, in which each track has a number of its own, and how many tracks there were."""
    rng = np.random.default_rng(seed)
    ale = games.emulators[0]
    actions = ale.getMinimalActionSet()
    classes = np.array(list(games.source.classes))[games.slot_class]
    numbers = np.zeros(len(classes), int)
    images = []
    for _ in trange(steps):
        now = Objects(*games.tracks[:, 0])
        for slot in np.flatnonzero((now.present > 0) & (now.age == 0)):
            numbers[slot] = numbers.max() + 1
        labels = [f"{name} #{number}" for name, number in zip(classes, numbers, strict=True)]
        image = draw(ale.getScreenRGB(), games.tracks[:, 0], labels)
        images.append(image.quantize(method=Image.Quantize.FASTOCTREE))  # a quarter of the memory; the default is slow
        games.step({0: actions[rng.integers(len(actions))]})
        if ale.game_over():
            games.reset([0])
    return images, int(numbers.max())


def main(args: Args) -> None:
    if not 1 <= args.steps <= 5000:
        raise ValueError("--steps must be between 1 and 5000: the GIF is built in memory")
    check_seed(args.seed)
    variant = Variant(args.mode, args.difficulty, args.sticky, args.modification)
    games = TrackedGames(game_name(args.game), 1, args.detector, variant)
    games.reset([0], [args.seed])

    name = f"{games.game}__tracker__{args.seed}"
    out = Path(args.out or f"runs/{name}__{time.time_ns() // 1_000_000}")
    with claim_folder(out, "results.json"):
        images, tracks = watch(games, args.steps, args.seed)
        write_file(out / "tracks.gif", as_gif(images))
        save_results(out, args, tracks=tracks)
    print(f"{tracks} tracks in {out / 'tracks.gif'}")
    source = f" --detector {quote(args.detector)}" if args.detector else ""
    print(f"Next: python relations.py --game {games.game}{source}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
