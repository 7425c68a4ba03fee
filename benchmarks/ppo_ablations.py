"""ppo_scobot.py with one change that has no flag. The other flags are that script's own.

python benchmarks/ppo_ablations.py history --game Boxing --total-timesteps 400000
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ppo_scobot
import relations
from ppo_scobot import Args, Moments, Rollout, standardised_rewards

CHANGES = ("history", "linear", "sign", "aversion")
AVERSION = 5  # by the end of training, a loss counts this many times over


def apply(change: str, args: Args) -> None:
    def changed_rewards(rollout: Rollout, moments: Moments, gamma: float) -> np.ndarray:
        """Each change is squared, since standardised_rewards takes the root."""
        rewards = rollout.rewards
        if change == "linear":
            rewards = rewards * np.abs(rewards)
        if change == "sign":
            rewards = np.sign(rewards)
        if change == "aversion":
            steps, _, _ = moments.sums.flatten().tolist()
            weight = 1 + (AVERSION - 1) * steps / args.total_timesteps
            rewards = np.where(rewards < 0, weight**2 * rewards, rewards)
        return standardised_rewards(rollout._replace(rewards=rewards), moments, gamma)

    ppo_scobot.standardised_rewards = changed_rewards
    if change == "history":
        for name in list(relations.OUR_RELATIONS):
            if relations.arity(name) == 0:
                del relations.OUR_RELATIONS[name]


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in CHANGES:
        sys.exit(f"error: first name the change: {', '.join(CHANGES)}")
    change = sys.argv.pop(1)
    try:
        args = ppo_scobot.parse_args()
        apply(change, args)
        ppo_scobot.main(args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
