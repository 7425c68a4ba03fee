"""A few plain rules, found by local search on the game's own score. The method is ours: SCoBots stops at ECLAIRE.

    python refine_rules.py --game Skiing                        # search from nothing
    python refine_rules.py --policy pretrained/Pong/agent.pt    # with a network as adviser
    python refine_rules.py --policy my_rules.txt                # improve your own rules

Takes about as long as training a network. Needs relations.py, rules.py and tracker.py.

A dozen emulators play all the time. Whenever one is free:
1. Mutate a good policy: add a rule, move a number, delete a condition and so on.
2. Race the child against the children before it, and stop its game early if it falls behind.
3. Or let a promising policy play again, since one good game may be luck.
Towards the end no policy may grow, and deletions are tried, so that what is left has earned its place.
"""

import argparse
import contextlib
import json
import math
import random
import shlex
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import tyro
from filelock import FileLock, Timeout
from tqdm import tqdm

import relations
import rules
from relations import Focus, Network, Returns, VectorEnv, class_of
from rules import NO, NOOP, YES, Condition, Lists, Rule, RuleFile, RuleList, Term


@dataclass(init=False)
class Args:
    """Find a few plain rules that play well, or improve your own."""

    policy: Path | None = None
    """an agent.pt to take advice from, or a rules.txt or rules.json to improve"""
    game: str | None = None
    """the Atari game; a policy knows its own"""
    detector: Path | None = None
    """a folder with detector.onnx and classifier.json (default: the policy's own source of objects, or RAM)"""
    seed: int = 1
    """seeds the mutations and the emulators"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""
    resume: bool = False
    """continue the run in --out, with its settings"""
    workers: int | None = None
    """processes that run emulators (default: one a core); the result does not depend on it"""

    max_rules: int = 12
    """the most rules, each OTHERWISE included; a longer list of your own may stay as long as it is"""
    max_conditions: int = 24
    """the most conditions in all"""
    without: tuple[str, ...] = ()
    """objects, relations or features that no rule may use, such as Enemy, vy or "x(Player)" """
    forbid: tuple[str, ...] = ()
    """buttons that no rule may press: UP, DOWN, LEFT, RIGHT or FIRE"""
    total_timesteps: int = 1_000_000
    """agent steps, after which no new game begins"""
    eval_episodes: int = 30
    """whole games played by the saved rules at the end; 0 skips them"""

    mode: int | None = None
    """ALE's game mode (default: the policy's own, or the game's first)"""
    difficulty: int | None = None
    """ALE's difficulty (default: the policy's own, or the game's first)"""
    sticky: float | None = None
    """the chance that a frame repeats the previous action (default: the policy's own, or 0.25)"""
    modification: str | None = None
    """a change to the game, such as Pong's lazy_enemy (default: the policy's own)"""

    def __init__(self, **given: Any) -> None:
        """A resumed run's settings are the defaults, and whatever is given still wins."""
        preset = saved_settings(given.get("out")) if given.get("resume") else {}
        for name, value in (preset | given).items():
            getattr(Args, name)  # a misspelt name fails here
            if value and name in ("policy", "detector", "out"):
                value = Path(value)
            setattr(self, name, value)


CONTROLS = {"vertical": ("UP", "DOWN"), "horizontal": ("LEFT", "RIGHT"), "button": ("FIRE",)}  # a list for each
AXES = {"vertical": "y", "horizontal": "x"}
MOST_CONDITIONS = 3  # in a rule
EMULATORS = 12  # more would be no faster on a laptop, and a child could build on fewer of the games before it
REPLAYS = 3  # the most emulators that play known policies again
MOST_GAMES = 30  # after which a policy is known well enough, even if it fails only now and then
CAUTION = 1.0  # standard errors, by which a mean is doubted; a race's winner has usually been lucky
PRICE = 0.08  # what each rule, weight and threshold must add to the return, in standard deviations of a game's return
MOST_PRICE = 0.015  # ... and at most, as a share of the gain from the worst policy to the best
HEATS = (150, 450, 1350, 2700, 5400, 10800)  # steps, after which a child plays on only if it is in the better half
RIVALS = 20  # the recent children that it is compared with
STALL_SHARE = 1 / 3  # a policy has lost after this much of the wait that cuts off a whole game
FAMILIES = 8  # lines of descent that breed at first; they dwindle to one
FRESH_UNTIL = 0.2  # of the budget; till then ever fewer children have no parent
FAMILIES_UNTIL = 0.6  # ... ever fewer families breed
GROWTH_UNTIL = 0.75  # ... a child may be longer than its parent
CHILDREN_UNTIL = 0.93  # ... there are children; the rest makes sure of the winner
TRIAL_GAMES = 5  # that the winner plays without each of its rules
FIRST_GAMES, FIRST_STEPS = 3, 500  # that give the first sample
ROUND = 200  # steps of each emulator, after which the sample is renewed
SAVE_SECONDS = 10
SAMPLE = 3000  # states of recent games, on which mutations are tried before they play
LEAST_CHANGE = 0.003  # of its parent's decisions; a game could not tell a child that changes fewer from its parent
ADVICE_PRICE = 0.005  # as PRICE, in agreement with a network
MOST_COST = 400  # rules, weights and thresholds in a user's file
LIBRARIES = ("ale-py", "gymnasium", "numpy", "ocatari", "onnxruntime")


# ---- The vocabulary: what a plain rule may speak of ----

POSITION, OFFSET, DISTANCE, VELOCITY, SIZE, YES_NO = "position", "offset", "distance", "velocity", "size", "yes/no"
AIM = "aim"  # an offset to a place between or ahead of objects: good to steer by, and hard to read as anything else
RELATIVE = OFFSET, AIM, DISTANCE  # to the player


class Word(NamedTuple):
    feature: str
    kind: str
    subject: str  # the object that it tells of
    axis: str = ""


