"""Any ReLU network as IF/THEN rules: ECLAIRE (Zarlenga et al. 2021; SCoBots, sections 2.4, 3.3.2 and A.3.3).

    python eclaire.py --network runs/<a run of ppo_scobot.py>/agent.pt
    python eclaire.py --network my_state_dict.pt --states my_inputs.npy

Takes about two minutes for 50,000 states on one core, or less on more. Needs no sibling file.

For each layer, learn rules from its activations to the network's decision. Re-express each of their premises as
rules over the inputs. Pool them all: the most confident rule that holds decides.

Departures from the paper: scikit-learn's trees, of bounded size, stand in for C5.0's, and we prune their rules as
C5.0 would; rules that never decide are dropped; there is a default action; a fifth of the states is held out.
"""

import gc
import json
import math
import os
import sys
import time
from dataclasses import asdict, dataclass
from functools import reduce
from importlib.metadata import version
from itertools import pairwise
from operator import and_
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from joblib import Parallel, delayed
from tqdm import tqdm


@dataclass
class Args:
    """Extract IF/THEN rules from a network."""

    network: Path
    """an agent.pt of ppo_scobot.py, or the saved state_dict of any nn.Sequential of Linear and ReLU layers"""
    states: Path | None = None
    """the network's inputs, as a states.npz or an .npy of [states, features] (default: states.npz beside it)"""
    min_cases: int = 15
    """the fewest states in a leaf; the paper's value"""
    max_leaves: int = 256
    """the most leaves in each of ECLAIRE's trees, which bounds the time"""
    seed: int = 1
    """breaks ties between splits"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""


class Condition(NamedTuple):
    column: int
    greater: bool
    value: float


class Rule(NamedTuple):
    conditions: tuple[Condition, ...]
    label: int
    confidence: float


FORMAT = 1


# ---- The network and its inputs ----


def load_network(path: Path) -> tuple[list[tuple[np.ndarray, np.ndarray]], dict[str, Any]]:
    """Each layer's weight and bias, and the rest of the checkpoint, which a bare state_dict does not have."""
    with path.open("rb") as file:
        try:
            saved = dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception:  # torch raises many kinds of error on a damaged file
            raise ValueError(f"{path} is damaged, or is not a state_dict or a checkpoint of ppo_scobot.py") from None
    if saved.get("format", FORMAT) != FORMAT:
        raise ValueError(f"{path} has format {saved['format']}, and this release reads format {FORMAT}")
    tensors, layers = dict(saved.get("actor", saved)), []
    for name in [name for name in tensors if str(name).endswith("weight")]:
        weight = tensors.pop(name).detach().float().numpy()
        layers.append((weight, tensors.pop(name[:-6] + "bias", torch.zeros(len(weight))).detach().float().numpy()))
    matrices = [weight for weight, _ in layers if weight.ndim == 2]
    if tensors or not 0 < len(matrices) == len(layers) or any(len(a) != b.shape[1] for a, b in pairwise(matrices)):
        raise ValueError(f"{path} is not a chain of Linear and ReLU layers")
    if len(layers[-1][0]) < 2:
        raise ValueError(f"{path} has one output; rules describe which of two or more outputs is greatest")
    return layers, saved if "actor" in saved else {}


def load_states(path: Path, inputs: int, features: list[str] | None) -> np.ndarray:
    with path.open("rb") as file:
        try:
            data = np.load(file)
            data = {"states": data} if isinstance(data, np.ndarray) else dict(data)
            states = data["states"].astype(np.float32)
        except Exception:  # numpy and zipfile raise many kinds of error on a damaged file
            raise ValueError(f"{path} is damaged, or is not an .npy of numbers or an .npz with `states`") from None
    if data.get("format", FORMAT) != FORMAT:
        raise ValueError(f"{path} has format {data['format']}, and this release reads format {FORMAT}")
    if states.shape[1:] != (inputs,) or len(states) < 10:
        raise ValueError(f"{path} has shape {states.shape}; the network needs at least 10 states of {inputs} features")
    if features and list(data.get("features", features)) != features:
        raise ValueError(f"{path} holds other features than the network's")
    if not np.isfinite(states).all():
        raise ValueError(f"{path} holds NaN or infinity, first in row {np.argmin(np.isfinite(states).all(1))}")
    return states


def activations(layers: list[tuple[np.ndarray, np.ndarray]], x: np.ndarray) -> list[np.ndarray]:
    """Every hidden layer after its ReLU, and then the logits."""
    outputs = []
    for i, (weight, bias) in enumerate(layers, 1):
        x = x @ weight.T + bias
        outputs.append(x := x if i == len(layers) else x.clip(min=0))
    return outputs


# ---- From a tree to short rules. A set of states is an integer with a bit for each, so & intersects two. ----


def as_set(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask).tobytes())


