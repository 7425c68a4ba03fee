"""Learn to find objects without labels: SPACE, trained with MOC (SCoBots, sections 2.2, 2.3, 3.1.1 and A.1.2).

    python space_moc.py --game Pong

Takes about three minutes on one core. With its classifier, the detector then has an F-score above 0.99 in Pong.
Needs no sibling file, and never reads the game's memory.

SPACE (Lin et al. 2020) is a VAE. Each cell of a grid may hold an object, with latents for presence, place, depth
and appearance; a mixture of components explains the background. MOC (Delfosse et al. 2023) adds two losses: objects
are where the picture differs from its usual self, and an object's code persists from frame to frame.

Departures from the paper. By default: a small network on the unresized frame; only the likeliest cells are decoded;
hard clips are shown more often, under a shifting grid; and motion is scored by cross-entropy and in pixels, and never
quite switches off. With `--paper` too: the likelihood is estimated on sampled pixels; the background has no LSTM;
layers are plain stacks with BatchNorm and ReLU, trained by Adam; motion boxes are split by colour; and duplicate
boxes are merged. docs/space_moc.md has the details.
"""

import gc
import json
import logging
import math
import os
import sys
import time
import warnings
from collections import deque
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from shlex import quote
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
import tyro
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm, trange
from tyro.conf import Suppress


@dataclass
class Args:
    """Train an object detector on unlabelled frames. The defaults are ours, unless you pass --paper."""

    game: str | None = None
    """the Atari game to collect frames from (default: the one in --frames, otherwise Pong)"""
    frames: Path | None = None
    """an .npz of your own clips: `frames`, uint8 [sequences, length, 210, 160, 3]"""
    paper: bool = False
    """take the paper's dense model and settings as the defaults; it needs a GPU"""
    moc: bool = True
    """use the motion and continuity losses; without them this is plain SPACE"""
    seed: int = 1
    """seeds the frames, the weights and the sampling"""
    device: str = "auto"
    """cpu, cuda, or auto for CUDA when it is there"""
    out: Path | None = None
    """the folder to write to (default: a new one under runs/)"""
    resume: bool = False
    """continue the run in --out, with its settings"""

    sequences: int = 4096
    """sequences of four frames to collect"""
    steps: int = 4000
    """gradient steps"""
    batch_size: int = 12
    """clips in each step"""
    clip_length: int = 2
    """consecutive frames in each clip"""
    learning_rate: float = 6e-3
    """Adam's step size for the foreground"""
    anneal_lr: bool = True
    """let the step sizes fall linearly to 0"""
    pixel_losses: bool = True
    """score presence by cross-entropy and boxes in pixels, not both by the paper's squared error"""
    hard_examples: bool = True
    """show clips more often while the model gets them wrong: a ball touching a paddle is rare, and matters most"""
    jitter: int = 4
    """the most pixels by which the grid is shifted up or down in training"""
    motion_floor: float = 0.1
    """the least weight that the schedule may give to motion"""

    # The model's shape, which only --paper changes. An encoder's layer is channels, kernel and stride.
    image_size: Suppress[tuple[int, int]] = (210, 160)
    encoder: Suppress[tuple] = ((16, 4, 4), (32, 4, 2), (32, 3, 1), (32, 3, 1), (64, 1, 1))
    subcells: Suppress[int] = 2
    glimpse_size: Suppress[int] = 12
    glimpse_encoder: Suppress[tuple] = ((64, 12, 12),)
    glimpse_decoder: Suppress[tuple] = ((128, 1), (128, 1), (4, 12))  # channels, upscaling
    background_decoder: Suppress[tuple] = ((32, 1), (4, 4))
    glimpses: Suppress[int] = 0
    pixels: Suppress[int] = 384
    scale_prior_std: Suppress[float] = 1.0


PAPER: dict[str, Any] = dict(
    steps=5000, batch_size=16, clip_length=4, learning_rate=3e-5, anneal_lr=False, pixel_losses=False, motion_floor=0.0,
    hard_examples=False, jitter=0, sequences=2048,
    image_size=(128, 128), subcells=1, glimpse_size=32, glimpses=256, pixels=128 * 128, scale_prior_std=0.1,
    encoder=((16, 4, 2), (32, 4, 2), (64, 4, 2), (128, 3, 1), (256, 3, 1), (128, 1, 1), *[(128, 3, 1)] * 3),
    glimpse_encoder=((16, 3, 1), (32, 4, 2), (32, 3, 1), (64, 4, 2), (128, 4, 2), (256, 4, 4)),
    glimpse_decoder=((256, 1), (128, 2), (128, 2), (64, 2), (32, 2), (16, 2), (4, 1)),
    background_decoder=((256, 1), (256, 4), (128, 2), (64, 4), (16, 4), (4, 1)),
)  # fmt: skip
FORMAT = 1
HEIGHT, WIDTH = 210, 160
CODE, COMPONENTS = 32, 3  # the size of an appearance latent, and the number of background components
# The paper's Table 3, in fractions of the height: bounds on a box's top (least) and its bottom (least and most).
REGIONS = {"Boxing": (0.148, -1.0, 0.859), "Pong": (0.031, 0.164, 2.0)}


