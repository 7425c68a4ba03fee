"""A network as IF/THEN rules: ECLAIRE (Zarlenga et al. 2021; SCoBots, sections 2.4, 3.3.2 and A.3.3).

    python eclaire.py --network runs/<a run of ppo_scobot.py>/agent.pt
    python eclaire.py --network my_state_dict.pt --activation tanh --states my_inputs.npy

Takes a few minutes. Needs no sibling file.

For each layer, learn rules from its activations to the network's decision. Re-express each of their premises as
rules over the inputs. Pool them all: the most confident rule that holds decides.

Departures from the paper: scikit-learn's trees, of bounded size, stand in for C5.0's, and we prune their rules as
C5.0 would; rules that never decide are dropped; there is a default action; a fifth of the states is held out.
"""

import contextlib
import gc
import io
import json
import math
import os
import pickle
import re
import shlex
import signal
import sys
import time
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from joblib import Parallel, delayed
from tqdm import tqdm


@dataclass
class Args:
    """Extract IF/THEN rules from a network."""

    network: Path
    """an agent.pt of ppo_scobot.py; the state_dict of an nn.Sequential of Linear layers, of CleanRL's Agent or of a
    stable-baselines3 policy; or stable-baselines3's model.zip"""
    states: Path | None = None
    """the network's inputs, as a states.npz or an .npy of [states, features] (default: states.npz beside it)"""
    activation: Literal["relu", "tanh"] | None = None
    """what follows each hidden layer; needed with a state_dict, which does not record it"""
    min_cases: int = 15
    """the fewest states in a leaf; the paper's value"""
    max_leaves: int = 256
    """the most leaves in each of ECLAIRE's trees, which bounds the time"""
    seed: int = 1
    """breaks ties between splits"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""


FORMAT = 1
LIBRARIES = ("numpy", "scikit-learn", "torch")
MIN_STATES = 10
MAX_SIZE = 1_000_000  # of --min-cases and --max-leaves. scikit-learn sets memory aside for every leaf it may grow.
WILSON_Z = 0.6745  # the normal quantile of C5.0's confidence factor, 0.25
MAX_DECIMALS = 12  # of a threshold


# ---- Networks and rules ----


class Layer(NamedTuple):
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray  # [outputs]


class Condition(NamedTuple):
    """x[column] > value if `greater`, and otherwise x[column] <= value."""

    column: int
    greater: bool
    value: float


class Rule(NamedTuple):
    """IF all the conditions (the premise) hold THEN label."""

    conditions: tuple[Condition, ...]
    label: int
    confidence: float


def forward(network: list[Layer], activation: str, x: np.ndarray) -> list[np.ndarray]:
    """Inputs [N, features] to each hidden layer's activations [N, units], and last the logits [N, actions]."""
    *hidden_layers, output_layer = network
    outputs = []
    for layer in hidden_layers:
        x = x @ layer.weight.T + layer.bias
        x = np.tanh(x) if activation == "tanh" else x.clip(min=0)
        outputs.append(x)
    logits = x @ output_layer.weight.T + output_layer.bias
    return [*outputs, logits]


def holds(conditions: tuple[Condition, ...], x: np.ndarray) -> np.ndarray:
    """Whether a premise holds in each row of x [N, columns]."""
    result = np.ones(len(x), bool)
    for column, greater, value in conditions:
        above = x[:, column] > np.float32(value)
        result &= above if greater else ~above
    return result


NO_RULE = -1


def deciding(rules: list[Rule], states: np.ndarray) -> np.ndarray:
    """For each state, the index of the first rule that holds, or NO_RULE."""
    states = np.asfortranarray(states)  # conditions read columns
    first = np.full(len(states), NO_RULE)
    for i in reversed(range(len(rules))):  # an earlier rule overwrites a later one
        first[holds(rules[i].conditions, states)] = i
    return first


# ---- ECLAIRE. The steps are numbered as in docs/eclaire.md. ----


def eclaire(states: np.ndarray, layers: list[np.ndarray], args: Args) -> list[Rule]:
    """Rules over states [N, features], given each layer's outputs [N, units] in those states."""
    # 1. Label each state with the network's action.
    labels = layers[-1].argmax(1)  # [N]
    actions = np.unique(labels).tolist()

    states = np.asfortranarray(states)  # trees read columns
    layers = [np.asfortranarray(layer) for layer in layers]
    with Parallel(n_jobs=-1, prefer="threads", return_as="generator") as parallel:  # scikit-learn releases the GIL
        # 2. For each layer, learn rules from its activations to the labels.
        jobs = [delayed(learn_rules)(layer, labels, actions, args) for layer in layers]
        rules_by_layer = list(parallel(jobs))

        # 3. Restate each of those rules over the inputs.
        jobs = []
        for layer, rules in zip(layers, rules_by_layer, strict=True):
            jobs += [delayed(substitute)(rule, layer, states, args) for rule in rules]
        pooled = []
        for rules in tqdm(parallel(jobs), total=len(jobs), desc="premises"):
            pooled += rules

    # 4. Pool the rules, the most confident first.
    pooled.sort(key=lambda rule: -rule.confidence)
    return without_idle_rules(pooled, states)


