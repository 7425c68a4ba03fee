"""space_moc.py with one of its parts left out. The other flags are that script's own.

python benchmarks/detector_ablations.py continuity --game Pong
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import space_moc
from space_moc import total_loss


class PlainScenery(space_moc.Scenery):
    def moves(self, codes: np.ndarray) -> np.ndarray:
        return (codes != self.usual) & self.watched


# For each part that has no flag, the values that turn it off.
PARTS: dict[str, dict[str, Any]] = {
    "elbo": {"total_loss": lambda terms, lam, args: total_loss(terms | {"elbo": 0 * terms["elbo"]}, lam, args)},
    "continuity": {"CONTINUITY_COEF": 0},
    "colours": {"colour_groups": lambda frames, scenery: {}},
    "resting": {"empty_scene": lambda mode, frames: mode},
    "stripes": {"Scenery": PlainScenery},
}


def leave_out(part: str) -> None:
    if part not in PARTS:
        sys.exit(f"error: name the part to leave out: {', '.join(PARTS)}")
    for name, value in PARTS[part].items():
        setattr(space_moc, name, value)


if __name__ == "__main__":
    leave_out(sys.argv.pop(1) if sys.argv[1:] else "")
    try:
        space_moc.main(space_moc.parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
