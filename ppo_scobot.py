"""PPO on named object relations (SCoBots, sections 3.3.1 and A.3.2).

    python ppo_scobot.py --game Pong --pruned

Scores about 20.4 out of 21, after about ten minutes on one core, or fewer on more.
Needs relations.py and tracker.py.

Departures from the paper: the features (see relations.py); the optimiser, the training rewards and the other settings,
of which `--paper` restores the paper's; and, with `--paper` too, an episode is a whole game, not one life, and
the last network is kept, not the best.
"""

import contextlib
import gc
import sys
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from shlex import quote
from typing import Any

import numpy as np
import torch
import tyro
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

import relations
from relations import tracker


@dataclass
class Args:
    """Train a SCoBot with PPO. The defaults are ours, unless you pass --paper."""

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

    total_timesteps: int = 3_000_000
    """agent steps, of four frames each"""
    hidden_layers: int = 2
    """ReLU layers of 64 units in the actor: 1 or 2"""
    critic_width: int = 128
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
    """divide rewards by the spread of discounted returns, so that one setting suits every game"""
    clip_reward: bool = False
    """learn from the sign of each reward, not its size"""
    loss_aversion: float = 5.0
    """by the end of training, a negative reward counts this many times over"""
    soap: bool = True
    """optimise with SOAP, which needs fewer steps than Adam"""

    eval_episodes: int = 30
    """whole games played greedily at the end; 0 skips them"""
    num_states: int = 50_000
    """states to collect for eclaire.py at the end; 0 skips them"""


PAPER: dict[str, Any] = dict(
    total_timesteps=10_000_000, critic_width=64, num_envs=8, num_steps=2048, minibatch_size=256, update_epochs=3,
    learning_rate=1e-3, gamma=0.99, gae_lambda=0.95, clip_coef=0.1, anneal_clip=True, ent_coef=0.01,
    anneal_entropy=False, norm_reward=False, soap=False, loss_aversion=1.0,
)  # fmt: skip
# A punch pays at once, so Boxing learns faster with a shorter horizon, and its 18 actions take more exploring.
# Its close punches pay double but get hit back, so counting them once leads to the better game.
BOXING: dict[str, Any] = dict(
    total_timesteps=1_500_000, gamma=0.98, gae_lambda=0.8, ent_coef=0.04, num_steps=32, minibatch_size=512,
    clip_reward=True,
)  # fmt: skip
FORMAT = 1
CLIP = 10.0  # standardised features stay within this many standard deviations
SAVE_SECONDS = 10


# ---- The agent ----


def mlp(inputs: int, hidden: list[int], outputs: int, output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size, next_size in zip([inputs, *hidden], [*hidden, outputs], strict=True):
        layer = nn.Linear(size, next_size)
        nn.init.orthogonal_(layer.weight, 2**0.5 if len(layers) < 2 * len(hidden) else output_gain)
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class Moments(nn.Module):
    """The mean and standard deviation of everything seen so far."""

    sums: torch.Tensor
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, size, dtype=torch.float64))  # of 1, x and x²
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def update(self, x: torch.Tensor) -> None:
        x = x.double().reshape(-1, len(self.mean))
        self.sums += torch.stack([torch.full_like(x[0], len(x)), x.sum(0), x.square().sum(0)])
        mean, square = self.sums[1:] / self.sums[0]
        self.mean[:], self.std[:] = mean, (square - mean**2).clamp(min=1e-2).sqrt()  # constants stay near 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.mean) / self.std).clamp(-CLIP, CLIP)


class Agent(nn.Module):
    def __init__(self, features: int, actions: int, args: Args) -> None:
        super().__init__()
        self.normaliser = Moments(features)
        self.return_moments = Moments(1)
        self.actor = mlp(features, [64] * args.hidden_layers, actions, 0.01)  # starts out choosing uniformly
        self.critic = mlp(features, [args.critic_width] * args.hidden_layers, 1, 1.0)

    @torch.inference_mode()
    def logits(self, features: np.ndarray) -> np.ndarray:
        return self.actor(self.normaliser(torch.from_numpy(features))).numpy()

    def greedy(self, features: np.ndarray) -> np.ndarray:
        return self.logits(features).argmax(-1)


# ---- The mathematics ----


def gae(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, terminated: np.ndarray, truncated: np.ndarray,
    gamma: float, gae_lambda: float,
) -> np.ndarray:  # fmt: skip
    """Generalised advantage estimates. Everything is [steps, envs]; `next_values` are from before any reset."""
    # A game that is over has no future. One cut off by the time limit has, and the critic estimates it.
    advantages = rewards + gamma * next_values * ~terminated - values
    carry = gamma * gae_lambda * ~(terminated | truncated)  # no credit crosses into the next game
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages


