"""Cluster a detector's encodings, and name the clusters (SCoBots, sections 3.1.2 and A.1.3).

    python kmeans_classifier.py --detector runs/<a run of space_moc.py>

Writes classifier.json beside the detector in about ten seconds. Needs tracker.py.

The clusters are found without labels. The true objects name them, by a vote among each centroid's nearest
encodings, and align their boxes with RAM's.
Frames without labels give numbered clusters, to rename by hand while looking at clusters.png.

Departures from the paper: there are more clusters than classes, since one class may have several looks; k-means++
with restarts; and an encoding votes only if it matches a true box, or else for "no object", so that a cluster of
score digits gets no name and is ignored.
"""

import contextlib
import io
import json
import math
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw

import tracker


@dataclass(init=False)
class Args:
    """Cluster a detector's encodings, and name the clusters."""

    detector: Path
    """the folder with detector.onnx"""
    game: str | None = None
    """the game to take fresh frames from (default: the detector's own)"""
    frames: Path | None = None
    """a frames.npz to use instead; without true boxes and classes, the clusters are numbered"""
    num_frames: int = 2000
    """fresh frames to take"""
    clusters: int | None = 64
    """k, in k-means; None makes one cluster for each true class"""
    init: Literal["k-means++", "random"] = "k-means++"
    """how k-means picks its first centroids"""
    starts: int = 3
    """runs of k-means, of which the tightest is kept"""
    align: bool = True
    """also take each cluster's orientation and the offset of its box from the true objects, for policies from RAM"""
    paper: bool = False
    """take the paper's settings as the defaults; `--paper --help` shows them"""
    overwrite: bool = False
    """replace an existing classifier.json, and any names edited in it"""
    seed: int = 101
    """seeds the frames and k-means"""
    out: Path | None = None
    """the folder for clusters.png and results.json (default: a new one under runs/)"""

    def __init__(self, detector: Path, **given: Any) -> None:
        """A preset changes the defaults, and whatever is given still wins."""
        self.detector = detector
        preset = PAPER if given.get("paper") else {}
        for name, value in (preset | given).items():
            getattr(Args, name)  # a misspelt name fails here
            setattr(self, name, value)


PAPER: dict[str, Any] = {
    "clusters": None,
    "init": "random",
    "starts": 1,
    "align": False,
}
NEIGHBOURS = 24  # that vote on a cluster's name
MOST_STARTS = 1000
LIBRARIES = ("ale-py", "numpy", "ocatari", "onnxruntime", "scikit-learn")


# ---- The classifier (3.1.2 and A.1.3) ----


class Found(NamedTuple):
    """Every object that the detector found, in all the frames."""

    frame: np.ndarray  # [objects], the index of its frame
    boxes: np.ndarray  # [objects, 4]: x, y, width and height
    confidence: np.ndarray  # [objects]
    encodings: np.ndarray  # [objects, D]


def find_objects(detector: tracker.Detector, frames: np.ndarray) -> Found:
    boxes, presence, encodings = detector(frames)  # [frames, K, ...]
    present = presence > tracker.PRESENT
    frame, _ = np.nonzero(present)
    return Found(frame, boxes[present], presence[present], encodings[present])


