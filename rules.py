"""The rule language: read, check, print, run and export IF/THEN rules. It knows no emulator.

    python rules.py --policy pretrained/Pong/rules.json                    # check the rules, and print them
    python rules.py --policy pretrained/Pong/rules.txt --out policy.py     # convert to .txt, .json or .py

Takes under a second. Needs no sibling file.

    game: Boxing

    [vertical]
    # Keep level with the enemy, and brake early.
    IF dy(Player,Enemy) - 3 vy(Player) > 4 THEN DOWN
    OTHERWISE UP

    [button]
    IF abs_dx(Player,Enemy) < 30 AND NOT joy_fire THEN FIRE

In each list the first rule that holds decides, and with none the list presses nothing. What the lists decide is
pressed together; where the game has no such combination, the earlier list wins.
"""

import contextlib
import difflib
import json
import operator
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro


@dataclass
class Args:
    """Check a rule file, and print or convert it."""

    policy: Path
    """a rules.txt or a rules.json"""
    out: Path | None = None
    """the file to write: .txt for people, .json for programs, or .py for a function (default: print the text)"""


FORMAT = 2
MAX_BYTES = 50_000_000  # over ten times the longest of eclaire.py's lists
NOOP = "NOOP"
BUTTONS = ("UP", "DOWN", "RIGHT", "LEFT", "FIRE")  # an action's name is its buttons, in this order
MOVES = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
ACTIONS = (NOOP, "FIRE", *MOVES, *(move + "FIRE" for move in MOVES))
# Where ALE's names mislead: what a player would call an action, and ALE's name for it.
ALE_NAMES = {"Pong": {"UP": "RIGHT", "DOWN": "LEFT", "UPFIRE": "RIGHTFIRE", "DOWNFIRE": "LEFTFIRE"}}

# What may stand above the rules, and its type. The last four describe a changed game.
HEADER = {"format": int, "game": str, "detector": str, "fingerprint": str, "seed": int}
VARIANT = {"mode": int, "difficulty": int, "sticky": float, "modification": str}


# ---- The language ----

COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
YES, NO = "yes", "no"  # in place of a comparison: a yes/no feature, and its negation


class Term(NamedTuple):
    feature: str
    weight: float = 1


class Condition(NamedTuple):
    """A weighted sum of features, against a value."""

    terms: tuple[Term, ...]
    op: str
    value: float = 0


@dataclass(frozen=True)
class Rule:
    """With no conditions it always holds, and is written OTHERWISE."""

    conditions: tuple[Condition, ...]
    action: str
    comment: str = ""
    place: str = field(default="", compare=False)  # such as "line 7", for errors


class RuleList(NamedTuple):
    name: str
    rules: tuple[Rule, ...]
    comment: str = ""


Lists = tuple[RuleList, ...]  # a whole policy


class RuleFile(NamedTuple):
    header: dict[str, Any]  # the keys of HEADER, and `variant`; format 1 also has `features` and `actions`
    lists: Lists
    comment: str = ""


def all_rules(lists: Lists) -> list[Rule]:
    return [rule for rule_list in lists for rule in rule_list.rules]


def all_conditions(lists: Lists) -> list[Condition]:
    return [condition for rule in all_rules(lists) for condition in rule.conditions]


def features_used(lists: Lists) -> list[str]:
    names = [term.feature for condition in all_conditions(lists) for term in condition.terms]
    return list(dict.fromkeys(names))


def size(lists: Lists) -> dict[str, int]:
    """An OTHERWISE counts as a rule, and every weight and threshold as a number."""
    conditions = all_conditions(lists)
    numbers = sum(len(condition.terms) + 1 for condition in conditions)
    return {"rules": len(all_rules(lists)), "conditions": len(conditions), "numbers": numbers}


# ---- Running ----


def holds(condition: Condition, values: dict[str, float]) -> bool:
    total = 0.0
    for feature, weight in condition.terms:
        total += weight * values[feature]
    if condition.op in (YES, NO):
        return (total > 0) == (condition.op == YES)
    return COMPARISONS[condition.op](total, condition.value)