def vocabulary(objects: list[str]) -> list[Word]:
    """The player's own state, and the nearest object of each other class as the player sees it."""
    player, *others = objects
    words = [Word("joy_fire", YES_NO, player), Word(f"present({player})", YES_NO, player)]
    words.append(Word(f"heading({player})", VELOCITY, player, "x"))
    for axis in "xy":
        words.append(Word(f"{axis}({player})", POSITION, player, axis))
        words.append(Word(f"v{axis}({player})", VELOCITY, player, axis))
        words.append(Word(f"push_{axis}", VELOCITY, player, axis))

    classes = {class_of(player)}
    for other in others:
        if class_of(other) in classes:
            continue
        classes.add(class_of(other))
        second = f"{class_of(other)}2"
        words.append(Word(f"present({other})", YES_NO, other))
        words.append(Word(f"width({other})", SIZE, other))
        words.append(Word(f"distance({player},{other})", DISTANCE, other))
        for axis in "xy":
            words.append(Word(f"{axis}({other})", POSITION, other, axis))
            words.append(Word(f"v{axis}({other})", VELOCITY, other, axis))
            words.append(Word(f"d{axis}({player},{other})", OFFSET, other, axis))
            words.append(Word(f"abs_d{axis}({player},{other})", DISTANCE, other, axis))
            if second in objects:
                words.append(Word(f"gap_d{axis}({player},{other},{second})", AIM, other, axis))
            if "ball" in other.lower():  # of anything else, "where it will bounce to" explains nothing
                words.append(Word(f"bounce_d{axis}({player},{other})", AIM, other, axis))
    return words


# ---- Mutations. Each takes the rules of one list, and the control that they work. ----

Rules = tuple[Rule, ...]
Premise = tuple[Condition, ...]
Mutation = Callable[[Rules, str], Rules]