def k_means(encodings: np.ndarray, k: int, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """The centroids [clusters, D], and each encoding's cluster. No label is used."""
    from sklearn.cluster import KMeans  # slow to import, and --help does not need it

    if not 1 <= k <= len(encodings):
        raise ValueError(f"{k} clusters cannot be made of the {len(encodings)} objects that the detector found")
    distinct = len(np.unique(encodings, axis=0))  # sprites repeat exactly
    kmeans = KMeans(min(k, distinct), init=args.init, n_init=args.starts, random_state=args.seed)
    kmeans.fit(encodings)
    occupied, cluster_of = np.unique(kmeans.labels_, return_inverse=True)  # a cluster may be left empty
    return kmeans.cluster_centers_[occupied], cluster_of


class Truths(NamedTuple):
    """For each found object, the true object that it matches."""

    classes: np.ndarray  # [objects]; None where there is no match
    offsets: np.ndarray  # [objects, 4]: the true box less the found one
    orientations: np.ndarray  # [objects]


def match_truths(found: Found, data: dict[str, Any]) -> Truths:
    count = len(found.frame)
    truths = Truths(
        classes=np.full(count, None),
        offsets=np.zeros((count, 4)),
        orientations=np.zeros(count),
    )
    for frame, classes in enumerate(data["classes"]):
        here = np.flatnonzero(found.frame == frame)
        real = np.flatnonzero(classes != "")  # the others are padding
        true_boxes = data["boxes"][frame, real]
        matches = tracker.match_boxes(found.boxes[here], found.confidence[here], true_boxes)
        matched = matches != tracker.NO_MATCH
        ours, theirs = here[matched], real[matches[matched]]
        truths.classes[ours] = classes[theirs].tolist()
        truths.offsets[ours] = data["boxes"][frame, theirs] - found.boxes[ours]
        truths.orientations[ours] = data["orientations"][frame, theirs]
    return truths


def vote(centroid: np.ndarray, encodings: np.ndarray, labels: list[str | None]) -> str | None:
    """The commonest label among the centroid's nearest encodings."""
    distances = np.linalg.norm(encodings - centroid, axis=1)
    nearest = np.argsort(distances)[:NEIGHBOURS]
    return commonest([labels[i] for i in nearest])


def commonest(values: list[Any]) -> Any:
    value, _ = Counter(values).most_common(1)[0]
    return value


def name_clusters(centroids: np.ndarray, cluster_of: np.ndarray, found: Found, truths: Truths) -> list[Any]:
    names = []
    for cluster, centroid in enumerate(centroids):
        members = cluster_of == cluster
        names.append(vote(centroid, found.encodings[members], truths.classes[members].tolist()))
    return names


# ---- Our additions: what the tracker and the relations need to know of each cluster ----


def alignment(truths: Truths, members: np.ndarray) -> dict[str, Any]:
    """A cluster is one look of an object, so it tells which way the object faces, and where RAM would put its box."""
    offset = np.median(truths.offsets[members], axis=0)
    orientation = commonest(truths.orientations[members].tolist())
    return {"offset": (offset.round(2) + 0.0).tolist(), "orientation": orientation}


def most_at_once(frame: np.ndarray) -> int:
    """How many of a class to track, given the frame of each of its objects. Rare mistakes are left out."""
    counts = np.bincount(frame)
    return int(np.quantile(counts[counts > 0], 0.98, method="higher"))


def player_class(names: list[str | None], data: dict[str, Any]) -> str | None:
    """The class that relations are measured from. Where none is called Player, the true objects list it first."""
    if "Player" in names or "classes" not in data:
        return "Player"
    first = commonest(data["classes"][:, :1].ravel().tolist() or [None])
    return first if first in names else None


def crop(frame: np.ndarray, box: np.ndarray, margin: int = 0) -> np.ndarray:
    rows, columns, _ = frame.shape
    centre, size = np.split(box, 2)
    corner = np.round(centre - size / 2 - margin)
    left, top = corner.clip(0, [columns - 1, rows - 1]).astype(int)
    width, height = np.round(size + 2 * margin).clip(min=1).astype(int)
    return frame[top : top + height, left : left + width]


def mean_colour(glimpses: list[np.ndarray], surroundings: list[np.ndarray]) -> list[int]:
    """The mean of the pixels that are not the colour of the background, which is the commonest round the edge."""
    pixels = []
    for glimpse, wider in zip(glimpses, surroundings, strict=True):
        top, bottom = wider[[0, -1]]
        left, right = wider[:, 0], wider[:, -1]
        edge = np.concatenate([top, bottom, left, right])
        background = commonest([tuple(colour) for colour in edge.tolist()])
        differs = (glimpse != background).any(-1)
        pixels.append(glimpse[differs] if differs.any() else glimpse.reshape(-1, 3))
    mean = np.concatenate(pixels).mean(0)
    return mean.round().astype(int).tolist()


def describe(
    names: list[Any], centroids: np.ndarray, cluster_of: np.ndarray, found: Found, frames: np.ndarray, seed: int
) -> tuple[list[dict[str, Any]], list[list[np.ndarray]]]:
    """Each cluster's line of classifier.json, and pictures of some of its members."""
    rng = np.random.default_rng(seed)
    name_of = np.array(names, object)[cluster_of]  # [objects]
    clusters, examples = [], []
    for cluster, name in enumerate(names):
        members = np.flatnonzero(cluster_of == cluster)
        glimpses, surroundings = [], []
        for member in rng.permutation(members)[:NEIGHBOURS]:
            frame = frames[found.frame[member]]
            glimpses.append(crop(frame, found.boxes[member]))
            surroundings.append(crop(frame, found.boxes[member], margin=2))
        line = {
            "name": name,
            "most": most_at_once(found.frame[name_of == name]),  # the same in every cluster of a class
            "rgb": mean_colour(glimpses, surroundings),
            "centroid": [round(value, 4) for value in centroids[cluster].tolist()],
        }
        clusters.append(line)
        examples.append(surroundings)
    return clusters, examples


def as_json(header: dict[str, Any], clusters: list[dict[str, Any]]) -> bytes:
    """With a cluster on each line, for editing."""
    opening = json.dumps(header).removesuffix("}")
    lines = ",\n".join(f"  {json.dumps(cluster)}" for cluster in clusters)
    return f'{opening}, "clusters": [\n{lines}\n]}}\n'.encode()


def draw_clusters(names: list[str], sizes: np.ndarray, examples: list[list[np.ndarray]]) -> bytes:
    """A PNG with a caption and a few glimpses for each cluster, in two columns."""
    cell, side = 52, 48  # a glimpse is enlarged to `side` pixels, in a square cell
    caption_width = 120
    shown = 6  # glimpses
    column_width = caption_width + shown * cell + 8
    rows = math.ceil(len(names) / 2)
    sheet = Image.new("RGB", (2 * column_width, rows * cell), "white")
    pen = ImageDraw.Draw(sheet)
    for cluster, name in enumerate(names):
        column, row = divmod(cluster, rows)
        left, top = column * column_width, row * cell
        pen.text((left + 6, top + 20), f"{cluster + 1}. {name} ({sizes[cluster]})", "black")
        for place, glimpse in enumerate(examples[cluster][:shown]):
            image = Image.fromarray(glimpse)
            width, height = (max(1, length * side // max(image.size)) for length in image.size)
            enlarged = image.resize((width, height), Image.Resampling.NEAREST)
            sheet.paste(enlarged, (left + caption_width + place * cell, top + 2))
    file = io.BytesIO()
    sheet.save(file, "PNG")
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


@contextlib.contextmanager
def claim_classifier(path: Path, overwrite: bool) -> Iterator[None]:
    """classifier.json lies outside the run's folder, so it has a lock of its own."""
    try:
        lock = FileLock(path.with_name(".classifier.lock")).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another run is writing {path}") from None
    with lock:
        if path.exists() and not overwrite:
            raise ValueError(f"{path} exists, and may hold your edits; add --overwrite to replace it")
        yield


def classify(args: Args, detector: tracker.Detector, data: dict[str, Any], path: Path, out: Path) -> None:
    k = args.clusters
    if k is None:
        k = len(set(data["classes"].flat) - {""})
    found = find_objects(detector, data["frames"])
    centroids, cluster_of = k_means(found.encodings, k, args)
    truths = match_truths(found, data) if "classes" in data else None
    numbered: list[Any] = [f"Kind{cluster + 1}_" for cluster in range(len(centroids))]
    names = name_clusters(centroids, cluster_of, found, truths) if truths else numbered

    clusters, examples = describe(names, centroids, cluster_of, found, data["frames"], args.seed)
    for cluster, line in enumerate(clusters):
        if truths and args.align and line["name"]:
            members = (cluster_of == cluster) & (truths.classes == line["name"])
            line |= alignment(truths, members)
            true_counts = (data["classes"] == line["name"]).sum(1)  # [frames]
            line["most"] = min(line["most"], int(true_counts.max()))  # or mistakes would make a Player2
    player = player_class(names, data)
    header = {"format": 1, "game": data["game"], "player": player, "detector_sha256": detector.sha256}
    text = as_json(header, clusters)
    try:
        tracker.parse_classifier(text, detector)
    except ValueError as error:
        raise ValueError(f"these frames and labels give no classifier that can be used: {error}") from None

    captions = [name or "ignored" for name in names]
    summary = Counter(captions)
    write_file(out / "clusters.png", draw_clusters(captions, np.bincount(cluster_of), examples))
    try:
        save_results(out, args, objects=len(cluster_of), clusters=summary)
        write_file(path, text)
    except BaseException:  # both files or neither, since one alone would block a retry
        (out / "results.json").unlink(missing_ok=True)
        raise
    print("Clusters:", ", ".join(f"{count} {name}" for name, count in summary.items()))
    if player is None:
        print("No cluster shows the player, so relations will be measured from the first class in the alphabet.")


def main(args: Args) -> None:
    tracker.check_seed(args.seed)
    if not 1 <= args.starts <= MOST_STARTS:
        raise ValueError(f"--starts must be between 1 and {MOST_STARTS}")
    if args.clusters is not None and args.clusters < 1:
        raise ValueError("--clusters must be at least 1")
    detector = tracker.Detector(args.detector)
    game = tracker.game_name(args.game) if args.game else detector.game
    if detector.game not in (game, None):
        raise ValueError(f"the detector in {args.detector} belongs to {detector.game}, not {game}")

    path = Path(args.detector) / "classifier.json"
    with claim_classifier(path, args.overwrite):
        data = tracker.labelled_frames(args.frames, game, args.num_frames, args.seed, detector.blended)
        if args.clusters is None and "classes" not in data:
            raise ValueError("the frames have no true classes to count, so give --clusters")
        name = f"{game or 'frames'}__kmeans_classifier__{args.seed}"
        out = Path(args.out or f"runs/{name}__{time.time_ns() // 1_000_000}")
        with claim_folder(out, "results.json"):
            classify(args, detector, data, path, out)

    print(f"Wrote {path} and {out / 'clusters.png'}")
    if "classes" in data:
        print(f"Next: python eval_detector.py --detector {quote(args.detector)}")
    else:  # there is nothing to score against
        print(f"Rename the clusters in {path.name}, and call the player's Player.")
        print(f"Next: python tracker.py --game {data['game'] or 'GAME'} --detector {quote(args.detector)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    try:
        main(tyro.cli(Args, default=Args(tyro.MISSING, paper="--paper" in sys.argv)))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
