"""Score, watch and explain a policy: a network, a list of rules, or random play.

    python play.py --policy pretrained/Pong/agent.pt --gif
    python play.py --policy pretrained/Pong/agent.pt --detector pretrained/Pong    # the same agent, from pixels
    python play.py --game Boxing                                                   # random play

Thirty games take under a minute. Needs relations.py and tracker.py.
"""

import difflib
import json
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from PIL import ImageDraw

import relations
import tracker
from relations import Focus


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


Policy = Callable[[np.ndarray], np.ndarray]  # features [games, features] to actions [games]
MEANINGS = {"Pong": {"RIGHT": "up", "LEFT": "down", "RIGHTFIRE": "up", "LEFTFIRE": "down"}}  # where ALE's names mislead
PAGE = 24  # the most rules that are shown at once


def check_format(saved: dict[str, Any]) -> None:
    if saved["format"] != 1:
        raise ValueError(f"it has format {saved['format']!r}, and this release reads format 1")


# ---- A network ----


def load_network(path: Path) -> tuple[Policy, dict[str, Any]]:
    import torch  # slow to import, and rules do not need it

    with path.open("rb") as file:
        try:
            saved = torch.load(file, weights_only=True)
        except Exception:  # torch raises many kinds of error on a damaged file
            raise ValueError("it is damaged, or is not a checkpoint of ppo_scobot.py") from None
    check_format(saved)
    torch.set_num_threads(1)
    tensors, (mean, std, clip) = list(saved["actor"].values()), map(saved["normaliser"].get, ["mean", "std", "clip"])
    if (tensors[0].shape[1], len(tensors[-1])) != (len(saved["features"]), len(saved["actions"])):
        raise ValueError("its network does not fit its features and actions")

    def policy(features: np.ndarray) -> np.ndarray:
        x = ((torch.from_numpy(features) - mean) / std).clamp(-clip, clip)
        for layer, (weight, bias) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            x = torch.nn.functional.linear(x.relu() if layer else x, weight, bias)
        return x.argmax(-1).numpy()

    return policy, saved


# ---- A list of rules ----


def check_keys(table: Any, keys: list[str]) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"expected an object with {', '.join(keys)}, not {json.dumps(table)[:40]}")
    for key in keys:
        if key not in table:
            typos = difflib.get_close_matches(key, set(table) - set(keys), n=1, cutoff=0.4)
            raise ValueError(f'"{key}" is missing' + "".join(f'; is "{typo}" meant to be it?' for typo in typos))


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. The json module would silently keep the last of two equal keys."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'"{key}" is given twice in one pair of braces')
    return dict(pairs)


def number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise ValueError(f"{json.dumps(value)} is not a finite number; write one without quotes")
    return value


class Rules:
    """A rules.json: the first rule whose conditions all hold decides. Calling it counts how often each one did."""

    def __init__(self, saved: dict[str, Any]) -> None:
        check_keys(saved, ["format", "features", "actions", "default", "rules"])
        check_format(saved)
        self.features, self.actions = saved["features"], saved["actions"]
        self.rules: list[list[tuple[dict[str, float], str, float]]] = []  # each a list of (terms, op, value)
        self.then: list[int] = []
        for i, rule in enumerate(saved["rules"], 1):
            try:
                check_keys(rule, ["if", "then"])
                if not isinstance(rule["if"], list):
                    raise ValueError('"if" must be a list of conditions, in square brackets')
                self.rules.append([self.read_condition(each) for each in rule["if"]])
                self.then.append(self.read_action(rule["then"]))
            except ValueError as error:
                raise ValueError(f"rule {i}: {error}") from None
        self.rules.append([])  # the default is a last rule, with no conditions
        self.then.append(self.read_action(saved["default"]))
        self.fired = np.zeros(len(self.rules), int)

        # Flat arrays of all terms and all conditions, so that thousands of rules cost a few numpy calls.
        conditions = [condition for rule in self.rules for condition in rule]
        column = {name: i for i, name in enumerate(self.features)}
        self.columns = np.array([column[name] for terms, _, _ in conditions for name in terms], int)
        self.weights = np.array([weight for terms, _, _ in conditions for weight in terms.values()], float)
        self.first_term = np.cumsum([0] + [len(terms) for terms, _, _ in conditions])
        self.greater = np.array([op == ">" for _, op, _ in conditions], bool)
        self.values = np.array([value for _, _, value in conditions], float)
        self.first_condition = np.cumsum([0] + [len(rule) for rule in self.rules])

    def read_action(self, name: Any) -> int:
        return self.actions.index(tracker.choose(str(name).strip(), self.actions, "action"))

    def read_condition(self, condition: Any) -> tuple[dict[str, float], str, float]:
        check_keys(condition, ["terms", "op", "value"])
        if condition["op"] not in (">", "<="):
            raise ValueError(f'"op" is {json.dumps(condition["op"])}; write ">" or "<="')
        if not isinstance(condition["terms"], dict) or not condition["terms"]:
            raise ValueError('"terms" must give at least one feature its weight, as in {"vy(Ball)": 1}')
        terms: dict[str, float] = {}
        for name, weight in condition["terms"].items():
            name = name if name in self.features else tracker.choose(name.replace(" ", ""), self.features, "feature")
            terms[name] = terms.get(name, 0) + number(weight)
        return terms, condition["op"], number(condition["value"])

    def deciding(self, features: np.ndarray) -> np.ndarray:
        """The index of the rule that decides, for each row of features."""
        products = features[:, self.columns] * self.weights  # [games, terms]
        sums = np.zeros((len(features), len(self.values)))  # [games, conditions]
        for place in range(np.diff(self.first_term).max(initial=0)):  # add from left to right, as `export` does
            has = np.flatnonzero(np.diff(self.first_term) > place)
            sums[:, has] += products[:, self.first_term[has] + place]
        failures = np.pad(((sums > self.values) != self.greater).cumsum(1), ((0, 0), (1, 0)))
        return (np.diff(failures[:, self.first_condition]) == 0).argmax(1)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        deciding = self.deciding(features)
        np.add.at(self.fired, deciding, 1)
        return np.array(self.then)[deciding]

    def text(self, i: int, game: str, features: np.ndarray | None = None) -> list[str]:
        """Rule i as lines of IF/THEN. Given a state, each feature is followed by its value."""
        lines: list[str] = []
        for terms, op, value in self.rules[i]:
            total = ""
            for name, weight in terms.items():
                filled = "" if features is None else f"[{features[self.features.index(name)] + 0:.3g}]"
                total += f" {'-' if weight < 0 else '+'} {f'{abs(weight):g} ' * (abs(weight) != 1)}{name}{filled}"
            lines.append(f"{'AND' if lines else 'IF'} {total.removeprefix(' +').strip()} {op} {value:g}")
        return [*lines, f"{'THEN' if lines else 'OTHERWISE'} {describe(game, self.actions[self.then[i]])}"]

    def export(self) -> str:
        """Python source. Names enter only through repr(), so that nothing in a rule file becomes code."""
        lines = ["def policy(f):", '    """The name of the action to take. `f` maps feature names to their values."""']
        for rule, action in zip(self.rules[:-1], self.then, strict=False):
            tests = [
                f"{' + '.join(f'{weight!r} * float(f[{name!r}])' for name, weight in terms.items())} {op} {value!r}"
                for terms, op, value in rule
            ]
            lines += [f"    if {' and '.join(tests) or True}:", f"        return {self.actions[action]!r}"]
        return "\n".join([*lines, f"    return {self.actions[self.then[-1]]!r}", ""])