# ---- Frames, and what moves in them ----


def game_name(text: str) -> str:
    games = {name[4:-3].lower(): name[4:-3] for name in gym.registry if name.startswith("ALE/")}
    name = text.strip().lower().removeprefix("ale/").removesuffix("-v5").replace("_", "")
    if name not in games:
        nearest = ", ".join(games[each] for each in get_close_matches(name, games, cutoff=0))
        raise ValueError(f"unknown game {name!r}; the nearest are {nearest}")
    return games[name]


def collect(game: str, sequences: int, seed: int) -> np.ndarray:
    """Random play: four frames in a row, after every 16 steps (A.1.1)."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.make(f"ALE/{game}-v5")
    env.reset(seed=seed)
    env.action_space.seed(seed)
    frames = np.zeros((sequences, 4, HEIGHT, WIDTH, 3), np.uint8)
    for sequence in tqdm(frames, desc="collecting"):
        step = -16
        while step < 4:
            screen, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if step >= 0:
                sequence[step] = screen[:HEIGHT]
            step += 1
            if terminated or truncated:
                env.reset()
                step = -16
    return frames


def load_frames(path: Path) -> tuple[np.ndarray, str | None]:
    with path.open("rb") as file:
        try:
            data = dict(np.load(file).items())
        except Exception:  # numpy and zipfile raise many kinds of error on a damaged file
            raise ValueError(f"{path} is damaged, or is not an .npz of plain arrays") from None
    if data.get("format", FORMAT) != FORMAT:
        raise ValueError(f"{path} has format {data['format']}, and this release reads format {FORMAT}")
    frames = data.get("frames", np.zeros(0))
    if frames.dtype != np.uint8 or frames.shape[2:] != (HEIGHT, WIDTH, 3) or not frames.size:
        raise ValueError(f"{path}: `frames` must be uint8 [sequences, length, 210, 160, 3], not {frames.shape}")
    return frames, str(data["game"]) if "game" in data else None


def colour_codes(frames: np.ndarray) -> np.ndarray:
    """Each pixel's RGB as one number."""
    return frames[..., 0].astype(np.int32) << 16 | frames[..., 1].astype(np.int32) << 8 | frames[..., 2]


