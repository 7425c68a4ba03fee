"""PPO on named object relations (SCoBots, sections 3.3.1 and A.3.2).

    python ppo_scobot.py --game Pong --pruned

Scores about 20 out of 21, in minutes. Needs relations.py and tracker.py.

Departures from the paper: the features (see relations.py), the settings, the training rewards and the optimiser.
`--paper` restores all of these.
"""

import argparse
import contextlib
import copy
import gc
import io
import json
import math
import shlex
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

import relations
from relations import Focus, Policy, VectorEnv


@dataclass(init=False)
class Args:
    """Train a SCoBot with PPO. --paper and --resume change the defaults: add --help to see them."""

    game: str = "Pong"
    """the Atari game, such as Pong or ALE/Pong-v5"""
    pruned: bool = False
    """use the game's pruned set of features and actions"""
    focus: Path | None = None
    """a TOML file of your own objects, relations and actions; relations.py writes one to edit"""
    detector: Path | None = None
    """a folder with detector.onnx and classifier.json; without it, objects come from RAM"""
    paper: bool = False
    """take the paper's features and settings as the defaults"""
    seed: int = 1
    """seeds the weights, the actions and the emulators"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""
    resume: bool = False
    """continue the run in --out, with its settings"""
    workers: int | None = None
    """processes that run emulators (default: one a core); the result does not depend on it"""

    mode: int | None = None
    """ALE's game mode (default: the game's first)"""
    difficulty: int | None = None
    """ALE's difficulty (default: the game's first)"""
    sticky: float = 0.25
    """the chance that a frame repeats the previous action"""
    modification: str | None = None
    """a change to the game, such as Pong's lazy_enemy"""

    total_timesteps: int = 2_000_000
    """agent steps, of four frames each"""
    hidden_layers: int = 2
    """ReLU layers of 64 units in the actor: 1 or 2"""
    critic_width: int = 64
    """units in each of the critic's layers"""
    num_envs: int = 64
    """games played side by side"""
    num_steps: int = 64
    """steps of each game between updates"""
    minibatch_size: int = 1024
    """steps in each gradient step"""
    update_epochs: int = 4
    """passes over each batch"""
    learning_rate: float = 4e-3
    """the step size; it falls linearly to 0"""
    gamma: float = 0.99
    """the discount"""
    gae_lambda: float = 0.9
    """how far advantages trust rewards over the critic"""
    clip_coef: float = 0.3
    """how far an update may change an action's probability, as a fraction"""
    anneal_clip: bool = False
    """let the clip range fall linearly to 0"""
    ent_coef: float = 0.02
    """the weight of the entropy bonus"""
    anneal_entropy: bool = True
    """let the entropy bonus fall linearly to 0"""
    norm_reward: bool = True
    """learn from the square root of each reward, standardised, so that one setting suits every game"""
    loss_aversion: float = 5.0
    """by the end of training, a negative reward counts this many times over"""
    soap: bool = True
    """optimise with SOAP, which needs fewer steps than Adam"""

    eval_every: int = 0
    """steps between greedy trials, of which the best network is kept; 0 keeps the last"""
    eval_episodes: int = 30
    """whole games played greedily at the end; 0 skips them"""
    num_states: int = 50_000
    """states to collect for eclaire.py at the end; 0 skips them"""

    def __init__(self, **given: Any) -> None:
        """A preset changes the defaults, and whatever is given still wins."""
        preset = {}
        if given.get("resume"):
            preset = saved_settings(given.get("out"))
        elif given.get("paper"):
            preset = PAPER
        for name, value in (preset | given).items():
            getattr(Args, name)  # a misspelt name fails here
            if name in ("focus", "detector", "out") and value:
                value = Path(value)
            setattr(self, name, value)


