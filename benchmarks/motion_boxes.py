"""Score the motion boxes that teach the detector, to show what learning adds. They have no classes.

python benchmarks/motion_boxes.py
python benchmarks/motion_boxes.py --games Boxing --without colours
"""

import sys
from pathlib import Path

import numpy as np
import tyro
from detector_ablations import leave_out

sys.path.insert(0, str(Path(__file__).parent.parent))
import eval_detector
import space_moc
import tracker
from space_moc import H, W

ANY = "any"  # the one class that every box and every true object is given


def main(
    games: tuple[str, ...] = ("Pong", "Boxing", "Skiing"),
    num_frames: int = eval_detector.Args.num_frames,
    without: str | None = None,
) -> None:
    """Score motion boxes on the frames of eval_detector.py. `without` names a part to leave out."""
    if without:
        leave_out(without)
    for game in map(tracker.game_name, games):
        data = tracker.labelled_frames(None, game, num_frames, eval_detector.Args.seed)
        _, motion = space_moc.find_motion(data["frames"][None], game)  # as one sequence: [1, N, M, 4]

        pairs = []
        for padded, true_boxes, true_classes in zip(motion[0], data["boxes"], data["classes"], strict=True):
            boxes = padded[padded[:, W] > 0]
            truth = true_boxes[true_classes != ""]
            area = boxes[:, W] * boxes[:, H]  # in place of a confidence: the largest box chooses first
            pairs += eval_detector.pair_up(boxes, np.full(len(boxes), ANY), area, truth, np.full(len(truth), ANY))

        scores = eval_detector.scores(pairs, [ANY])
        print(game, {name: round(value, 3) for name, value in scores.items() if value is not None})


if __name__ == "__main__":
    tyro.cli(main)