class Mutations:
    """Random changes that keep rules plain. Their numbers come from states of recent games, and so suit any game."""

    def __init__(self, problem: "Problem", rng: random.Random) -> None:
        self.problem = problem
        self.player = problem.player
        self.heading = Word(f"heading({self.player})", VELOCITY, self.player, "x")
        self.controls = problem.controls
        self.rng = rng

    def look_at(self, states: np.ndarray) -> None:
        self.states = states  # [SAMPLE, features]
        self.values = dict(zip(self.problem.focus.features, states.T, strict=True))
        self.words = list(filter(self.is_telling, self.problem.words))
        if not self.words:
            raise ValueError("no feature that is left ever changes; give --without fewer names")

    def is_telling(self, word: Word) -> bool:
        """A constant tells nothing, and an offset to something that stands still only repeats the player's position."""
        values = self.values[word.feature]
        if values.std() == 0:
            return False
        if word.kind in RELATIVE and word.axis:
            values = self.values[f"{word.axis}({word.subject})"]
        if word.kind != YES_NO:  # or a width would stand in for presence
            values = values[self.presence(word.subject)]
        return len(np.unique(values)) > 1

    def presence(self, subject: str) -> np.ndarray:
        """Whether the object is there, in each state."""
        return self.values[f"present({subject})"] > 0

    def attend(self, lists: Lists) -> None:
        """Choose the one object that the next change is about. Half of the time the rules speak of it already."""
        self.known = comparisons(tuple(rules.all_rules(lists)))
        used = rules.features_used(lists)
        others = [word for word in self.words if word.subject != self.player] or self.words
        familiar = [word for word in others if word.feature in used]
        if familiar and self.rng.random() < 0.5:
            others = familiar
        subjects = [word.subject for word in others]
        seen = {subject: 1 + self.presence(subject).sum() for subject in set(subjects)}  # what is rare matters less
        (self.subject,) = self.rng.choices(subjects, [seen[subject] for subject in subjects])
        self.topic = [word for word in self.words if word.subject in (self.player, self.subject)]
        self.topic += 2 * [word for word in self.topic if word.kind in RELATIVE]  # these matter most

    def total(self, terms: tuple[Term, ...]) -> np.ndarray:
        """A sum's value in each state."""
        return np.sum([weight * self.values[feature] for feature, weight in terms], axis=0)

    def scale(self, least: float, most: float) -> float:
        """A random size, as likely to be in any one octave as in another."""
        return least * (most / least) ** self.rng.random()

    def step(self, terms: tuple[Term, ...]) -> int:
        """A change to a threshold, to suit the spread of its sum."""
        size = math.ceil(self.total(terms).std() * self.scale(0.02, 1))
        return self.rng.choice([-size, size])

    def typical(self, word: Word) -> int:
        """A value that the feature takes. What is near matters most, so an offset leans to small values."""
        values = self.values[word.feature]
        count = 3 if word.kind in RELATIVE else 1
        draws = self.rng.choices(values[values != 0], k=count)
        return round(float(min(draws, key=abs)))

    def condition(self, word: Word, state: int) -> Condition:
        """One that holds in the given state, so that conditions made together can hold together."""
        value = self.values[word.feature][state]
        terms = (Term(word.feature),)
        if word.kind == YES_NO:
            return Condition(terms, YES if value else NO)
        about_sign = word.kind == VELOCITY or (word.kind == OFFSET and self.rng.random() < 0.4)
        threshold = 0 if about_sign else self.typical(word)
        return Condition(terms, ">" if value > threshold else "<", threshold)

    def near(self) -> Premise:
        """The object is close: on one axis, on both, or as the crow flies."""
        words = [word for word in dict.fromkeys(self.topic) if word.kind == DISTANCE]
        axes = self.rng.choice([["x"], ["y"], ["x", "y"], [""]])
        chosen = [word for word in words if word.axis in axes]
        close = []
        for word in chosen:
            pixels = round(self.scale(6, 40))
            close.append(Condition((Term(word.feature),), "<", pixels))
        for word in self.topic:
            if word.feature == f"present({self.subject})":  # an absent object's distance is 0
                close.append(Condition((Term(word.feature),), YES))
        return tuple(close)

    def lined_up(self) -> Premise:
        """No rule about some sum holds: the player has got to where those rules were steering."""
        if not self.known:
            return ()
        terms = self.rng.choice(self.known).terms
        return tuple(negated(condition) for condition in self.known if condition.terms == terms)

    def premise(self) -> Premise:
        """When to act: on anything, or when something is near."""
        state = self.rng.randrange(len(self.states))
        words = [word for word in self.topic if word.kind != AIM] or self.topic
        one = (self.condition(self.rng.choice(words), state),)
        another = (self.condition(self.rng.choice(words), state),)
        choices = [one, one, one + another, self.near(), self.near() + one]
        return self.rng.choice(choices) or one

    def ahead(self, word: Word) -> tuple[Term, ...]:
        """A position or offset as it is now, or as it will be if the player or the object keeps moving."""
        movers = (word.subject,) if word.kind == POSITION else (word.subject, self.player)
        velocities = [other for other in self.words if other.kind == VELOCITY and other.axis == word.axis]
        velocities = [velocity for velocity in velocities if velocity.subject in movers]
        if not velocities or self.rng.random() < 0.3:
            return (Term(word.feature),)
        velocity = self.rng.choice(velocities)
        pixels = self.scale(2, 16)
        steps = pixels / self.values[velocity.feature].std()
        steps = max(round(2 * steps), 1) / 2  # a whole number or a half
        closes = word.kind != POSITION and velocity.subject == self.player  # the player's motion shortens an offset
        return Term(word.feature), Term(velocity.feature, -steps if closes else steps)

    def insert(self, listed: Rules, new: Rules) -> Rules:
        """Anywhere before an OTHERWISE."""
        place = self.rng.randint(0, sum(bool(rule.conditions) for rule in listed))
        return listed[:place] + new + listed[place:]

    def pair(self, word: Word, control: str, centre: int, slack: int, guard: Premise, away: bool = False) -> Rules:
        """Two mirrored rules that bring a position or offset to within `slack` of `centre`, or `away` from it."""
        back, forth = CONTROLS[control]  # towards smaller and greater coordinates
        if word.kind == POSITION or away:
            back, forth = forth, back
        terms = (Term(word.feature),) if away else self.ahead(word)
        pair = (
            Rule((*guard, Condition(terms, ">", centre + slack)), forth),
            Rule((*guard, Condition(terms, "<", centre - slack)), back),
        )
        return tuple(rule for rule in pair if rule.action in self.controls[control])

    def steer(self, listed: Rules, control: str) -> Rules:
        """Move to a place or an object: always, or as an exception to the other rules."""
        words = []
        for word in self.topic:
            own_position = word.kind == POSITION and word.subject == self.player
            if word.axis == AXES[control] and (own_position or word.kind in (OFFSET, AIM)):
                words.append(word)
        if not words:
            return listed
        word = self.rng.choice(words)
        centre = self.typical(word) if word.kind == POSITION or self.rng.random() < 0.4 else 0
        slack = self.rng.choice([0, 1, 2, 4, 7, 10])
        if listed and self.rng.random() < 0.4:
            return self.pair(word, control, centre, slack, self.premise()) + listed
        pair = self.pair(word, control, centre, slack, ())
        return self.rng.choice([pair, self.insert(listed, pair)])

    def flee(self, listed: Rules, control: str) -> Rules:
        """Before all else, move away from an object that is near."""
        self.attend(())  # what is to be fled is seldom what the rules are after
        offsets = [word for word in self.topic if word.kind == OFFSET and word.axis == AXES[control]]
        if not offsets:
            return listed
        return self.pair(offsets[0], control, 0, 0, self.near(), away=True) + listed

    def face(self, listed: Rules, control: str) -> Rules:
        """Turn towards an object, and go no nearer."""
        offsets = [word for word in self.topic if word.kind == OFFSET and word.axis == "x"]
        if not offsets:
            return listed
        offset, heading = (Term(offsets[0].feature),), (Term(self.heading.feature),)
        pair: Rules = (
            Rule((Condition(offset, ">", 0), Condition(heading, "<", 0)), "RIGHT"),
            Rule((Condition(offset, "<", 0), Condition(heading, ">", 0)), "LEFT"),
        )
        pair = tuple(rule for rule in pair if rule.action in self.controls[control])
        return self.rng.choice([pair, pair + listed])

    def shoot(self, listed: Rules, control: str) -> Rules:
        """Press the button always or at times, and perhaps at every other step: many games ignore one that is held."""
        conditions = self.rng.choice([(), self.premise(), self.lined_up()])
        if "joy_fire" in [word.feature for word in self.words] and self.rng.random() < 0.6:
            conditions = Condition((Term("joy_fire"),), NO), *conditions
        return (Rule(conditions, "FIRE"),)

    def add_rule(self, listed: Rules, control: str) -> Rules:
        actions = [*self.controls[control], NOOP] if listed else self.controls[control]
        rule = Rule(self.premise(), self.rng.choice(actions))
        return self.rng.choice([(rule, *listed), self.insert(listed, (rule,))])

    def set_otherwise(self, listed: Rules, control: str) -> Rules:
        conditional = tuple(rule for rule in listed if rule.conditions)
        return *conditional, Rule((), self.rng.choice(self.controls[control]))

    def add_condition(self, listed: Rules, control: str) -> Rules:
        """To one rule, or to all of them."""
        extra = self.premise()[:1]
        chosen = listed if self.rng.random() < 0.3 else [self.rng.choice(listed)]
        longer = {rule: replace(rule, conditions=rule.conditions + extra) for rule in chosen}
        return tuple(longer.get(rule, rule) for rule in listed)

    def move_threshold(self, listed: Rules, control: str) -> Rules:
        """Of one condition; or of all on the same sum, together or apart."""
        chosen = self.rng.choice(comparisons(listed))
        step = self.step(chosen.terms)
        opposite_step = self.rng.choice([0, 0, step, -step])
        return with_steps(listed, chosen, step, opposite_step)

    def shift(self, lists: Lists) -> Lists:
        """Move every threshold on one sum alike, in all the lists: to aim elsewhere, and to fire there too."""
        chosen = self.rng.choice(self.known)
        step = self.step(chosen.terms)
        for i, rule_list in enumerate(lists):
            lists = with_list(lists, i, with_steps(rule_list.rules, chosen, step, step))
        return lists

    def look_ahead(self, listed: Rules, control: str) -> Rules:
        """Change how far a sum looks ahead, wherever it stands in the list."""
        old = self.rng.choice(comparisons(listed)).terms
        if len(old) == 2 and self.rng.random() < 0.5:
            place, velocity = old
            steps = round(2 * velocity.weight * self.scale(0.5, 2)) / 2 or velocity.weight
            return with_sum(listed, old, (place, Term(velocity.feature, steps)))
        for word in self.words:
            if word.feature == old[0].feature and word.kind in (POSITION, OFFSET, AIM):
                return with_sum(listed, old, self.ahead(word))
        return listed

    def leave(self, listed: Rules, control: str) -> Rules:
        return listed

    def delete(self, listed: Rules, control: str) -> Rules:
        return self.rng.choice(list(shortened(listed)))

    def large_moves(self, control: str) -> dict[Mutation, float]:
        """Those that can make a whole list, and how often to try each."""
        if control not in AXES:
            return {self.shoot: 4}
        if control == "horizontal" and self.heading in self.words:
            return {self.steer: 4, self.face: 3}
        return {self.steer: 4}

    def mutate(self, lists: Lists) -> Lists:
        """Change one list; more often a long one."""
        self.attend(lists)
        if self.known and self.rng.random() < 0.1:
            return self.shift(lists)
        chances = [1 + len(rule_list.rules) for rule_list in lists]
        (i,) = self.rng.choices(range(len(lists)), chances)
        name, listed = lists[i].name.lower(), lists[i].rules
        control = name if name in self.controls else self.rng.choice(list(self.controls))
        weights = self.large_moves(control) | {self.add_rule: 5, self.set_otherwise: 1}
        if control in AXES:
            weights |= {self.flee: 2}
        if listed:
            weights |= {self.add_condition: 2, self.delete: 1}
        if comparisons(listed):
            weights |= {self.move_threshold: 5, self.look_ahead: 3}
        (mutation,) = self.rng.choices(list(weights), list(weights.values()))
        return with_list(lists, i, mutation(listed, control))

    def fresh(self) -> Lists:
        """A policy with no parent. Most games pay nothing until several controls are worked at once."""
        self.attend(())
        lists = []
        for control in self.controls:
            weights = self.large_moves(control) | {self.set_otherwise: 1, self.add_rule: 0.5, self.leave: 0.5}
            (mutation,) = self.rng.choices(list(weights), list(weights.values()))
            listed = mutation((), control)
            lists.append(RuleList(control, listed))
            self.known += comparisons(listed)
        return tuple(lists)