PAPER: dict[str, Any] = dict(
    total_timesteps=10_000_000,
    num_envs=8,
    num_steps=2048,
    minibatch_size=256,
    update_epochs=3,
    learning_rate=1e-3,
    gae_lambda=0.95,
    clip_coef=0.1,
    anneal_clip=True,
    ent_coef=0.01,
    anneal_entropy=False,
    norm_reward=False,
    loss_aversion=1.0,
    soap=False,
    eval_every=400_000,
)
ACTOR_WIDTH = 64
FEATURE_CLIP = 10.0  # standardised features stay within this many standard deviations
MAX_GRAD_NORM = 0.5
MAX_BATCH = 2**20  # steps, all held in memory
SAVE_SECONDS = 10
TRIAL_GAMES, TRIAL_SEEDS = 8, 2**33  # added to the seed, so that no trial plays a game of the final score
LIBRARIES = ("ale-py", "gymnasium", "numpy", "ocatari", "onnxruntime", "torch")

Array = np.ndarray
Metrics = dict[str, float]
Saved = dict[str, Any]  # a checkpoint, or a part of one


# ---- The agent ----


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, width: int, depth: int, outputs: int, output_gain: float) -> nn.Sequential:
    network = nn.Sequential()
    for _ in range(depth):
        network.append(linear(inputs, width, math.sqrt(2)))
        network.append(nn.ReLU(inplace=True))
        inputs = width
    network.append(linear(inputs, outputs, output_gain))
    return network


