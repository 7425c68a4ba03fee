"""refine_rules.py with one part of its search left out. The other flags are that script's own.

python benchmarks/search_ablations.py race --game Skiing --total-timesteps 150000
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import refine_rules
from refine_rules import Mutations

# For each part, where it is and the values that turn it off.
PARTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "nothing": (refine_rules, {}),
    "race": (refine_rules, {"HEATS": ()}),
    "replays": (refine_rules, {"MOST_GAMES": 1}),
    "families": (refine_rules, {"FAMILIES": 1}),
    "large-moves": (Mutations, dict.fromkeys(["steer", "flee", "face", "shoot"], Mutations.add_rule)),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PARTS:
        sys.exit(f"error: first name the part to leave out: {', '.join(PARTS)}")
    owner, values = PARTS[sys.argv.pop(1)]
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        refine_rules.main(refine_rules.parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