def comparisons(listed: Rules) -> list[Condition]:
    return [condition for rule in listed for condition in rule.conditions if condition.op not in (YES, NO)]


def negated(condition: Condition) -> Condition:
    if condition.op in (">", ">="):
        return condition._replace(op="<", value=math.floor(condition.value) + 1)
    return condition._replace(op=">", value=math.ceil(condition.value) - 1)


def edited(listed: Rules, edit: Callable[[Condition], Condition]) -> Rules:
    return tuple(replace(rule, conditions=tuple(map(edit, rule.conditions))) for rule in listed)


def with_steps(listed: Rules, chosen: Condition, step: int, opposite_step: int) -> Rules:
    """Move the thresholds on a condition's sum: by `step` where they compare as it does, else by the other."""

    def moved(condition: Condition) -> Condition:
        change = step if condition.op == chosen.op else opposite_step
        if condition.terms != chosen.terms or condition.op in (YES, NO) or not change:
            return condition
        return condition._replace(value=round(condition.value + change))

    return edited(listed, moved)


def with_sum(listed: Rules, old: tuple[Term, ...], new: tuple[Term, ...]) -> Rules:
    def swapped(condition: Condition) -> Condition:
        return condition._replace(terms=new) if condition.terms == old else condition

    return edited(listed, swapped)


def with_list(lists: Lists, i: int, listed: Rules) -> Lists:
    return *lists[:i], lists[i]._replace(rules=listed), *lists[i + 1 :]


def omit(items: tuple, i: int) -> tuple:
    return items[:i] + items[i + 1 :]


def shortened(listed: Rules) -> Iterator[Rules]:
    """The list without each rule, without each condition, and without each look ahead."""
    for i in range(len(listed)):
        yield omit(listed, i)
    for i, rule in enumerate(listed):
        for j in range(len(rule.conditions)):
            shorter = replace(rule, conditions=omit(rule.conditions, j))
            later = listed[i + 1 :] if shorter.conditions else ()  # nothing can follow an OTHERWISE
            yield *listed[:i], shorter, *later
    for terms in dict.fromkeys(condition.terms for condition in comparisons(listed)):
        if len(terms) > 1:
            yield with_sum(listed, terms, terms[:-1])


def deletions(lists: Lists) -> Iterator[Lists]:
    for i, rule_list in enumerate(lists):
        for listed in shortened(rule_list.rules):
            yield with_list(lists, i, listed)


def extent(lists: Lists) -> np.ndarray:
    """Rules, conditions, and the most conditions in a rule."""
    lengths = [len(rule.conditions) for rule in rules.all_rules(lists)]
    return np.array([len(lengths), sum(lengths), max(lengths, default=0)])


def cost(lists: Lists) -> int:
    """How much there is to read."""
    size = rules.size(lists)
    return size["rules"] + size["numbers"]


# ---- What is known of each policy ----


@dataclass(eq=False)
class Candidate:
    lists: Lists
    family: int  # shared by all that descend from one policy with no parent
    returns: list[float] = field(default_factory=list)  # of whole games

    @cached_property
    def cost(self) -> int:
        return cost(self.lists)


class Population:
    """Every policy that has played a game to its end."""

    def __init__(self) -> None:
        self.members: dict[Lists, Candidate] = {}
        self.stalled: set[Lists] = set()
        self.noise = 0.0  # the standard deviation of a good policy's return
        self.price = 0.0  # of each rule, weight and threshold

    def add(self, candidate: Candidate, total: float) -> None:
        if candidate.lists not in self.stalled:
            self.members.setdefault(candidate.lists, candidate).returns.append(total)
        repeated = [member.returns for member in self.members.values() if len(member.returns) > 1]
        best = sorted(repeated, key=fmean)[-5:]
        if best:
            squares = sum(np.var(games) * len(games) for games in best)
            self.noise = math.sqrt(squares / sum(len(games) - 1 for games in best))
            worst = min(fmean(member.returns) for member in self.members.values())
            gain = fmean(best[-1]) - worst
            self.price = min(PRICE * self.noise, MOST_PRICE * gain)  # or wild returns would make every rule too dear

    def ban(self, lists: Lists) -> None:
        self.stalled.add(lists)
        self.members.pop(lists, None)

    def bound(self, member: Candidate, errors: float, further_games: int = 0) -> float:
        """The mean return, less the price of the rules, plus some standard errors."""
        error = self.noise / math.sqrt(len(member.returns) + further_games)
        return fmean(member.returns) - self.price * member.cost + errors * error

    def pessimistic(self, member: Candidate) -> float:
        return self.bound(member, -CAUTION)

    def ranking(self) -> list[Candidate]:
        """The best first, by a cautious estimate; of equals, the shortest."""
        shortest_first = sorted(self.members.values(), key=lambda member: member.cost)
        return sorted(shortest_first, key=self.pessimistic, reverse=True)

    def promising(self, playing: list[Candidate]) -> Candidate | None:
        """The policy with the best hope of being the best (an upper confidence bound), unless the leader is safe."""

        def optimistic(member: Candidate) -> float:
            return self.bound(member, 1, playing.count(member))

        ranking = self.ranking()
        uncertain = [member for member in ranking if len(member.returns) + playing.count(member) < MOST_GAMES]
        if not uncertain:
            return None
        leader = ranking[0]
        best = max(uncertain, key=optimistic)
        if best is leader or optimistic(best) > self.pessimistic(leader):
            return best
        return None


