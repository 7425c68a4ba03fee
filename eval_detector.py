"""Score a detector and its classifier against the true objects (SCoBots, sections 4.1 and A.1.5).

    python eval_detector.py --detector pretrained/Pong

Prints precision, recall, F-score and centre error in about ten seconds, and draws the confusion matrix and the
worst frames. Needs tracker.py.

An object counts as found if a box of the right class has its centre within half of the true box's diagonal.
No departures from the paper, except that we score more frames, and report the error in pixels too.
"""

import contextlib
import io
import json
import shlex
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw, ImageOps

import tracker


@dataclass
class Args:
    """Score a detector and its classifier against the true objects."""

    detector: Path
    """the folder with detector.onnx and classifier.json"""
    game: str | None = None
    """the game to take fresh frames from (default: the detector's own)"""
    frames: Path | None = None
    """a frames.npz with true boxes and classes to use instead, such as `play.py --save-frames` writes"""
    num_frames: int = 2000
    """fresh frames to take"""
    seed: int = 201
    """seeds the frames"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""


SPURIOUS = "not_an_object"  # the true class of a box that found nothing
MISSED = "not_detected"  # the predicted class of an object that no box found
STILL_PLACES = 3  # a class stands still if its objects take no more places than this each, say one in each level
WORST_FRAMES = 6  # that are drawn
MISTAKE_PIXELS = 100  # in ranking frames, a wrong class weighs as much as this error of position
LIBRARIES = ("ale-py", "numpy", "ocatari", "onnxruntime")


# ---- The scores (A.1.5) ----


class Frame(NamedTuple):
    """What is predicted in one frame, and what is true. A box is x, y, width and height."""

    boxes: np.ndarray  # [predictions, 4]
    classes: np.ndarray  # [predictions]
    confidence: np.ndarray  # [predictions]
    true_boxes: np.ndarray  # [truths, 4]
    true_classes: np.ndarray  # [truths]


class Pair(NamedTuple):
    true: str
    predicted: str
    error: float = np.nan  # pixels between the centres


def pair_up(
    boxes: np.ndarray, classes: np.ndarray, confidence: np.ndarray, true_boxes: np.ndarray, true_classes: np.ndarray
) -> list[Pair]:
    """One frame's predictions and truths, each in exactly one pair."""
    matches = tracker.match_boxes(boxes, confidence, true_boxes)
    pairs = []
    for truth, name in enumerate(true_classes):
        if truth not in matches:
            pairs.append(Pair(str(name), MISSED))
    for box, name, match in zip(boxes, classes, matches, strict=True):
        if match == tracker.NO_MATCH:
            pairs.append(Pair(SPURIOUS, str(name)))
        else:
            error = np.linalg.norm(box[:2] - true_boxes[match, :2])
            pairs.append(Pair(str(true_classes[match]), str(name), float(error)))
    return pairs


def scores(pairs: list[Pair], classes: list[str]) -> dict[str, Any]:
    """Micro-averaged over the given classes."""
    predictions = [pair for pair in pairs if pair.predicted in classes]
    truths = [pair for pair in pairs if pair.true in classes]
    errors = [pair.error for pair in truths if pair.predicted == pair.true]
    hits = len(errors)
    return {
        "precision": hits / max(len(predictions), 1),
        "recall": hits / max(len(truths), 1),
        "f_score": 2 * hits / max(len(predictions) + len(truths), 1),
        "center_error": float(np.mean(errors)) if errors else None,
    }


def confusion_matrix(pairs: list[Pair], classes: list[str]) -> dict[str, dict[str, int]]:
    """Counts, by true class and then by predicted class."""
    counts = {true: dict.fromkeys([*classes, MISSED], 0) for true in [*classes, SPURIOUS]}
    for pair in pairs:
        counts[pair.true][pair.predicted] += 1
    return counts


def on_moving_objects(frames: list[Frame]) -> list[Frame]:
    """The same frames without what stands still, like a ladder: a detector that learns from motion cannot see it."""
    places: dict[str, Counter] = defaultdict(Counter)  # of each class: how often it is at each
    most = Counter[str]()  # of each class at once
    for frame in frames:
        most |= Counter(frame.true_classes.tolist())
        for name, box in zip(frame.true_classes, frame.true_boxes, strict=True):
            places[name][corner(box)] += 1
    still = [name for name in places if len(places[name]) <= STILL_PLACES * most[name]]

    def moves(name: str, box: np.ndarray) -> bool:
        always_here = places[name][corner(box)] == len(frames)
        return name not in still and not always_here

    kept = []
    for frame in frames:
        true = np.array(list(map(moves, frame.true_classes, frame.true_boxes)), bool)
        seen = ~np.isin(frame.classes, still)
        predictions = frame.boxes[seen], frame.classes[seen], frame.confidence[seen]
        kept.append(Frame(*predictions, frame.true_boxes[true], frame.true_classes[true]))
    return kept


def corner(box: np.ndarray) -> tuple[float, float]:
    x, y, width, height = box.tolist()
    return x - width / 2, y - height / 2