def decide(lists: Lists, values: dict[str, float], game: str, actions: tuple[str, ...]) -> int:
    """What rules mean: the index of the action in one state. Policy is quicker for many states or many rules."""
    action = NOOP
    for rule_list in lists:
        for rule in rule_list.rules:
            if all(holds(condition, values) for condition in rule.conditions):
                pressed = ALE_NAMES.get(game, {}).get(rule.action, rule.action)
                action = together(action, pressed, actions)
                break
    return actions.index(action)


@cache
def together(first: str, second: str, actions: tuple[str, ...]) -> str:
    """Two actions pressed at once or, if the game has no such action, the first."""
    both = "".join(button for button in BUTTONS if button in first + second)
    return both if both in actions else first


@cache
def combinations(actions: tuple[str, ...]) -> np.ndarray:
    """`together` as a table of indices: [first, second]."""
    table = np.zeros((len(actions), len(actions)), int)
    for i, first in enumerate(actions):
        for j, second in enumerate(actions):
            table[i, j] = actions.index(together(first, second, actions))
    return table


def sparse(rows: list[list[tuple[int, float]]], columns: int) -> Any:
    """A matrix from each row's columns and values. They keep their order, so sums round as in an export."""
    from scipy.sparse import csr_array  # slow to import, and --help does not need it

    indices = [column for row in rows for column, _ in row]
    values = [value for row in rows for _, value in row]
    starts = np.cumsum([0, *map(len, rows)])
    return csr_array((np.array(values, float), indices, starts), (len(rows), columns))


class Policy:
    """Rules as a function from features [games, features] to the indices of actions [games].

    Two sparse products try every rule at once, since eclaire.py's lists run to thousands.
    """

    def __init__(self, file: RuleFile, features: list[str], actions: list[str]) -> None:
        self.file = file
        self.features = features
        self.actions = actions
        lists = [closed(rule_list.rules) for rule_list in file.lists] or [closed(())]
        rules = [rule for listed in lists for rule in listed]
        conditions = [condition for rule in rules for condition in rule.conditions]

        # Every condition becomes `sum > value`, or its negation. For < and >=, both sides change sign.
        column = {name: i for i, name in enumerate(features)}
        sums, values, negated = [], [], []
        for terms, op, value in conditions:
            sign = -1 if op in ("<", ">=") else 1
            sums.append([(column[feature], sign * weight) for feature, weight in terms])
            values.append(sign * value)
            negated.append(op in ("<=", ">=", NO))
        self.weights = sparse(sums, len(features))  # [conditions, features]
        self.values = np.array(values, float)[:, None]
        self.negated = np.array(negated, bool)[:, None]

        numbers = iter(range(len(conditions)))
        members = [[(next(numbers), 1.0) for _ in rule.conditions] for rule in rules]
        self.members = sparse(members, len(conditions)).astype(bool)  # [rules, conditions]
        ends = np.cumsum([len(listed) for listed in lists]).tolist()
        self.spans = list(zip([0, *ends], ends, strict=False))  # each list's rows
        names = [choose(ale_name(file, rule.action), actions, "action") for rule in rules]
        self.then = np.array([actions.index(name) for name in names])
        self.fired = [np.zeros(len(listed), int) for listed in lists]  # how often each rule has decided
        self.together = combinations(tuple(actions))

    def holds(self, features: np.ndarray) -> np.ndarray:
        """Whether each condition holds: [conditions, games]."""
        return (self.weights @ features.T > self.values) != self.negated

    def deciding(self, features: np.ndarray) -> list[np.ndarray]:
        """For each list, the index [games] of the rule that decides. One past its last rule means none."""
        fails = self.members @ ~self.holds(features)  # [rules, games]
        return [fails[start:end].argmin(0) for start, end in self.spans]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        decisions = []
        for i, deciding in enumerate(self.deciding(features)):
            np.add.at(self.fired[i], deciding, 1)
            start, _ = self.spans[i]
            decisions.append(self.then[start + deciding])
        action, *others = decisions
        for other in others:
            action = self.together[action, other]
        return action