def clipped_loss(ratio: torch.Tensor, advantages: torch.Tensor, clip_coef: float) -> torch.Tensor:
    """PPO's surrogate (Schulman et al. 2017, Eq. 7), negated: nothing is gained by moving the ratio past the clip."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages).mean()


class Soap(Optimizer):
    """Adam in the principal axes of each weight matrix's gradients (SOAP, Vyas et al. 2024).

    Relations are strongly correlated, and a good move hangs on their small differences, which Adam is slow to find.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            state, grad = self.state[weight], weight.grad
            if not state:
                state.update(t=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad), left=0, right=0)
            t = state["t"] = state["t"] + 1
            mean = state["mean"].lerp_(grad, 0.1) / (1 - 0.9**t)
            if rotate := grad.ndim == 2 and max(grad.shape) <= 1000:  # biases and huge layers get plain Adam
                state["left"] = 0.99 * state["left"] + grad @ grad.T
                state["right"] = 0.99 * state["right"] + grad.T @ grad
                if t % 32 == 1:
                    state["U"] = torch.linalg.eigh(state["left"].double()).eigenvectors.float()
                    state["V"] = torch.linalg.eigh(state["right"].double()).eigenvectors.float()
                grad, mean = state["U"].T @ grad @ state["V"], state["U"].T @ mean @ state["V"]
            change = mean / ((state["square"].lerp_(grad**2, 0.01) / (1 - 0.99**t)).sqrt() + 1e-6)
            weight.sub_(state["U"] @ change @ state["V"].T if rotate else change, alpha=self.param_groups[0]["lr"])


def update(
    agent: Agent, optimizer: Optimizer, batch: list[torch.Tensor], args: Args, remaining: float
) -> dict[str, float]:
    """A few passes of PPO over one batch. `remaining` falls from 1 to 0 over the run. Returns the mean losses."""
    for group in optimizer.param_groups:
        group["lr"] = args.learning_rate * remaining
    clip_coef = args.clip_coef * (remaining if args.anneal_clip else 1)
    ent_coef = args.ent_coef * (remaining if args.anneal_entropy else 1)
    parameters, logs = list(agent.parameters()), []
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(batch[0])).tensor_split(len(batch[0]) // args.minibatch_size):
            obs, actions, old_logprobs, advantages, returns = (each.index_select(0, rows) for each in batch)
            logprobs = agent.actor(obs).log_softmax(-1)  # [minibatch, actions]
            log_ratio = logprobs.gather(1, actions[:, None])[:, 0] - old_logprobs
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

            policy_loss = clipped_loss(log_ratio.exp(), advantages, clip_coef)
            value_loss = nn.functional.mse_loss(agent.critic(obs)[:, 0], returns)
            entropy = -(logprobs.exp() * logprobs).sum(-1).mean()

            optimizer.zero_grad()
            (policy_loss + value_loss - ent_coef * entropy).backward()
            nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)
            optimizer.step()
            logs.append((policy_loss.item(), value_loss.item(), entropy.item(), log_ratio.detach()))
    *losses, log_ratios = zip(*logs, strict=True)
    log_ratio = torch.cat(log_ratios)
    return dict(zip(["policy_loss", "value_loss", "entropy"], np.mean(losses, axis=1), strict=True)) | {
        "old_approx_kl": -log_ratio.mean().item(),
        "approx_kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "clipfrac": (log_ratio.expm1().abs() > clip_coef).float().mean().item(),
    }


# ---- Checkpoints ----


def save(
    out: Path, agent: Agent, optimizer: Optimizer, focus: relations.Focus, args: Args, steps: int, seconds: float
) -> None:
    checkpoint = {
        "format": FORMAT,
        **focus.saved_in(out),
        "seed": args.seed,
        "actor": agent.actor.state_dict(),
        "normaliser": {"mean": agent.normaliser.mean, "std": agent.normaliser.std, "clip": CLIP},
        "training": {  # only --resume reads this
            "args": {name: str(value) if isinstance(value, Path) else value for name, value in asdict(args).items()},
            "agent": agent.state_dict(),
            "optimizer": optimizer.state_dict(),
            "steps": steps,
            "seconds": seconds,
        },
    }
    torch.save(checkpoint, out / "agent.tmp")
    (out / "agent.tmp").replace(out / "agent.pt")  # atomic: a crash leaves the old file or the new one


def load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, weights_only=True)
            version, _ = checkpoint["format"], checkpoint["training"]
        except Exception:  # torch raises many kinds of error on a damaged file
            raise ValueError(f"{path} is damaged, or is not a checkpoint of ppo_scobot.py") from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, and this release reads format {FORMAT}")
    return checkpoint


