"""Score a detector and its classifier against the true objects (SCoBots, sections 4.1 and A.1.5).

    python eval_detector.py --detector pretrained/Pong

Prints precision, recall, F-score and centre error in about ten seconds, and draws the confusion matrix and the
worst frames. Needs tracker.py.

An object counts as found if a box of the right class has its centre within half of the true box's diagonal.
No departures from the paper, except that we score more frames, and report the error in pixels too.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

import numpy as np
import tyro
from PIL import Image, ImageDraw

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


SPURIOUS, MISSED = "not_an_object", "not_detected"
Pair = tuple[str, str, float]  # the true class, the predicted class, and the distance between their centres


def pair_up(
    boxes: np.ndarray, classes: np.ndarray, confidence: np.ndarray, true_boxes: np.ndarray, true_classes: np.ndarray
) -> list[Pair]:
    """One frame's predictions and truths, each in exactly one pair."""
    matches = tracker.match_boxes(boxes, confidence, true_boxes)
    pairs = [(str(name), MISSED, np.nan) for i, name in enumerate(true_classes) if i not in matches]
    for box, name, i in zip(boxes, classes, matches, strict=True):
        if i < 0:
            pairs.append((SPURIOUS, str(name), np.nan))
        else:
            pairs.append((str(true_classes[i]), str(name), float(np.linalg.norm(box[:2] - true_boxes[i, :2]))))
    return pairs


def scores(pairs: list[Pair], classes: list[str]) -> dict[str, Any]:
    """Micro-averaged over the given classes."""
    errors = [error for true, predicted, error in pairs if true == predicted and true in classes]
    predictions = sum(predicted in classes for _, predicted, _ in pairs)
    truths = sum(true in classes for true, _, _ in pairs)
    return {
        "precision": len(errors) / max(predictions, 1),
        "recall": len(errors) / max(truths, 1),
        "f_score": 2 * len(errors) / max(predictions + truths, 1),
        "center_error": float(np.mean(errors)) if errors else None,
    }


def draw_confusion(counts: np.ndarray, rows: list[str], columns: list[str], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and --help does not need it

    axes = (figure := Figure((2.5 + 0.8 * len(rows), 2 + 0.6 * len(rows)), layout="constrained")).subplots()
    axes.imshow(counts / counts.sum(1, keepdims=True).clip(min=1), cmap="Blues", vmin=0, vmax=2, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, str(count), ha="center", va="center")
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right")
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="predicted", ylabel="true")
    figure.savefig(path)


def overlay(frame: np.ndarray, boxes: np.ndarray, classes: np.ndarray, true_boxes: np.ndarray) -> np.ndarray:
    """Predictions as yellow boxes, and true centres as magenta crosses."""
    table = np.ones((len(tracker.Objects._fields), len(boxes)))
    table[:4] = boxes.T
    image = tracker.draw(frame, table, classes.tolist())
    for x, y in (2 * true_boxes[:, :2]).tolist():
        ImageDraw.Draw(image).line([x - 4, y, x + 4, y, x, y, x, y - 4, x, y + 4], "magenta")
    return np.pad(np.array(image), ((2, 2), (2, 2), (0, 0)))


def main(args: Args) -> None:
    game = tracker.game_name(args.game) if args.game else None
    source = tracker.PixelObjects(game, args.detector)
    game = game or source.game
    out = tracker.new_run(args.out, f"{game or 'frames'}__eval_detector__{args.seed}")
    data = tracker.labelled_frames(args.frames, game, args.num_frames, args.seed)
    if "classes" not in data:
        raise ValueError(f"{args.frames} has no true `boxes` and `classes` to score against")

    names, by_frame, views = np.array(list(source.classes), str), [], []
    for frame, found, confidence, true_boxes, true_classes in zip(
        data["frames"], *source.in_frames(data["frames"]), data["boxes"], data["classes"], strict=True
    ):
        kept, real = found[:, 8] >= 0, true_classes != ""
        boxes, classes = found[kept, :4], names[found[kept, 8].astype(int)]
        by_frame.append(pair_up(boxes, classes, confidence[kept], true_boxes[real], true_classes[real]))
        views.append((frame, boxes, classes, true_boxes[real]))
    pairs = [pair for each in by_frame for pair in each]
    every = sorted({name for pair in pairs for name in pair[:2]} - {SPURIOUS, MISSED})
    overall, per_class = scores(pairs, every), {name: scores(pairs, [name]) for name in every}

    rows, columns = [*every, SPURIOUS], [*every, MISSED]
    counts = np.zeros((len(rows), len(columns)), int)
    for true, predicted, _ in pairs:
        counts[rows.index(true), columns.index(predicted)] += 1
    draw_confusion(counts, rows, columns, out / "confusion.png")
    badness = [sum(100 if true != predicted else error for true, predicted, error in each) for each in by_frame]
    Image.fromarray(np.hstack([overlay(*views[i]) for i in np.argsort(badness)[::-1][:6]])).save(out / "worst.png")

    confusion = {row: dict(zip(columns, each, strict=True)) for row, each in zip(rows, counts.tolist(), strict=True)}
    tracker.save_results(out, args, **overall, classes=per_class, confusion=confusion, frames=len(views))
    print(f"{'':16}{'precision':>10}{'recall':>10}{'F-score':>10}{'error, px':>10}")
    for name, figures in (per_class | {"all": overall}).items():
        print(f"{name:16}" + "".join(f"{'-':>10}" if each is None else f"{each:10.3f}" for each in figures.values()))
    print(f"Wrote {out / 'confusion.png'} and {out / 'worst.png'}")
    print(f"Next: python ppo_scobot.py --game {data['game'] or 'GAME'} --detector {quote(str(args.detector))}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