def holds(conditions: tuple[Condition, ...], x: np.ndarray) -> np.ndarray:
    tests = ((x[:, column] > np.float32(value)) == greater for column, greater, value in conditions)
    return reduce(and_, tests, np.ones(len(x), bool))


def shortest_between(low: float, high: float) -> float:
    """The number with the fewest decimals that splits the states as their midpoint does, for reading."""
    candidates = (round((low + high) / 2, digits) for digits in range(12))
    return next((each + 0.0 for each in candidates if low < np.float32(each) < high), low)


def leaves(x: np.ndarray, y: np.ndarray, max_leaves: int, args: Args) -> list[Rule]:
    """Fit a tree, and give each leaf as a rule, with only the tightest bound on each side of a feature."""
    from sklearn.tree import DecisionTreeClassifier  # slow to import, and --help does not need it

    fitted = DecisionTreeClassifier(
        criterion="entropy", min_samples_leaf=args.min_cases, max_leaf_nodes=max_leaves, random_state=args.seed
    ).fit(x, y)
    tree, rules = fitted.tree_, []
    stack: list[tuple[int, np.ndarray, dict[tuple[int, bool], float]]] = [(0, np.arange(len(x)), {})]
    while stack:
        node, rows, bounds = stack.pop()
        if tree.children_left[node] < 0:
            conditions = tuple(Condition(*side, value) for side, value in bounds.items())
            shares = tree.value[node]  # of each class
            rules.append(Rule(conditions, int(fitted.classes_[shares.argmax()]), float(shares.max())))
            continue
        column = int(tree.feature[node])
        values = x[rows, column].astype(float)
        right = values > tree.threshold[node]
        value = shortest_between(float(values[~right].max()), float(values[right].min()))
        stack.append((tree.children_left[node], rows[~right], bounds | {(column, False): value}))
        stack.append((tree.children_right[node], rows[right], bounds | {(column, True): value}))
    return rules


def pessimistic_error(covered: int, correct: int) -> float:
    """An upper bound on a rule's error rate: Wilson's, at C5.0's confidence factor of 0.25."""
    z, error = 0.6745, 1 - correct / covered
    spread = z * math.sqrt(error * (1 - error) / covered + z**2 / (4 * covered**2))
    return (error + z**2 / (2 * covered) + spread) / (1 + z**2 / covered)


def shorten(sets: dict[Condition, int], wanted: int, everything: int) -> tuple[tuple[Condition, ...], int]:
    """Drop conditions while the pessimistic error does not rise. Returns those left, and the states they cover."""

    def covered(without: Condition | None) -> int:
        return reduce(and_, (states for each, states in sets.items() if each != without), everything)

    def error(without: Condition | None) -> float:
        states = covered(without)
        return pessimistic_error(states.bit_count(), (states & wanted).bit_count())

    while sets and error(spare := min(sets, key=error)) <= error(None):
        del sets[spare]
    return tuple(sets), covered(None)


def rule_set(x: np.ndarray, y: np.ndarray, labels: list[int], args: Args) -> list[Rule]:
    """Short, overlapping rules for the given labels, as C5.0 makes from a tree."""
    everything, wanted, found = as_set(np.ones(len(x), bool)), {each: as_set(y == each) for each in labels}, []
    for conditions, label, _ in leaves(x, y, args.max_leaves, args):
        if label in labels:
            sets = {each: as_set(holds((each,), x)) for each in conditions}
            conditions, covered = shorten(sets, wanted[label], everything)
            correct = covered & wanted[label]
            found.append((Rule(conditions, label, (correct.bit_count() + 1) / (covered.bit_count() + 2)), correct))
    rules, explained = [], 0
    for rule, correct in sorted(found, key=lambda each: -each[0].confidence):
        if (correct & ~explained).bit_count() > args.min_cases // 3:  # shortened rules overlap, and many add nothing
            rules.append(rule)
            explained |= correct
    return rules


# ---- ECLAIRE ----


def substitute(rule: Rule, layer: np.ndarray, states: np.ndarray, args: Args) -> list[Rule]:
    """A rule over a layer as rules over the inputs. The premise is replaced whole, so the count grows additively."""
    parts = rule_set(states, holds(rule.conditions, layer), [1], args)
    return [Rule(part.conditions, rule.label, part.confidence * rule.confidence) for part in parts]