class Moments(nn.Module):
    """Standardises by the mean and standard deviation of everything seen so far."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.sums = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))

    def update(self, x: Tensor) -> None:
        x = x.double().reshape(-1, len(self.mean))
        count, total, squares = self.sums
        count += len(x)
        total += x.sum(0)
        squares += x.square().sum(0)
        mean = total / count
        variance = squares / count - mean**2
        self.mean[:] = mean
        self.std[:] = variance.clamp(min=1e-2).sqrt()  # so that a constant feature stays near 0

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-FEATURE_CLIP, FEATURE_CLIP)


class Agent(nn.Module):
    def __init__(self, features: int, actions: int, args: Args) -> None:
        super().__init__()
        self.normaliser = Moments(features)
        self.reward_moments = Moments(1)
        self.actor = mlp(features, ACTOR_WIDTH, args.hidden_layers, actions, 0.01)  # starts out choosing uniformly
        self.critic = mlp(features, args.critic_width, args.hidden_layers, 1, 0.01 if args.norm_reward else 1.0)

    def policy(self) -> Saved:
        """A copy of what it takes to play."""
        normaliser = {"mean": self.normaliser.mean, "std": self.normaliser.std, "clip": FEATURE_CLIP}
        return copy.deepcopy({"actor": self.actor.state_dict(), "normaliser": normaliser})


# ---- PPO (Schulman et al. 2017): play, estimate advantages, update ----


class Rollout(NamedTuple):
    """Each field is [steps, envs], and the observations are [steps, envs, features]."""

    obs: Array
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    died: Array  # to the learner, an episode is one life
    next_obs: Array  # from before any reset


class Batch(NamedTuple):
    """Each field has a row for each step of each game."""

    obs: Tensor  # standardised
    actions: Tensor
    logprobs: Tensor
    advantages: Tensor
    returns: Tensor


def rollouts(agent: Agent, envs: VectorEnv, obs: Array, num_steps: int, seed: int) -> Iterator[Rollout]:
    """Play on for ever, and hand over a rollout every `num_steps`."""
    rng = np.random.default_rng(seed)
    while True:
        steps = []
        for _ in range(num_steps):
            with torch.inference_mode():
                logits = agent.actor(agent.normaliser(torch.from_numpy(obs))).numpy()
            actions = (logits + rng.gumbel(size=logits.shape)).argmax(-1)  # a sample of softmax(logits)
            next_obs, rewards, terminated, truncated, info = envs.step(actions)
            died = terminated | info["life_lost"]
            steps.append((obs, actions, rewards, terminated, truncated, died, info["final_obs"]))
            obs = next_obs
        yield Rollout(*map(np.stack, zip(*steps, strict=True)))


def gae(rollout: Rollout, values: Array, next_values: Array, gamma: float, gae_lambda: float) -> Array:
    """Generalised advantage estimates [steps, envs] (Eq. 11 and 12)."""
    # An episode that is over has no future. One cut off by the time limit has, and the critic estimates it.
    next_values = np.where(rollout.died, 0, next_values)
    deltas = rollout.rewards + gamma * next_values - values
    ended = rollout.died | rollout.truncated
    decay = np.where(ended, 0, gamma * gae_lambda)  # no credit crosses into the next episode
    advantages = deltas.copy()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    obs = torch.from_numpy(rollout.obs)
    next_obs = torch.from_numpy(rollout.next_obs)
    actions = torch.from_numpy(rollout.actions)
    logprobs = agent.actor(agent.normaliser(obs)).log_softmax(-1)
    logprobs = logprobs.gather(-1, actions[..., None])
    agent.normaliser.update(obs)  # only now: the log-probabilities must come from what the actor saw

    obs = agent.normaliser(obs)
    next_obs = agent.normaliser(next_obs)
    values = agent.critic(obs).squeeze(-1).numpy()
    next_values = agent.critic(next_obs).squeeze(-1).numpy()
    advantages = gae(rollout, values, next_values, args.gamma, args.gae_lambda)
    return Batch(
        obs=obs.flatten(0, 1),
        actions=actions.flatten(),
        logprobs=logprobs.flatten(),
        advantages=torch.from_numpy(advantages).float().flatten(),
        returns=torch.from_numpy(advantages + values).float().flatten(),
    )


def clipped_loss(ratio: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """The surrogate of Eq. 7, negated: nothing is gained by moving the ratio past the clip."""
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    return -torch.min(ratio * advantages, clipped_ratio * advantages).mean()


def update(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args, remaining: float) -> Metrics:
    """A few passes over one batch. Returns the mean of each metric."""
    optimizer.param_groups[0]["lr"] = args.learning_rate * remaining
    clip_coef = args.clip_coef * remaining if args.anneal_clip else args.clip_coef
    ent_coef = args.ent_coef * remaining if args.anneal_entropy else args.ent_coef
    parameters = list(agent.parameters())
    batch_size = len(batch.obs)
    metrics = defaultdict(list)
    for _ in range(args.update_epochs):
        for rows in torch.randperm(batch_size).tensor_split(batch_size // args.minibatch_size):
            obs, actions, old_logprobs, advantages, returns = (field.index_select(0, rows) for field in batch)
            logprobs = agent.actor(obs).log_softmax(-1)  # [minibatch, actions]
            log_ratio = logprobs.gather(1, actions[:, None]).squeeze(1) - old_logprobs
            ratio = log_ratio.exp()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

            policy_loss = clipped_loss(ratio, advantages, clip_coef)
            value_loss = nn.functional.mse_loss(agent.critic(obs).squeeze(1), returns)
            entropy = -(logprobs.exp() * logprobs).sum(-1).mean()
            loss = policy_loss + value_loss - ent_coef * entropy  # Eq. 9

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)
            optimizer.step()

            with torch.no_grad():
                clipped = (ratio - 1).abs() > clip_coef
                metrics["policy_loss"].append(policy_loss.item())
                metrics["value_loss"].append(value_loss.item())
                metrics["entropy"].append(entropy.item())
                metrics["old_approx_kl"].append(-log_ratio.mean().item())
                metrics["approx_kl"].append((ratio - 1 - log_ratio).mean().item())
                metrics["clipfrac"].append(clipped.float().mean().item())
    unexplained = batch.advantages.var() / batch.returns.var()
    metrics["explained_variance"].append(1 - unexplained.item())
    return {name: float(np.mean(values)) for name, values in metrics.items()}


def train(args: Args, focus: Focus, out: Path, resumed: Saved) -> "Progress":
    steps = resumed.get("steps", 0)
    seed = int(np.random.SeedSequence([args.seed, steps]).generate_state(1)[0])  # a resumed run plays new games
    torch.manual_seed(seed)
    agent = Agent(len(focus.features), len(focus.actions), args)
    if args.soap:
        optimizer: Optimizer = Soap(agent.parameters())
    else:
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)

    with (
        contextlib.closing(VectorEnv(focus, args.num_envs, args.workers)) as envs,
        contextlib.closing(Progress(args, out, resumed)) as progress,
    ):
        obs, _ = envs.reset(seed=seed)
        if resumed:
            agent.load_state_dict(resumed["agent"])
            optimizer.load_state_dict(resumed["optimizer"])
        else:
            agent.normaliser.update(torch.from_numpy(obs))
        playing = rollouts(agent, envs, obs, args.num_steps, seed)
        saved_at = time.perf_counter()
        try:
            while progress.steps + args.num_envs * args.num_steps <= args.total_timesteps:
                rollout = next(playing)
                rewards = training_rewards(rollout, agent.reward_moments, args, progress.steps)
                batch = make_batch(agent, rollout._replace(rewards=rewards), args)
                metrics = update(agent, optimizer, batch, args, progress.remaining)
                progress.log(rollout, metrics, optimizer.param_groups[0]["lr"])
                if args.eval_every and progress.steps % args.eval_every < len(batch.obs):
                    progress.best = keep_best(progress.best, agent.policy(), focus, args)
                if time.perf_counter() - saved_at > SAVE_SECONDS:
                    save(out, agent, optimizer, focus, args, progress)
                    saved_at = time.perf_counter()
        finally:  # on Ctrl-C too
            save(out, agent, optimizer, focus, args, progress)
    return progress


def keep_best(best: Saved, policy: Saved, focus: Focus, args: Args) -> Saved:
    """Give a policy a trial, and return it with its score if that is the best so far."""
    network = relations.Network(policy | {"features": focus.features, "actions": focus.actions})
    returns = relations.score(focus, network, TRIAL_GAMES, TRIAL_SEEDS + args.seed, args.workers)
    score = float(np.mean(returns))
    if best and best["score"] > score:
        return best
    return policy | {"score": score}


# ---- Our additions, which --paper turns off. docs/results.md measures what each gives. ----


def training_rewards(rollout: Rollout, moments: Moments, args: Args, steps: int) -> Array:
    """What the agent learns from: [steps, envs]. Scores are always the game's own rewards."""
    rewards = rollout.rewards
    if args.norm_reward:
        rewards = np.sign(rewards) * np.sqrt(np.abs(rewards))  # so that no jackpot drowns the rest

    # A winner's score depends on the points conceded, while a discounted return also pays for winning sooner.
    aversion = 1 + (args.loss_aversion - 1) * steps / args.total_timesteps
    rewards = np.where(rewards < 0, aversion * rewards, rewards)

    if args.norm_reward:
        rewards = standardised(rewards, rollout.died, moments, args.gamma)
    return rewards