def load_policy(args: Args) -> tuple[Policy, Focus, int]:
    """The policy, its environment, and the seed that chooses its games."""
    if args.policy is None:
        focus, rng = (
            relations.make_focus(args.game or "Pong", detector=args.detector),
            np.random.default_rng(args.seed or 0),
        )
        return lambda features: rng.integers(len(focus.actions), size=len(features)), focus, 1
    try:
        policy: Policy
        if args.policy.suffix.lower() == ".json":
            saved = json.loads(args.policy.read_bytes(), object_pairs_hook=without_repeats)
            policy = Rules(saved)
        else:
            policy, saved = load_network(args.policy)
        if not (args.game or saved.get("game")):
            raise ValueError("it does not record its game, so give --game")
        focus = Focus.read_from(args.policy.parent, {"game": args.game} | saved)
        if args.game and tracker.game_name(args.game) != focus.game:
            raise ValueError(f"it plays {focus.game}, not {args.game}")
        focus = replace(focus, detector=args.detector or focus.detector)
        relations.Env(focus)  # fails here, with the file's name, if the objects are not the policy's
        return policy, focus, int(saved.get("seed", 1))
    except ValueError as error:
        raise ValueError(f"{args.policy}: {error}") from None
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{args.policy} is not a policy file ({error!r})") from None


# ---- Watching ----


def describe(game: str, action: str) -> str:
    meaning = MEANINGS.get(game, {}).get(action)
    return f"{action} ({meaning})" if meaning else action


def explain(policy: Policy, focus: Focus, features: np.ndarray, action: int) -> list[tuple[str, bool]]:
    """The lines to show beside the game, and whether each is lit."""
    if isinstance(policy, Rules):
        deciding = policy.deciding(features[None])[0]
        shown = range(len(policy.rules)) if sum(len(rule) + 1 for rule in policy.rules) <= 32 else [deciding]
        lines = [(f"Rule {deciding + 1} of {len(policy.rules)}", False)]
        for i in shown:
            lines += [(line, i == deciding) for line in policy.text(i, focus.game, features if i == deciding else None)]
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
    out = tracker.new_run(args.out, f"{focus.game}__play__{seed}")
    if args.export:
        if not isinstance(policy, Rules):
            raise ValueError("--export needs a rules.json; eclaire.py makes one from a network")
        with args.export.open("x", encoding="utf-8") as file:  # "x" refuses to overwrite
            file.write(policy.export())
        print(f"Wrote {args.export}")

    returns = relations.score(focus, policy, args.episodes, seed) if args.episodes else []
    if isinstance(policy, Rules):
        for i in sorted(np.argsort(-policy.fired, kind="stable")[:PAGE]):
            share = f"{policy.fired[i] / policy.fired.sum():6.1%}" if returns else ""
            print(f"{i + 1:4}. {share:6}  " + ("\n" + " " * 14).join(policy.text(i, focus.game)))
        if len(policy.rules) > PAGE:
            print(f"... and {len(policy.rules) - PAGE} rules that fired less often")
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
        print(f"Next: python eclaire.py --network {args.policy}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