def predict(source: tracker.PixelObjects, data: dict[str, Any]) -> list[Frame]:
    seen, confidence = source.in_frames(data["frames"])
    boxes = tracker.boxes_of(seen)  # [frames, K, 4]
    true_spelling = {name.lower(): name for name in np.unique(data["classes"])}  # letter case does not matter
    names = np.array([true_spelling.get(name.lower(), name) for name in source.classes])

    frames = []
    for i, true_classes in enumerate(data["classes"]):
        kept = seen.category[i] != tracker.UNUSED
        real = true_classes != ""  # the others are padding
        frame = Frame(
            boxes=boxes[i, kept],
            classes=names[seen.category[i, kept]],
            confidence=confidence[i, kept],
            true_boxes=data["boxes"][i, real],
            true_classes=true_classes[real],
        )
        frames.append(frame)
    return frames


# ---- Pictures ----


def draw_confusion(confusion: dict[str, dict[str, int]], classes: list[str]) -> bytes:
    from matplotlib.figure import Figure  # slow to import, and --help does not need it

    rows = [*classes, SPURIOUS]
    columns = [*classes, MISSED]
    counts = np.array([[confusion[row][column] for column in columns] for row in rows])
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)

    inches = 2.5 + 0.8 * len(columns), 2 + 0.6 * len(rows)
    figure = Figure(inches, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=2, aspect="auto")  # pale enough to write on
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, str(count), ha="center", va="center")
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right")
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="predicted", ylabel="true")
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def overlay(screen: np.ndarray, frame: Frame) -> np.ndarray:
    """Predictions as yellow boxes, and true centres as magenta crosses."""
    scale, arm, border = 2, 4, 2
    x, y, width, height = frame.boxes.T
    ones = np.ones((len(tracker.Objects._fields), len(x)))  # so all are present
    objects = tracker.Objects(*ones)._replace(x=x, y=y, width=width, height=height)
    tracks = np.array(objects)
    image = tracker.draw(screen, tracks, frame.classes.tolist(), scale)

    pen = ImageDraw.Draw(image)
    for x, y, _, _ in (scale * frame.true_boxes.astype(float)).tolist():
        pen.line([x - arm, y, x + arm, y], "magenta")
        pen.line([x, y - arm, x, y + arm], "magenta")
    return np.array(ImageOps.expand(image, border))


def draw_worst(screens: np.ndarray, frames: list[Frame], pairs_by_frame: list[list[Pair]]) -> bytes:
    badness = []
    for pairs in pairs_by_frame:
        errors = [pair.error if pair.true == pair.predicted else MISTAKE_PIXELS for pair in pairs]
        badness.append(sum(errors))
    worst = np.argsort(badness)[::-1][:WORST_FRAMES]
    pictures = [overlay(screens[i], frames[i]) for i in worst]
    file = io.BytesIO()
    Image.fromarray(np.hstack(pictures)).save(file, "PNG")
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


def print_scores(name: str, figures: dict[str, Any]) -> None:
    values = [figures[key] for key in ("precision", "recall", "f_score", "center_error")]
    cells = ["-" if value is None else f"{value:.3f}" for value in values]
    print(name.ljust(16) + "".join(cell.rjust(10) for cell in cells))


def evaluate(args: Args, source: tracker.PixelObjects, data: dict[str, Any], out: Path) -> None:
    frames = predict(source, data)
    pairs_by_frame = [pair_up(*frame) for frame in frames]
    pairs = [pair for frame_pairs in pairs_by_frame for pair in frame_pairs]

    names = {pair.true for pair in pairs} | {pair.predicted for pair in pairs}
    classes = sorted(names - {SPURIOUS, MISSED})
    overall = scores(pairs, classes)
    per_class = {name: scores(pairs, [name]) for name in classes}
    moving_pairs = [pair for frame in on_moving_objects(frames) for pair in pair_up(*frame)]
    moving = scores(moving_pairs, classes)
    confusion = confusion_matrix(pairs, classes)

    write_file(out / "confusion.png", draw_confusion(confusion, classes))
    write_file(out / "worst.png", draw_worst(data["frames"], frames, pairs_by_frame))
    save_results(out, args, **overall, moving=moving, classes=per_class, confusion=confusion, frames=len(frames))
    print(f"{'':16}{'precision':>10}{'recall':>10}{'F-score':>10}{'error, px':>10}")
    for name in classes:
        print_scores(name, per_class[name])
    print_scores("all", overall)
    print_scores("all that move", moving)


def main(args: Args) -> None:
    tracker.check_seed(args.seed)
    game = tracker.game_name(args.game) if args.game else None
    source = tracker.PixelObjects(game, args.detector)
    game = game or source.game
    if game and not args.frames:
        try:
            tracker.ram_decoder(game)
        except tracker.NoDecoder:
            raise ValueError(f"{game}'s true objects cannot be read from RAM, so give labelled --frames") from None
    data = tracker.labelled_frames(args.frames, game, args.num_frames, args.seed, source.blended)
    if "classes" not in data:
        raise ValueError(f"{args.frames} has no true `boxes` and `classes` to score against")

    name = f"{game or 'frames'}__eval_detector__{args.seed}"
    out = Path(args.out or f"runs/{name}__{time.time_ns() // 1_000_000}")
    with claim_folder(out, "results.json"):
        evaluate(args, source, data, out)
    print(f"Wrote {out / 'confusion.png'} and {out / 'worst.png'}")
    print(f"Next: python ppo_scobot.py --game {data['game'] or 'GAME'} --detector {quote(args.detector)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