def substitute(rule: Rule, layer: np.ndarray, states: np.ndarray, args: Args) -> list[Rule]:
    """A rule over a layer as rules over the inputs. The premise is replaced whole, so the count grows additively."""
    premise_holds = holds(rule.conditions, layer)  # [N]
    parts = learn_rules(states, premise_holds, [True], args)
    return [Rule(part.conditions, rule.label, part.confidence * rule.confidence) for part in parts]


# ---- Ours: a stand-in for C5.0, the rule learner that the paper calls through R ----
# A set of states is an integer with a bit for each state: & intersects two sets, and bit_count() gives a set's size.


def learn_rules(x: np.ndarray, y: np.ndarray, labels: list[int], args: Args) -> list[Rule]:
    """Short, overlapping rules from x [N, columns] to those of y [N] that are among `labels`."""
    everything = as_set(np.ones(len(x), bool))
    labelled = {label: as_set(y == label) for label in labels}

    candidates = []
    for leaf in tree_rules(x, y, args.max_leaves, args):
        if leaf.label not in labels:
            continue
        sets = {condition: as_set(holds((condition,), x)) for condition in leaf.conditions}
        conditions = shorten(leaf.conditions, sets, labelled[leaf.label], everything)
        covered = cover(conditions, sets, everything)
        correct = covered & labelled[leaf.label]
        confidence = (correct.bit_count() + 1) / (covered.bit_count() + 2)  # Laplace's estimate
        candidates.append((Rule(conditions, leaf.label, confidence), correct))

    # Shortened rules overlap, and many add nothing. Keep one if it explains over a third of a leaf's worth anew.
    candidates.sort(key=lambda candidate: -candidate[0].confidence)
    rules = []
    explained = 0  # the empty set
    for rule, correct in candidates:
        newly_explained = correct & ~explained
        if newly_explained.bit_count() > args.min_cases // 3:
            rules.append(rule)
            explained |= correct
    return rules


def tree_rules(x: np.ndarray, y: np.ndarray, max_leaves: int, args: Args) -> list[Rule]:
    """Fit a tree, and give each leaf as a rule."""
    from sklearn.tree import DecisionTreeClassifier  # slow to import, and --help does not need it

    classifier = DecisionTreeClassifier(
        criterion="entropy", min_samples_leaf=args.min_cases, max_leaf_nodes=max_leaves, random_state=args.seed
    )
    tree = classifier.fit(x, y).tree_

    rules = []
    stack: list[tuple[int, np.ndarray, tuple[Condition, ...]]]  # a node, the rows that reach it, and the way there
    stack = [(0, np.arange(len(x)), ())]
    while stack:
        node, rows, path = stack.pop()
        if tree.children_left[node] < 0:  # a leaf
            shares = tree.value[node]  # of each class
            label = int(classifier.classes_[shares.argmax()])
            rules.append(Rule(path, label, float(shares.max())))
            continue
        column = int(tree.feature[node])
        values = x[rows, column].astype(float)
        above = values > tree.threshold[node]
        low, high = values[~above].max(), values[above].min()
        threshold = shortest_between(float(low), float(high))
        left_path = tighten(path, Condition(column, False, threshold))
        right_path = tighten(path, Condition(column, True, threshold))
        stack.append((tree.children_left[node], rows[~above], left_path))
        stack.append((tree.children_right[node], rows[above], right_path))
    return rules


def tighten(path: tuple[Condition, ...], new: Condition) -> tuple[Condition, ...]:
    """Add a condition. Further down a tree it is tighter, so it replaces one on the same side of the same column."""
    for i, old in enumerate(path):
        if old.column == new.column and old.greater == new.greater:
            return (*path[:i], new, *path[i + 1 :])
    return (*path, new)


def shortest_between(low: float, high: float) -> float:
    """The number with the fewest decimals that splits the states as their midpoint does, for reading."""
    for decimals in range(MAX_DECIMALS):
        rounded = round((low + high) / 2, decimals)
        if low < np.float32(rounded) < high:
            return rounded + 0.0  # turns -0.0 into 0.0
    return low