def standardised(rewards: Array, died: Array, moments: Moments, gamma: float) -> Array:
    """Rewards whose returns have a mean near 0 and a spread near 1 (reward centring, Naik et al. 2024)."""
    moments.update(torch.from_numpy(rewards))
    # Taking the mean off every step lowers all returns alike, if a death also pays for the steps that never come.
    steps = np.where(died, 1 / (1 - gamma), 1)
    centred = rewards - steps * moments.mean.item()
    return_std = moments.std.item() / math.sqrt(1 - gamma**2)
    return centred / return_std


class Soap(Optimizer):
    """Adam in the principal axes of each weight matrix's gradients (SOAP, Vyas et al. 2024).

    Relations are strongly correlated, and a good move hangs on their small differences, which Adam is slow to find.
    """

    AXES_EVERY = 32  # steps, since eigenvectors are slow to find
    MAX_WIDTH = 1000  # wider layers get plain Adam, as biases do

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            grad, state = weight.grad, self.state[weight]
            if not state:
                state.update(t=0, left=0, right=0)
                state["mean"] = torch.zeros_like(grad)
                state["square"] = torch.zeros_like(grad)
            state["t"] += 1
            mean = state["mean"].lerp_(grad, 0.1) / (1 - 0.9 ** state["t"])  # Adam's first moment

            rotate = grad.ndim == 2 and max(grad.shape) <= self.MAX_WIDTH
            if rotate:
                left, right = self.axes(state, grad)
                grad = left.T @ grad @ right
                mean = left.T @ mean @ right
            square = state["square"].lerp_(grad**2, 0.01) / (1 - 0.99 ** state["t"])  # its second, in those axes
            change = mean / (square.sqrt() + 1e-6)
            if rotate:
                change = left @ change @ right.T
            weight.sub_(change, alpha=self.param_groups[0]["lr"])

    def axes(self, state: dict[str, Any], grad: Tensor) -> tuple[Tensor, Tensor]:
        """The eigenvectors of running sums of G Gᵀ and Gᵀ G."""
        state["left"] = 0.99 * state["left"] + grad @ grad.T
        state["right"] = 0.99 * state["right"] + grad.T @ grad
        if state["t"] % self.AXES_EVERY == 1:
            state["U"] = torch.linalg.eigh(state["left"].double()).eigenvectors.float()
            state["V"] = torch.linalg.eigh(state["right"].double()).eigenvectors.float()
        return state["U"], state["V"]


