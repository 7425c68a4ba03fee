"""An Atari game as tracked objects (SCoBots, sections 3.1.3 and A.1.4).

    python tracker.py --game Skiing                            # objects decoded from RAM
    python tracker.py --game Pong --detector pretrained/Pong   # objects seen in the pixels

Each writes a GIF of boxes and identities in a few seconds. Needs no sibling file.

Coordinates are screen pixels: x runs right, y runs down, and an object's position is the centre of its box.

Departures from the paper: a track keeps its class; detections are matched by optimal assignment within a distance
gate, not greedily; a track survives a detector's brief misses; and a reset clears every track.
"""

import difflib
import hashlib
import importlib
import json
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import tyro
from PIL import Image, ImageDraw
from tqdm import tqdm, trange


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


# ---- The emulator ----

MAX_FRAMES = 108_000  # a game is cut off after half an hour


def choose(name: str, known: Iterable[str], what: str) -> str:
    """The known name that `name` spells in any letter case, or an error that suggests the nearest ones."""
    spelling = {each.lower(): each for each in known}
    if name.lower() not in spelling:
        nearest = difflib.get_close_matches(name.lower(), spelling, cutoff=0)
        raise ValueError(f"unknown {what} {name!r}; the nearest are {', '.join(spelling[each] for each in nearest)}")
    return spelling[name.lower()]


def game_name(text: str) -> str:
    """`pong` or `ALE/Pong-v5` as `Pong`."""
    games = [name[4:-3] for name in gym.registry if name.startswith("ALE/")]
    return choose(text.strip().lower().removeprefix("ale/").removesuffix("-v5").replace("_", ""), games, "game")


def make_emulator(game: str, seed: int) -> ale_py.ALEInterface:
    """The emulator of `ALE/<game>-v5`, without the Gymnasium layers, which copy the screen at every step."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", (seed + 2**31) % 2**32 - 2**31)  # as a 32-bit integer
    ale.setInt("frame_skip", 4)
    ale.setFloat("repeat_action_probability", 0.25)
    ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
    ale.loadROM(str(ale_py.roms.get_rom_path(gym.spec(f"ALE/{game}-v5").kwargs["game"])))
    ale.reset_game()
    return ale


# ---- Object sources. Both give detections [games, objects, 9], in any order: ----
# x, y, width, height, orientation, red, green, blue, and the index of the class, which is -1 in an unused row.


def ram_decoder(game: str) -> Any:
    """OCAtari's module for the game. Imported late: it takes a second, and playing from pixels never needs it."""
    try:
        return importlib.import_module(f"ocatari.ram.{game.lower()}")
    except ImportError as error:
        if error.name == f"ocatari.ram.{game.lower()}":
            raise ValueError(f"OCAtari has no RAM decoder for {game}; train a detector with space_moc.py") from None
        raise ValueError(
            f"OCAtari cannot be imported ({error.__context__ or error}). If libGL or glib is missing, run "
            "`apt-get install libgl1 libglib2.0-0`, or use `uv run`, which installs OpenCV without them"
        ) from None


@cache
def ram_classes(game: str) -> dict[str, int]:
    """The most objects of each class that the game shows at once: the player first, then the classes met early."""
    decoder, ale, seen = ram_decoder(game), make_emulator(game, 0), Counter[str]()
    actions = ale.getMinimalActionSet()
    try:  # some of OCAtari's lists are incomplete and some decoders are broken, so watch a little random play too
        objects = decoder._init_objects_ram(False)
        for action in np.random.default_rng(0).integers(len(actions), size=1000):
            ale.act(actions[action])
            decoder._detect_objects_ram(objects, ale.getRAM().astype(int), False)
            seen |= Counter(each.category for each in objects if each)
    except Exception as error:
        raise ValueError(f"OCAtari's RAM decoder for {game} is broken: {error!r}") from None
    if not seen:
        raise ValueError(f"OCAtari's RAM decoder for {game} is broken: it finds no objects")
    counts = Counter(getattr(decoder, "MAX_NB_OBJECTS", {})) | seen
    return dict(sorted(counts.items(), key=lambda item: (item[0] not in seen, item[0] != "Player")))