def closed(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """A list in which some rule always holds."""
    if rules and not rules[-1].conditions:
        return rules
    return *rules, Rule((), NOOP)


def ale_name(file: RuleFile, action: str) -> str:
    game = file.header.get("game", "").strip().lower()
    game = game.removeprefix("ale/").removesuffix("-v5")
    return ALE_NAMES.get(game.capitalize(), {}).get(action, action)


# ---- Printing ----


def number_text(number: float) -> str:
    """The shortest text that reads back as the same number."""
    return repr(float(number)).removesuffix(".0")


def sum_text(terms: tuple[Term, ...]) -> str:
    words = []
    for feature, weight in terms:
        words.append("-" if weight < 0 else "+")
        if abs(weight) != 1:
            words.append(number_text(abs(weight)))
        words.append(feature)
    return " ".join(words).removeprefix("+ ")


def condition_text(condition: Condition) -> str:
    total = sum_text(condition.terms)
    if condition.op == YES:
        return total
    if condition.op == NO:
        return f"NOT {total}"
    return f"{total} {condition.op} {number_text(condition.value)}"


def rule_text(rule: Rule) -> str:
    if not rule.conditions:
        return f"OTHERWISE {rule.action}"
    premise = " AND ".join(map(condition_text, rule.conditions))
    return f"IF {premise} THEN {rule.action}"


def comment_lines(comment: str) -> list[str]:
    return [f"# {line}".rstrip() for line in comment.splitlines()]


def settings(header: dict[str, Any]) -> dict[str, Any]:
    """What a file of today's format says above its rules."""
    return {key: header[key] for key in ("game", "detector", "fingerprint", "seed", "variant") if key in header}


def to_text(file: RuleFile, notes: Sequence[str] = ()) -> str:
    """The contents of a rules.txt. `notes`, one for each rule, stand beside the rules as comments."""
    lines = comment_lines(file.comment)
    header = settings(file.header)
    variant = header.pop("variant", {})
    for key, value in (header | variant).items():
        is_bare = re.fullmatch(r"[\w./-]+", str(value))
        lines.append(f"{key}: {value if is_bare else json.dumps(value)}")

    width = max((len(rule_text(rule)) for rule in all_rules(file.lists)), default=0)
    remaining = iter(notes)
    for name, rules, comment in file.lists:
        lines += ["", *comment_lines(comment)]
        if name:
            lines.append(f"[{name}]")
        for rule in rules:
            lines += comment_lines(rule.comment)
            note = next(remaining, "")
            lines.append(f"{rule_text(rule):{width}}  # {note}" if note else rule_text(rule))
    return "\n".join(lines).strip() + "\n"


def to_json(file: RuleFile) -> str:
    """The contents of a rules.json, with a rule on each line."""

    def without_blanks(**table: Any) -> dict[str, Any]:
        return {key: value for key, value in table.items() if value != ""}

    def opening(table: dict[str, Any]) -> str:
        return json.dumps(table).removesuffix("}")

    lists = []
    for name, rules, comment in file.lists:
        lines = []
        for rule in rules:
            premise = [condition_json(condition) for condition in rule.conditions]
            table = {"if": premise, "then": rule.action} | without_blanks(comment=rule.comment)
            lines.append(f"\n  {json.dumps(table)}")
        start = opening({"name": name} | without_blanks(comment=comment))
        lists.append(f'\n {start}, "rules": [{",".join(lines)}]}}')
    start = opening(without_blanks(format=FORMAT, **settings(file.header), comment=file.comment))
    return f'{start}, "lists": [{",".join(lists)}\n]}}\n'


def condition_json(condition: Condition) -> dict[str, Any]:
    if condition.op in (YES, NO):
        return {condition.op: condition.terms[0].feature}
    return {"terms": dict(condition.terms), "op": condition.op, "value": condition.value}


def to_python(file: RuleFile, actions: Sequence[str] = ACTIONS) -> str:
    """A function with no imports. Names enter only through repr(), so that nothing in a rule file becomes code."""
    lines = [
        f"def policy(f, actions={tuple(actions)!r}):",
        '    """The action to take, as ALE names it. `f` maps features to values; `actions` are the legal ones."""',
        "    decisions = []",
    ]
    for rule_list in file.lists:
        lines += ["", "    def decide():"]
        *rules, otherwise = closed(rule_list.rules)
        for rule in rules:
            lines.append(f"        if {' and '.join(map(condition_python, rule.conditions))}:")
            lines.append(f"            return {ale_name(file, rule.action)!r}")
        lines.append(f"        return {ale_name(file, otherwise.action)!r}")
        lines += ["", "    decisions.append(decide())"]
    lines += [
        "",
        f"    action, *others = decisions or [{NOOP!r}]",
        "    for other in others:",
        f"        both = ''.join(button for button in {BUTTONS!r} if button in action + other)",
        "        if both in actions:",
        "            action = both",
        "    return action",
    ]
    return "\n".join(lines) + "\n"


def condition_python(condition: Condition) -> str:
    total = " + ".join(f"{weight!r} * float(f[{feature!r}])" for feature, weight in condition.terms)
    op = {YES: ">", NO: "<="}.get(condition.op, condition.op)
    return f"{total} {op} {condition.value!r}"


# ---- Checking ----


@contextlib.contextmanager
def at(place: object) -> Iterator[None]:
    """Begin any error with the place where it was found."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def choose(name: str, known: Iterable[str], what: str) -> str:
    """The known name that `name` spells in any letter case, or an error that suggests the nearest ones."""
    spellings = {spelling.lower(): spelling for spelling in known}
    if name.lower() not in spellings:
        nearest = difflib.get_close_matches(name.lower(), spellings, cutoff=0)
        suggestions = ", ".join(spellings[match] for match in nearest)
        raise ValueError(f"unknown {what} {name!r}; the nearest are {suggestions}")
    return spellings[name.lower()]


def finite(number: Any) -> float:
    if type(number) not in (int, float) or not abs(number) < 1e30:
        raise ValueError(f"{json.dumps(number)[:40]} is not a finite number, without quotes")
    number = float(number)
    return int(number) if number.is_integer() else number


def merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Each feature once."""
    weights: dict[str, float] = {}
    for feature, weight in terms:
        weights[feature] = finite(weights.get(feature, 0) + weight)
    return tuple(map(Term._make, weights.items()))


Speller = Callable[[str], str]


def respell(lists: Lists, feature: Speller, action: Speller) -> Lists:
    """Pass every name through a function that checks it, and returns its proper spelling."""

    @cache  # a long list has few different sums
    def respelt(terms: tuple[Term, ...]) -> tuple[Term, ...]:
        return merged(Term(feature(name), weight) for name, weight in terms)

    result = []
    for rule_list in lists:
        rules = []
        for rule in rule_list.rules:
            with at(rule.place):
                conditions = []
                for terms, op, value in rule.conditions:
                    conditions.append(Condition(respelt(terms), op, value))
                rules.append(replace(rule, conditions=tuple(conditions), action=action(rule.action)))
        result.append(rule_list._replace(rules=tuple(rules)))
    return tuple(result)


def check_lists(lists: Lists) -> None:
    for name, count in Counter(rule_list.name.lower() for rule_list in lists).items():
        if count > 1:
            raise ValueError(f"there are {count} lists called [{name}]; join or rename them")
    for rule_list in lists:
        for before, rule in zip(rule_list.rules, rule_list.rules[1:], strict=False):
            if not before.conditions:
                raise ValueError(f"{rule.place}: no rule after OTHERWISE can decide; move it up, or start a [list]")


# ---- Reading rules.txt ----

NUMBER = r"(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?"
FEATURE = r"(?!(?:AND|NOT|THEN)\b)[a-z_]\w*+(?: ?\([\w, ]*+\))?"
TERM = re.compile(rf" ?(?P<sign>[-+]?) ?(?:(?P<weight>{NUMBER}) ?\*? ?)?(?P<feature>{FEATURE})", re.IGNORECASE)
CODE = re.compile(r'(?:"(?:\\.|[^"\\])*+"?|[^#])*+')  # a line up to its comment; a # in quotes does not start one


def parse_sum(text: str) -> tuple[Term, ...]:
    """`dy(Player,Ball) - 3 vy(Player)` as its terms."""
    terms: list[Term] = []
    position = 0
    while position < len(text) or not terms:
        match = TERM.match(text, position)
        if not match or (terms and not match["sign"]):
            rest = text[position:].strip()[:40]
            raise ValueError(f"cannot read {rest!r}; a sum looks like dy(Player,Ball) - 3 vy(Player)")
        weight = float(match["sign"] + (match["weight"] or "1"))
        terms.append(Term(match["feature"].replace(" ", ""), weight))
        position = match.end()
    return merged(terms)


def parse_condition(text: str) -> Condition:
    left, *comparison = (part.strip() for part in re.split(r"([<>=!]+)", text, maxsplit=1))
    if not comparison:
        match = re.fullmatch(rf"(NOT )?({FEATURE})", left, re.IGNORECASE)
        if not match:
            raise ValueError(f"{left[:40]!r} is not a yes/no feature, or a sum compared by {', '.join(COMPARISONS)}")
        return Condition(parse_sum(match[2]), NO if match[1] else YES)
    op, right = comparison
    if op not in COMPARISONS:
        raise ValueError(f"{op[:40]} is not one of {', '.join(COMPARISONS)}")
    if not re.fullmatch(rf"[-+]? ?{NUMBER}", right, re.IGNORECASE):
        raise ValueError(f"expected one number after {op}, then AND or THEN, but found {right[:40]!r}")
    return Condition(parse_sum(left), op, finite(float(right.replace(" ", ""))))


def parse_rule(text: str) -> Rule:
    first, _, rest = " ".join(text.split()).partition(" ")
    if choose(first, ["IF", "OTHERWISE"], "start of a rule") == "OTHERWISE":
        conditions, action = [], rest
    else:
        *premises, action = re.split(r"\bTHEN\b", rest, flags=re.IGNORECASE)
        if len(premises) != 1:
            raise ValueError("a rule stands on one line, and has one THEN")
        conditions = [parse_condition(part) for part in re.split(r"\bAND\b", premises[0], flags=re.IGNORECASE)]
    if not re.fullmatch(r"\w+", action.strip()):
        raise ValueError(f"a rule ends with one action, such as UP or UPFIRE, not {action.strip()[:40]!r}")
    return Rule(tuple(conditions), action.strip())


def parse_setting(text: str, header: dict[str, Any]) -> None:
    """Add a line such as `game: Pong` to the header."""
    key, _, value = (part.strip() for part in text.partition(":"))
    types = HEADER | VARIANT
    key = choose(key, types, "setting")
    table = header.setdefault("variant", {}) if key in VARIANT else header
    if key in table:
        raise ValueError(f"{key} is given twice")
    try:
        unquoted = json.loads(value) if value.startswith('"') else value
        converted = types[key](unquoted)
        table[key] = finite(converted) if types[key] is float else converted
    except ValueError:
        raise ValueError(f"{key} cannot be {value[:40]!r}") from None
    if key == "format" and header.pop(key) != FORMAT:
        raise ValueError(f"it has format {value}, and this release reads rules.txt of format {FORMAT}")


def from_text(text: str) -> RuleFile:
    """A comment belongs to the rule or [list] on its line, or else to the next. The others belong to the file."""
    header: dict[str, Any] = {}
    lists: list[tuple[str, list[Rule], str]] = []
    file_comments: list[str] = []
    comments: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        code = CODE.findall(line)[0]
        if code != line:
            comment = line.removeprefix(code + "#")
            comments.append(comment.removeprefix(" ").rstrip())
        code = code.strip()
        if not code:
            continue
        place, comment = f"line {number}", "\n".join(comments).strip("\n")
        with at(place):
            if re.match(r"\w+\s*:", code):
                parse_setting(code, header)
                file_comments += comments
            elif code.startswith("["):
                name = list_name(code[1:].removesuffix("]"))
                lists.append((name, [], comment))
            else:
                lists = lists or [("", [], "")]  # a lone list needs no name
                _, rules, _ = lists[-1]
                rules.append(replace(parse_rule(code), comment=comment, place=place))
        comments = []
    whole = tuple(RuleList(name, tuple(rules), comment) for name, rules, comment in lists)
    return RuleFile(header, whole, "\n".join(file_comments + comments).strip("\n"))


def list_name(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text.strip()):
        raise ValueError(f"a list's name is one word, as in [vertical], not {text[:40]!r}")
    return text.strip()


# ---- Reading rules.json ----


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. The json module would silently keep the last of two equal keys."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{json.dumps(key)} is given twice in one pair of braces")
        table[key] = value
    return table