# ---- Training ----


def train(args: Args, focus: relations.Focus, out: Path, resumed: dict[str, Any] | None) -> tuple[Agent, int, float]:
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

    steps, seconds = (resumed["steps"], resumed["seconds"]) if resumed else (0, 0.0)
    start = time.perf_counter() - seconds
    seed = int(np.random.SeedSequence([args.seed, steps]).generate_state(1)[0])  # a resumed run plays new games
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    agent = Agent(len(focus.features), len(focus.actions), args)
    optimizer = Soap(agent.parameters()) if args.soap else torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
    if resumed:
        agent.load_state_dict(resumed["agent"])
        optimizer.load_state_dict(resumed["optimizer"])

    shape = args.num_steps, args.num_envs
    obs, final_obs = np.zeros((2, *shape, len(focus.features)), np.float32)
    actions, rewards, discounted = np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape)
    terminated, truncated = np.zeros((2, *shape), bool)
    episode_return, episode_length, running_return = np.zeros((3, args.num_envs))
    recent, saved_at = deque[float](maxlen=30), time.perf_counter()

    with (
        contextlib.closing(relations.VectorEnv(focus, args.num_envs, args.workers)) as envs,
        SummaryWriter(str(out), purge_step=steps + 1) as writer,
        tqdm(total=args.total_timesteps, initial=steps, unit="step", unit_scale=True, mininterval=1) as bar,
    ):
        next_obs, _ = envs.reset(seed=seed)
        if not resumed:
            agent.normaliser.update(torch.from_numpy(next_obs))
        try:
            while steps + actions.size <= args.total_timesteps:
                # Play a batch.
                noise = rng.gumbel(size=(*shape, len(focus.actions)))  # argmax(logits + noise) samples the softmax
                for t in range(args.num_steps):
                    obs[t], actions[t] = next_obs, (agent.logits(next_obs) + noise[t]).argmax(-1)
                    next_obs, points, terminated[t], truncated[t], info = envs.step(actions[t])
                    final_obs[t] = info["final_obs"]
                    rewards[t] = np.sign(points) if args.clip_reward else points
                    discounted[t] = running_return = args.gamma * running_return + rewards[t]
                    episode_return += points
                    episode_length += 1
                    for i in np.flatnonzero(terminated[t] | truncated[t]):
                        recent.append(episode_return[i])
                        writer.add_scalar("charts/episodic_return", episode_return[i], steps + (t + 1) * args.num_envs)
                        writer.add_scalar("charts/episodic_length", episode_length[i], steps + (t + 1) * args.num_envs)
                        episode_return[i] = episode_length[i] = running_return[i] = 0

                # Judge each action against the critic's expectation.
                with torch.no_grad():
                    seen, final, chosen = map(torch.from_numpy, (obs, final_obs, actions))
                    logprobs = agent.actor(agent.normaliser(seen)).log_softmax(-1).gather(2, chosen[..., None])[..., 0]
                    agent.normaliser.update(seen)  # after the line above, which must see what the actor saw
                    if args.norm_reward:
                        agent.return_moments.update(torch.from_numpy(discounted))
                    inputs = agent.normaliser(seen)
                    values = agent.critic(inputs)[..., 0].numpy()
                    next_values = agent.critic(agent.normaliser(final))[..., 0].numpy()
                aversion = 1 + (args.loss_aversion - 1) * steps / args.total_timesteps
                scaled = np.where(rewards < 0, aversion * rewards, rewards) / agent.return_moments.std.item()
                advantages = gae(scaled, values, next_values, terminated, truncated, args.gamma, args.gae_lambda)
                targets = torch.from_numpy(np.stack([advantages, advantages + values])).float()

                # Learn.
                batch = [each.flatten(0, 1) for each in (inputs, chosen, logprobs, *targets)]
                losses = update(agent, optimizer, batch, args, remaining=1 - steps / args.total_timesteps)
                steps += actions.size

                losses["explained_variance"] = 1 - advantages.var() / (advantages + values).var()
                for name, value in losses.items():
                    writer.add_scalar(f"losses/{name}", value, steps)
                writer.add_scalar("charts/learning_rate", optimizer.param_groups[0]["lr"], steps)
                writer.add_scalar("charts/SPS", steps / (time.perf_counter() - start), steps)
                bar.set_postfix_str(f"return {np.mean(recent):.1f}" if recent else "", refresh=False)
                bar.update(actions.size)
                if time.perf_counter() - saved_at > SAVE_SECONDS:
                    saved_at = time.perf_counter()
                    save(out, agent, optimizer, focus, args, steps, saved_at - start)
        except KeyboardInterrupt:
            save(out, agent, optimizer, focus, args, steps, time.perf_counter() - start)
            raise
    seconds = time.perf_counter() - start
    save(out, agent, optimizer, focus, args, steps, seconds)
    return agent, steps, seconds


