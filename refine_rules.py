"""A few short rules, tuned on the game's own score. The method is ours: the SCoBots paper stops at ECLAIRE.

    python refine_rules.py --policy pretrained/Pong/agent.pt    # find rules, with the network's advice
    python refine_rules.py --policy my_rules.json               # keep my rules, and fit their numbers

Finds at most eight rules that score about 20.3 in Pong, in about ten minutes on one core, or fewer on more.
Needs relations.py and tracker.py.

1. Soften: a condition holds with probability sigmoid(its weighted sum), so a rule list is a policy with gradients.
2. Propose: several lists imitate the network where its choice matters, and are cut down to size. Play picks one.
3. Tune: leave the network behind. Follow the natural gradient of the return, and swap terms for better ones.
4. Harden the rules, round their numbers, and keep the version that plays best.

Your own rules come without a critic, and may be far from their best. CMA-ES searches their numbers instead.
"""

import contextlib
import gc
import itertools
import json
import math
import sys
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

import relations
from relations import Focus, Network, Rules, tracker


@dataclass
class Args:
    """Turn a network into a few short rules, or tune the numbers of your own."""

    policy: Path
    """an agent.pt to find rules for, or a rules.json whose numbers to tune"""
    detector: Path | None = None
    """a folder with detector.onnx and classifier.json (default: the policy's own source of objects)"""
    max_rules: int | None = None
    """the most rules to find (default: 8, or 24 in a game with more than six actions)"""
    max_numbers: int | None = None
    """the most weights and thresholds in all (default: 5 a rule, or 8 in a game with more than six actions)"""
    seed: int = 1
    """seeds the weights, the actions and the emulators"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""
    workers: int | None = None
    """processes that run emulators (default: one a core); the result does not depend on it"""

    total_timesteps: int = 2_000_000
    """agent steps to learn from; the games that choose the best version add to them"""
    candidates: int | None = None
    """rule lists to propose, at most one for each 100,000 steps (default: 8, or fewer if they have many rules)"""
    step_size: float = 0.002
    """the KL divergence by which noise alone moves the policy in a step; it falls to 0 from half-way"""
    gae_lambda: float = 0.85
    """how far advantages trust rewards over the critic"""
    loss_aversion: float = 10.0
    """by the end of tuning, a negative reward counts this many times over"""
    eval_episodes: int = 30
    """whole games played by the saved rules at the end; 0 skips them"""


CONDITIONS, TERMS = 3, 5  # the most that are found in a rule, and in a condition
MOST_RULES, MOST_NUMBERS = 100, 2000
NUM_ENVS, NUM_STEPS = 64, 64
BATCH = NUM_ENVS * NUM_STEPS
LESSONS = 70  # batches of imitation
TRIAL = 6  # batches that a generation of CMA-ES plays
CHECKS = 5  # versions that are scored during tuning
PATIENCE = 3000  # steps without a reward, after which a version has stalled, like a bowler who never throws


# ---- Soft rules, over standardised features x [N, F + 1]. The last column is 1, and carries the thresholds. ----


@dataclass
class SoftRules:
    weights: Tensor  # [rules, conditions, F + 1]; a condition is weights @ x > 0
    used: Tensor  # which of the weights exist
    logits: Tensor  # of each rule's action, and then of the default's: [rules + 1, actions]

    def holds(self, x: Tensor) -> Tensor:
        """The chance that each condition holds, [N, rules, conditions]. One that has been cut always does."""
        return torch.einsum("nf,rcf->nrc", x, self.weights * self.used).sigmoid().where(self.used[..., -1], 1)

    def policy(self, holds: Tensor) -> Tensor:
        """Each action's chance, [N, actions]. A rule decides if it fires and none before it has."""
        fires = nn.functional.pad(holds.prod(-1), (0, 1), value=1)  # the default always fires
        reached = nn.functional.pad(1 + 1e-6 - fires[:, :-1], (1, 0), value=1).cumprod(1)
        return (reached * fires) @ self.logits.softmax(1)

    def slopes(self, x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """`holds`, and the slope in it of the log chance of a wanted action. `wanted` is [N, actions], 0 to 1."""
        holds = self.holds(x).requires_grad_()
        chance = (self.policy(holds) * wanted).sum(1) + 1e-3
        return holds.detach(), torch.autograd.grad(chance.log().sum(), holds)[0]


def damping(weights: Tensor) -> Tensor:
    """Added to the Fisher information, so that a condition that seldom matters is not swung about by noise."""
    return 0.02 / (1 + weights.square().sum(-1))


def imitate(rules: SoftRules, x: Tensor, wanted: Tensor, learning_rate: float, l1: float) -> None:
    optimizer = torch.optim.Adam([rules.weights.requires_grad_(), rules.logits.requires_grad_()], learning_rate)
    for rows in torch.arange(len(x)).split(512):
        loss = -((rules.policy(rules.holds(x[rows])) * wanted[rows]).sum(1) + 0.01).log().mean()
        optimizer.zero_grad()
        (loss + l1 * rules.weights[..., :-1].abs().sum()).backward()
        optimizer.step()
    rules.weights, rules.logits = rules.weights.detach() * rules.used, rules.logits.detach()


def natural_step(rules: SoftRules, x: Tensor, chosen: Tensor, advantages: Tensor, fresh: int, size: float) -> None:
    """A natural policy gradient (Kakade 2001) from the last `fresh` rows. All of the rows measure its noise."""
    holds, slopes = rules.slopes(x, chosen)
    rule, condition, column = rules.used.nonzero().T
    scores = (slopes * holds * (1 - holds))[:, rule, condition] * x[:, column]  # ∇ log π: [N, numbers]
    gradient = advantages[-fresh:] @ scores[-fresh:] / fresh
    # Weighting the Fisher information by the stakes keeps noise from shaking the few thresholds that decide a game.
    fisher = (scores.T * (advantages**2 + 0.3)) @ scores / len(x) + damping(rules.weights)[rule, condition].diag()
    direction = torch.linalg.solve(fisher.double(), gradient.double()).float()  # so few numbers need no approximation
    rules.weights[rules.used] += direction * math.sqrt(2 * size * fresh / len(direction))


# ---- Changing the structure ----


def without_each_term(weights: Tensor, x: Tensor, slopes: Tensor) -> Tensor:
    """Row i is the condition without term i, with the others making up for it (Hassibi and Stork 1993)."""
    holds = (x @ weights).sigmoid()
    scores = (x * (slopes * holds * (1 - holds))[:, None]).double()
    inverse = (scores.T @ scores / len(x) + 0.01 * damping(weights) * torch.eye(len(weights))).inverse().float()
    rows = (weights - (weights / inverse.diag())[:, None] * inverse).fill_diagonal_(0)[:-1]
    relevance = slopes.abs().clamp(max=1) + 1e-9  # a sharp condition would rather go soft than turn, so keep it sharp
    return rows * (relevance @ (x @ weights).abs() / (relevance @ (x @ rows.T).abs() + 1e-9))[:, None]


def prune(rules: SoftRules, x: Tensor, wanted: Tensor, advantages: Tensor | None, numbers: float, terms: float) -> None:
    """Cut the cheapest parts until at most `numbers` are left, and at most `terms` in a condition.

    A cut costs the change that it makes to the policy and, given advantages, a cautious estimate of the return lost.
    """
    stakes = torch.ones(len(x)) if advantages is None else advantages.abs()
    while rules.used.sum() > numbers or rules.used[..., :-1].sum(-1).max() > terms:
        (holds, slopes), cuts = rules.slopes(x, wanted), []
        for r, c in rules.used[..., -1].nonzero().tolist():
            used, size, rule_size = rules.used[r, c], int(rules.used[r, c].sum()), int(rules.used[r].sum())
            shorter = without_each_term(rules.weights[r, c, used], x[:, used], slopes[:, r, c] * stakes.sqrt())
            # The choices: cut the rule, as if this never held; cut the condition, as if it always did; cut a term.
            after = torch.cat([torch.tensor([0.0, 1.0]).expand(len(x), 2), (x[:, used] @ shorter.T).sigmoid()], 1)
            ratios = (1 + slopes[:, r, c, None] * (after - holds[:, r, c, None])).clamp(0, 4)  # π is linear in each
            costs = stakes @ (ratios.sqrt() - 1) ** 2
            if advantages is not None:
                costs += (advantages @ (1 - ratios)).clamp(min=0) + (advantages**2 @ (1 - ratios) ** 2).sqrt()
            if short_enough := size - 1 <= terms:
                costs[:2] /= torch.tensor([rule_size, size])  # for each number saved
            largest = math.inf if advantages is None else 2  # tuning's small steps cannot repair a larger cut
            allowed = [rule_size <= largest and len(rules.used) > 1, size <= largest and size < rule_size]
            cost, best = costs.where(torch.tensor(allowed + [size > 2] * len(shorter)), math.inf).min(0)
            cuts.append((short_enough, float(cost), r, c, int(best), shorter[max(int(best) - 2, 0)]))

        touched = set()  # a few cuts at a time, in different rules, since each was costed alone
        few = len(cuts) // (6 if advantages is None else 16) + 1
        for short_enough, _, r, c, choice, weights in sorted(cuts)[:few]:
            if r in touched or (short_enough and rules.used.sum() <= numbers):
                continue
            touched.add(r)
            if choice < 2:
                rules.used[r, c if choice else slice(None)] = False
            else:
                columns = rules.used[r, c].nonzero()[:, 0]
                rules.weights[r, c, columns], rules.used[r, c, columns[choice - 2]] = weights, False
        kept = rules.used.any((1, 2)).nonzero()[:, 0].tolist()
        rules.weights, rules.used = (rules.weights * rules.used)[kept], rules.used[kept]
        rules.logits = rules.logits[[*kept, -1]]


def grow(rules: SoftRules, x: Tensor, chosen: Tensor, advantages: Tensor, count: int) -> None:
    """Add, at weight 0, the terms that promise the most return beyond what their condition's other terms can give."""
    (holds, slopes), promise = rules.slopes(x, chosen), torch.zeros_like(rules.weights)
    slopes *= holds * (1 - holds)
    for r, c in rules.used[..., -1].nonzero().tolist():
        scores, used = (x * slopes[:, r, c, None]).double(), rules.used[r, c]
        gradient, fisher = advantages.double() @ scores / len(x), scores[:, used].T @ scores / len(x)  # [used, F + 1]
        explained = torch.linalg.solve(fisher[:, used] + damping(rules.weights[r, c]) * torch.eye(len(fisher)), fisher)
        unexplained = scores.square().mean(0) - (fisher * explained).sum(0) + damping(rules.weights[r, c])
        gain, column = ((gradient - gradient[used] @ explained) ** 2 / unexplained).where(~used, 0).max(0)
        promise[r, c, column] = gain
    rules.used |= promise > promise.flatten().sort(descending=True).values[: count + 1][-1]


# ---- Experience ----


class Batch(NamedTuple):
    states: np.ndarray  # in game units: [N, F]
    x: Tensor
    chosen: Tensor  # one-hot: [N, actions]
    advantages: Tensor


def gae(rewards: Tensor, values: Tensor, ended: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [steps, envs]. `values` has one more row, for the states after the last step."""
    advantages = rewards + gamma * values[1:] * ~ended - values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += gamma * gae_lambda * ~ended[t] * advantages[t + 1]
    return advantages


class Arena:
    """The games, and the units of x. A network hands on its own units, which its critic needs."""

    def __init__(self, envs: relations.VectorEnv, given: Network | Rules, seed: int) -> None:
        self.envs, self.features, self.rng = envs, envs.reset(seed=seed)[0], np.random.default_rng(seed)
        self.steps, self.states = 0, self.features[:0]
        for _ in range(3):
            self.play(given)
        self.mean, self.std = self.states.mean(0), self.states.std(0).clip(min=0.1)
        if isinstance(given, Network):
            self.mean, self.std = given.mean, given.std

    def standardise(self, states: np.ndarray) -> Tensor:
        return nn.functional.pad(torch.from_numpy((states - self.mean) / self.std), (0, 1), value=1)

    def sample(self, rules: SoftRules, states: np.ndarray) -> np.ndarray:
        logits = rules.policy(rules.holds(self.standardise(states))).log().numpy()
        return (logits + self.rng.gumbel(size=logits.shape)).argmax(1)  # argmax(logits + noise) samples the softmax

    def play(self, policy: relations.Policy) -> list[np.ndarray]:
        """States [steps + 1, envs, F], and then actions, rewards and whether a game ended, each [steps, envs]."""
        states, rest = [self.features], []
        for _ in range(NUM_STEPS):
            self.features, rewards, terminated, truncated, _ = self.envs.step(actions := policy(self.features))
            states.append(self.features)
            rest.append((actions, rewards.astype(np.float32), terminated | truncated))
        self.steps += BATCH
        self.states = np.concatenate([self.states, *states[:-1]])[-20_000:]  # the latest, for rounding
        return [np.stack(each) for each in (states, *zip(*rest, strict=True))]


class Critic:
    """The network's own critic, with the settings that it was trained under."""

    def __init__(self, teacher: Network, arena: Arena) -> None:
        settings, agent = teacher.training["args"], teacher.training["agent"]
        self.arena, self.gamma, self.aversion = arena, settings["gamma"], settings["loss_aversion"]
        self.unit, self.clip = agent["return_moments.std"].item(), settings.get("clip_reward", settings["norm_reward"])
        sizes = len(arena.mean), *[settings["critic_width"]] * settings["hidden_layers"], 1
        layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.network = nn.Sequential(*layers[:-1])
        self.network.load_state_dict({name: agent[f"critic.{name}"] for name in self.network.state_dict()})
        self.optimizer = torch.optim.Adam(self.network.parameters(), 3e-4, fused=True)

    def value(self, x: Tensor) -> Tensor:
        return self.network(x[..., :-1].clamp(-10, 10))[..., 0]

    def watch(self, policy: relations.Policy, aversion: float, gae_lambda: float, epochs: int) -> Batch:
        """Play a batch, judge each of its actions, and learn from it for some epochs."""
        states, actions, points, ended = self.arena.play(policy)
        x, rewards = self.arena.standardise(states), torch.from_numpy(np.sign(points) if self.clip else points)
        rewards = rewards / self.unit
        rewards[rewards < 0] *= aversion
        values = self.value(x).detach()
        advantages = gae(rewards, values, torch.from_numpy(ended), self.gamma, gae_lambda)
        x, returns = x[:-1].flatten(0, 1), (advantages + values[:-1]).flatten()
        for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(512)):
            self.optimizer.zero_grad()
            nn.functional.mse_loss(self.value(x[rows]), returns[rows]).backward()
            self.optimizer.step()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        chosen = torch.eye(len(self.arena.envs.focus.actions))[actions.flatten()]
        return Batch(states[:-1].reshape(len(x), -1), x, chosen, advantages.flatten())


# ---- From and to rules.json ----


def soften(rules: Rules, arena: Arena) -> SoftRules:
    shape = len(rules.rules) - 1, max(map(len, rules.rules)), len(rules.features) + 1
    weights, used = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
    for r, rule in enumerate(rules.rules):
        for c, (terms, op, value) in enumerate(rule):
            row = np.array([terms.get(name, 0) for name in rules.features], float)
            sharpness = (6 if op == ">" else -6) / (max((arena.states @ row).std(), 0.1 * abs(row).max()) or 1)
            weights[r, c] = torch.from_numpy(sharpness * np.append(row * arena.std, row @ arena.mean - value))
            used[r, c] = torch.tensor([name in terms for name in rules.features] + [True])
    return SoftRules(weights, used, torch.eye(len(rules.actions))[rules.then].log())


def round_condition(row: np.ndarray, value: float, states: np.ndarray, relevance: np.ndarray) -> list[float]:
    """The weights and then the threshold of `row @ state > value`, as coarse as hardly changes a relevant answer."""
    sums, spreads = states @ row, states.std(0).clip(min=0.1)
    boundary = states[np.argsort(abs(sums - value) / (relevance + 1e-9))[:100]].mean(0)
    for tolerance in spreads[0] * 0.5 ** np.arange(20):  # in the units of the sum
        *digits, value_digits = -np.floor(np.log10(tolerance / np.append(spreads, 1))).astype(int)
        short = np.array([round(weight, int(n)) for weight, n in zip(row, digits, strict=True)])
        threshold = round(value + boundary @ (short - row), int(value_digits))  # makes up for the weights' rounding
        if relevance @ ((states @ short > threshold) != (sums > value)) < 0.0005 * len(states):
            break
    return [int(each) if each == int(each) else float(each) for each in (*short, threshold)]


def harden(rules: SoftRules, arena: Arena, tidy: bool) -> dict[str, Any]:
    """The `default` and `rules` of a rules.json, rounded for reading. `tidy` drops what has come to do nothing."""
    focus, x, listed = arena.envs.focus, arena.standardise(arena.states), []
    chances = rules.policy(rules.holds(x))
    relevance = rules.slopes(x, (chances == chances.amax(1, keepdim=True)).float())[1].abs().clamp(max=1).numpy()
    *actions, default = (focus.actions[i] for i in rules.logits.argmax(1))
    for r, action in enumerate(actions):
        conditions = []
        for c in rules.used[r, :, -1].nonzero()[:, 0].tolist():
            weights = rules.weights[r, c].double().numpy()
            order = sorted(rules.used[r, c, :-1].nonzero()[:, 0].tolist(), key=lambda i: -abs(weights[i]))
            row = weights[order] / arena.std[order]  # in game units
            lead = row[0] or 1  # the term that varies most comes first, with a weight of 1
            value = (row @ arena.mean[order] - weights[-1]) / lead
            *short, value = round_condition(row / lead, value, arena.states[:, order], relevance[:, r, c])
            terms = {focus.features[i]: w for i, w in zip(order, short, strict=True) if w or not tidy or i == order[0]}
            conditions.append({"terms": terms, "op": ">" if lead > 0 else "<=", "value": value})
        listed.append({"if": conditions, "then": action})
    if tidy:
        saved = {"format": 1, "features": focus.features, "actions": focus.actions, "default": default, "rules": listed}
        listed = [listed[i] for i in np.unique(Rules(saved).deciding(arena.states)) if i < len(listed)]
    while tidy and listed and listed[-1]["then"] == default:
        listed.pop()
    return {"default": default, "rules": listed}


def save(path: Path, saved: dict[str, Any]) -> None:
    """A condition a line, for editing by hand."""
    header = ",\n ".join(f'"{key}": {json.dumps(value)}' for key, value in saved.items() if key != "rules")
    rules = []
    for rule in saved["rules"]:
        conditions = ",\n          ".join(map(json.dumps, rule["if"]))
        rules.append(f'\n  {{"if": [{conditions}],\n   "then": {json.dumps(rule["then"])}}}')
    path.with_suffix(".tmp").write_text(f'{{{header},\n "rules": [{",".join(rules)}\n]}}\n')
    path.with_suffix(".tmp").replace(path)  # atomic: a crash leaves the old file or the new one


# ---- Training ----


class Judge:
    """Scores rules on whole games that the final evaluation never sees, and keeps the best so far in rules.json."""

    def __init__(self, args: Args, focus: Focus, out: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

        self.args, self.focus, self.path, self.best, self.steps = args, focus, out / "rules.json", -math.inf, 0
        self.header, self.writer = {"format": 1, **focus.saved_in(out), "seed": args.seed}, SummaryWriter(str(out))
        self.bar = tqdm(total=args.total_timesteps, unit="step", unit_scale=True, mininterval=1)

    def score(self, listed: dict[str, Any]) -> float:
        policy, games = Rules(self.header | listed), min(1 + self.args.total_timesteps // 64_000, 24)
        seed = self.args.seed + relations.EVALUATION_SEEDS
        score = float(np.mean(relations.score(self.focus, policy, games, seed, self.args.workers, PATIENCE)))
        self.steps += int(policy.fired.sum())
        if score >= self.best:
            self.best = score
            save(self.path, self.header | listed)
        self.writer.add_scalar("eval/episodic_return", score, self.bar.n)
        self.bar.set_postfix_str(f"return {score:.1f}, best {self.best:.1f}")
        return score

    def log(self, rules: SoftRules, steps: int) -> None:
        self.writer.add_scalar("rules/numbers", rules.used.sum(), steps)
        self.bar.update(steps - self.bar.n)

    def close(self) -> None:
        self.bar.close()
        self.writer.close()


def propose(arena: Arena, judge: Judge, critic: Critic, teacher: Network, args: Args) -> SoftRules:
    """DAgger (Ross et al. 2011): the candidates take over the play by degrees, and the network labels the states."""
    assert args.max_rules and args.max_numbers and args.candidates
    actions, shape = len(judge.focus.actions), (args.max_rules, CONDITIONS, len(arena.mean) + 1)
    common = np.argsort(-np.bincount(teacher(arena.states), minlength=actions), kind="stable")
    candidates, memory, lessons = [], [], min(LESSONS, args.total_timesteps // (4 * BATCH))
    for i in range(args.candidates):  # each rule starts with a leaning to one of the network's common actions
        leaning = torch.eye(actions)[np.resize(np.roll(common[: max(args.max_rules // 2, 3)], i), args.max_rules + 1)]
        candidates.append(SoftRules(0.1 * torch.randn(shape), torch.ones(shape, dtype=torch.bool), 2 * leaning))

    def policy(states: np.ndarray) -> np.ndarray:
        ours = np.concatenate(list(map(arena.sample, candidates, np.array_split(states, len(candidates)))))
        luck = arena.rng.random((2, len(states)))
        chosen = np.where(luck[0] < 1.5 * progress, ours, teacher(states))
        return np.where(luck[1] < 0.03, arena.rng.integers(actions, size=len(states)), chosen)

    for lesson, progress in enumerate(np.arange(1, lessons + 1) / lessons):
        batch = critic.watch(policy, critic.aversion, gae_lambda=0.5, epochs=0)
        logits = torch.from_numpy(teacher.logits(batch.states))
        # A network is as sure of its idle habits as of the moves that win. The critic's surprise tells them apart.
        surprise = (batch.advantages - batch.advantages.median()).abs() ** 1.5 + 1e-6
        memory.append((batch.x, ((logits - logits.amax(1, keepdim=True)) / 2).exp(), surprise))
        x, wanted, stakes = map(torch.cat, zip(*memory, strict=True))
        rows = torch.multinomial(stakes, 40_960, replacement=True)
        x, wanted, left = x[rows], wanted[rows], max(0, (0.9 - progress) / 0.65) ** 1.5
        for rules in candidates:
            if progress > 0.25:  # settle on actions, keep each condition's 12 strongest terms, and shrink from there
                rules.logits = torch.eye(actions)[rules.logits.argmax(1)].log()
                sizes = rules.weights[..., :-1].abs()
                rules.used[..., :-1] &= sizes >= sizes.sort(descending=True).values[..., :12][..., -1:]
                numbers = args.max_numbers * max(args.max_rules * CONDITIONS * 13 / args.max_numbers, 1) ** left
                prune(rules, x[:4096], wanted[:4096], None, numbers, TERMS * (12 / TERMS) ** left)
            imitate(rules, x, wanted, 0.05 * (1.1 - progress), l1=2.4e-3 / args.max_rules * (progress < 0.4))
        if lesson % 10 == 0:  # nothing has been scored yet, so an interruption leaves a draft
            save(judge.path, judge.header | harden(rules, arena, tidy=True))
        judge.log(rules, arena.steps)

    def trial(listed: dict[str, Any]) -> float:
        """Points in a fixed time, since whole games can last for ever. The first batch finishes another's moves."""
        points = np.array([arena.play(Rules(judge.header | listed))[2] for _ in range(2 + lessons // 8)][1:])
        judge.log(rules, arena.steps)
        return np.where(points < 0, args.loss_aversion * points, points).sum()

    hardened = [harden(rules, arena, tidy=True) for rules in candidates]
    best = int(np.argmax([trial(listed) for listed in hardened])) if len(candidates) > 1 else 0
    judge.score(hardened[best])
    return candidates[best]


def tune(arena: Arena, judge: Judge, critic: Critic, rules: SoftRules, args: Args) -> None:
    assert args.max_numbers
    recent, unscored = deque[tuple[Tensor, ...]](maxlen=10), 0
    batches = (args.total_timesteps - arena.steps) // BATCH
    for done in range(1, batches + 1):
        progress, unscored = (done - 1) / batches, unscored + 1
        aversion = critic.aversion + (args.loss_aversion - critic.aversion) * min(1, 2 * progress)
        batch = critic.watch(partial(arena.sample, rules), aversion, args.gae_lambda, epochs=2)
        recent.append(batch[1:])
        x, chosen, advantages = map(torch.cat, zip(*recent, strict=True))
        size = args.step_size * min(1, done / 10, 2 - 2 * progress) ** 2  # the first steps have little to measure by
        natural_step(rules, x, chosen, advantages, len(batch.x), size)
        rules.weights *= 2 ** (1 / batches)  # ever closer to the hard rules that will be played
        judge.log(rules, arena.steps)
        if done % 10 and done < batches:
            continue
        prune(rules, x, chosen, advantages, args.max_numbers, TERMS)
        if unscored >= batches / CHECKS or done == batches:
            unscored = 0
            judge.score(harden(rules, arena, tidy=True))
        if progress < 0.5:  # new terms have ten batches to displace old ones
            grow(rules, x, chosen, advantages, args.max_numbers // 7)


def evolve(arena: Arena, judge: Judge, rules: SoftRules, args: Args) -> None:
    """CMA-ES (Hansen 2016) on the numbers of hard rules. Each game plays its own variant for a few hundred steps."""
    import cma  # slow to import, and --help does not need it

    start, actions = rules.weights[rules.used].numpy(), rules.logits.argmax(1)
    options = {"popsize": NUM_ENVS, "seed": 1 + arena.rng.integers(2**31), "verbose": -9}
    search = cma.CMAEvolutionStrategy(start, 3.5 / math.sqrt(len(start)), options)
    weights = torch.zeros(NUM_ENVS, *rules.weights.shape)

    def policy(states: np.ndarray) -> np.ndarray:
        fires = (torch.einsum("nf,nrcf->nrc", arena.standardise(states), weights) >= 0).all(-1)
        return actions[nn.functional.pad(fires.int(), (0, 1), value=1).argmax(1)].numpy()

    batches = (args.total_timesteps - arena.steps) // BATCH
    generations = max(batches // TRIAL, 1)
    for done in range(1, generations + 1):
        variants = search.ask()
        weights[:, rules.used] = torch.from_numpy(np.array(variants)).float()
        points = np.sum([arena.play(policy)[2] for _ in range(min(TRIAL, batches))], axis=(0, 1))  # [variants]
        search.tell(variants, (-points).tolist())
        judge.log(rules, arena.steps)
        if (generations - done) % math.ceil(generations / CHECKS) == 0:
            rules.weights[rules.used] = torch.from_numpy(search.mean).float()
            judge.score(harden(rules, arena, tidy=False))


def train(args: Args, given: Network | Rules, focus: Focus, out: Path) -> int:
    """Returns the emulator steps that it took to learn and choose the rules."""
    with (
        contextlib.closing(relations.VectorEnv(focus, NUM_ENVS, args.workers)) as envs,
        contextlib.closing(Judge(args, focus, out)) as judge,
    ):
        if isinstance(given, Rules):
            save(judge.path, judge.header | given.listed)
            judge.score(given.listed)  # so that the search never hands back worse than it was given
            evolve(arena := Arena(envs, given, args.seed), judge, soften(given, arena), args)
        else:
            critic = Critic(given, arena := Arena(envs, given, args.seed))
            tune(arena, judge, critic, propose(arena, judge, critic, given, args), args)
    return arena.steps + judge.steps


# ---- The run ----


def main(args: Args) -> None:
    if args.total_timesteps < (least := 4 * BATCH):
        raise ValueError(f"--total-timesteps must be at least {least}")
    affordable = max(1, min(NUM_ENVS, args.total_timesteps // 100_000))  # each candidate's trial costs steps
    limits = ("max_rules", 1, MOST_RULES), ("max_numbers", 2, MOST_NUMBERS), ("candidates", 1, affordable)
    for name, least, most in limits:
        if getattr(args, name) is not None and not least <= getattr(args, name) <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be between {least} and {most}")
    if min(args.seed, args.eval_episodes, args.workers or 0, args.step_size) < 0 or not 0 <= args.gae_lambda <= 1:
        raise ValueError("no setting can be negative, and --gae-lambda must be at most 1")
    given, focus, _ = relations.load_policy(args.policy, detector=args.detector)
    if isinstance(given, Network):
        if not given.training:
            raise ValueError(f"{args.policy} has no critic; give an agent.pt as ppo_scobot.py writes it")
        wide = len(focus.actions) > 6
        args.max_rules = args.max_rules or (24 if wide else 8)
        args.max_numbers = args.max_numbers or args.max_rules * (8 if wide else 5)
        args.candidates = args.candidates or max(1, min(8, 64 // args.max_rules, affordable))
    else:
        rules, _, numbers = given.size().values()
        most_rules, most_numbers = args.max_rules or MOST_RULES, args.max_numbers or MOST_NUMBERS
        if not (rules <= most_rules and 0 < numbers <= most_numbers):
            raise ValueError(
                f"{args.policy} has {rules} rules and {numbers} numbers, and tuning takes at most {most_rules} rules "
                f"and 1 to {most_numbers} numbers. To find new rules, give --policy an agent.pt"
            )
    out = tracker.new_run(args.out, f"{focus.game}__refine_rules__{args.seed}", "rules.json")
    print(f"{focus.game}: writing the best rules so far to {out / 'rules.json'}")
    torch.set_num_threads(1)  # the tensors are too small to share out, and the other cores have emulators to run
    torch.manual_seed(args.seed)

    start = time.perf_counter()
    figures: dict[str, Any] = {"steps": train(args, given, focus, out), "train_seconds": time.perf_counter() - start}
    saved = Rules(json.loads((out / "rules.json").read_bytes()))  # what is scored is the rounded file
    returns = relations.score(focus, saved, args.eval_episodes, args.seed, args.workers)
    tracker.save_results(out, args, **saved.size(), **figures, returns=returns)
    print(saved.listing(focus.game))
    print("{rules} rules, {conditions} conditions, {numbers} numbers".format(**saved.size()))
    if returns:
        print(f"Return: {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} games")
    print(f"Next: python play.py --policy {quote(str(out / 'rules.json'))} --gif")


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Any rules found so far are in the file named above, and --policy can tune them further.")