# ---- The race ----


@dataclass
class Game:
    candidate: Candidate
    racing: bool  # so it may be stopped early
    steps: int = 0
    total: float = 0.0
    rewarded_at: int = 0


class Race:
    """Asynchronous successive halving (Li et al. 2020): at each heat, the worse half of the children are stopped."""

    def __init__(self, rng: random.Random) -> None:
        self.rivals: dict[int, deque[float]] = {heat: deque(maxlen=RIVALS) for heat in HEATS}
        self.rng = rng

    def falls_behind(self, game: Game) -> bool:
        if game.steps not in self.rivals:
            return False
        rivals = self.rivals[game.steps]
        if game.rewarded_at > game.steps / 2:  # the idle set no standard, or never serving would beat losing
            rivals.append(game.total)
        elif game.steps == HEATS[0]:  # its first reward may be on its way
            return False
        if set(rivals) <= {game.total}:  # nothing tells them apart yet, as in Skiing before the finish
            return False
        ahead = sum(rival > game.total for rival in rivals)
        level = rivals.count(game.total)
        return ahead + level * self.rng.random() > len(rivals) / 2

    def finish(self, game: Game) -> None:
        """A game that is over keeps its return in the later heats."""
        for heat, rivals in self.rivals.items():
            if heat >= game.steps:
                rivals.append(game.total)


# ---- The search ----


