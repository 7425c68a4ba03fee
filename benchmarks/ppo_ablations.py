"""ppo_scobot.py without a part that has no flag. The other flags are that script's own.

python benchmarks/ppo_ablations.py history --game Boxing
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ppo_scobot
import relations
from ppo_scobot import Args, Moments, Rollout, training_rewards


def without_history() -> None:
    for name in list(relations.OUR_RELATIONS):
        if relations.arity(name) == 0:  # of past actions and rewards
            del relations.OUR_RELATIONS[name]


def without_root() -> None:
    def linear_rewards(rollout: Rollout, moments: Moments, args: Args, steps: int) -> np.ndarray:
        squares = rollout.rewards * np.abs(rollout.rewards)  # which the root turns back into the rewards
        return training_rewards(rollout._replace(rewards=squares), moments, args, steps)

    ppo_scobot.training_rewards = linear_rewards


PARTS = {"history": without_history, "root": without_root}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PARTS:
        sys.exit(f"error: first name the part to leave out: {', '.join(PARTS)}")
    PARTS[sys.argv.pop(1)]()
    try:
        ppo_scobot.main(ppo_scobot.parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
