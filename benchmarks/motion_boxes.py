"""Score the motion boxes that teach the detector, to show what learning adds. They have no classes.

python benchmarks/motion_boxes.py
"""

import sys
from pathlib import Path

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).parent.parent))
import eval_detector  # noqa: E402
import space_moc  # noqa: E402
import tracker  # noqa: E402


def main(games: tuple[str, ...] = ("Pong", "Boxing", "Skiing")) -> None:
    for game in games:
        data = tracker.labelled_frames(None, game, eval_detector.Args.num_frames, eval_detector.Args.seed)
        _, motion = space_moc.find_motion(data["frames"][:, None], game)
        pairs = []
        for padded, true_boxes, classes in zip(motion[:, 0], data["boxes"], data["classes"], strict=True):
            boxes, truth = padded[padded[:, 2] > 0], true_boxes[classes != ""]
            area = boxes[:, 2] * boxes[:, 3]
            pairs += eval_detector.pair_up(boxes, np.full(len(boxes), "any"), area, truth, np.full(len(truth), "any"))
        print(game, {name: round(value, 3) for name, value in eval_detector.scores(pairs, ["any"]).items()})


if __name__ == "__main__":
    tyro.cli(main)