def collect_states(agent: Agent, focus: relations.Focus, args: Args) -> np.ndarray:
    """States in game units for ECLAIRE, game after game. A quarter of the actions are random, for variety (A.3.3)."""
    rng, states, games = np.random.default_rng(args.seed), [], 16
    with contextlib.closing(relations.VectorEnv(focus, games, args.workers)) as envs:
        features, _ = envs.reset(seed=args.seed)
        for _ in range(-(-args.num_states // games)):
            states.append(features)
            random = rng.integers(len(focus.actions), size=games)
            features, *_ = envs.step(np.where(rng.random(games) < 0.25, random, agent.greedy(features)))
    return np.stack(states, axis=1).reshape(-1, len(focus.features))[: args.num_states]


# ---- The run ----


def parse_args() -> tuple[Args, dict[str, Any] | None]:
    """The arguments, and the checkpoint to resume. Whatever changes the defaults, given flags still win."""
    args = tyro.cli(Args)
    if not args.resume:
        defaults = PAPER if args.paper else BOXING if tracker.game_name(args.game) == "Boxing" else {}
        return tyro.cli(Args, default=Args(**defaults)), None
    if not args.out:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    checkpoint = load(args.out / "agent.pt")
    settings = checkpoint["training"]["args"]
    settings.setdefault("clip_reward", settings["norm_reward"])  # files without it had one setting for both
    paths = {name: Path(settings[name]) for name in ("focus", "detector", "out") if settings.get(name)}
    saved = Args(**settings | paths | {"workers": None})
    args = tyro.cli(Args, default=saved)
    for name in "game", "pruned", "focus", "detector", "paper", "hidden_layers", "critic_width", "soap":
        if getattr(args, name) != getattr(saved, name):
            raise ValueError(f"{args.out} was trained with {name} = {getattr(saved, name)}, which cannot change")
    return args, checkpoint


def main(args: Args, checkpoint: dict[str, Any] | None = None) -> None:
    batch_size = args.num_envs * args.num_steps
    for name in "num_envs", "num_steps", "update_epochs", "hidden_layers", "critic_width", "learning_rate":
        if not getattr(args, name) > 0:
            raise ValueError(f"--{name.replace('_', '-')} must be positive")
    if not (0 <= args.gamma <= 1 and 0 <= args.gae_lambda <= 1):
        raise ValueError("--gamma and --gae-lambda must be between 0 and 1")
    if min(args.seed, args.eval_episodes, args.num_states, args.workers or 0) < 0:
        raise ValueError("--seed, --eval-episodes, --num-states and --workers cannot be negative")
    if args.total_timesteps < batch_size:
        raise ValueError(f"--total-timesteps must be at least one batch: --num-envs x --num-steps = {batch_size}")
    if not 2 <= args.minibatch_size <= batch_size:
        raise ValueError(f"--minibatch-size must be between 2 and one batch: --num-envs x --num-steps = {batch_size}")
    torch.set_num_threads(1)  # the networks are too small to share out, and the other cores have emulators to run

    if checkpoint and args.out:
        focus = relations.Focus.read_from(args.out, checkpoint)
    else:
        focus = relations.make_focus(args.game, args.pruned, args.paper, args.focus, args.detector)
    out = tracker.new_run(args.out, f"{focus.game}__ppo_scobot__{args.seed}", "agent.pt", resume=bool(checkpoint))
    print(f"{focus.game}: {len(focus.features)} features, {len(focus.actions)} actions. Writing to {out}")

    agent, steps, seconds = train(args, focus, out, checkpoint and checkpoint["training"])
    print(f"Trained for {steps:,} steps in {seconds:.0f} s ({steps / seconds:,.0f} steps a second).")
    returns = relations.score(focus, agent.greedy, args.eval_episodes, args.seed, args.workers)
    if args.num_states:
        states = collect_states(agent, focus, args)
        np.savez_compressed(out / "states.npz", format=FORMAT, states=states, features=focus.features)
    tracker.save_results(out, args, steps=steps, train_seconds=seconds, returns=returns)
    if returns:
        print(f"Return: {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} games")
    print(f"Next: python play.py --policy {quote(str(out / 'agent.pt'))} --gif")


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    try:
        main(*parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, continue with --resume --out, and the folder named above.")