def eclaire(states: np.ndarray, layers: list[np.ndarray], args: Args) -> list[Rule]:
    labels = layers[-1].argmax(1)
    states, layers = np.asfortranarray(states), [np.asfortranarray(each) for each in layers]  # trees read columns
    with Parallel(n_jobs=-1, prefer="threads", return_as="generator") as parallel:  # scikit-learn releases the GIL
        classes = np.unique(labels).tolist()
        by_layer = list(parallel(delayed(rule_set)(layer, labels, classes, args) for layer in layers))
        premises = [(rule, layer) for layer, rules in zip(layers, by_layer, strict=True) for rule in rules]
        jobs = [delayed(substitute)(rule, layer, states, args) for rule, layer in premises]
        pooled = [rule for rules in tqdm(parallel(jobs), total=len(jobs), desc="premises") for rule in rules]
    pooled.sort(key=lambda rule: -rule.confidence)
    return [pooled[i] for i in np.unique(deciding(pooled, states)) if i >= 0]  # a subsumed rule never decides


def deciding(rules: list[Rule], states: np.ndarray) -> np.ndarray:
    """For each state, the index of the first rule that holds, or -1."""
    first, states = np.full(len(states), -1), np.asfortranarray(states)
    for i, rule in reversed(list(enumerate(rules))):
        first[holds(rule.conditions, states)] = i
    return first


def report(rules: list[Rule], default: int, states: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    first = deciding(rules, states)
    return {
        "rules": len(rules),
        "conditions": sum(len(rule.conditions) for rule in rules),
        "fidelity": float(np.mean(np.array([rule.label for rule in rules] + [default])[first] == labels)),
        "coverage": float(np.mean(first >= 0)),
    }


def save_rules(path: Path, rules: list[Rule], default: int, header: dict[str, Any]) -> None:
    """A rule a line, for editing by hand."""
    lines = []
    for conditions, label, confidence in rules:
        tests = [
            {"terms": {header["features"][c]: 1}, "op": ">" if greater else "<=", "value": v}
            for c, greater, v in conditions
        ]
        lines.append(json.dumps({"if": tests, "then": header["actions"][label], "confidence": round(confidence, 4)}))
    opening = json.dumps(header | {"default": header["actions"][default]})[:-1]
    path.write_text(f'{opening}, "rules": [\n  ' + ",\n  ".join(lines) + "\n]}\n")


# ---- The run ----


def new_run(out: Path | None, name: str, *files: str) -> Path:
    """The folder for a run. It must not hold a results.json, or any of these files."""
    out = out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}"
    for file in [*files, "results.json"]:
        if (out / file).exists():
            raise ValueError(f"{out / file} exists; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):  # found out now, not after the work
        raise ValueError(f"{out} is read-only; choose another --out")
    return out


def save_results(out: Path, args: Args, **figures: Any) -> None:
    versions = {name: version(name) for name in ("numpy", "scikit-learn", "torch")}
    results = {"args": asdict(args), "versions": versions, **figures}
    (out / "results.json").write_text(json.dumps(results, indent=1, default=str) + "\n")


def main(args: Args) -> None:
    start = time.perf_counter()
    if args.min_cases < 1 or args.max_leaves < 2:
        raise ValueError("--min-cases must be at least 1, and --max-leaves at least 2")
    network, saved = load_network(args.network)
    inputs = network[0][0].shape[1]
    states = load_states(args.states or args.network.parent / "states.npz", inputs, saved.get("features"))
    out = new_run(args.out, f"{saved.get('game', 'network')}__eclaire__{args.seed}", "rules.json", "tree.json")

    # Only the network sees standardised inputs. The trees see game units, so their thresholds need no converting.
    x = states
    if saved:
        mean, std, clip = (np.asarray(saved["normaliser"][key], np.float32) for key in ("mean", "std", "clip"))
        x = ((states - mean) / std).clip(-clip, clip)
    layers = activations(network, x)
    labels, split = layers[-1].argmax(1), len(states) * 4 // 5  # the end is held out: neighbouring states are alike
    default = int(np.bincount(labels[:split]).argmax())
    rules = eclaire(states[:split], [layer[:split] for layer in layers], args)
    tree = leaves(states[:split], labels[:split], max(len(rules), 2), args)  # no larger, for comparison

    detector = saved.get("detector") and os.path.relpath(args.network.parent / saved["detector"], out)
    header = {
        "format": FORMAT,
        **{key: saved[key] for key in ("game", "seed") if saved},
        "detector": detector and Path(detector).as_posix(),
        "features": saved.get("features", [f"x{i}" for i in range(inputs)]),
        "actions": saved.get("actions", [f"y{i}" for i in range(layers[-1].shape[1])]),
    }
    figures = {}
    for name, each in ("rules", rules), ("tree", tree):
        save_rules(out / f"{name}.json", each, default, header)
        figures[name] = report(each, default, states[split:], labels[split:])
        line = "{rules} rules, {conditions} conditions, fidelity {fidelity:.1%}, coverage {coverage:.1%}"
        print(f"{out / name}.json: {line.format(**figures[name])}")
    save_results(out, args, **figures["rules"], tree=figures["tree"], seconds=time.perf_counter() - start)
    print(f"Next: {'python play.py --policy' if saved else 'read'} {quote(str(out / 'rules.json'))}")


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
