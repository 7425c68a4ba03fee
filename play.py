"""Score, watch and explain a policy: a network, rules, or random play.

    python play.py --policy pretrained/Pong/agent.pt --gif
    python play.py --policy pretrained/Pong/agent.pt --detector pretrained/Pong    # the same agent, from pixels
    python play.py --policy pretrained/Pong/agent.pt --hide-each                   # what does it rely on?
    python play.py --policy pretrained/Pong/rules.json --difficulty 3 --trace --gif-start loss    # why does it lose?
    python play.py --game Boxing                                                   # random play

Thirty games take under a minute. Needs relations.py, tracker.py and rules.py.
"""

import contextlib
import copy
import csv
import io
import itertools
import json
import re
import shlex
import signal
import sys
import textwrap
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import numpy as np
import tyro
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw, ImageFont

import relations
import rules
import tracker
from relations import Focus, Policy, Returns


@dataclass
class Args:
    """Score, watch and explain a policy."""

    policy: Path | None = None
    """an agent.pt, a rules.txt or a rules.json; without it, play is random"""
    game: str | None = None
    """the game for random play (default: Pong); a policy knows its own"""
    detector: Path | None = None
    """a folder with detector.onnx and classifier.json (default: the policy's own source of objects)"""
    episodes: int = 30
    """whole games to score; 0 skips them"""
    seed: int | None = None
    """chooses the games (default: those that the policy's training run was scored on)"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""

    mode: int | None = None
    """ALE's game mode (default: the policy's)"""
    difficulty: int | None = None
    """ALE's difficulty (default: the policy's)"""
    sticky: float | None = None
    """the chance that a frame repeats the previous action (default: the policy's, which is usually 0.25)"""
    modification: str | None = None
    """a change to the game, such as Pong's lazy_enemy, or `none` (default: the policy's)"""
    hide: tuple[str, ...] = ()
    """objects or classes that the policy does not see, such as Enemy, Car1 or Car; they stay in the game"""
    hide_each: bool = False
    """also score the games with each class of object hidden in turn"""

    trace: bool = False
    """write trace.csv, with a row for each step of the scored games"""
    gif: bool = False
    """write play.gif: a game, beside the rules or the features"""
    gif_start: int | Literal["loss"] | None = None
    """the GIF's first step, or `loss` for just before the first negative reward or lost life; implies --gif"""
    gif_game: int | None = None
    """the game to show, from 0 as in trace.csv (default: the first, or the first with a loss); implies --gif"""
    gif_steps: int = 400
    """the GIF's length, in agent steps"""
    save_frames: int = 0
    """save this many sequences of four frames as frames.npz, with their true objects"""
    random_share: float = 0.0
    """the share of those sequences to take from random play, which shows what a good policy avoids"""
    export: Path | None = None
    """write the rules to this file, as one Python function with no dependencies"""


LIBRARIES = ("ale-py", "gymnasium", "numpy", "ocatari", "onnxruntime")
MAX_EPISODES, MAX_GIF_STEPS, MAX_SEQUENCES = 1000, 5000, 10_000
SEQUENCE_LENGTH = 4  # frames
LONG_LIST, MOST_PRINTED = 100, 25  # of a list with over 100 rules, 25 are printed
BEFORE_LOSS = 60  # steps that a GIF shows before a loss: four seconds


# ---- The policy, and the game that it plays ----


class RandomPolicy:
    def __init__(self, actions: int, seed: int) -> None:
        self.actions = actions
        self.rng = np.random.default_rng(seed)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.rng.integers(self.actions, size=len(features))


def load_policy(args: Args) -> tuple[Policy, Focus, int]:
    """The policy, its environment as the flags change it, and the seed that chooses its games."""
    changes = {name: getattr(args, name) for name in tracker.Variant._fields}
    if args.policy:
        policy, focus, seed = relations.load_policy(args.policy, args.game, args.detector, **changes)
    else:
        focus = relations.make_focus(args.game or "Pong", detector=args.detector, **changes)
        policy = RandomPolicy(len(focus.actions), args.seed or 0)
        seed = 1
    focus = replace(focus, hidden=tuple(args.hide))
    relations.FeatureGames(focus, 1)  # an unknown object fails here, before anything is written
    return policy, focus, seed if args.seed is None else args.seed


def game_title(focus: Focus) -> str:
    """Such as `Pong, difficulty 3, Enemy hidden`."""
    words = [focus.game]
    words += [f"{name} {value}" for name, value in focus.saved_in(Path())["variant"].items()]
    words += [f"{name} hidden" for name in focus.hidden]
    return ", ".join(words)


def action_names(focus: Focus) -> list[str]:
    return [relations.player_name(focus.game, action) for action in focus.actions]


def closed_lists(policy: rules.Policy) -> rules.Lists:
    """The lists as they run: one with no OTHERWISE ends in OTHERWISE NOOP."""
    lists = policy.file.lists or (rules.RuleList("", ()),)
    return tuple(rule_list._replace(rules=rules.closed(rule_list.rules)) for rule_list in lists)


# ---- Scoring: what did it do? ----


class Recorder:
    """Follows the scored games. It counts their actions and, given a file, writes each step to it at once."""

    def __init__(self, policy: Policy, focus: Focus, file: TextIO | None) -> None:
        self.policy = policy
        self.names = action_names(focus)
        self.counts = Counter[str]()
        self.step = 0
        self.writer = csv.writer(file) if file else None
        if self.writer:
            lists = closed_lists(policy) if isinstance(policy, rules.Policy) else ()
            columns = [f"rule[{rule_list.name}]" if rule_list.name else "rule" for rule_list in lists]
            self.writer.writerow(["game", "step", *focus.features, *columns, "action", "reward"])

    def __call__(self, features: np.ndarray, actions: np.ndarray, reward: np.ndarray) -> None:
        """One step of every game: what the policy saw, what it did, and what that earned."""
        games = np.flatnonzero(actions >= 0)  # the others have ended
        names = [self.names[action] for action in actions[games]]
        self.counts.update(names)
        if self.writer:
            seen = features[games] + 0.0  # which turns -0.0 into 0.0
            deciding = self.policy.deciding(seen) if isinstance(self.policy, rules.Policy) else []
            for row, game in enumerate(games):
                numbers = [indices[row] + 1 for indices in deciding]
                values = seen[row].astype(str)  # the shortest text that reads back the same
                outcome = names[row], reward[game]
                self.writer.writerow([game, self.step, *values, *numbers, *outcome])
        self.step += 1

    def shares(self) -> dict[str, float]:
        """Of each action that was taken, the commonest first."""
        return {name: count / self.counts.total() for name, count in self.counts.most_common()}


def listing(policy: rules.Policy, focus: Focus, seed: int) -> str:
    """A rules.txt for the game that was played, with each rule's number and its share of the decisions."""
    lists, notes = [], []
    for rule_list, fired in zip(closed_lists(policy), policy.fired, strict=True):
        shares = fired / max(fired.sum(), 1)
        chosen = np.arange(len(fired))
        comment = rule_list.comment
        if len(fired) > LONG_LIST:
            most = np.argsort(-fired, kind="stable")[:MOST_PRINTED]
            chosen = np.sort(most)
            comment += f"\nOnly {len(chosen)} of {len(fired):,} rules are shown."
            if fired.any():
                comment += f" They decided most: {shares[chosen].sum():.1%} of the steps."
        shown = []
        for index in chosen:
            rule = rule_list.rules[index]
            own_comment = re.sub(r"(?m)^rule \d+(: [\d.]+%)?$", "", rule.comment)  # less a note that was read back
            shown.append(replace(rule, comment=own_comment.strip()))
            notes.append(f"rule {index + 1}: {shares[index]:.1%}" if fired.any() else f"rule {index + 1}")
        lists.append(rules.RuleList(rule_list.name, tuple(shown), comment.strip()))

    played = focus.saved_in(Path()) | {"seed": seed}
    header = {key: value for key, value in played.items() if value is not None}
    return rules.to_text(rules.RuleFile(header, tuple(lists), policy.file.comment), notes)


# ---- Hiding objects: what does it rely on? ----


def features_read(policy: Policy, focus: Focus) -> list[str]:
    if isinstance(policy, RandomPolicy):
        return []
    if isinstance(policy, rules.Policy):
        return rules.features_used(policy.file.lists)  # a rules.json may declare more
    return focus.features


def hide_each(policy: Policy, focus: Focus, seed: int, returns: Returns) -> dict[str, Any]:
    """Play the same games with each class hidden in turn, and print each score as it comes."""
    batch = relations.FeatureGames(focus, 1)
    used = set()
    for feature in features_read(policy, focus):
        _, objects = relations.parse(feature, batch.names)
        used.update(objects)

    classes = list(batch.games.source.classes)
    width = max(map(len, ["Hidden", *classes]))
    print(f"\n{'Hidden':{width}}  {'Return':>15}  {'Change':>8}")
    figures = {}
    for name in classes:
        members = [batch.names[slot] for slot in batch.slots_of(name)]
        replayed = not used.isdisjoint(members)
        if replayed:
            hidden = replace(focus, hidden=(*focus.hidden, name))
            without = relations.score(hidden, policy, len(returns), seed)
            remark = ""
        else:
            without = returns
            remark = "  not replayed: the policy uses no feature of it"
        if any(without.cut_off):
            remark += f"  ({sum(without.cut_off)} of {len(without)} games cut off)"
        score = f"{np.mean(without):.1f} ± {np.std(without):.1f}"
        change = np.mean(without) - np.mean(returns)
        print(f"{name:{width}}  {score:>15}  {change:+8.1f}{remark}", flush=True)
        figures[name] = without.figures() | {"replayed": replayed}
    return figures


# ---- The GIF: which steps to show ----


class Moment(NamedTuple):
    """One step of a game, as it was when the policy chose."""

    game: int
    step: int
    score: float
    screen: np.ndarray  # [height, width, 3]
    objects: np.ndarray  # [fields of tracker.Objects, slots]
    features: np.ndarray
    action: int
    loses: bool  # the action is followed by a negative reward or a lost life


def replay(policy: Policy, env: relations.Env, seed: int, game: int) -> Iterator[Moment]:
    """One of the games that relations.score plays, alone, so that its screen can be read."""
    seeds = relations.emulator_seeds(relations.EVALUATION_SEEDS + seed, game + 1)
    (features,) = env.batch.reset_all(seeds[game:])
    emulator = env.batch.games.emulators[0]
    score = 0.0
    idle = 0
    for step in itertools.count():
        screen = env.render()
        objects = env.batch.objects()[:, 0]
        lives = emulator.lives()
        action = policy(features[None])[0]
        next_features, reward, terminated, truncated, _ = env.step(action)
        loses = reward < 0 or emulator.lives() < lives
        yield Moment(game, step, score, screen, objects, features, action, loses)

        features = next_features
        score += reward
        idle = 0 if reward else idle + 1
        if terminated or truncated or idle == relations.stall_steps(env.focus.game):
            return


def from_step(game: Iterator[Moment], start: int, steps: int) -> list[Moment]:
    for moment in game:
        if moment.step == start:
            return [moment, *itertools.islice(game, steps - 1)]
    raise ValueError(f"the last step of game {moment.game} is {moment.step}; choose an earlier --gif-start")


def around_loss(game: Iterator[Moment], steps: int) -> list[Moment]:
    """From just before the game's first loss, or nothing if it has none."""
    lead = min(BEFORE_LOSS, steps // 2)
    recent: deque[Moment] = deque(maxlen=lead + 1)
    for moment in game:
        recent.append(moment)
        if moment.loses:
            print(f"The first loss is at step {moment.step} of game {moment.game}.")
            return [*recent, *itertools.islice(game, steps - len(recent))]
    return []


def choose_moments(policy: Policy, env: relations.Env, seed: int, args: Args) -> list[Moment]:
    if args.gif_start != "loss":
        start = 1 if args.gif_start is None else args.gif_start  # the picture of step 0 is not ready
        game = replay(policy, env, seed, args.gif_game or 0)
        return from_step(game, start, args.gif_steps)
    games = range(max(args.episodes, 1)) if args.gif_game is None else [args.gif_game]
    for number in games:
        moments = around_loss(replay(policy, env, seed, number), args.gif_steps)
        if moments:
            return moments
    raise ValueError(f"no negative reward or lost life in {len(games)} game(s); give --gif-start a step instead")


# ---- The GIF: what to say beside the game ----

Values = dict[str, float]  # of the features, by name
Colour = tuple[int, int, int]
DARK = (16, 20, 28)
WHITE = (255, 255, 255)
GREY = (176, 184, 196)
YELLOW = (255, 220, 80)
GREEN = (110, 235, 130)
RED = (255, 128, 120)
FEW_ROWS = 12  # so few are set large, and THEN has a row of its own
MOST_ROWS = 44  # twelve rules of three conditions fit; of more, each list shows the part that decides
PART_ROWS = 16  # shared by those parts
MOST_FEATURES = 32
ROW_LETTERS = 44  # a longer sum goes on in the next row


class Cell(NamedTuple):
    text: str
    colour: Colour = WHITE
    right: bool = False  # aligned to the right, as numbers are


class Row(NamedTuple):
    """Of the panel beside the game. A lone cell may run across all of the columns."""

    cells: list[Cell]
    lit: bool = False


Rows = list[Row]


def number(value: float) -> str:
    return f"{round(float(value), 2) + 0.0:g}"


def condition_rows(word: str, condition: rules.Condition, values: Values, holds: bool) -> Rows:
    """`IF dy(Player,Ball) - 3 vy(Player)    7 > 4 ✓`: the sum, its value now, the threshold, and whether it holds."""
    total = sum(weight * values[feature] for feature, weight in condition.terms)
    if condition.op in (rules.YES, rules.NO):
        text = rules.condition_text(condition)
        value = "yes" if total > 0 else "no"
        test = ""
    else:
        text = rules.sum_text(condition.terms)
        value = number(total)
        test = f"{condition.op} {condition.value:g}"

    unbroken = re.sub(r" (?![-+] )", "\N{NO-BREAK SPACE}", f"{word} {text}")  # rows break only between terms
    *first, last = textwrap.wrap(unbroken, ROW_LETTERS, subsequent_indent=" " * 6, break_long_words=False)
    rows = [Row([Cell(line)]) for line in first]
    verdict = GREEN if holds else RED
    mark = "✓" if holds else "✗"
    comparison = [Cell(value, verdict, right=True), Cell(test), Cell(mark, verdict)]
    return [*rows, Row([Cell(last), *comparison])]


class RulePanel:
    """Every rule with the values of its conditions, and the deciding rule of each list lit."""

    def __init__(self, policy: rules.Policy) -> None:
        self.policy = policy
        self.lists = closed_lists(policy)
        listed = rules.all_rules(self.lists)
        counts = [len(rule.conditions) for rule in listed]
        self.first_condition = np.cumsum([0, *counts])  # of each rule, in policy.holds
        self.roomy = sum(counts) + len(listed) + len(self.lists) <= FEW_ROWS
        self.whole = len(listed) <= MOST_ROWS
        if self.whole:  # long sums may still take too many rows
            self.whole = len(self(np.zeros(len(policy.features)))) <= MOST_ROWS

    def rule_rows(self, rule: rules.Rule, values: Values, holds: np.ndarray, lit: bool) -> Rows:
        ink = YELLOW if lit else GREY
        if not rule.conditions:
            return [Row([Cell(f"OTHERWISE {rule.action}", ink)], lit)]
        rows = []
        for index, condition in enumerate(rule.conditions):
            word = "   AND" if index else "IF"
            rows += condition_rows(word, condition, values, holds[index])
        if self.roomy:
            rows.append(Row([Cell(f"   THEN {rule.action}", ink)]))
        else:
            rows[-1].cells.append(Cell(f"THEN {rule.action}", ink))
        return [Row(row.cells, lit) for row in rows]

    def list_rows(self, which: int, features: np.ndarray, holds: np.ndarray, deciding: int) -> Rows:
        name, listed, _ = self.lists[which]
        start, _ = self.policy.spans[which]
        values = dict(zip(self.policy.features, features.tolist(), strict=True))
        heading = f"[{name}] " if name else ""
        last = len(listed) - 1
        room = MOST_ROWS
        if not self.whole:  # the deciding rule, under as many of those that failed as there is room for
            heading += f"Rule {deciding + 1:,} of {len(listed):,} decides"
            last = deciding
            room = PART_ROWS // len(self.lists)

        rows: Rows = []
        for index in range(last, -1, -1):
            first_condition = self.first_condition[start + index]
            more = self.rule_rows(listed[index], values, holds[first_condition:], lit=index == deciding)
            if not self.whole and rows and len(rows) + len(more) > room:
                break
            rows = more + rows
        return [Row([Cell(heading, GREY)]), *rows] if heading else rows

    def __call__(self, features: np.ndarray) -> Rows:
        holds = self.policy.holds(features[None])[:, 0]
        rows = []
        for which, (deciding,) in enumerate(self.policy.deciding(features[None])):
            rows += self.list_rows(which, features, holds, deciding)
        return rows


def feature_rows(names: list[str], features: np.ndarray) -> Rows:
    """What a network sees, two features to a row."""
    shown = min(len(names), MOST_FEATURES)
    rows = []
    for index in range(shown):
        if index % 2 == 0:
            rows.append(Row([]))
        rows[-1].cells.append(Cell(f"  {names[index]}", GREY))
        rows[-1].cells.append(Cell(f"{features[index]:z.1f}", right=True))
    if shown < len(names):
        rows.append(Row([Cell(f"  and {len(names) - shown:,} more", GREY)]))
    return rows


# ---- The GIF: drawing ----

LARGE, SMALL = 22, 17  # sizes of type, in pixels
LEADING = 1.45  # a row's least height, for its size of type
MARGIN, BAR = 12, 48  # between columns; and the height of the top row, which no row exceeds
TITLE_LETTERS = 32  # as wide as the game
SHADES = 3  # of a large letter's edge
STEP_MILLISECONDS = 70  # about the game's own speed


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # for the typeface that it brings

    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", size)


@cache
def lettering(text: str, size: int) -> Image.Image:
    """A mask in the shape of the text. Most of it recurs in every frame."""
    mode = "1" if size == SMALL else "L"  # there is much small text, and hard edges keep the file small
    width = int(font(size).getlength(text, mode)) + 1
    height = int(LEADING * size)
    mask = Image.new("L", (width, height))
    pen = ImageDraw.Draw(mask)
    pen.fontmode = mode
    pen.text((0, height // 2), text, 255, font(size), anchor="lm")
    shade = 255 // SHADES
    return mask.point([round(level / shade) * shade for level in range(256)])


class Table:
    """Draws rows in columns. These are wide enough for the rows of every frame, so that nothing jumps about."""

    def __init__(self, frames: list[Rows], size: int, least_height: int) -> None:
        self.size = size
        widths: dict[int, int] = defaultdict(int)
        self.width = 0
        for cells, _ in itertools.chain(*frames):
            for column, cell in enumerate(cells):
                width = lettering(cell.text, size).width + MARGIN
                self.width = max(self.width, width)
                if len(cells) > 1:
                    widths[column] = max(widths[column], width)
        self.edges = [0]  # where each column starts
        for column in range(len(widths)):
            self.edges.append(self.edges[-1] + widths[column])
        self.width = max(self.width, self.edges[-1]) + 2 * MARGIN

        most_rows = max(1, *map(len, frames))
        self.row_height = int(np.clip(least_height / most_rows, LEADING * size, BAR))
        self.height = max(most_rows * self.row_height, least_height)

    def draw(self, image: Image.Image, rows: Rows, left: int, top: int) -> None:
        # A lit rule is boxed. To fill the box would redraw its text, and double the file.
        pen = ImageDraw.Draw(image)
        right = image.width - MARGIN // 2
        upper = top
        for lit, group in itertools.groupby(rows, lambda row: row.lit):
            lower = upper + len(list(group)) * self.row_height
            if lit:
                pen.rectangle((left, upper, right, lower - 1), outline=YELLOW, width=2)
            upper = lower

        for row in rows:
            for column, cell in enumerate(row.cells):
                mask = lettering(cell.text, self.size)
                x = self.edges[column + 1] - mask.width if cell.right else self.edges[column] + MARGIN
                y = (self.row_height - mask.height) // 2
                image.paste(cell.colour, (left + x, top + y), mask)
            top += self.row_height


def palette(moments: list[Moment]) -> Image.Image:
    """One for all frames, so that the file need hold only what changes: the text's shades, and the game's colours."""
    colours = {(0, 0, 0), (255, 255, 0)}  # of the boxes and their labels
    for ink in WHITE, GREY, YELLOW, GREEN, RED:
        shades = np.linspace(DARK, ink, SHADES + 1).round().astype(int)
        colours.update(map(tuple, shades.tolist()))
    for moment in moments:  # an Atari has 128 colours
        counted: Any = Image.fromarray(moment.screen).getcolors()
        colours.update(colour for _, colour in counted)
    image = Image.new("P", (1, 1))
    image.putpalette([level for colour in sorted(colours) for level in colour])
    return image


def status_row(moment: Moment, focus: Focus) -> Row:
    step = Cell(f"Step {moment.step}   ")
    score = Cell(f"Score {moment.score:g}   ")
    action = Cell(f"Action {action_names(focus)[moment.action]}", YELLOW)
    return Row([step, score, action])


def draw_frames(moments: list[Moment], panels: list[Rows], env: relations.Env) -> Iterator[Image.Image]:
    """The game under its title, and on its right the panel under the step, the score and the action."""
    screen = tracker.draw(moments[0].screen, moments[0].objects, env.batch.names)
    lines = textwrap.wrap(game_title(env.focus), TITLE_LETTERS, max_lines=2)
    title = [Row([Cell(line, GREY)]) for line in lines]
    statuses = [[status_row(moment, env.focus)] for moment in moments]
    size = LARGE if max(map(len, panels)) <= FEW_ROWS else SMALL
    title_table = Table([title], SMALL, BAR)
    status_table = Table(statuses, LARGE, BAR)
    panel_table = Table(panels, size, screen.height)

    left = max(screen.width + MARGIN, title_table.width)
    width = left + max(status_table.width, panel_table.width)
    height = BAR + panel_table.height
    colours = palette(moments)
    for moment, status, rows in zip(moments, statuses, panels, strict=True):
        frame = Image.new("RGB", (width, height), DARK)
        screen = tracker.draw(moment.screen, moment.objects, env.batch.names)
        frame.paste(screen, (0, BAR))
        title_table.draw(frame, title, 0, 0)
        status_table.draw(frame, status, left, 0)
        panel_table.draw(frame, rows, left, BAR)
        yield frame.quantize(palette=colours, dither=Image.Dither.NONE)


def record_gif(policy: Policy, focus: Focus, seed: int, args: Args) -> bytes:
    env = relations.Env(focus)
    moments = choose_moments(policy, env, seed, args)
    if isinstance(policy, rules.Policy):
        panel = RulePanel(policy)
        panels = [panel(moment.features) for moment in moments]
    else:
        panels = [feature_rows(focus.features, moment.features) for moment in moments]
    frames = draw_frames(moments, panels, env)
    file = io.BytesIO()
    next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=STEP_MILLISECONDS, loop=0)
    return file.getvalue()


# ---- Frames of the policy's play, for scoring a detector ----


def record_frames(policy: Policy, focus: Focus, seed: int, sequences: int, random_share: float) -> bytes:
    env = relations.Env(focus)
    features, _ = env.reset(seed=relations.EVALUATION_SEEDS + seed)
    at_random = RandomPolicy(len(focus.actions), seed)
    steps = itertools.count()
    policy_steps = (1 - random_share) * sequences * (SEQUENCE_LENGTH + tracker.SEQUENCE_GAP)

    def advance() -> bool:
        nonlocal features
        player = at_random if random_share and next(steps) >= policy_steps else policy
        action = player(features[None])[0]
        features, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            features, _ = env.reset()
        return terminated or truncated

    emulator = env.batch.games.emulators[0]
    file = io.BytesIO()
    np.savez_compressed(file, **tracker.record_frames(focus.game, emulator, advance, sequences, SEQUENCE_LENGTH))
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


def check(args: Args) -> None:
    if not 0 <= args.episodes <= MAX_EPISODES:
        raise ValueError(f"--episodes must be between 0 and {MAX_EPISODES}")
    if not 1 <= args.gif_steps <= MAX_GIF_STEPS:
        raise ValueError(f"--gif-steps must be between 1 and {MAX_GIF_STEPS}: the GIF is built in memory")
    if not 0 <= args.save_frames <= MAX_SEQUENCES:
        raise ValueError(f"--save-frames must be between 0 and {MAX_SEQUENCES}")
    if not 0 <= args.random_share <= 1:
        raise ValueError("--random-share must be between 0 and 1")
    if args.gif_game is not None and not 0 <= args.gif_game < MAX_EPISODES:
        raise ValueError(f"--gif-game must be between 0 and {MAX_EPISODES - 1}")
    if isinstance(args.gif_start, int) and args.gif_start < 0:
        raise ValueError("--gif-start cannot be negative")
    if args.seed is not None:
        tracker.check_seed(args.seed)
    if args.export and args.export.exists():
        raise ValueError(f"{args.export} exists; choose another --export")


def report(policy: Policy, focus: Focus, seed: int, args: Args, trace: TextIO | None) -> dict[str, Any]:
    """Score the games, print what happened, and return the figures for results.json."""
    recorder = Recorder(policy, focus, trace)
    returns = relations.score(focus, policy, args.episodes, seed, watch=recorder)
    if isinstance(policy, rules.Policy):
        print(listing(policy, focus, seed))
    figures = {
        "game": focus.game,
        "variant": focus.variant._asdict(),
        "hidden": focus.hidden,
        "detector": focus.saved_in(Path())["detector"],  # from here, so that the file names no home folder
        "seed": seed,
        **returns.figures(),
        "actions": recorder.shares(),
    }
    if returns:
        print(game_title(focus))
        print(returns.summary())
        print("Actions:", ", ".join(f"{name} {share:.1%}" for name, share in recorder.shares().items()))
        if args.hide_each:
            figures["hide_each"] = hide_each(policy, focus, seed, returns)
    return figures


def main(args: Args) -> None:
    check(args)
    policy, focus, seed = load_policy(args)
    if args.export and not isinstance(policy, rules.Policy):
        raise ValueError("--export needs a rules.txt or rules.json; refine_rules.py makes one from a network")
    wanted = {
        "play.gif": args.gif or args.gif_start is not None or args.gif_game is not None,
        "frames.npz": args.save_frames > 0,
        "trace.csv": args.trace,
        "results.json": True,
    }
    names = [name for name in wanted if wanted[name]]

    out = Path(args.out or f"runs/{focus.game}__play__{seed}__{time.time_ns() // 1_000_000}")
    outputs = [out / name for name in names]
    draft = out / "trace.csv.tmp"
    with claim_folder(out, *names):
        # Files get their names only at the end, so that a run that is killed leaves none in the way of the next.
        contents = {}
        if args.export and isinstance(policy, rules.Policy):
            args.export.parent.mkdir(parents=True, exist_ok=True)
            contents[args.export] = rules.to_python(policy.file, tracker.legal_actions(focus.game)).encode()
            outputs.append(args.export)
        if wanted["play.gif"]:  # first, since --gif-start may prove wrong; on a copy, whose decisions are not counted
            contents[out / "play.gif"] = record_gif(copy.deepcopy(policy), focus, seed, args)
        try:
            with draft.open("w", newline="", encoding="utf-8") if args.trace else contextlib.nullcontext() as trace:
                figures = report(policy, focus, seed, args, trace)
            if args.save_frames:
                contents[out / "frames.npz"] = record_frames(policy, focus, seed, args.save_frames, args.random_share)
            if args.trace:
                draft.replace(out / "trace.csv")
            for path, data in contents.items():
                write_file(path, data)
            save_results(out, args, **figures)
        except BaseException:  # a full disk or Ctrl-C: the same command must work next time
            for path in draft, *outputs:
                path.unlink(missing_ok=True)
            raise

    print(f"Wrote {', '.join(map(str, outputs))}")
    if args.policy is None:
        print(f"Next: python ppo_scobot.py --game {focus.game}")
    elif isinstance(policy, rules.Policy):
        print(f"Next: edit {quote(args.policy)}, and play it again")
    else:
        print(f"Next: python refine_rules.py --policy {quote(args.policy)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