class Search:
    def __init__(self, args: Args, problem: "Problem", population: Population, steps: int) -> None:
        self.args = args
        self.problem = problem
        self.focus = problem.focus
        self.population = population
        self.steps = steps
        self.rng = random.Random(f"{args.seed} {steps}")  # a resumed run tries new things
        self.mutations = Mutations(problem, self.rng)
        self.race = Race(self.rng)
        self.envs = VectorEnv(self.focus, EMULATORS, args.workers)
        self.envs.reset(seed=self.rng.getrandbits(31))
        self.recent = deque(self.first_states(self.random_actions), maxlen=SAMPLE)
        self.shown = self.first_states(self.advisers_actions) if problem.adviser else []  # these stay in the sample
        self.renew_sample()
        self.features, _ = self.envs.reset()
        self.games: dict[int, Game] = {}  # on each emulator that is in use
        self.fill()

    def random_actions(self, features: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Mostly the last ones again, since holding an action gets the player further."""
        new = self.rng.choices(range(len(self.focus.actions)), k=len(last))
        held = [self.rng.random() < 0.8 for _ in last]
        return np.where(held, last, new)

    def advisers_actions(self, features: np.ndarray, last: np.ndarray) -> np.ndarray:
        assert self.problem.adviser
        network, network_focus = self.problem.adviser
        chosen = network(features[:, : len(network_focus.features)])
        names = [network_focus.actions[action] for action in chosen]
        return np.array([self.focus.actions.index(name) for name in names])

    def first_states(self, player: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """The beginnings of a few games, to take the first numbers from."""
        features, _ = self.envs.reset()
        playing = slice(FIRST_GAMES)
        actions = np.full(EMULATORS, -1)  # paused
        actions[playing] = 0
        states = []
        for _ in range(FIRST_STEPS):
            actions[playing] = player(features[playing], actions[playing])
            features, *_ = self.envs.step(actions)
            states += list(features[playing])
        self.steps += len(states)
        return states

    def renew_sample(self) -> None:
        self.sample = np.array([*self.recent, *self.shown])  # [states, features]
        self.mutations.look_at(self.sample)
        if self.problem.adviser:
            self.advice = advice(*self.problem.adviser, self.focus, self.sample)

    def decisions(self, lists: Lists) -> np.ndarray:
        """The action in each state of the sample."""
        used = rules.features_used(lists)
        columns = [self.focus.features.index(feature) for feature in used]
        return self.problem.policy(lists)(self.sample[:, columns])

    def tidy(self, lists: Lists) -> Lists:
        """Without the parts that change no decision in the sample."""
        decisions = self.decisions(lists)
        for shorter in deletions(lists):
            if np.array_equal(self.decisions(shorter), decisions):
                return self.tidy(shorter)
        return lists

    def advised(self, lists: Lists) -> Lists:
        """Try mutations in turn, and keep those that bring the rules closer to the network."""

        def merit(lists: Lists) -> float:
            states = np.arange(len(self.sample))
            agreement = self.advice[states, self.decisions(lists)].mean()
            return agreement - ADVICE_PRICE * cost(lists)

        best = merit(lists)
        for _ in range(self.rng.choice([5, 25, 125])):
            child = self.mutations.mutate(lists)
            childs_merit = merit(child)
            if childs_merit > best and self.fits(child):
                lists, best = child, childs_merit
        return lists

    def progress(self) -> float:
        return self.steps / self.args.total_timesteps

    def choose_parent(self, ranking: list[Candidate]) -> Candidate | None:
        """One of the best of a good family. A new idea needs a few children before it can match a tuned one."""
        if self.problem.given and not ranking:
            return Candidate(self.problem.given, family=0)
        starts_afresh = not self.problem.given and self.rng.random() > self.progress() / FRESH_UNTIL
        if starts_afresh or not ranking:
            return None
        families = list(dict.fromkeys(member.family for member in ranking))
        breeding = round(FAMILIES ** max(0, 1 - self.progress() / FAMILIES_UNTIL))
        family = self.rng.choice(families[:breeding])
        relatives = [member for member in ranking if member.family == family]
        rank = int(self.rng.expovariate(0.8))  # mostly the first
        return relatives[rank % len(relatives)]

    def offspring(self, parent: Candidate | None) -> Lists:
        lists = parent.lists if parent else self.mutations.fresh()
        if self.problem.adviser and self.rng.random() < 0.5:  # the other half owes nothing to a bad adviser
            return self.advised(lists)
        if parent:
            for _ in range(self.rng.choice([1, 1, 2])):
                lists = self.mutations.mutate(lists)
        return lists

    def fits(self, lists: Lists) -> bool:
        """Within the limits or, where the user's own rules are not, no larger than those."""
        limits = self.args.max_rules, self.args.max_conditions, MOST_CONDITIONS
        return all(extent(lists) <= np.maximum(limits, extent(self.problem.given)))

    def is_new(self, lists: Lists) -> bool:
        playing = [game.candidate.lists for game in self.games.values()]
        return not (lists in self.population.members or lists in self.population.stalled or lists in playing)

    def child(self) -> Candidate:
        ranking = self.population.ranking()
        for _ in range(100):  # a tiny vocabulary may have no new policy left in it
            parent = self.choose_parent(ranking)
            lists = self.offspring(parent)
            if parent and cost(lists) > parent.cost and self.progress() > GROWTH_UNTIL:
                continue
            if parent and np.mean(self.decisions(lists) != self.decisions(parent.lists)) < LEAST_CHANGE:
                continue
            lists = self.tidy(lists)
            if self.fits(lists) and self.is_new(lists):
                return Candidate(lists, parent.family if parent else self.rng.getrandbits(31))
        idle = tuple(RuleList(control, ()) for control in self.problem.controls)
        return ranking[0] if ranking else Candidate(self.problem.given or idle, family=0)

    def next_game(self) -> Game | None:
        """For a free emulator. Only a child races; a known policy or a deletion plays to the end."""
        replaying = [game.candidate for game in self.games.values() if not game.racing]
        promising = self.population.promising(replaying)
        if self.progress() >= CHILDREN_UNTIL:
            return Game(promising, racing=False) if promising and self.progress() < 1 else None
        if self.problem.given and self.is_new(self.problem.given):
            return Game(Candidate(self.problem.given, family=0), racing=False)
        if promising and len(replaying) < REPLAYS:
            return Game(promising, racing=False)
        if self.progress() > GROWTH_UNTIL and self.population.members:
            leader = self.population.ranking()[0]
            untried = list(filter(self.is_new, deletions(leader.lists)))
            if untried:
                return Game(Candidate(self.rng.choice(untried), leader.family), racing=False)
        return Game(self.child(), racing=True)

    def fill(self) -> None:
        """Start games on the free emulators."""
        for emulator in range(EMULATORS):
            game = None if emulator in self.games else self.next_game()
            if game:
                self.games[emulator] = game

    def is_over(self, game: Game, reward: float, ended: bool) -> bool:
        """Count a step of a game, and record its result if that was its last."""
        game.steps += 1
        game.total += reward
        if reward:
            game.rewarded_at = game.steps
        idle = game.steps - game.rewarded_at
        if ended or idle >= relations.STALL_STEPS:  # where nobody can stall, a rally can still be endless
            self.population.add(game.candidate, game.total)
            if game.racing:
                self.race.finish(game)
            return True
        if idle >= STALL_SHARE * relations.stall_steps(self.focus.game):
            self.population.ban(game.candidate.lists)
            return True
        return game.racing and self.race.falls_behind(game)

    def step(self) -> None:
        """One step of every game."""
        actions = np.full(EMULATORS, -1)  # paused
        legal = tuple(self.focus.actions)
        for emulator, game in self.games.items():
            values = dict(zip(self.focus.features, self.features[emulator].tolist(), strict=True))
            actions[emulator] = rules.decide(game.candidate.lists, values, self.focus.game, legal)
        self.recent.append(self.features[self.rng.choice(list(self.games))])
        self.features, rewards, terminated, truncated, _ = self.envs.step(actions)
        self.steps += len(self.games)

        stopped = np.zeros(EMULATORS, bool)
        for emulator, game in list(self.games.items()):
            ended = terminated[emulator] or truncated[emulator]
            if self.is_over(game, rewards[emulator].item(), ended):
                stopped[emulator] = not ended  # one that ended has been reset already
                del self.games[emulator]
                self.fill()
        if stopped.any():
            self.features, _ = self.envs.reset(options={"reset_mask": stopped})


def advice(network: Network, network_focus: Focus, focus: Focus, states: np.ndarray) -> np.ndarray:
    """What each action is worth [states, actions]: how far its buttons are those that the network would press."""
    from scipy.special import softmax  # slow to import, and --help does not need it

    def buttons(actions: list[str]) -> np.ndarray:
        return np.array([[button in action for button in rules.BUTTONS] for action in actions])

    inputs = states[:, : len(network_focus.features)]  # the network's features come first
    chances = softmax(network.logits(inputs), axis=1) @ buttons(network_focus.actions)  # [states, buttons]
    keenness = (chances - chances.mean(0)) / (chances.std(0) + 0.01)  # or never to press would mostly be right
    return keenness @ buttons(focus.actions).T


# ---- Choosing the winner ----


def clearly_better(found: Returns, given: Returns) -> bool:
    """By two standard errors, and with no game cut off, or fewer than before."""
    if any(found.cut_off) and sum(found.cut_off) >= sum(given.cut_off):
        return False
    variance = sum(np.var(returns, ddof=1) / len(returns) for returns in (found, given))
    return bool(np.mean(found) - np.mean(given) > 2 * math.sqrt(variance))


def choose_winner(args: Args, problem: "Problem", population: Population) -> tuple[Lists, int]:
    """The leader, unless new games fail to show that it beats the user's rules; and the steps that those took."""
    finalists = [member.lists for member in population.ranking() if member.lists != problem.given]
    if not problem.given:
        if not finalists:
            raise ValueError("every policy that was tried has stalled; --resume with more --total-timesteps")
        return finalists[0], 0

    winner = finalists[0] if finalists else problem.given
    games = int(np.clip(args.total_timesteps // 50_000, 4, 12))
    seed = args.seed + relations.EVALUATION_SEEDS  # neither the search nor the final evaluation plays these
    given = problem.score(problem.policy(problem.given), games, seed, args.workers)
    found = problem.score(problem.policy(winner), games, seed, args.workers)
    print(f"Your rules. {given.summary()}")
    print(f"The best found. {found.summary()}")
    if not clearly_better(found, given):
        print(rules.to_text(RuleFile({}, winner)))
        print("Those are not clearly better, so your rules stay as they are.")
        winner = problem.given
    return winner, sum(given.lengths + found.lengths)


def without_each(lists: Lists) -> list[Lists]:
    policies = []
    for i, rule_list in enumerate(lists):
        for j in range(len(rule_list.rules)):
            policies.append(with_list(lists, i, omit(rule_list.rules, j)))
    return policies


class Pruned(NamedTuple):
    lists: Lists
    with_all: Returns
    without_each: list[Returns]
    steps: int  # that chose the rules


def prune(args: Args, problem: "Problem", winner: Lists, price: float) -> Pruned:
    """Delete the rules that new games do not miss."""
    seed = args.seed + 2 * relations.EVALUATION_SEEDS  # games that are played nowhere else
    played: dict[Lists, Returns] = {}

    def worth(lists: Lists) -> float:
        if lists not in played:
            played[lists] = problem.score(problem.policy(lists), TRIAL_GAMES, seed, args.workers)
        if any(played[lists].cut_off) and lists != winner:  # the deletion may have made it stall
            return -math.inf
        return fmean(played[lists]) - price * cost(lists)

    while True:
        best = max([*without_each(winner), winner], key=worth)  # of equals, the shorter
        if best == winner or problem.given:  # a user's rules have been judged as they are
            break
        winner = best

    steps = sum(sum(returns.lengths) for returns in played.values())
    without = [played[shorter] for shorter in without_each(winner)]
    return Pruned(winner, played[winner], without, 0 if problem.given else steps)


# ---- The problem that the arguments set ----


class Problem(NamedTuple):
    focus: Focus  # with every feature that the search needs
    player: str
    words: list[Word]
    controls: dict[str, list[str]]  # the actions that each list may press
    adviser: tuple[Network, Focus] | None
    given: Lists  # the user's rules, if any
    comment: str  # of their file

    def policy(self, lists: Lists) -> rules.Policy:
        """A function of just the features that the rules use."""
        file = RuleFile({"game": self.focus.game}, lists)
        return rules.Policy(file, rules.features_used(lists), self.focus.actions)

    def score(self, policy: rules.Policy, games: int, seed: int, workers: int | None) -> Returns:
        focus = replace(self.focus, features=policy.features)
        return relations.score(focus, policy, games, seed, workers)

    def file(self, lists: Lists, folder: Path, seed: int) -> RuleFile:
        header = {key: value for key, value in self.focus.saved_in(folder).items() if value}
        written = tuple(rule_list for rule_list in lists if rule_list.rules or rule_list.comment)
        return RuleFile(header | {"seed": seed}, written, self.comment)


def names_in(feature: str, objects: list[str]) -> set[str]:
    """All that --without may call it by: itself, its relation, its objects and their classes."""
    relation, arguments = relations.parse(feature, objects)
    return {feature, relation, *arguments, *map(class_of, arguments)}


def allowed_controls(game: str, forbidden: list[str]) -> dict[str, list[str]]:
    pressable = {relations.player_name(game, action) for action in relations.legal_actions(game)}
    controls = {}
    for control, buttons in CONTROLS.items():
        allowed = [button for button in buttons if button in pressable and button not in forbidden]
        if allowed:
            controls[control] = allowed
    return controls


def starting_rules(own: Lists, controls: dict[str, list[str]], unwanted: set[str], forbidden: list[str]) -> Lists:
    """The user's lists, and an empty one for each control that has none."""
    if cost(own) > MOST_COST:
        raise ValueError(f"it has over {MOST_COST} rules and numbers; give --policy the network that it came from")
    for rule in rules.all_rules(own):
        used = {term.feature for condition in rule.conditions for term in condition.terms}
        if used & unwanted or any(button in rule.action for button in forbidden):
            raise ValueError(f"{rule.place} uses what --without or --forbid rules out; delete it first")
    names = [rule_list.name.lower() for rule_list in own]
    return own + tuple(RuleList(control, ()) for control in controls if control not in names)


def pose(args: Args) -> Problem:
    changes = {name: getattr(args, name) for name in relations.Variant._fields}
    policy = None
    if args.policy:
        policy, focus, _ = relations.load_policy(args.policy, args.game, args.detector, **changes)
    elif args.game:
        focus = relations.make_focus(args.game, detector=args.detector, **changes)
    else:
        raise ValueError("give --game, or a --policy")
    objects = relations.Env(focus).batch.names
    words = vocabulary(objects)
    needed = focus.features if policy else []
    features = needed + [word.feature for word in words if word.feature not in needed]

    names = {feature: names_in(feature, objects) for feature in features}
    known = sorted(set(objects).union(*names.values()))
    left_out = {rules.choose(name.replace(" ", ""), known, "name in --without") for name in args.without}
    unwanted = {feature for feature in features if names[feature] & left_out}
    words = [word for word in words if word.feature not in unwanted]
    forbidden = [rules.choose(name, rules.BUTTONS, "button in --forbid") for name in args.forbid]
    controls = allowed_controls(focus.game, forbidden)
    if not (words and controls):
        raise ValueError("--without and --forbid leave nothing to make a rule of")

    given: Lists = ()
    comment = ""
    if isinstance(policy, rules.Policy):
        with rules.at(args.policy):
            given = starting_rules(policy.file.lists, controls, unwanted, forbidden)
        comment = policy.file.comment
    adviser = (policy, focus) if isinstance(policy, Network) else None
    actions = list(relations.legal_actions(focus.game))
    focus = replace(focus, features=features, actions=actions)
    return Problem(focus, objects[0], words, controls, adviser, given, comment)


# ---- Files ----


def save_search(out: Path, args: Args, population: Population, figures: dict[str, Any]) -> None:
    def text(lists: Lists) -> str:
        return rules.to_json(RuleFile({}, lists))

    members = population.members.values()
    saved = {
        "format": 1,
        "args": asdict(args),
        "figures": figures,
        "returns": {text(member.lists): member.returns for member in members},
        "families": [member.family for member in members],
        "stalled": sorted(map(text, population.stalled)),
    }
    write_file(out / "search.json", json.dumps(saved, indent=1, default=str).encode())


def load_search(out: Path) -> tuple[dict[str, Any], Population, dict[str, Any]]:
    """A run's settings, population and figures."""
    path = out / "search.json"
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != 1:
            raise ValueError(f"it has format {saved['format']!r}, and this release reads the number 1")
        population = Population()
        families = saved.get("families", [0] * len(saved["returns"]))
        for (text, returns), family in zip(saved["returns"].items(), families, strict=True):
            candidate = Candidate(rules.from_json(text).lists, int(family))
            for total in returns:
                population.add(candidate, float(total))
        for text in saved["stalled"]:
            population.ban(rules.from_json(text).lists)
        return dict(saved["args"]), population, dict(saved["figures"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a search that can be resumed: {error}") from None


def saved_settings(out: str | Path | None) -> dict[str, Any]:
    if not out:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    settings, _, _ = load_search(Path(out))
    for name in "without", "forbid":
        settings[name] = tuple(settings[name])
    return settings | {"workers": None}


def save_rules(out: Path, file: RuleFile) -> None:
    write_file(out / "rules.txt", rules.to_text(file).encode())
    write_file(out / "rules.json", rules.to_json(file).encode())


def save_smaller(out: Path, args: Args, problem: Problem, population: Population, winner: Lists) -> None:
    """For each number of rules below the winner's, the best policy that the search met."""
    folder = out / "smaller"
    folder.mkdir(exist_ok=True)
    for outdated in folder.glob("rules-*.txt"):
        outdated.unlink()
    best: dict[int, Lists] = {}
    for member in population.ranking():
        count = len(rules.all_rules(member.lists))
        best.setdefault(count, member.lists)
    for count, lists in best.items():
        if 0 < count < rules.size(winner)["rules"]:
            text = rules.to_text(problem.file(lists, folder, args.seed))
            write_file(folder / f"rules-{count}.txt", text.encode())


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


def train(args: Args, problem: Problem, out: Path) -> tuple[Population, dict[str, Any]]:
    from tensorboard.summary import Writer  # slow to import, and --help does not need it

    population = Population()
    figures: dict[str, Any] = {"steps": 0, "train_seconds": 0.0, "curve": []}
    figures["fingerprint"] = problem.focus.fingerprint
    if args.resume:
        _, population, figures = load_search(out)
    if figures["steps"] >= CHILDREN_UNTIL * args.total_timesteps:  # it was stopped with nothing left to try
        return population, figures
    start = time.perf_counter() - figures["train_seconds"]
    search = Search(args, problem, population, figures["steps"])
    with (
        contextlib.closing(search.envs),
        contextlib.closing(Writer(str(out))) as writer,
        tqdm(total=args.total_timesteps, initial=search.steps, unit="step", unit_scale=True) as bar,
    ):
        while search.games:
            for _ in range(ROUND):
                if search.games:
                    search.step()
            search.renew_sample()
            bar.update(min(search.steps, args.total_timesteps) - bar.n)
            seconds = time.perf_counter() - start
            if search.games and seconds < figures["train_seconds"] + SAVE_SECONDS:
                continue

            # Report and save.
            if population.members:
                leader = population.ranking()[0]
                returns, size = list(leader.returns), rules.size(leader.lists)
                figures["curve"].append({"steps": search.steps, "returns": returns})
                writer.add_scalar("eval/episodic_return", np.mean(returns), search.steps)
                writer.add_scalar("rules/numbers", size["numbers"], search.steps)
                bar.set_postfix_str(f"{size['rules']} rules score {np.mean(returns):.1f} in {len(returns)} games")
                save_rules(out, problem.file(problem.given or leader.lists, out, args.seed))  # yours stay until beaten
            figures |= {"steps": search.steps, "train_seconds": seconds}
            save_search(out, args, population, figures)
    return population, figures


def describe(policy: rules.Policy, without: list[Returns]) -> list[dict[str, Any]]:
    """For each rule of a policy that has played: how often it decided, and the returns without it."""
    trials = iter(without)
    parts = []
    for rule_list, fired in zip(policy.file.lists, policy.fired, strict=False):
        shares = fired / max(fired.sum(), 1)
        for rule, share in zip(rule_list.rules, shares, strict=False):
            returns = next(trials)
            parts.append({"rule": rules.rule_text(rule), "share": share, "without": returns.figures()})
    return parts


def note(part: dict[str, Any]) -> str:
    without = part["without"]
    score = "games are cut off" if any(without["cut_off"]) else f"{np.mean(without['returns']):.1f}"
    return f"decides {part['share']:4.0%}; without it, {score}"


def check(args: Args) -> None:
    limits = {
        "max_rules": (1, 100),
        "max_conditions": (0, 300),
        "total_timesteps": (2000, math.inf),
        "eval_episodes": (0, relations.MAX_ENVS),
        "seed": (0, math.inf),
        "workers": (0, 1024),
    }
    for name, (least, most) in limits.items():
        value = getattr(args, name) or 0
        if not least <= value <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be between {least} and {most}")


def check_resume(args: Args, problem: Problem, out: Path) -> None:
    """The recorded returns hold only for the same game, seen through the same detector, wherever that is now."""
    saved = Args(resume=True, out=out)
    for name in "policy", "game", "without", "forbid", "max_rules", "max_conditions", *relations.Variant._fields:
        if getattr(args, name) != getattr(saved, name):
            raise ValueError(f"{out} was searched with {name} = {getattr(saved, name)}, which cannot change")
    _, _, figures = load_search(out)
    if figures.get("fingerprint") != problem.focus.fingerprint:
        raise ValueError(f"{out} was searched with another detector or classifier, which cannot change")


def main(args: Args) -> None:
    check(args)
    problem = pose(args)
    if args.resume and args.out:
        check_resume(args, problem, args.out)

    game = problem.focus.game
    out = args.out or Path("runs") / f"{game}__refine_rules__{args.seed}__{time.time_ns() // 1_000_000}"
    unwanted = [] if args.resume else ["search.json", "rules.txt", "rules.json", "results.json"]
    with claim_folder(out, *unwanted):
        (out / "results.json").unlink(missing_ok=True)
        print(f"{game}: writing the best rules so far to {out / 'rules.txt'}")
        population, figures = train(args, problem, out)
        start = time.perf_counter()
        winner, steps = choose_winner(args, problem, population)
        winner, with_all, without, pruning_steps = prune(args, problem, winner, population.price)
        figures["steps"] += steps + pruning_steps
        figures["train_seconds"] += time.perf_counter() - start

        file = problem.file(winner, out, args.seed)
        save_rules(out, file)
        save_smaller(out, args, problem, population, winner)
        policy = problem.policy(winner)
        returns = problem.score(policy, args.eval_episodes, args.seed, args.workers)
        parts = describe(policy, without) if returns else []
        save_results(out, args, **rules.size(winner), **returns.figures(), parts=parts, **figures)
    print(rules.to_text(file, [note(part) for part in parts]))
    if returns:
        print(f"The scores without a rule are of {TRIAL_GAMES} games, which give {fmean(with_all):.1f} with them all.")
        print(returns.summary())
    print(f"Next: python play.py --policy {quote(out / 'rules.txt')} --gif")


def parse_args() -> Args:
    """First the flags that find a run to resume, and then all of them, with its settings as the defaults."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    given, _ = parser.parse_known_args()
    return tyro.cli(Args, default=Args(**vars(given)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    threading.excepthook = lambda _: None  # TensorBoard's thread hands its errors to this one, which reports them
    try:
        main(parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If the search had begun, continue with --resume --out, and the folder named above.")
