"""Cluster a detector's encodings, and name the clusters (SCoBots, sections 3.1.2 and A.1.3).

    python kmeans_classifier.py --detector runs/<a run of space_moc.py>

Writes classifier.json beside the detector in about ten seconds. Needs tracker.py.

The clusters are found without labels. The true objects only name them, by a vote among each centroid's nearest
encodings. Frames without labels give numbered clusters, to rename by hand while looking at clusters.png.

Departures from the paper: there are more clusters than classes, since one class may have several looks; k-means++
with restarts; and an encoding votes only if it matches a true box, or else for "no object", so that a cluster of
score digits gets no name and is ignored.
"""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

import numpy as np
import tyro
from PIL import Image, ImageDraw

import tracker


@dataclass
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
    clusters: int = 64
    """k, in k-means"""
    paper: bool = False
    """one cluster for each true class, from one random start"""
    overwrite: bool = False
    """replace an existing classifier.json, and any names edited in it"""
    seed: int = 101
    """seeds the frames and k-means"""
    out: Path | None = None
    """the folder for clusters.png and results.json (default: a new one under runs/)"""


NEIGHBOURS = 24


def vote(centroid: np.ndarray, encodings: np.ndarray, labels: list[str | None]) -> str | None:
    """The commonest label among the centroid's nearest encodings."""
    nearest = np.argsort(np.linalg.norm(encodings - centroid, axis=1))[:NEIGHBOURS]
    return Counter(labels[i] for i in nearest).most_common(1)[0][0]


def crop(frame: np.ndarray, box: np.ndarray, margin: int = 0) -> np.ndarray:
    left, top = np.clip(np.round(box[:2] - box[2:] / 2 - margin), 0, [159, 209]).astype(int)
    width, height = np.maximum(np.round(box[2:] + 2 * margin), 1).astype(int)
    return frame[top : top + height, left : left + width]


def mean_colour(glimpses: list[np.ndarray], surroundings: list[np.ndarray]) -> list[int]:
    """The mean of the pixels that are not the colour of the background, which is the commonest round the edge."""
    pixels = []
    for glimpse, wider in zip(glimpses, surroundings, strict=True):
        edge = np.concatenate([wider[0], wider[-1], wider[:, 0], wider[:, -1]])
        differs = (glimpse != Counter(map(tuple, edge.tolist())).most_common(1)[0][0]).any(-1)
        pixels.append(glimpse[differs] if differs.any() else glimpse.reshape(-1, 3))
    return np.concatenate(pixels).mean(0).round().astype(int).tolist()


def draw_clusters(captions: list[str], examples: list[list[np.ndarray]], path: Path) -> None:
    """A caption and a few glimpses for each cluster, in two columns."""
    rows = -(-len(captions) // 2)
    sheet = Image.new("RGB", (2 * 440, rows * 52), "white")
    for i, (caption, glimpses) in enumerate(zip(captions, examples, strict=True)):
        left, top = i // rows * 440, i % rows * 52
        ImageDraw.Draw(sheet).text((left + 6, top + 20), caption, "black")
        for j, glimpse in enumerate(glimpses[:6]):
            width, height = (max(1, side * 48 // max(glimpse.shape[:2])) for side in glimpse.shape[1::-1])
            enlarged = Image.fromarray(glimpse).resize((width, height), Image.Resampling.NEAREST)
            sheet.paste(enlarged, (left + 120 + 52 * j, top + 2))
    sheet.save(path)


def main(args: Args) -> None:
    from sklearn.cluster import KMeans  # slow to import, and --help does not need it

    path, detector = args.detector / "classifier.json", tracker.Detector(args.detector)
    if path.exists() and not args.overwrite:
        raise ValueError(f"{path} exists, and may hold your edits; add --overwrite to replace it")
    game = tracker.game_name(args.game) if args.game else detector.game
    if detector.game not in (game, None):
        raise ValueError(f"the detector in {args.detector} belongs to {detector.game}, not {game}")
    out = tracker.new_run(args.out, f"{game or 'frames'}__kmeans_classifier__{args.seed}")
    data = tracker.labelled_frames(args.frames, game, args.num_frames, args.seed)

    all_boxes, presence, all_encodings = detector(data["frames"])
    found = presence > 0.5
    frame_of, boxes, encodings = np.nonzero(found)[0], all_boxes[found], all_encodings[found]
    labels: list[str | None] = []
    for i, classes in enumerate(data.get("classes", [])):
        matches = tracker.match_boxes(all_boxes[i, found[i]], presence[i, found[i]], data["boxes"][i, classes != ""])
        labels += [str(classes[classes != ""][each]) if each >= 0 else None for each in matches]

    k = len(set(data["classes"].flat) - {""}) if args.paper and "classes" in data else args.clusters
    if not 1 <= k <= len(encodings):
        raise ValueError(f"{k} clusters cannot be made of the {len(encodings)} objects that the detector found")
    k = min(k, len(np.unique(encodings, axis=0)))  # sprites repeat exactly
    start = dict(init="random", n_init=1) if args.paper else dict(n_init=3)
    kmeans = KMeans(k, random_state=args.seed, **start).fit(encodings)

    clusters, examples = [], []
    rng = np.random.default_rng(args.seed)
    for i, centroid in enumerate(kmeans.cluster_centers_):
        members = np.flatnonzero(kmeans.labels_ == i)
        shown = rng.permutation(members)[:NEIGHBOURS]
        examples.append([crop(data["frames"][frame_of[j]], boxes[j], margin=2) for j in shown])
        clusters.append({
            "name": vote(centroid, encodings[members], [labels[j] for j in members]) if labels else f"Kind{i + 1}_",
            "most": int(np.bincount(frame_of[members]).max()),
            "rgb": mean_colour([crop(data["frames"][frame_of[j]], boxes[j]) for j in shown], examples[-1]),
            "centroid": [round(each, 4) for each in centroid.tolist()],
        })  # fmt: skip

    # `most` is how many of a class are tracked at once, and the clusters of one class must agree on it.
    names = np.array([str(each["name"]) for each in clusters])
    for cluster, name in zip(clusters, names, strict=True):
        counts = np.bincount(frame_of[names[kmeans.labels_] == name])
        cluster["most"] = int(np.quantile(counts[counts > 0], 0.98, method="higher"))  # ignoring rare mistakes

    # The class that relations are measured from. Where none is called Player, the true objects list it first.
    player = "Player" if "Player" in names or not labels else Counter(data["classes"][:, 0]).most_common(1)[0][0]
    header = json.dumps({"format": 1, "game": data["game"], "player": player, "detector_sha256": detector.sha256})[:-1]
    lines = ",\n".join(f"  {json.dumps(each)}" for each in clusters)  # a cluster a line, for editing
    path.with_suffix(".tmp").write_text(f'{header}, "clusters": [\n{lines}\n]}}\n')
    path.with_suffix(".tmp").replace(path)
    sizes = np.bincount(kmeans.labels_)
    captions = [f"{i + 1}. {each['name'] or 'ignored'} ({sizes[i]})" for i, each in enumerate(clusters)]
    draw_clusters(captions, examples, out / "clusters.png")
    summary = Counter(each["name"] or "ignored" for each in clusters)
    tracker.save_results(out, args, objects=len(encodings), clusters=summary)
    print(f"Clusters: {', '.join(f'{count} {name}' for name, count in summary.items())}")
    print(f"Wrote {path} and {out / 'clusters.png'}")
    print(f"Next: python eval_detector.py --detector {quote(str(args.detector))}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