class RamObjects:
    """Objects decoded from the console's memory by OCAtari."""

    patience = 0  # memory misses nothing, so an object that is not found is gone

    def __init__(self, game: str) -> None:
        self.decoder = ram_decoder(game)
        self.classes = ram_classes(game)
        self.index = {name: i for i, name in enumerate(self.classes)}
        self.objects: dict[ale_py.ALEInterface, list[Any]] = {}  # OCAtari updates these in place

    def detect(self, emulators: list[ale_py.ALEInterface], first_frame: bool) -> np.ndarray:
        found = []
        for ale in emulators:
            if first_frame:
                self.objects[ale] = self.decoder._init_objects_ram(False)
            try:  # as wide integers, because the decoders subtract and uint8 would wrap round
                self.decoder._detect_objects_ram(self.objects[ale], ale.getRAM().astype(int), False)
            except Exception as error:  # a few decoders fail on rare screens, which should not end a long run
                warnings.warn(f"OCAtari failed on a frame, so its objects are stale: {error!r}", stacklevel=1)
            rows = []
            for each in filter(None, self.objects[ale]):
                turn = each.orientation or 0  # None, a number or an enum
                rows.append((*each.xywh, getattr(turn, "value", turn), *each.rgb, self.index.get(each.category, -1)))
            found.append(rows)
        most = max(1, *map(len, found))
        detections = np.array([rows + [(-1,) * 9] * (most - len(rows)) for rows in found], np.float32)
        detections[..., :2] += detections[..., 2:4] / 2  # OCAtari gives the top left corner
        detections[(detections[..., 2] <= 0) | (detections[..., 3] <= 0), 8] = -1  # scrolled off the screen
        return detections


class Detector:
    """A folder's detector.onnx: frames [N, 210, 160, 3] to boxes [N, K, 4], presence [N, K], encodings [N, K, D]."""

    def __init__(self, folder: Path) -> None:
        import onnxruntime

        path = folder / "detector.onnx"
        model = path.read_bytes()
        self.sha256 = hashlib.sha256(model).hexdigest()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # each core runs its own games
        try:
            self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            self(np.zeros((1, 210, 160, 3), np.uint8))
        except Exception as error:  # onnxruntime's errors share no base class
            raise ValueError(f"{path} is not a working detector: {str(error).splitlines()[0]}") from None
        metadata = self.session.get_modelmeta().custom_metadata_map  # empty in other people's detectors
        self.game = metadata.get("game")
        if metadata.get("format", "1") != "1":
            raise ValueError(f"{path} has format {metadata['format']}, and this release reads format 1")

    def __call__(self, frames: np.ndarray) -> list[np.ndarray]:
        names, chunk = ["boxes", "presence", "encodings"], 4  # a few frames at a time stay in the cache
        parts = [self.session.run(names, {"frames": frames[i : i + chunk]}) for i in range(0, len(frames), chunk)]
        return [np.concatenate(output) for output in zip(*parts, strict=True)]