JSON_TYPES = {
    str: "text in quotes",
    int: "a whole number, without quotes",
    float: "a finite number, without quotes",
    list: "a list, in square brackets",
    dict: "a table, in braces",
}


Types = dict[str, type]


def checked(table: Any, required: Types, optional: Types) -> dict[str, Any]:
    """A JSON object that has the required keys and no unknown ones, each with a value of its type."""
    if not isinstance(table, dict):
        raise ValueError(f"expected braces with {', '.join(required)}, not {json.dumps(table)[:40]}")
    types = required | optional
    result = {}
    for spelling, value in table.items():
        key = spelling if spelling in types else choose(spelling, types, "key")
        if key in result:
            raise ValueError(f'"{key}" is given twice in one pair of braces')
        if value is None and key in optional:
            continue
        if types[key] is float:
            value = finite(value)
        elif type(value) is not types[key]:
            raise ValueError(f'"{key}" must be {JSON_TYPES[types[key]]}, not {json.dumps(value)[:40]}')
        result[key] = value
    for key in required:
        if key not in result:
            raise ValueError(f'"{key}" is missing')
    return result


def read_condition(table: Any) -> Condition:
    for op in YES, NO:
        if isinstance(table, dict) and op in table:
            feature = checked(table, {op: str}, {})[op]
            return Condition((Term(feature),), op)
    table = checked(table, {"terms": dict, "op": str, "value": float}, {})
    if table["op"] not in COMPARISONS:
        raise ValueError(f'"op" is {json.dumps(table["op"])}; write one of {", ".join(COMPARISONS)}')
    if not table["terms"]:
        raise ValueError('"terms" must give at least one feature its weight, as in {"vy(Ball)": 1}')
    terms = merged(Term(feature, finite(weight)) for feature, weight in table["terms"].items())
    return Condition(terms, table["op"], table["value"])