# ---- Logs and checkpoints ----


class Progress:
    """Steps, seconds and returns so far, shown in TensorBoard and on the progress bar."""

    RECENT = 8  # rollouts

    def __init__(self, args: Args, out: Path, resumed: Saved) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

        self.steps = resumed.get("steps", 0)
        self.seconds = resumed.get("seconds", 0.0)
        self.curve = resumed.get("curve", [])  # the returns of the games that ended in each rollout
        self.best = resumed.get("best", {}) if args.eval_every else {}  # of the policies that have had a trial
        self.total = args.total_timesteps
        self.start = time.perf_counter() - self.seconds
        self.returns = np.zeros(args.num_envs)
        self.lengths = np.zeros(args.num_envs)
        self.writer = SummaryWriter(str(out), purge_step=self.steps + 1)
        self.bar = tqdm(
            total=args.total_timesteps,
            initial=self.steps,
            unit="step",
            unit_scale=True,
            mininterval=1,
        )

    @property
    def remaining(self) -> float:
        """Falls from 1 to 0 over the run."""
        return 1 - self.steps / self.total

    def log(self, rollout: Rollout, metrics: Metrics, learning_rate: float) -> None:
        returns = []
        for reward, ended in zip(rollout.rewards, rollout.terminated | rollout.truncated, strict=True):
            self.steps += len(reward)
            self.returns += reward
            self.lengths += 1
            for env in np.flatnonzero(ended):
                returns.append(self.returns[env].item())
                self.writer.add_scalar("charts/episodic_return", self.returns[env], self.steps)
                self.writer.add_scalar("charts/episodic_length", self.lengths[env], self.steps)
            self.returns[ended] = 0
            self.lengths[ended] = 0
        if returns:
            self.curve.append({"steps": self.steps, "returns": returns})

        self.seconds = time.perf_counter() - self.start
        self.writer.add_scalar("charts/SPS", self.steps / self.seconds, self.steps)
        self.writer.add_scalar("charts/learning_rate", learning_rate, self.steps)
        for name, value in metrics.items():
            self.writer.add_scalar(f"losses/{name}", value, self.steps)
        self.bar.set_postfix_str(self.status(rollout), refresh=False)
        self.bar.update(rollout.rewards.size)

    def status(self, rollout: Rollout) -> str:
        """Long games seldom end, so the rate of reward is the figure that is always up to date."""
        rate = f"{1000 * rollout.rewards.mean():.1f} points in 1,000 steps"
        since = self.steps - self.RECENT * rollout.rewards.size
        recent = [point["returns"] for point in self.curve[-self.RECENT :] if point["steps"] > since]
        return f"return {np.concatenate(recent).mean():.1f}, {rate}" if recent else rate

    def close(self) -> None:
        self.bar.close()
        self.writer.close()