def shorten(
    conditions: tuple[Condition, ...], sets: dict[Condition, int], wanted: int, everything: int
) -> tuple[Condition, ...]:
    """Drop conditions while the pessimistic error does not rise. Among equals, the earliest goes first."""

    def error(premise: tuple[Condition, ...]) -> float:
        covered = cover(premise, sets, everything)
        correct = covered & wanted
        return pessimistic_error(covered.bit_count(), correct.bit_count())

    while conditions:
        shorter = [conditions[:i] + conditions[i + 1 :] for i in range(len(conditions))]
        best = min(shorter, key=error)
        if error(best) > error(conditions):
            break
        conditions = best
    return conditions


def pessimistic_error(covered: int, correct: int) -> float:
    """An upper bound on a rule's error rate: the top of Wilson's score interval."""
    z, n = WILSON_Z, covered
    error = 1 - correct / n
    centre = error + z**2 / (2 * n)
    variance = error * (1 - error) / n + z**2 / (4 * n**2)
    return (centre + z * math.sqrt(variance)) / (1 + z**2 / n)


def as_set(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask).tobytes())


def cover(conditions: tuple[Condition, ...], sets: dict[Condition, int], everything: int) -> int:
    """The states in which all the conditions hold. `sets` gives each condition's own."""
    covered = everything
    for condition in conditions:
        covered &= sets[condition]
    return covered


# ---- Ours: dropping idle rules, a plain tree for comparison, and scores on held-out states ----


def without_idle_rules(rules: list[Rule], states: np.ndarray) -> list[Rule]:
    """Keep the rules that decide some state. One that an earlier rule subsumes never does."""
    used = np.unique(deciding(rules, states))
    return [rules[i] for i in used if i != NO_RULE]


def plain_tree(states: np.ndarray, labels: np.ndarray, size: int, args: Args) -> list[Rule]:
    """One tree of at most `size` leaves, straight from states to actions. It shows what the hidden layers add."""
    return tree_rules(states, labels, max(size, 2), args)