def read_rules(tables: list[Any], prefix: str = "") -> tuple[Rule, ...]:
    rules = []
    for number, table in enumerate(tables, 1):
        place = f"{prefix}rule {number}"
        with at(place):
            table = checked(table, {"if": list, "then": str}, {"comment": str, "confidence": float})
            conditions = tuple(map(read_condition, table["if"]))
        confidence = f"confidence {table['confidence']}" if "confidence" in table else ""
        comment = table.get("comment", confidence)
        rules.append(Rule(conditions, table["then"].strip(), comment, place))
    return tuple(rules)


def from_json(data: str | bytes) -> RuleFile:
    try:
        table = json.loads(data, object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(table, dict) or "format" not in table:
        raise ValueError('it is not a rule file, since it has no "format"')
    version = table["format"]
    if type(version) is not int:
        raise ValueError(f"its format is {version!r:.40}, which is not a whole number")
    if version not in (1, FORMAT):
        raise ValueError(f"it has format {version}, and this release reads formats 1 and {FORMAT}")

    optional = HEADER | {"variant": dict, "comment": str}
    if version == FORMAT:
        header = checked(table, {"format": int, "lists": list}, optional)
        lists = tuple(map(read_list, header.pop("lists")))
    else:
        required = {"format": int, "features": list, "actions": list, "default": str, "rules": list}
        header = checked(table, required, optional)
        lists = read_format_1(header)
    del header["format"]
    variant = checked(header.pop("variant", {}), {}, VARIANT)
    if variant:
        header["variant"] = variant
    comment = header.pop("comment", "")
    return RuleFile(header, lists, comment)


def read_list(table: Any) -> RuleList:
    table = checked(table, {"rules": list}, {"name": str, "comment": str})
    name = list_name(table["name"]) if table.get("name") else ""
    rules = read_rules(table["rules"], f"[{name}] " if name else "")
    return RuleList(name, rules, table.get("comment", ""))


def read_format_1(header: dict[str, Any]) -> Lists:
    """One list and a default, over features and actions that the file declares. eclaire.py writes these."""
    features, actions = header["features"], header["actions"]
    for name in features + actions:
        if not isinstance(name, str) or not name.isprintable():
            raise ValueError(f'"features" and "actions" must list names in quotes, not {json.dumps(name)[:40]}')
    default = Rule((), header.pop("default").strip(), place='"default"')
    rules = (*read_rules(header.pop("rules")), default)
    declared = set(features)

    def feature(name: str) -> str:
        return name if name in declared else choose(name.replace(" ", ""), features, "feature")

    def action(name: str) -> str:
        return choose(name, actions, "action")

    (whole,) = respell((RuleList("", rules),), feature, action)
    last = next(i for i, rule in enumerate(rules) if not rule.conditions)  # no later rule can decide
    return (RuleList("", whole.rules[: last + 1]),)


# ---- Files ----


def read(path: str | Path) -> RuleFile:
    """A rules.txt or a rules.json. Only a game can say whether its features exist: see relations.load_policy."""
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES:,} bytes, the limit for a rule file")
    if path.suffix.lower() == ".txt":
        try:
            file = from_text(path.read_text("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("it is not text, or was not saved as UTF-8") from None
    elif path.suffix.lower() == ".json":
        file = from_json(path.read_bytes())
    else:
        raise ValueError("it is not a rule file, whose name ends in .txt or .json")
    if not file.lists and not file.header:
        raise ValueError("it is empty")
    check_lists(file.lists)
    if "game" not in file.header:  # the rules of any network, whose outputs need not be a joystick's
        return file
    lists = respell(file.lists, str, lambda name: choose(name, ACTIONS, "action"))
    return file._replace(lists=lists)


def convert(file: RuleFile, suffix: str) -> str:
    if suffix == ".py":
        return to_python(file)
    if suffix == ".json":
        return to_json(file)
    if suffix != ".txt":
        raise ValueError("--out must end in .txt, .json or .py")
    text = to_text(file)
    meant = respell(file.lists, lambda name: name.replace(" ", ""), str)
    with contextlib.suppress(ValueError):  # JSON allows any name, and text must not turn one into another rule
        if logic(from_text(text).lists) == logic(meant):
            return text
    raise ValueError("these rules cannot be written as text, where names are words and only the first list has none")


def logic(lists: Lists) -> list[list[tuple[tuple[Condition, ...], str]]]:
    """What the rules do, without their names and comments."""
    return [[(rule.conditions, rule.action) for rule in rules] for _, rules, _ in lists if rules]


def relative_path(path: Path, folder: Path) -> str:
    """The way from a folder to a path. Links are followed first, since `..` leaves the folder that a link leads to."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:  # Windows has no way from one drive to another
        return path.resolve().as_posix()


def write_file(path: Path, data: bytes) -> None:
    """Atomically: a crash or a full disk leaves the old file or the new one."""
    draft = path.with_name(path.name + ".tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def quote(path: Path) -> str:
    """A path as one word of a command. cmd.exe knows only double quotes."""
    return f'"{path}"' if sys.platform == "win32" else shlex.quote(str(path))


def main(args: Args) -> None:
    with at(args.policy):
        file = read(args.policy)
    if not args.out:
        print(convert(file, ".txt"), end="")
        return

    out = Path(args.out)
    if file.header.get("detector"):
        detector = Path(args.policy).parent / file.header["detector"]
        file.header["detector"] = relative_path(detector, out.parent)
    suffix = out.suffix.lower()
    data = convert(file, suffix).encode()
    if out.exists():
        raise ValueError(f"{out} exists; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, data)
    print("{rules} rules and {conditions} conditions".format(**size(file.lists)), f"in {out}")
    print(f"Next: read {quote(out)}" if suffix == ".py" else f"Next: python play.py --policy {quote(out)}")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # what is printed is what is read
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