def mode_image(frames: np.ndarray) -> np.ndarray:
    """Each pixel's commonest colour, among frames [N, 210, 160, 3]."""
    codes = np.sort(colour_codes(frames), axis=0)
    run = np.ones(codes.shape, np.int16)  # how long the run of equal colours has been, so far
    for i in range(1, len(codes)):
        run[i] += run[i - 1] * (codes[i] == codes[i - 1])
    mode = np.take_along_axis(codes, run.argmax(0)[None], axis=0)[0]
    return (mode[..., None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)


def colour_groups(frames: np.ndarray, background: np.ndarray) -> dict[int, int]:
    """Colours that nearly always touch are one sprite's. Those that only meet at times, like two boxers, are not."""
    blobs = []
    for codes in colour_codes(frames):
        labels, _ = ndimage.label(codes != colour_codes(background), np.ones((3, 3)))
        blobs += [np.unique(codes[box][labels[box] == i]) for i, box in enumerate(ndimage.find_objects(labels), 1)]
    colours = np.unique(np.concatenate([[0], *blobs]))
    if len(colours) > 256:
        raise ValueError("the frames have more colours than an Atari has; they must not be resized or compressed")
    has = np.array([np.isin(colours, blob) for blob in blobs], float).reshape(-1, len(colours))  # [blobs, colours]
    together = has.T @ has
    _, groups = connected_components(together > 0.9 * together.diagonal(), directed=False)
    return dict(zip(colours.tolist(), groups.tolist(), strict=True))


def motion_boxes(codes: np.ndarray, moves: np.ndarray, groups: dict[int, int]) -> list[tuple[float, ...]]:
    """A box (x, y, w, h) for each sprite in each patch of moving pixels. `codes` and `moves` are [210, 160]."""
    rows, columns = np.nonzero(moves)
    # Each pixel grows into a cross. That closes a sprite's gaps of up to two pixels, but keeps staggered pins apart.
    grown = np.zeros((HEIGHT + 2, WIDTH + 2), bool)
    grown[rows[:, None] + [0, 1, 1, 1, 2], columns[:, None] + [1, 0, 1, 2, 1]] = True
    patch = ndimage.label(grown)[0][rows + 1, columns + 1]
    colours, colour = np.unique(codes[rows, columns], return_inverse=True)
    sprite = 1000 * patch + np.array([groups.get(each, -1) for each in colours.tolist()], int)[colour]
    boxes: list[tuple[float, ...]] = []
    for y, x in ((rows[sprite == each], columns[sprite == each]) for each in np.unique(sprite)):
        weight = np.bincount(x)[x] ** 2.0  # tall columns are the body, so a thin outstretched arm hardly counts
        boxes.append((weight @ x / weight.sum() + 0.5, (y.min() + y.max() + 1) / 2, np.ptp(x) + 1, np.ptp(y) + 1))
    return boxes


def in_region(boxes: Any, game: str | None) -> Any:
    below, bottom_below, bottom_above = REGIONS.get(game or "", (-1.0, -1.0, 2.0))
    top, bottom = (boxes[..., 1] - boxes[..., 3] / 2) / HEIGHT, (boxes[..., 1] + boxes[..., 3] / 2) / HEIGHT
    return (top > below) & (bottom > bottom_below) & (bottom < bottom_above)


def empty_scene(frames: np.ndarray, game: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The background of frames [N, 210, 160, 3], and a mask of the pixels that are worth watching for motion."""
    background = mode_image(frames)
    usual = colour_codes(background)
    colours, counts = np.unique(usual, return_counts=True)
    backdrop = usual == colours[counts.argmax()]
    bare = colour_codes(frames) == colours[counts.argmax()]  # [N, 210, 160]
    # A thing in the mode image that is at times wholly gone is an object at rest, like a bowler or a pin.
    # So is anything that looks just the same, like a pin that random play never knocks down.
    things, _ = ndimage.label(~backdrop, np.ones((3, 3)))
    looks, resting = {}, []
    for i, (rows, columns) in enumerate(ndimage.find_objects(things), 1):
        looks[i] = usual[rows, columns].tolist()
        box = np.array([0, (rows.start + rows.stop) / 2, 0, rows.stop - rows.start])
        if in_region(box, game) and bare[:, things == i].all(1).any():
            resting.append(looks[i])
    lifted = np.isin(things, [i for i in looks if looks[i] in resting])
    background[lifted], backdrop[lifted] = background[backdrop][0], True
    # One that the backdrop often shows through, but only in part, changes in place: it is a counter.
    return background, ~ndimage.maximum_filter((bare & ~backdrop).mean(0) > 0.05, 9)


def find_motion(frames: np.ndarray, game: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The background, and motion boxes [sequences, length, most, 4], padded with zeros."""
    flat = frames.reshape(-1, HEIGHT, WIDTH, 3)
    sample = flat[np.linspace(0, len(flat) - 1, min(len(flat), 300)).astype(int)]
    background, watched = empty_scene(sample, game)
    groups, usual = colour_groups(sample, background), colour_codes(background)
    found = [
        np.reshape(motion_boxes(codes, (codes != usual) & watched, groups), (-1, 4))
        for codes in map(colour_codes, tqdm(flat, desc="motion"))
    ]
    found = [each[in_region(each, game)] for each in found]
    if not any(map(len, found)):
        raise ValueError("nothing moves in these frames, so there is nothing to learn from")
    most = min(math.ceil(np.quantile([len(each) for each in found if len(each)], 0.999)), 48)
    boxes = np.zeros((len(flat), most, 4), np.float32)
    for padded, each in zip(boxes, found, strict=True):
        padded[: len(each)] = each[np.argsort(-each[:, 2] * each[:, 3])[:most]]
    return background, boxes.reshape(*frames.shape[:2], most, 4)


# ---- The model ----


def encoder(layers: tuple) -> nn.Sequential:
    stack, inputs = nn.Sequential(), 3
    for channels, kernel, stride in layers:
        convolution = nn.Conv2d(inputs, channels, kernel, stride, (kernel - stride + 1) // 2, bias=False)
        stack += nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU())
        inputs = channels
    return stack


def decoder(layers: tuple) -> nn.Sequential:
    """A code [N, 32, 1, 1] to a picture [N, 4, size, size] of logits: red, green, blue and a mask."""
    stack, inputs, size = nn.Sequential(), CODE, 1
    for channels, upscaling in layers:
        convolution = nn.Conv2d(inputs, channels * upscaling**2, 1 if size == 1 else 3, padding="same")
        stack += nn.Sequential(convolution, nn.PixelShuffle(upscaling), nn.CELU())
        inputs, size = channels, size * upscaling
    del stack[-1]
    return stack


def sample(mean: Tensor, raw_std: Tensor, prior_mean: Any = 0.0, prior_std: Any = 1.0) -> tuple[Tensor, Tensor]:
    """A reparameterised sample of a Gaussian posterior, and its summed KL divergence from the prior."""
    std = F.softplus(raw_std - 3) + 1e-4  # starts narrow
    kl = (prior_std / std).log() + (std**2 + (mean - prior_mean) ** 2) / (2 * prior_std**2) - 0.5
    return mean + std * torch.randn_like(std), kl.sum()


def pick(table: Tensor, rows: Tensor) -> Tensor:
    """table[n, rows[n, k]] for each frame n: [N, rows, C] and [N, K] to [N, K, C]."""
    return table.gather(1, rows[..., None].expand(-1, -1, table.shape[-1]))


class Space(nn.Module):
    grid: Tensor  # the cells' centres, in pixels: [cells, 2]
    cell: Tensor  # a cell's width and height
    screen: Tensor

    def __init__(self, args: Args, background: np.ndarray) -> None:
        super().__init__()
        self.args, self.jitter = args, 0
        self.image_encoder = encoder(args.encoder)
        # For each cell: presence, then the means and spreads of shift (2), scale (2) and depth. One position of the
        # feature map speaks for several small cells, so that a ball and the paddle it touches are seldom in the same.
        self.head = nn.Conv2d(args.encoder[-1][0], 11 * args.subcells**2, 1)
        with torch.no_grad():
            self.head.weight *= 0.1
            self.head.get_parameter("bias").view(11, -1)[:] = torch.tensor([-0.6, 0, 0, -2.5, -2.5] + [0] * 6)[:, None]
        self.glimpse_encoder = encoder(args.glimpse_encoder)
        self.what = nn.Linear(args.glimpse_encoder[-1][0], 2 * CODE)
        self.glimpse_decoder = decoder(args.glimpse_decoder)
        # Each background component is a learned picture, which starts as the mode image, plus what its latent adds.
        self.background_encoder = nn.Sequential(
            encoder(((16, 4, 4), (32, 4, 4))), nn.Flatten(), nn.Linear(32 * 3 * 2, COMPONENTS * 2 * CODE)
        )
        self.background_decoder = decoder(args.background_decoder)
        usual = F.pad(torch.tensor(background / 255).float().logit(0.01), (0, 1)).flatten(0, 1)  # [pixels, 4]
        self.background_pictures = nn.Parameter(usual.repeat(1, COMPONENTS))

        stride = math.prod(stride for _, _, stride in args.encoder)
        rows, columns = (size // stride for size in args.image_size)
        i, j, y, x = np.indices((args.subcells, args.subcells, rows, columns)).reshape(4, -1)  # the head's order
        cell = np.array([WIDTH, HEIGHT]) / args.image_size[::-1] * stride / args.subcells
        centres = (np.stack([x * args.subcells + j, y * args.subcells + i], 1) + 0.5) * cell
        for name, value in dict(grid=centres, cell=cell, screen=[WIDTH, HEIGHT]).items():
            self.register_buffer(name, torch.tensor(value).float(), persistent=False)

    @property
    def centres(self) -> Tensor:
        """In training, the grid slides up and down the picture, so that one rare frame teaches many placements."""
        return self.grid - self.grid.new_tensor([0, self.jitter]) if self.training else self.grid

    def cells(self, frames: Tensor) -> Tensor:
        """Frames [N, 210, 160, 3] to each cell's posterior [N, 11, cells]."""
        frames = frames.roll(self.jitter, 1) if self.training else frames
        images = frames.permute(0, 3, 1, 2).float()  # BatchNorm takes care of the scale
        if self.args.image_size != (HEIGHT, WIDTH):
            images = F.interpolate(images, self.args.image_size, mode="bilinear")
        return self.head(self.image_encoder(images)).reshape(-1, 11, len(self.centres))

    def boxes(self, cells: Tensor, latents: Tensor) -> Tensor:
        """Shift and scale latents [N, K, 4] of the given cells [N, K], as boxes in pixels."""
        centre = self.centres[cells] + 2 * self.cell * latents[..., :2].tanh()
        return torch.cat([centre, self.screen * latents[..., 2:4].sigmoid()], -1)

    def encode(self, frames: Tensor, boxes: Tensor) -> Tensor:
        """Crop a glimpse at each box [N, K, 4], and give the posterior of its appearance [N, K, 64]."""
        size, count = self.args.glimpse_size, boxes.shape[1]
        across = (torch.arange(size, device=boxes.device) + 0.5) / size - 0.5
        x = (boxes[..., 0:1] + across * boxes[..., 2:3]).clamp(0, WIDTH - 1).long()  # [N, K, size]
        y = (boxes[..., 1:2] + across * boxes[..., 3:4]).clamp(0, HEIGHT - 1).long()
        y = y + HEIGHT * torch.arange(frames.shape[0], device=boxes.device)[:, None, None]
        glimpses = frames.reshape(-1, 3).index_select(0, (y[..., None] * WIDTH + x[..., None, :]).flatten())
        glimpses = glimpses.reshape(-1, size, size, 3).permute(0, 3, 1, 2).float()
        return self.what(self.glimpse_encoder(glimpses).flatten(1)).reshape(-1, count, 2 * CODE)

    def infer(self, frames: Tensor, moving: Tensor, glimpses: int, progress: float) -> dict[str, Tensor]:
        """Sample every latent. Only `glimpses` cells a frame get more than a presence: the moving and the likeliest."""
        posterior = self.cells(frames)
        logits = 8.8 * posterior[:, 0]  # [N, cells]. The paper's tanh would saturate, and never learn a rare object.
        p, prior = logits.sigmoid(), 0.1 + (1e-10 - 0.1) * progress
        kl = p * (F.logsigmoid(logits) - math.log(prior)) + (1 - p) * (F.logsigmoid(-logits) - math.log1p(-prior))

        chosen = (2 * moving + p.detach() + 0.01 * torch.rand_like(p)).topk(glimpses).indices  # [N, K]
        logit, mean, raw_std = pick(posterior.mT, chosen).split([1, 5, 5], -1)
        presence = ((8.8 * logit[..., 0] + torch.rand_like(logit[..., 0]).logit(1e-6)) / 2.5).sigmoid()
        scale, spread = -2 - 0.5 * progress, self.args.scale_prior_std
        prior_mean, prior_std = mean.new_tensor([[0, 0, scale, scale, 0], [1, 1, spread, spread, 1]])
        latents, kl_where = sample(mean, raw_std, prior_mean, prior_std)
        boxes = self.boxes(chosen, latents)
        what, kl_what = sample(*self.encode(frames, boxes.detach()).chunk(2, -1))
        small = frames[:, ::4, ::4].permute(0, 3, 1, 2).float()
        scenery, kl_scenery = sample(*self.background_encoder(small).view(len(frames), COMPONENTS, -1).chunk(2, -1))
        return dict(
            posterior=posterior, logits=logits, p=p.gather(1, chosen), presence=presence, boxes=boxes, what=what,
            depth=latents[..., 4], scenery=scenery, kl=kl.sum() + kl_where + kl_what + kl_scenery,
        )  # fmt: skip

    def render(self, z: dict[str, Tensor], pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture at pixels [N, P]: weights [N, 4, P] and colours [N, 4, 3, P]. Component 0 is the foreground."""
        n, k = z["presence"].shape
        points = torch.stack([pixels % WIDTH, pixels // WIDTH], -1)[:, None] + 0.5  # [N, 1, P, 2]
        sprites = self.glimpse_decoder(z["what"].reshape(n * k, CODE, 1, 1)).sigmoid()
        within = 2 * (points - z["boxes"][:, :, None, :2]) / z["boxes"][:, :, None, 2:].clamp(min=1)  # -1 to 1 in a box
        pasted = F.grid_sample(sprites, within.view(n * k, 1, -1, 2), align_corners=False).view(n, k, 4, -1)
        masks = pasted[:, :, 3] * z["presence"][..., None]  # [N, K, P]
        masks = masks * (100 * masks * (-z["depth"][..., None]).sigmoid()).softmax(1)  # the nearest object wins
        alpha = masks.sum(1, keepdim=True)
        foreground = (masks[:, :, None] * pasted[:, :, :3]).sum(1) / (alpha + 1e-4)

        changes = self.background_decoder(z["scenery"].reshape(-1, CODE, 1, 1)).unflatten(0, (n, -1)).flatten(1, 2)
        scenery = F.grid_sample(changes, 2 * points / self.screen - 1, padding_mode="border", align_corners=False)
        scenery = (scenery[:, :, 0] + F.embedding(pixels, self.background_pictures).mT).reshape(n, COMPONENTS, 4, -1)
        weights = torch.cat([alpha, (1 - alpha) * scenery[:, :, 3].softmax(1)], 1)
        return weights, torch.cat([foreground[:, None], scenery[:, :, :3].sigmoid()], 1)


class Detector(nn.Module):
    """What is exported: the foreground's encoders, at their posterior means."""

    def __init__(self, model: Space, candidates: int, game: str | None) -> None:
        super().__init__()
        self.model, self.candidates, self.game = model, candidates, game

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        posterior = self.model.cells(frames)
        logits, cells = posterior[:, 0].topk(self.candidates)  # the likeliest first
        boxes = self.model.boxes(cells, posterior[:, 1:5].gather(2, cells[:, None].expand(-1, 4, -1)).mT)
        presence = merge_duplicates(boxes, (8.8 * logits).sigmoid()) * in_region(boxes, self.game)
        codes = self.model.encode(frames, boxes)[..., :CODE]
        return boxes, presence, F.normalize(codes, dim=-1)  # continuity trains angles, and k-means measures distances


def merge_duplicates(boxes: Tensor, p: Tensor) -> Tensor:
    """An object on the border of two cells shares its presence between them. Give it all to the first, the likelier."""
    a, b = boxes[:, :, None], boxes[:, None]
    tolerance = 2 + 0.2 * torch.minimum(a, b)[..., 2:].repeat(1, 1, 1, 2)  # in pixels, for position and size alike
    same = ((a - b).abs() - tolerance).amax(-1).lt(0).float()  # [N, K, K]
    first = same.tril(-1).sum(2) == 0
    return (same * p[:, None]).sum(2).clamp(max=1) * first


# ---- The losses ----


def log_likelihood(colours: Tensor, weights: Tensor, means: Tensor) -> Tensor:
    """log p(x) of each pixel [N, P], given its colour [N, 3, P], under the mixture from `render`."""
    std = colours.new_tensor([0.2] + [0.1] * COMPONENTS)[:, None, None]
    log_normal = -0.5 * ((colours[:, None] - means) / std) ** 2 - (std * math.sqrt(2 * math.pi)).log()
    return (log_normal + (weights[:, :, None] + 1e-5).log()).logsumexp(1).sum(1)


def sample_pixels(targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pixels [N, P], most of them in or near a motion box, with weights that make a sum over them a sum over all."""
    screen = targets.new_tensor([WIDTH, HEIGHT])
    low = (targets[..., :2] - targets[..., 2:] / 2 - 2).floor().clamp(min=0)
    high = torch.minimum((targets[..., :2] + targets[..., 2:] / 2 + 2).ceil(), screen)
    low, high = F.pad(low, (0, 0, 0, 1)), torch.cat([high, screen.expand(len(targets), 1, 2)], 1)  # and the screen
    share = F.normalize(F.pad((targets[..., 2] > 0).float(), (0, 1), value=1), p=1)  # [N, windows]
    window = share.multinomial(count, replacement=True)
    points = (pick(low, window) + pick(high - low, window) * torch.rand(*window.shape, 2, device=low.device)).floor()
    points = torch.minimum(points, screen - 1)
    inside = ((points[:, None] >= low[:, :, None]) & (points[:, None] < high[:, :, None])).all(-1)  # [N, windows, P]
    density = ((share / (high - low).prod(-1))[..., None] * inside).sum(1)
    return (points[..., 1] * WIDTH + points[..., 0]).long(), 1 / (count * density)


def motion_cells(model: Space, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which cells hold a motion box's centre [N, cells]; the four nearest each box [N, M, 4]; and which it owns."""
    real = targets[..., 2] > 0
    nudged = targets[..., :2] + 0.2  # sprites often sit exactly on a border, and should always fall the same way
    nearest = torch.cdist(nudged, model.centres[None]).topk(4, largest=False).indices
    moving = targets.new_zeros(len(targets), len(model.centres)).scatter_add_(1, nearest[..., 0], real.float())
    # A box also teaches its neighbours, so that they agree if they fire, but not those that hold another object.
    owned = moving.gather(1, nearest.flatten(1)).view_as(nearest) == 0
    owned[..., 0] = True
    return moving.clamp(max=1), nearest, owned & real[..., None]


def continuity_loss(what: Tensor, boxes: Tensor, p: Tensor) -> Tensor:
    """Pull an object's code towards its code in the next frame, and away from its neighbours'. [clips, T, K, ...]."""
    codes = F.normalize(what, dim=-1)
    similarity = codes[:, :-1] @ codes[:, 1:].mT  # [clips, T - 1, K now, K next]
    offset = boxes[:, :-1, :, None] - boxes[:, 1:, None]
    near = (offset[..., :2].abs().amax(-1) < 20) & (p[:, :-1, :, None] > 0.5) & (p[:, 1:, None] > 0.5)
    best, likest = similarity.masked_fill(~near, -2).max(-1)
    agreed = near.any(-1) & (likest == offset.norm(dim=-1).masked_fill(~near, math.inf).argmin(-1))
    return (((similarity * near).sum(-1) - 5 * best) * agreed).sum()


def losses(
    model: Space, clips: Tensor, targets: Tensor, background: Tensor, glimpses: int, progress: float
) -> tuple[dict[str, Tensor], Tensor]:
    """The loss's terms and the schedule's inputs, summed over clips [clips, T, 210, 160, 3]; and each clip's error."""
    args, frames, targets = model.args, clips.flatten(0, 1), targets.flatten(0, 1)
    moving, nearest, owned = motion_cells(model, targets)
    z = model.infer(frames, moving * args.moc, glimpses, progress)
    pixels, importance = sample_pixels(targets, args.pixels)
    colours = pick(frames.flatten(1, 2), pixels)
    weights, means = model.render(z, pixels)
    elbo = (importance * log_likelihood(colours.mT / 255, weights, means)).sum() - z["kl"]

    boxes = model.boxes(nearest.flatten(1), pick(z["posterior"][:, 1:5].mT, nearest.flatten(1))).view(*owned.shape, 4)
    error = (boxes - targets[:, :, None]) * owned[..., None]  # [N, M, 4 cells, 4], in pixels
    normalised = 2 / model.screen.repeat(2) * model.screen.new_tensor([1, 1, 0.5, 0.5])  # the paper's units
    p = z["logits"].sigmoid()
    if args.pixel_losses:  # squared error, through a sigmoid, hardly corrects a missed ball
        presence = F.binary_cross_entropy_with_logits(z["logits"], moving, reduction="sum")
        shares = error.new_tensor([1, 0.1, 0.1, 0.1])  # a box's own cell counts most
        where = 0.04 * error.abs().sum(-1).sum((0, 1)) @ shares
    else:
        presence, where = (p - moving).square().sum(), (error * normalised).square().sum()
    differs = (colours != background.flatten(0, 1)[pixels]).any(-1)
    alpha = (importance * (weights[:, 0] - differs.float()) ** 2).sum()

    gaps = ((z["boxes"][:, None] - targets[:, :, None]) * normalised).abs().sum(-1)  # [N, M, K]
    terms = dict(
        elbo=elbo,
        motion=1000 * presence + 10_000 * where + 5 * alpha,
        continuity=continuity_loss(*(z[name].unflatten(0, clips.shape[:2]) for name in ("what", "boxes", "p"))),
        gap=(gaps.masked_fill(z["p"][:, None] <= 0.5, 10).amin(-1) * owned[..., 0]).sum(),
        predicted=p.sum(),
        moving=moving.sum(),
    )
    difficulty = (p - moving).square().sum(1) + error[:, :, 0, :2].abs().amax((1, 2)).clamp(max=2) ** 2
    return terms, difficulty.detach().view(clips.shape[:2]).amax(1)


def schedule(gap: float, predicted: float, moving: float, wobble: float, slack: float) -> float:
    """MOC's λ: near 0 while boxes miss the motion or outnumber it, and near 1 once they agree. Counts are a frame's."""
    return 2 ** -(25.6 * max(0, gap - 0.1) + max(0, predicted - slack * moving) + wobble / 256)


# ---- Training ----


@torch.no_grad()
def pictures(detector: Detector, frames: Tensor, glimpses: int) -> Tensor:
    """For TensorBoard: each frame with its boxes, its reconstruction, and the foreground's mask. [3, H, W]."""
    model, rows = detector.eval().model, []
    magenta = model.centres.new_tensor([1, 0, 1])[:, None, None]
    for frame in frames[:, None]:
        z = model.infer(frame, model.centres.new_zeros(1, len(model.centres)), glimpses, 1)
        weights, means = model.render(z, torch.arange(HEIGHT * WIDTH, device=frames.device)[None])
        boxed, (boxes, presence, _) = frame[0].permute(2, 0, 1) / 255, detector(frame)
        for x, y, w, h in boxes[presence > 0.5].tolist():
            left, right = np.clip([x - w / 2 - 1, x + w / 2], 0, WIDTH - 1).round().astype(int)
            top, bottom = np.clip([y - h / 2 - 1, y + h / 2], 0, HEIGHT - 1).round().astype(int)
            boxed[:, [top, bottom], left : right + 1] = boxed[:, top:bottom, [left, right]] = magenta
        made = (weights[:, :, None] * means).sum(1).view(3, HEIGHT, WIDTH)
        rows.append(torch.cat([boxed, made, weights[0, 0].view(HEIGHT, WIDTH).expand(3, -1, -1)], 1))
    detector.train()
    return torch.cat(rows, 2)


def export(detector: Detector, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            detector.cpu().eval(), (torch.zeros(2, HEIGHT, WIDTH, 3, dtype=torch.uint8),), verbose=False,
            input_names=["frames"], output_names=["boxes", "presence", "encodings"], dynamic_shapes=[{0: "N"}],
        )  # fmt: skip
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of whoever trained it
    program.model.metadata_props.update({"format": str(FORMAT)} | ({"game": detector.game} if detector.game else {}))
    program.save(path.with_suffix(".tmp"), external_data=False)
    path.with_suffix(".tmp").replace(path)


def train(
    args: Args, frames: np.ndarray, out: Path, resumed: dict[str, Any] | None
) -> tuple[Detector, dict[str, float]]:
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device)
    background, targets = find_motion(frames, args.game)
    done = resumed["step"] if resumed else 0
    torch.manual_seed(args.seed + (done << 32))
    rng = np.random.default_rng([args.seed, done])
    model = Space(args, background).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    glimpses = args.glimpses or targets.shape[2] + 2
    detector = Detector(model, min(2 * targets.shape[2] + 2, 64), args.game)
    named = dict(model.named_parameters())
    groups = [[named[name] for name in named if name.startswith("background") == each] for each in (False, True)]
    optimizer = torch.optim.Adam([{"params": each} for each in groups], betas=(0.9, 0.99), fused=True)
    if resumed:
        model.load_state_dict(resumed["model"])
        optimizer.load_state_dict(resumed["optimizer"])

    def save() -> None:
        settings = {name: str(value) if isinstance(value, Path) else value for name, value in asdict(args).items()}
        state = dict(model=model.state_dict(), optimizer=optimizer.state_dict())
        torch.save(dict(format=FORMAT, args=settings, step=done, **state), out / "space.tmp")
        (out / "space.tmp").replace(out / "space.pt")  # atomic: a crash leaves the old file or the new one

    usual, excess, lam, logs = torch.from_numpy(background).to(device), deque[float](maxlen=20), 0.0, {}
    chunk = max(1, 2**24 // (args.clip_length * glimpses * args.pixels))  # clips that fit in a few GB at once
    starts = frames.shape[1] - args.clip_length + 1  # clips in a sequence
    difficulty = np.full(len(frames) * starts, 4.0)  # each clip's error when it was last seen
    slack = 1.5 if args.game == "Pong" and args.paper else 1.25  # Table 2's β_underestimation
    with SummaryWriter(str(out), purge_step=done + 1) as writer:
        try:
            for step in trange(done, args.steps, initial=done, total=args.steps, desc="training", mininterval=1):
                progress = step / args.steps
                for group, rate in zip(optimizer.param_groups, (args.learning_rate, 1e-3), strict=True):
                    group["lr"] = rate * (1 - progress * args.anneal_lr)
                model.jitter = int(rng.integers(-args.jitter, args.jitter + 1))
                odds = 0.1 + (args.hard_examples and args.moc) * difficulty
                chosen = rng.choice(len(odds), args.batch_size, p=odds / odds.sum())
                optimizer.zero_grad()
                totals: dict[str, float] = {}
                for part in np.split(chosen, range(chunk, len(chosen), chunk)):
                    where = part[:, None] // starts, part[:, None] % starts + np.arange(args.clip_length)
                    clips, boxes = (torch.from_numpy(each[where]).to(device) for each in (frames, targets))
                    terms, errors = losses(model, clips, boxes, usual, glimpses, progress)
                    difficulty[part] = errors.cpu().numpy()
                    moc = 100 * max(1 - lam, args.motion_floor) * terms["motion"] + 10 * lam * terms["continuity"]
                    (args.moc * moc - terms["elbo"]).backward()
                    totals = {name: totals.get(name, 0) + value.item() for name, value in terms.items()}
                nn.utils.clip_grad_norm_(model.parameters(), 1e5, foreach=True)
                optimizer.step()
                done = step + 1

                logs = {name: value / (args.batch_size * args.clip_length) for name, value in totals.items()}  # a frame
                logs["gap"] = totals["gap"] / max(totals["moving"], 1)
                excess.append(logs["predicted"] - logs["moving"])
                lam = schedule(logs["gap"], logs["predicted"], logs["moving"], float(np.var(excess)), slack)
                logs["lambda"] = lam
                if done % 10 == 0:
                    for name, value in logs.items():
                        writer.add_scalar(f"detector/{name}", value, done)
                if done % 500 == 0 or done == args.steps:
                    writer.add_image("detector/frames", pictures(detector, clips[:6, 0], glimpses), done)
                if done % 100 == 0 or done == args.steps:
                    save()
        except KeyboardInterrupt:
            save()
            raise
    return detector, logs


# ---- The run ----


def new_run(out: Path | None, name: str, *files: str, resume: bool = False) -> Path:
    """The folder for a run. Unless it resumes one, it must not hold a results.json, or any of these files."""
    out = out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}"
    for file in [] if resume else [*files, "results.json"]:
        if (out / file).exists():
            raise ValueError(f"{out / file} exists; choose another --out" + ", or add --resume" * file.endswith(".pt"))
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):  # found out now, not after the work
        raise ValueError(f"{out} is read-only; choose another --out")
    return out


def save_results(out: Path, args: Args, **figures: Any) -> None:
    versions = {name: version(name) for name in ("ale-py", "gymnasium", "numpy", "onnx", "torch")}
    results = {"args": asdict(args), "versions": versions, **figures}
    (out / "results.json").write_text(json.dumps(results, indent=1, default=str) + "\n")


def parse_args() -> tuple[Args, dict[str, Any] | None]:
    """The arguments, and the checkpoint to resume. --paper and --resume change the defaults; given flags still win."""
    args = tyro.cli(Args)
    if not args.resume:
        return tyro.cli(Args, default=Args(**PAPER)) if args.paper else args, None
    if not args.out:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    with (args.out / "space.pt").open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            found, saved, _ = checkpoint["format"], checkpoint["args"], checkpoint["model"]
        except Exception:  # torch raises many kinds of error on a damaged file
            raise ValueError(f"{file.name} is damaged, or is not a checkpoint of space_moc.py") from None
    if found != FORMAT:
        raise ValueError(f"{file.name} has format {found}, and this release reads format {FORMAT}")
    paths = {"frames": saved["frames"] and Path(saved["frames"]), "out": args.out}
    return tyro.cli(Args, default=Args(**saved | paths)), checkpoint


def main(args: Args, checkpoint: dict[str, Any] | None = None) -> None:
    start = time.perf_counter()
    if min(args.steps, args.batch_size, args.clip_length - 1, args.sequences) < 1 or args.sequences > 50_000:
        raise ValueError("--steps and --batch-size must be at least 1, --clip-length 2, and --sequences 1 to 50000")
    if args.device not in ("auto", "cpu", "cuda") or (args.device == "cuda" and not torch.cuda.is_available()):
        raise ValueError(f"there is no device {args.device!r} here; use auto or cpu")
    frames, shown = load_frames(args.frames) if args.frames else (None, args.game or "Pong")
    if args.game and shown and game_name(args.game) != game_name(shown):
        raise ValueError(f"{args.frames} shows {shown}, not {args.game}")
    args.game = game_name(given) if (given := args.game or shown) else None
    name = f"{args.game or 'frames'}__space_moc__{args.seed}"
    out = new_run(args.out, name, "space.pt", "detector.onnx", resume=bool(checkpoint))
    print(f"Writing to {out}")

    frames = collect(str(args.game), args.sequences, args.seed) if frames is None else frames
    if frames.shape[1] < args.clip_length:
        raise ValueError(f"the sequences have {frames.shape[1]} frame(s), and --clip-length needs {args.clip_length}")
    detector, logs = train(args, frames, out, checkpoint)
    export(detector, out / "detector.onnx")
    save_results(out, args, train_seconds=(seconds := time.perf_counter() - start), last_batch=logs)
    print(f"Trained {out / 'detector.onnx'} in {seconds:.0f} s.")
    same_frames = f" --frames {quote(str(args.frames))}" if args.frames else ""
    print(f"Next: python kmeans_classifier.py --detector {quote(str(out))}{same_frames}")


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    try:
        main(*parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, continue with --resume --out, and the folder named above.")