class PixelObjects:
    """Objects found on the screen by a detector, and named after the nearest centroid in classifier.json."""

    patience = 2  # steps that a track outlives its detections

    def __init__(self, game: str | None, folder: Path) -> None:
        self.detector = Detector(folder)
        path = folder / "classifier.json"
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] != 1:
                raise ValueError(f"it has format {saved['format']!r}, and this release reads format 1")
            if saved["detector_sha256"] != self.detector.sha256:
                raise ValueError("it belongs to another detector; run kmeans_classifier.py again")
            if game and saved["game"] not in (game, None):
                raise ValueError(f"it belongs to {saved['game']}, not {game}")
            self.game, clusters = saved["game"], saved["clusters"]
            self.centroids = np.array([cluster["centroid"] for cluster in clusters], np.float32)  # [clusters, D]
            self.classes: dict[str, int] = {}
            player = saved.get("player", "Player")
            for cluster in sorted(clusters, key=lambda each: (each["name"] != player, str(each["name"]))):
                if cluster["name"] is not None:  # a cluster without a name is ignored
                    if not str.isidentifier(cluster["name"]):
                        raise ValueError(f"the name {cluster['name']!r} must be one word, starting with a letter")
                    self.classes[cluster["name"]] = max(self.classes.get(cluster["name"], 1), int(cluster["most"]))
            index = {name: i for i, name in enumerate(self.classes)}
            self.looks = np.array([[0, *each["rgb"], index.get(each["name"], -1)] for each in clusters], np.float32)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be used: {'no key ' * isinstance(error, KeyError)}{error}") from None

    def in_frames(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Detections [N, K, 9], and the detector's confidence in each [N, K]."""
        boxes, presence, encodings = self.detector(frames)
        nearest = ((self.centroids**2).sum(1) - 2 * encodings @ self.centroids.T).argmin(-1)  # |c - e|² less |e|²
        detections = np.concatenate([boxes, self.looks[nearest]], axis=-1)
        detections[presence <= 0.5, 8] = -1
        return detections, presence

    def detect(self, emulators: list[ale_py.ALEInterface], first_frame: bool) -> np.ndarray:
        if first_frame:  # the picture is not ready yet: Pong's has other colours
            return np.full((len(emulators), 1, 9), -1, np.float32)
        return self.in_frames(np.stack([ale.getScreenRGB()[:210] for ale in emulators]))[0]


def object_source(game: str, detector: Path | None) -> RamObjects | PixelObjects:
    return PixelObjects(game, detector) if detector else RamObjects(game)


# ---- The tracker ----


class Objects(NamedTuple):
    """The rows of a table of tracks, by name. Each is [games, objects]."""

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


GATE = 40.0  # pixels. Nothing moves further in one step (Pong's paddle manages 25), so a longer jump is a new object.


def track(tracks: np.ndarray, slot_class: np.ndarray, detections: np.ndarray, patience: int) -> np.ndarray:
    """One step of the centroid tracker. `tracks` is [13, games, slots]; an object keeps its slot while it lives."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and --help does not need it

    old = Objects(*tracks)
    new = detections.transpose(2, 0, 1)  # [9, games, detections]
    alive = old.present > 0
    distance = np.hypot(old.x[:, :, None] - new[0, :, None], old.y[:, :, None] - new[1, :, None])
    follows = alive[:, :, None] & (distance <= GATE)  # [games, slots, detections]
    same_class = slot_class[:, None] == new[8, :, None]

    # Continuing a track is cheapest, then filling an empty slot, then replacing a track that has lost its object.
    cost = np.where(same_class, np.where(follows, distance, GATE + 1 + alive[:, :, None]), 2 * GATE)
    pairs = np.array([linear_sum_assignment(each) for each in cost])  # [games, 2, matches]
    game, match = np.nonzero(same_class[np.arange(len(cost))[:, None], pairs[:, 0], pairs[:, 1]])
    slot, detection = pairs[game, 0, match], pairs[game, 1, match]

    # Every track first coasts on at its old speed, or ends; those that were matched are then overwritten.
    result = tracks.copy()
    now = Objects(*result)
    result[:2] += old.vx, old.vy
    now.missed[:] += 1
    now.age[:] += 1
    result *= alive & (now.missed <= patience)

    continued = follows[game, slot, detection]
    result[:8, game, slot] = new[:8, game, detection]
    surprise = new[:2, game, detection] - tracks[:2, game, slot] - tracks[8:10, game, slot]  # [2, matches]
    # After a miss, the surprise has built up over several steps. Without one, this is just the change in position.
    result[8:10, game, slot] = (tracks[8:10, game, slot] + surprise / (old.missed[game, slot] + 1)) * continued
    now.present[game, slot], now.missed[game, slot] = 1, 0
    now.age[game, slot] = (old.age[game, slot] + 1) * continued
    return result


class TrackedGames:
    """A batch of emulators, stepped together so that numpy's overhead is paid once for all of them."""

    def __init__(self, game: str, count: int, detector: Path | None = None) -> None:
        self.game = game
        self.source = object_source(game, detector)
        self.slot_class = np.repeat(range(len(self.source.classes)), list(self.source.classes.values()))
        self.tracks = np.zeros((len(Objects._fields), count, len(self.slot_class)), np.float32)
        self.emulators: dict[int, ale_py.ALEInterface] = {}

    def reset(self, games: list[int], seeds: list[int] | None = None) -> None:
        """Start these games again. Seeding reloads the ROM, which is slow, so do it once."""
        for n, i in enumerate(games):
            if seeds is None:
                self.emulators[i].reset_game()
            else:
                self.emulators[i] = make_emulator(self.game, seeds[n])
        self.tracks[:, games] = 0
        self.look(games, first_frame=True)

    def step(self, actions: dict[int, ale_py.Action]) -> np.ndarray:
        """Step the games that have an action. Returns reward, terminated and truncated, as [3, games]."""
        outcome = np.zeros((3, self.tracks.shape[1]))
        for i, action in actions.items():
            ale = self.emulators[i]
            outcome[0, i] = ale.act(action)
            if ale.game_over():
                outcome[1:, i] = ale.game_over(with_truncation=False), ale.game_truncated()
        if actions:
            self.look(list(actions), first_frame=False)
        return outcome

    def look(self, games: list[int], first_frame: bool) -> None:
        detections = self.source.detect([self.emulators[i] for i in games], first_frame)
        self.tracks[:, games] = track(self.tracks[:, games], self.slot_class, detections, self.source.patience)

    def slot_names(self) -> list[str]:
        """`Ball` for a class of one, otherwise `Car1`, `Car2` and so on."""
        return [name + str(i + 1) * (most > 1) for name, most in self.source.classes.items() for i in range(most)]


# ---- Frames with their true objects, for naming and scoring what a detector finds ----


def record_frames(
    game: str, ale: ale_py.ALEInterface, advance: Callable[[], bool], sequences: int, length: int, gap: int = 16
) -> dict[str, Any]:
    """The contents of a frames.npz. `advance` plays one step on `ale`, and says whether a new game began."""
    ram, steps = RamObjects(game), 0
    frames = np.zeros((sequences * length, 210, 160, 3), np.uint8)
    truths: list[np.ndarray] = []
    ram.detect([ale], first_frame=True)
    with tqdm(total=len(frames), desc="frames") as bar:
        while len(truths) < len(frames):
            new_game = advance()
            truth = ram.detect([ale], new_game)[0]  # at every step, because some decoders follow objects over time
            steps += 1
            if new_game:  # a sequence stays within one game
                del truths[len(truths) // length * length :]
                steps = 0
            elif steps > gap:
                frames[len(truths)] = ale.getScreenRGB()[:210]
                truths.append(truth[truth[:, 8] >= 0])
                steps *= len(truths) % length > 0
                bar.update(len(truths) - bar.n)
    most = max(map(len, truths))
    truth = np.array([np.pad(each, ((0, most - len(each)), (0, 0)), constant_values=-1) for each in truths])
    truth = truth.reshape(sequences, length, most, 9)
    classes = np.array([*ram.classes, ""])[truth[..., 8].astype(int)]
    clips = frames.reshape(sequences, length, 210, 160, 3)
    return {"format": 1, "game": game, "frames": clips, "boxes": truth[..., :4], "classes": classes}


def labelled_frames(path: Path | None, game: str | None, count: int, seed: int) -> dict[str, Any]:
    """A frames.npz, or else fresh frames of random play, with the sequences joined: `frames` is [N, 210, 160, 3]."""
    if path:
        with path.open("rb") as file:
            try:
                data = dict(np.load(file).items())
            except Exception:  # numpy and zipfile raise many kinds of error on a damaged file
                raise ValueError(f"{path} is damaged, or is not an .npz of plain arrays") from None
        if data.get("format", 1) != 1:
            raise ValueError(f"{path} has format {data['format']}, and this release reads format 1")
        frames = data.get("frames", np.zeros(0))
        if frames.dtype != np.uint8 or frames.shape[2:] != (210, 160, 3) or not frames.size:
            raise ValueError(f"{path}: `frames` must be uint8 [sequences, length, 210, 160, 3], not {frames.shape}")
        if "boxes" in data or "classes" in data:
            shape = np.shape(data.get("classes", ()))
            if shape[:2] != frames.shape[:2] or np.shape(data.get("boxes", ())) != (*shape, 4):
                raise ValueError(f"{path}: `classes` must be [sequences, length, objects], and `boxes` that by 4")
        if game and game_name(str(data.get("game", game))) != game:
            raise ValueError(f"{path} shows {data['game']}, not {game}")
    elif not 1 <= count <= 50_000:
        raise ValueError("--num-frames must be between 1 and 50000")
    elif game:
        ale, rng = make_emulator(game, seed), np.random.default_rng(seed)
        actions = ale.getMinimalActionSet()

        def advance() -> bool:
            ale.act(actions[rng.integers(len(actions))])
            if over := ale.game_over():
                ale.reset_game()
            return over

        data = record_frames(game, ale, advance, count, length=1)
    else:
        raise ValueError("the detector does not record its game, so give --game or --frames")
    joined = {key: data[key].reshape(-1, *data[key].shape[2:]) for key in ("frames", "boxes", "classes") if key in data}
    return joined | {"game": game_name(str(data["game"])) if "game" in data else game}


def match_boxes(boxes: np.ndarray, confidence: np.ndarray, true_boxes: np.ndarray) -> np.ndarray:
    """For each box, the true box that it found, or -1. The paper's rule (A.1.5), on boxes [N, 4] of x, y, w, h."""
    matches = np.full(len(boxes), -1)
    if len(true_boxes):
        screen = np.array([160, 210])
        offset = np.linalg.norm((boxes[:, None, :2] - true_boxes[:, :2]) / screen, axis=-1)
        similarity = 1 - offset / np.linalg.norm(true_boxes[:, 2:] / screen, axis=-1)  # one less centre divergence
        for i in np.argsort(-confidence, kind="stable"):  # the surest box chooses first, and has no second choice
            if similarity[i].max() > 0.5 and similarity[i].argmax() not in matches:
                matches[i] = similarity[i].argmax()
    return matches


# ---- Pictures ----


def draw(screen: np.ndarray, tracks: np.ndarray, labels: list[str], scale: int = 2) -> Image.Image:
    """The screen with a labelled box round each object in `tracks` [13, objects]."""
    image = Image.fromarray(screen.repeat(scale, 0).repeat(scale, 1))
    pen = ImageDraw.Draw(image)
    for label, each in zip(labels, map(Objects._make, tracks.T), strict=True):
        if each.present:
            left, top = scale * float(each.x - each.width / 2) - 2, scale * float(each.y - each.height / 2) - 2
            right, bottom = left + scale * float(each.width) + 3, top + scale * float(each.height) + 3
            pen.rectangle((left, top, right, bottom), outline="yellow")
            pen.text((min(left, image.width - pen.textlength(label)), top - 12), label, "white", stroke_width=1,
                     stroke_fill="black")  # fmt: skip
    return image


def save_gif(images: list[Image.Image], path: Path) -> None:
    first, *rest = (each.quantize(method=Image.Quantize.FASTOCTREE) for each in images)  # the default is slow
    first.save(path, save_all=True, append_images=rest, duration=70, loop=0)  # about the game's own speed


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


def save_results(out: Path, args: Any, **figures: Any) -> None:
    versions = {name: version(name) for name in ("ale-py", "gymnasium", "numpy", "ocatari", "onnxruntime", "torch")}
    results = {"args": asdict(args), "versions": versions, **figures}
    (out / "results.json").write_text(json.dumps(results, indent=1, default=str) + "\n")


def main(args: Args) -> None:
    if not 1 <= args.steps <= 5000:
        raise ValueError("--steps must be between 1 and 5000: the GIF is built in memory")
    games = TrackedGames(game_name(args.game), 1, args.detector)
    out = new_run(args.out, f"{games.game}__tracker__{args.seed}")
    games.reset([0], [args.seed])
    ale, rng, images, born = games.emulators[0], np.random.default_rng(args.seed), [], 0
    actions = ale.getMinimalActionSet()
    classes = np.array(list(games.source.classes))[games.slot_class]
    identity = np.zeros(len(classes), int)
    for _ in trange(args.steps):
        now = Objects(*games.tracks[:, 0])
        for slot in np.flatnonzero((now.present > 0) & (now.age == 0)):
            identity[slot] = born = born + 1
        labels = [f"{name} #{number}" for name, number in zip(classes, identity, strict=True)]
        images.append(draw(ale.getScreenRGB(), games.tracks[:, 0], labels))
        if games.step({0: actions[rng.integers(len(actions))]})[1:].any():
            games.reset([0])
    save_gif(images, out / "tracks.gif")
    save_results(out, args, tracks=born)
    print(f"{born} tracks in {out / 'tracks.gif'}\nNext: python relations.py --game {games.game}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