def save(out: Path, agent: Agent, optimizer: Optimizer, focus: Focus, args: Args, progress: Progress) -> None:
    checkpoint = {
        "format": 1,
        **focus.saved_in(out),
        "seed": args.seed,
        "floor": focus.floor,
        **(progress.best or agent.policy()),
        "training": {  # only --resume reads this
            "args": json.loads(json.dumps(asdict(args), default=str)),  # as plain data
            "agent": agent.state_dict(),
            "optimizer": optimizer.state_dict(),
            "steps": progress.steps,
            "seconds": progress.seconds,
            "curve": progress.curve,
            "best": progress.best,
        },
    }
    file = io.BytesIO()
    torch.save(checkpoint, file)
    write_file(out / "agent.pt", file.getvalue())


def load(path: Path) -> Saved:
    try:
        checkpoint = relations.read_checkpoint(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if "training" not in checkpoint:
        raise ValueError(f"{path} holds only the actor, so it can play but not resume")
    migrate(checkpoint["training"]["agent"])
    return checkpoint


def migrate(agent: Saved) -> None:
    """The first checkpoints have the moments of returns. Those of rewards start afresh in their place."""
    for name, fresh in Moments(1).state_dict().items():
        agent.pop(f"return_moments.{name}", None)
        agent.setdefault(f"reward_moments.{name}", fresh)


def saved_settings(out: Path | None) -> dict[str, Any]:
    if not out:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    checkpoint = load(Path(out, "agent.pt"))
    saved = checkpoint["training"]["args"]
    settings = {name: value for name, value in saved.items() if hasattr(Args, name)}
    settings["detector"] = Focus.read_from(Path(out), checkpoint).detector  # from wherever the run is now
    settings["workers"] = None  # this may be another machine
    return settings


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
    limits = {
        "num_envs": (1, relations.MAX_ENVS),
        "num_steps": (1, MAX_BATCH),
        "total_timesteps": (1, 10**12),
        "update_epochs": (1, 1000),
        "hidden_layers": (1, 16),
        "critic_width": (1, 4096),
        "learning_rate": (1e-12, 1),
        "gamma": (0, 0.9999 if args.norm_reward else 1),
        "gae_lambda": (0, 1),
        "clip_coef": (0, 1000),
        "ent_coef": (0, 1000),
        "loss_aversion": (0, 1000),
        "eval_every": (0, 10**12),
        "seed": (0, 2**63),
        "workers": (0, 1024),
        "eval_episodes": (0, relations.MAX_ENVS),
        "num_states": (0, 10_000_000),
    }
    for name, (least, most) in limits.items():
        if not least <= (getattr(args, name) or 0) <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be between {least:,} and {most:,}")

    batch_size = args.num_envs * args.num_steps
    batch = f"--num-envs x --num-steps = {batch_size:,}"
    if batch_size > MAX_BATCH:
        raise ValueError(f"a batch may hold {MAX_BATCH:,} steps, and {batch}")
    if args.total_timesteps < batch_size:
        raise ValueError(f"--total-timesteps must be at least one batch: {batch}")
    if not 2 <= args.minibatch_size <= batch_size:
        raise ValueError(f"--minibatch-size must be between 2 and one batch: {batch}")


def resumed_focus(args: Args, out: Path) -> Focus:
    """The focus of the run in `out`. Its detector may have moved, but it must be the same one."""
    saved = Args(resume=True, out=out)
    for name in "pruned", "focus", "paper", "hidden_layers", "critic_width", "soap":
        if getattr(args, name) != getattr(saved, name):
            raise ValueError(f"{out} was trained with {name} = {getattr(saved, name)}, which cannot change")
    if args.detector and not saved.detector:
        raise ValueError(f"{out} was trained on objects from RAM, which cannot change")
    path = out / "agent.pt"
    _, focus, _ = relations.load_policy(path, args.game, args.detector)
    if load(path).get("fingerprint") not in (None, focus.fingerprint):
        raise ValueError(f"the detector or classifier in {focus.detector} is not the one that {out} was trained with")
    return focus


def collect_states(policy: Policy, focus: Focus, args: Args) -> bytes:
    """A states.npz for ECLAIRE, game after game. A quarter of the actions are random, for variety (A.3.3)."""
    rng = np.random.default_rng(args.seed)
    games, history = 16, []
    with contextlib.closing(VectorEnv(focus, games, args.workers)) as envs:
        obs, _ = envs.reset(seed=args.seed)
        for _ in range(math.ceil(args.num_states / games)):
            history.append(obs)
            random_actions = rng.integers(len(focus.actions), size=games)
            explore = rng.random(games) < 0.25
            obs, *_ = envs.step(np.where(explore, random_actions, policy(obs)))
    states = np.stack(history, axis=1).reshape(-1, len(focus.features))
    file = io.BytesIO()
    np.savez_compressed(file, format=1, states=states[: args.num_states], features=focus.features)
    return file.getvalue()


def main(args: Args) -> None:
    check(args)
    if args.resume and args.out:
        focus = resumed_focus(args, args.out)
    else:
        focus = relations.make_focus(args.game, args.pruned, args.paper, args.focus, args.detector)
    focus = focus.changed(
        mode=args.mode, difficulty=args.difficulty, sticky=args.sticky, modification=args.modification
    )
    torch.set_num_threads(1)  # the networks are too small to share out, and the other cores have emulators to run

    out = args.out or Path("runs") / f"{focus.game}__ppo_scobot__{args.seed}__{time.time_ns() // 1_000_000}"
    unwanted = [] if args.resume else ["agent.pt", "results.json"]
    with claim_folder(out, *unwanted):
        resumed = load(out / "agent.pt")["training"] if args.resume else {}
        for outdated in "results.json", "states.npz":
            (out / outdated).unlink(missing_ok=True)
        print(f"{focus.game}: {len(focus.features)} features, {len(focus.actions)} actions. Writing to {out}")

        progress = train(args, focus, out, resumed)
        print(f"Trained for {progress.steps:,} steps in {progress.seconds:.0f} s.")
        policy = relations.Network(load(out / "agent.pt"))
        returns = relations.score(focus, policy, args.eval_episodes, args.seed, args.workers)
        if args.num_states:
            write_file(out / "states.npz", collect_states(policy, focus, args))
        figures = {"steps": progress.steps, "train_seconds": progress.seconds, "curve": progress.curve}
        save_results(out, args, **returns.figures(), **figures)
    if returns:
        print(returns.summary())
    print(f"Next: python play.py --policy {quote(out / 'agent.pt')} --gif")


def parse_args() -> Args:
    """First the flags that choose a preset, and then all of them, with its values as the defaults."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--out")
    parser.add_argument("--paper", action=argparse.BooleanOptionalAction)
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    given, _ = parser.parse_known_args()
    return tyro.cli(Args, default=Args(**vars(given)))


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    threading.excepthook = lambda _: None  # TensorBoard's thread hands its errors to this one, which reports them
    try:
        main(parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, continue with --resume --out, and the folder named above.")