def evaluate(rules: list[Rule], default: int, states: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Fidelity is how often the rules pick the network's action, and coverage how often any rule holds."""
    first = deciding(rules, states)
    actions = [default if i == NO_RULE else rules[i].label for i in first]
    return {
        "rules": len(rules),
        "conditions": sum(len(rule.conditions) for rule in rules),
        "fidelity": float(np.mean(actions == labels)),
        "coverage": float(np.mean(first != NO_RULE)),
    }


# ---- Reading a network and its states ----


def check_format(path: Path, found: Any) -> None:
    if type(found) is not int:
        raise ValueError(f"{path} has format {found!r}, which is not a whole number")
    if found != FORMAT:
        raise ValueError(f"{path} has format {found!r}, and this release reads format {FORMAT}")


def read_tensors(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    is_zip = data.startswith(b"PK\x03\x04")  # as torch's files and stable-baselines3's are
    if is_zip and not zipfile.is_zipfile(io.BytesIO(data)):
        raise ValueError(f"{path} is damaged: its end is missing")
    problem = f"{path} is not a state_dict or a checkpoint of ppo_scobot.py"
    try:
        if is_zip and "policy.pth" in zipfile.ZipFile(path).namelist():  # stable-baselines3's model.zip
            data = zipfile.ZipFile(path).read("policy.pth")
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except Exception as error:  # torch raises many kinds of error
        if is_zip and isinstance(error, pickle.UnpicklingError):
            problem += ": it holds Python objects, which could run code; save the network's state_dict() instead"
        raise ValueError(problem) from None


def actor_layer_names(path: Path, state_dict: dict[str, Any]) -> list[str]:
    """The names of the layers that choose the action, from input to output. The names give the order."""
    names = {str(key).rpartition(".")[0] for key in state_dict}  # "actor.0.weight" belongs to "actor.0"
    output = []
    if "action_net" in names:  # stable-baselines3
        output = ["action_net"]
        others = ("action_net", "value_net", "mlp_extractor.value_net.")
        names = {name for name in names if not name.startswith(others)}
    elif any(name.startswith("actor") for name in names):  # CleanRL
        names = {name for name in names if not name.startswith("critic")}

    stems = {re.sub(r"[\d.]", "", name) for name in names}
    if len(stems) > 1:
        found = ", ".join(repr(name) for name in sorted(names))
        raise ValueError(f"{path} is not one numbered chain of Linear layers, as in an nn.Sequential; it has {found}")

    def position(name: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", name)]

    return sorted(names, key=position) + output


def actor_layers(path: Path, state_dict: dict[str, Any]) -> list[Layer]:
    for key, tensor in state_dict.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{path} is not a state_dict or a checkpoint of ppo_scobot.py: {key!r} is not a tensor")
        if str(key).rpartition(".")[2] not in ("weight", "bias"):  # such as a continuous policy's log_std
            raise ValueError(f"{path} is not a chain of Linear layers: it has {key!r}")

    network = []
    for name in actor_layer_names(path, state_dict):
        prefix = f"{name}." if name else ""
        weight = state_dict.get(prefix + "weight", torch.zeros(0))
        bias = state_dict.get(prefix + "bias", torch.zeros(weight.shape[:1]))
        if weight.ndim != 2 or bias.shape != weight.shape[:1]:
            raise ValueError(f"{path} is not a chain of Linear layers: layer {name!r} is of another kind")
        weight = weight.detach().float().numpy()
        bias = bias.detach().float().numpy()
        if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
            raise ValueError(f"{path} holds NaN or infinity in layer {name!r}")
        network.append(Layer(weight, bias))

    if not network:
        raise ValueError(f"{path} holds no layers")
    for earlier, later in pairwise(network):
        outputs, inputs = len(earlier.weight), later.weight.shape[1]
        if outputs != inputs:
            raise ValueError(f"{path} is not a chain of Linear layers: {outputs} outputs meet {inputs} inputs")
    if len(network[-1].weight) < 2:
        raise ValueError(f"{path} has one output; rules describe which of two or more outputs is greatest")
    return network


class Teacher(NamedTuple):
    """A network, with what it takes to run it and to name its inputs and outputs."""

    network: list[Layer]
    activation: str
    features: list[str]
    actions: list[str]
    checkpoint: dict[str, Any]  # the rest of an agent.pt; empty for a state_dict


def load_teacher(path: Path, activation: str | None) -> Teacher:
    saved = read_tensors(path)
    check_format(path, saved.get("format", FORMAT))
    is_agent = isinstance(saved.get("actor"), dict)
    network = actor_layers(path, saved["actor"] if is_agent else saved)
    inputs = network[0].weight.shape[1]
    outputs = network[-1].weight.shape[0]

    if not is_agent:
        if activation not in ("relu", "tanh"):
            raise ValueError(
                f"{path} does not record its activation, so give --activation relu or --activation tanh "
                "(PPO's default in CleanRL and stable-baselines3 is tanh)"
            )
        features = [f"x{i}" for i in range(inputs)]
        actions = [f"y{i}" for i in range(outputs)]
        return Teacher(network, activation, features, actions, {})

    for key in ("game", "seed", "features", "actions", "normaliser"):
        if key not in saved:
            raise ValueError(f"{path} is not a checkpoint of ppo_scobot.py: it has no {key!r}")
    if len(saved["features"]) != inputs or len(saved["actions"]) != outputs:
        raise ValueError(f"{path} names other numbers of features and actions than its network has")
    if activation not in (None, "relu"):
        raise ValueError(f"{path} is an agent of ppo_scobot.py, whose activation is relu, not {activation}")
    return Teacher(network, "relu", saved["features"], saved["actions"], saved)


def standardise(states: np.ndarray, normaliser: dict[str, Any]) -> np.ndarray:
    """States in game units, as an agent of ppo_scobot.py sees them."""
    mean = np.asarray(normaliser["mean"], np.float32)
    std = np.asarray(normaliser["std"], np.float32)
    clip = np.asarray(normaliser["clip"], np.float32)
    return ((states - mean) / std).clip(-clip, clip)


def load_states(path: Path, teacher: Teacher) -> np.ndarray:
    with path.open("rb") as file:
        try:
            loaded = np.load(file)
            data = {"states": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            states = data["states"].astype(np.float32, casting="same_kind")
        except (zipfile.BadZipFile, zlib.error):
            raise ValueError(f"{path} is damaged") from None
        except Exception:  # numpy raises many kinds of error
            raise ValueError(f"{path} is not a whole .npy of numbers, or an .npz with `states`") from None
    if "format" in data:
        check_format(path, data["format"].tolist())

    inputs = len(teacher.features)
    if states.shape[1:] != (inputs,) or len(states) < MIN_STATES:
        needed = f"at least {MIN_STATES} states of {inputs} features"
        raise ValueError(f"{path} has shape {states.shape}; the network needs {needed}")
    if teacher.checkpoint and "features" in data and data["features"].tolist() != teacher.features:
        raise ValueError(f"{path} holds other features than the network's")
    finite = np.isfinite(states).all(1)  # [N]
    if not finite.all():
        raise ValueError(f"{path} holds NaN or infinity, first in row {finite.argmin()}")
    return states


# ---- Writing rules ----


def relative_path(path: Path, folder: Path) -> str:
    """The way from a folder to a path. Links are followed first, since `..` leaves the folder that a link leads to."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:  # Windows has no way from one drive to another
        return path.resolve().as_posix()


def make_header(teacher: Teacher, network_path: Path, out: Path) -> dict[str, Any]:
    """What a rule file in `out` says of its environment."""
    header: dict[str, Any] = {"format": FORMAT}
    for key in ("game", "seed", "fingerprint", "variant"):
        if key in teacher.checkpoint:
            header[key] = teacher.checkpoint[key]
    detector = teacher.checkpoint.get("detector")
    header["detector"] = relative_path(network_path.parent / detector, out) if detector else None
    header["features"] = teacher.features
    header["actions"] = teacher.actions
    return header


def as_json(rules: list[Rule], default: int, header: dict[str, Any]) -> bytes:
    """A rule a line, for editing by hand."""
    features, actions = header["features"], header["actions"]
    lines = []
    for rule in rules:
        tests = []
        for column, greater, value in rule.conditions:
            op = ">" if greater else "<="
            tests.append({"terms": {features[column]: 1}, "op": op, "value": value})
        confidence = round(rule.confidence, 4)
        lines.append(json.dumps({"if": tests, "then": actions[rule.label], "confidence": confidence}))
    opening = json.dumps(header | {"default": actions[default]}).removesuffix("}")
    body = ",\n  ".join(lines)
    return f'{opening}, "rules": [\n  {body}\n]}}\n'.encode()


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


def check_args(args: Args) -> None:
    if not 1 <= args.min_cases <= MAX_SIZE:
        raise ValueError(f"--min-cases must be from 1 to {MAX_SIZE}, not {args.min_cases}")
    if not 2 <= args.max_leaves <= MAX_SIZE:
        raise ValueError(f"--max-leaves must be from 2 to {MAX_SIZE}, not {args.max_leaves}")
    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, not {args.seed}")


def main(args: Args) -> None:
    start = time.perf_counter()
    check_args(args)
    teacher = load_teacher(args.network, args.activation)
    states = load_states(args.states or args.network.parent / "states.npz", teacher)

    # Only the network sees standardised inputs. The trees see game units, so their thresholds need no converting.
    with np.errstate(all="ignore"):  # the check below says it in one line
        inputs = standardise(states, teacher.checkpoint["normaliser"]) if teacher.checkpoint else states
        layers = forward(teacher.network, teacher.activation, inputs)
    if not all(np.isfinite(layer).all() for layer in layers):
        raise ValueError(f"{args.network} gives NaN or infinity on these states")
    labels = layers[-1].argmax(1)

    split = len(states) * 4 // 5  # the last fifth is held out in one piece, since neighbouring states are alike
    train, test = slice(None, split), slice(split, None)
    default = int(np.bincount(labels[train]).argmax())  # the commonest action

    name = f"{teacher.checkpoint.get('game', 'network')}__eclaire__{args.seed}"
    out = args.out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}"
    with claim_folder(out, "rules.json", "tree.json", "results.json"):
        rules = eclaire(states[train], [layer[train] for layer in layers], args)
        tree = plain_tree(states[train], labels[train], len(rules), args)
        rules_figures = evaluate(rules, default, states[test], labels[test])
        tree_figures = evaluate(tree, default, states[test], labels[test])

        header = make_header(teacher, args.network, out)
        try:
            write_file(out / "rules.json", as_json(rules, default, header))
            write_file(out / "tree.json", as_json(tree, default, header))
            save_results(out, args, **rules_figures, tree=tree_figures, seconds=time.perf_counter() - start)
        except (OSError, KeyboardInterrupt):  # half a run would block the next try
            (out / "rules.json").unlink(missing_ok=True)
            (out / "tree.json").unlink(missing_ok=True)
            raise

    summary = "{rules} rules, {conditions} conditions, fidelity {fidelity:.1%}, coverage {coverage:.1%}"
    print(f"{out / 'rules.json'}: {summary.format(**rules_figures)}")
    print(f"{out / 'tree.json'}: {summary.format(**tree_figures)}")
    verb = "python play.py --policy" if teacher.checkpoint else "read"
    print(f"Next: {verb} {quote(out / 'rules.json')}")


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
