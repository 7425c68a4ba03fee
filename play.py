"""Score, watch and explain a policy: a network, a list of rules, or random play.

    python play.py --policy pretrained/Pong/agent.pt --gif
    python play.py --policy pretrained/Pong/agent.pt --detector pretrained/Pong    # the same agent, from pixels
    python play.py --game Boxing                                                   # random play

Thirty games take under a minute. Needs relations.py and tracker.py.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

import numpy as np
import tyro
from PIL import ImageDraw

import relations
import tracker
from relations import Focus, Policy, Rules, describe


@dataclass
class Args:
    """Score, watch and explain a policy."""

    policy: Path | None = None
    """an agent.pt or a rules.json; without it, play is random"""
    game: str | None = None
    """the game for random play (default: Pong); a policy knows its own"""
    detector: Path | None = None
    """a folder with detector.onnx and classifier.json (default: the policy's own source of objects)"""
    episodes: int = 30
    """whole games to score; 0 skips them"""
    seed: int | None = None
    """chooses the games (default: those that the policy's training run was scored on)"""
    gif: bool = False
    """record the start of the first game as play.gif, beside the features or the rules"""
    gif_steps: int = 400
    """the GIF's length, in agent steps"""
    save_frames: int = 0
    """save this many sequences of four frames as frames.npz, with their true objects"""
    export: Path | None = None
    """write a rule policy to this file, as one Python function with no dependencies"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""


def export(rules: Rules) -> str:
    """Python source. Names enter only through repr(), so that nothing in a rule file becomes code."""
    lines = ["def policy(f):", '    """The name of the action to take. `f` maps feature names to their values."""']
    for rule, action in zip(rules.rules[:-1], rules.then, strict=False):
        tests = [
            f"{' + '.join(f'{weight!r} * float(f[{name!r}])' for name, weight in terms.items())} {op} {value!r}"
            for terms, op, value in rule
        ]
        lines += [f"    if {' and '.join(tests) or True}:", f"        return {rules.actions[action]!r}"]
    return "\n".join([*lines, f"    return {rules.actions[rules.then[-1]]!r}", ""])


def load_policy(args: Args) -> tuple[Policy, Focus, int]:
    if args.policy:
        return relations.load_policy(args.policy, args.game, args.detector)
    focus = relations.make_focus(args.game or "Pong", detector=args.detector)
    rng = np.random.default_rng(args.seed or 0)
    return lambda features: rng.integers(len(focus.actions), size=len(features)), focus, 1


def explain(policy: Policy, focus: Focus, features: np.ndarray, action: int) -> list[tuple[str, bool]]:
    """The lines to show beside the game, and whether each is lit."""
    if isinstance(policy, Rules):
        deciding = policy.deciding(features[None])[0]
        shown = range(len(policy.rules)) if sum(len(rule) + 1 for rule in policy.rules) <= 32 else [deciding]
        lines = [("The first rule that holds decides. Values are in brackets.", False)]
        for i in shown:
            first, *rest = policy.text(i, focus.game, features if i == deciding else None)
            lines += [(line, i == deciding) for line in [f"{i + 1}. {first}", *(" " * 12 + each for each in rest)]]
        return lines
    values = [(f"{name} = {value + 0:.1f}", False) for name, value in zip(focus.features, features, strict=True)]
    return [(describe(focus.game, focus.actions[action]), True), *values[:31]]


def record_gif(policy: Policy, focus: Focus, seed: int, steps: int, path: Path) -> None:
    env, screens, panels = relations.Env(focus), [], []
    features, _ = env.reset(seed=relations.EVALUATION_SEEDS + seed)
    for _ in range(steps):
        action = policy(features[None])[0]
        screens.append(tracker.draw(env.render(), env.batch.objects()[:, 0], env.batch.names))
        panels.append(explain(policy, focus, features, action))
        features, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            break
    lines = {line for panel in panels for line, _ in panel}
    width = math.ceil(max(map(ImageDraw.Draw(screens[0]).textlength, lines))) + 20
    for i, (screen, panel) in enumerate(zip(screens, panels, strict=True)):
        screens[i] = screen.crop((0, 0, screen.width + width, screen.height))  # black beyond the game
        pen = ImageDraw.Draw(screens[i])
        for row, (line, lit) in enumerate(panel):
            pen.text((screen.width + 10, 2 + 13 * row), line, "yellow" if lit else "silver")
    tracker.save_gif(screens[1:] or screens, path)  # the first picture of a game is not ready


def save_frames(policy: Policy, focus: Focus, seed: int, sequences: int, path: Path) -> None:
    env = relations.Env(focus)
    features, _ = env.reset(seed=relations.EVALUATION_SEEDS + seed)

    def advance() -> bool:
        nonlocal features
        features, _, terminated, truncated, _ = env.step(policy(features[None])[0])
        if terminated or truncated:
            features, _ = env.reset()
        return terminated or truncated

    np.savez_compressed(path, **tracker.record_frames(focus.game, env.batch.games.emulators[0], advance, sequences, 4))


def main(args: Args) -> None:
    if not (0 <= args.episodes <= 1000 and 1 <= args.gif_steps <= 5000 and 0 <= args.save_frames <= 10_000):
        raise ValueError("the limits are 0 to 1000 --episodes, 1 to 5000 --gif-steps and 0 to 10000 --save-frames")
    policy, focus, seed = load_policy(args)
    seed = seed if args.seed is None else args.seed
    if args.export and not isinstance(policy, Rules):
        raise ValueError("--export needs a rules.json; refine_rules.py makes one from a network")
    out = tracker.new_run(args.out, f"{focus.game}__play__{seed}", *["frames.npz"] * bool(args.save_frames))
    if args.export and isinstance(policy, Rules):
        with args.export.open("x", encoding="utf-8") as file:  # "x" refuses to overwrite
            file.write(export(policy))
        print(f"Wrote {args.export}")

    returns = relations.score(focus, policy, args.episodes, seed)
    if isinstance(policy, Rules):
        print(policy.listing(focus.game))
    if args.gif:
        record_gif(policy, focus, seed, args.gif_steps, out / "play.gif")
    if args.save_frames:
        save_frames(policy, focus, seed, args.save_frames, out / "frames.npz")
    tracker.save_results(out, args, returns=returns)
    if returns:
        print(f"Return: {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} games")
    print(f"Wrote {', '.join(str(path) for path in sorted(out.iterdir()))}")
    if args.policy is None:
        print(f"Next: python ppo_scobot.py --game {focus.game}")
    elif isinstance(policy, Rules):
        print(f"Next: edit {args.policy}, and play it again")
    else:
        print(f"Next: python refine_rules.py --policy {quote(str(args.policy))}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
