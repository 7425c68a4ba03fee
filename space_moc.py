"""Learn to find objects without labels: SPACE, trained with MOC (SCoBots, sections 2.2, 2.3, 3.1.1 and A.1.2).

    python space_moc.py --game Pong

Takes under ten minutes on one core. Needs no sibling file, and never reads the game's memory.

SPACE (Lin et al. 2020) is a VAE. Each cell of a grid may hold an object, with latents for presence, place, depth
and appearance; a mixture of components explains the background. MOC (Delfosse et al. 2023) adds two losses: objects
are where the picture differs from its usual self, and an object's code persists from frame to frame.

Departures from the paper. By default: a small network on the unresized frame; only the likeliest cells are decoded;
and motion is scored by cross-entropy and in pixels, and never quite switches off.
With `--paper` too: the likelihood is estimated on sampled pixels; the background has no LSTM;
layers are plain stacks with BatchNorm and ReLU, trained by Adam; motion boxes are split by colour;
λ_α is 5, not 100; η is unused; continuity looks 20 pixels, not 3 x 3 cells; the foreground's colour
is divided by α; gradients are clipped at 1e5, not 1; and BatchNorm sees only the clips that fit in memory at once.
docs/space_moc.md has the full list, and the equations that the comments cite by number.

Shapes: N frames, K decoded cells, M motion boxes, P sampled pixels, T frames in a clip.
A box is (centre x, centre y, width, height), in pixels of the 210 x 160 screen.
"""

import argparse
import contextlib
import gc
import io
import json
import logging
import math
import os
import shlex
import signal
import sys
import tempfile
import threading
import time
import warnings
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # torch's exporter may import ONNX Runtime, which reports to Microsoft

import ale_py
import gymnasium as gym
import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm, trange


@dataclass(init=False)
class Args:
    """Train an object detector on unlabelled frames. The defaults are ours, unless you pass --paper."""

    game: str | None = None
    """the Atari game to collect frames from (default: the one in --frames, otherwise Pong)"""
    frames: Path | None = None
    """an .npz of your own clips: `frames`, uint8 [sequences, length, 210, 160, 3]"""
    paper: bool = False
    """take the paper's settings, which need a GPU, as the defaults; `--paper --help` shows them"""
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
    motion_floor: float = 0.1
    """the least weight that the schedule may give to motion"""
    slack: float | None = 1.25
    """how many times more objects than motion boxes the schedule allows; None is Table 2's value for the game"""

    architecture: Literal["small", "paper"] = "small"
    """small: 52 x 40 cells on the unresized frame, 12 x 12 glimpses; paper: 16 x 16 cells, 32 x 32 glimpses"""
    glimpses: int = 0
    """cells decoded in each frame; 0 for two more than the most motion boxes in a frame"""
    pixels: int = 384
    """pixels of each frame on which the likelihood is estimated"""
    scale_prior_std: float = 1.0
    """the spread of the prior on a box's size"""
    quantise: bool = True
    """export the image encoder in 8-bit integers, which detect faster"""

    def __init__(self, **given: Any) -> None:
        """A preset or a resumed run changes the defaults, and whatever is given still wins."""
        if given.get("resume"):
            given = saved_settings(given.get("out")) | given
        preset = PAPER if given.get("paper") else {}
        for name, value in (preset | given).items():
            getattr(Args, name)  # a misspelt name fails here
            setattr(self, name, value)


PAPER: dict[str, Any] = {
    "sequences": 2048,
    "steps": 5000,
    "batch_size": 16,
    "clip_length": 4,
    "learning_rate": 3e-5,
    "anneal_lr": False,
    "pixel_losses": False,
    "motion_floor": 0.0,
    "slack": None,
    "architecture": "paper",
    "glimpses": 16 * 16,
    "pixels": 128 * 128,
    "scale_prior_std": 0.1,
    "quantise": False,
}


class Architecture(NamedTuple):
    """An encoder's layer is (channels, kernel, stride), and a decoder's is (channels, upscaling)."""

    image_size: tuple[int, int]  # height and width
    image_encoder: list[tuple[int, int, int]]
    subcells: int  # each position of the feature map speaks for this many cells across, and as many down
    glimpse_size: int
    glimpse_encoder: list[tuple[int, int, int]]
    glimpse_decoder: list[tuple[int, int]]
    background_decoder: list[tuple[int, int]]


ARCHITECTURES = {
    "paper": Architecture(
        image_size=(128, 128),
        image_encoder=[
            (16, 4, 2),  # to 64 x 64
            (32, 4, 2),  # to 32 x 32
            (64, 4, 2),  # to 16 x 16
            (128, 3, 1),
            (256, 3, 1),
            (128, 1, 1),
            (128, 3, 1),
            (128, 3, 1),
            (128, 3, 1),
        ],
        subcells=1,
        glimpse_size=32,
        glimpse_encoder=[
            (16, 3, 1),
            (32, 4, 2),  # to 16 x 16
            (32, 3, 1),
            (64, 4, 2),  # to 8 x 8
            (128, 4, 2),  # to 4 x 4
            (256, 4, 4),  # to 1 x 1
        ],
        glimpse_decoder=[
            (256, 1),
            (128, 2),  # to 2 x 2
            (128, 2),  # to 4 x 4
            (64, 2),  # to 8 x 8
            (32, 2),  # to 16 x 16
            (16, 2),  # to 32 x 32
            (4, 1),
        ],
        background_decoder=[
            (256, 1),
            (256, 4),  # to 4 x 4
            (128, 2),  # to 8 x 8
            (64, 4),  # to 32 x 32
            (16, 4),  # to 128 x 128
            (4, 1),
        ],
    ),
    "small": Architecture(
        image_size=(210, 160),
        image_encoder=[
            (16, 4, 4),  # to 52 x 40
            (32, 4, 2),  # to 26 x 20
            (32, 3, 1),
            (32, 3, 1),
            (64, 1, 1),
        ],
        subcells=2,  # so that a ball and the paddle it touches are seldom in one cell
        glimpse_size=12,
        glimpse_encoder=[(64, 12, 12)],
        glimpse_decoder=[(128, 1), (128, 1), (4, 12)],
        background_decoder=[(32, 1), (4, 4)],
    ),
}


# The rows of the screen that play takes place in. Scores and lives lie outside. Table 3 has Pong's and Boxing's.
REGIONS: dict[str | None, tuple[int, int]] = {
    "Asterix": (24, 152),
    "Bowling": (100, 210),
    "Boxing": (31, 180),
    "Freeway": (14, 196),
    "Kangaroo": (0, 178),
    "Pong": (23, 210),
    "Seaquest": (40, 160),
    "Skiing": (26, 182),
    "Tennis": (12, 210),
}

HEIGHT, WIDTH = 210, 160
X, Y, W, H = range(4)  # the columns of a box
CENTRE, SIZE = slice(0, 2), slice(2, 4)
SHIFT, SCALE, DEPTH = slice(0, 2), slice(2, 4), 4  # the columns of a cell's Gaussian latents
RGB, MASK = slice(0, 3), 3  # the channels of a decoded picture


# ---- Frames, and what moves in them (A.1.1) ----

FRAME_SKIP = 4  # frames in a step
FLICKER = 0.25  # the share of changed pixels that change back: 0.9 in Asteroids, and under 0.2 without flicker
SEQUENCE_LENGTH = 4
PAUSE = 16  # steps between sequences, so that they differ
BACKGROUND_FRAMES = 300  # how many the mode image is taken from
MAX_MOTION_BOXES = 48


class Clips(NamedTuple):
    frames: np.ndarray  # [sequences, length, 210, 160, 3]
    blended: bool  # each frame with the one before it


def emulator(game: str, seed: int, frame_skip: int, blended: bool = False) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", seed % 2**31)
    ale.setInt("frame_skip", frame_skip)
    ale.setBool("color_averaging", blended)
    rom = gym.spec(f"ALE/{game}-v5").kwargs["game"]
    ale.loadROM(str(ale_py.roms.get_rom_path(rom)))
    return ale


def flickers(game: str) -> bool:
    """Whether sprites are drawn only on alternate frames, so that many pixels change and at once change back."""
    ale = emulator(game, seed=0, frame_skip=1)
    actions = ale.getMinimalActionSet()
    choices = np.random.default_rng(0).integers(len(actions), size=400)
    history = []
    for action in choices.repeat(FRAME_SKIP):
        ale.act(actions[action])
        history.append(ale.getScreen())
    screens = np.array(history)
    changed = screens[1:-1] != screens[:-2]
    changed_back = changed & (screens[2:] == screens[:-2])
    shares = changed_back.sum((1, 2)) / (changed.sum((1, 2)) + 1)
    return bool(np.median(shares) > FLICKER)


def collect(game: str, sequences: int, seed: int) -> Clips:
    """Frames of random play. Blending two frames shows sprites that flicker, but blurs the others."""
    blended = flickers(game)
    ale = emulator(game, seed, FRAME_SKIP, blended)
    actions = ale.getMinimalActionSet()
    rng = np.random.default_rng(seed)
    frames = np.zeros((sequences, SEQUENCE_LENGTH, HEIGHT, WIDTH, 3), np.uint8)
    for sequence in tqdm(frames, desc="collecting"):
        step = -PAUSE
        while step < SEQUENCE_LENGTH:
            ale.act(actions[rng.integers(len(actions))])
            if step >= 0:
                sequence[step] = ale.getScreenRGB()[:HEIGHT]  # a few games have taller screens
            step += 1
            if ale.game_over():  # a sequence must not span two games
                ale.reset_game()
                step = -PAUSE
    return Clips(frames, blended)


def colour_codes(frames: np.ndarray) -> np.ndarray:
    """Each pixel's colour as one number, 0xRRGGBB: [..., 3] to [...]."""
    red, green, blue = np.moveaxis(frames, -1, 0)
    return red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue


def mode_image(frames: np.ndarray) -> np.ndarray:
    """Each pixel's commonest colour: [N, 210, 160, 3] to [210, 160, 3]."""
    codes = np.sort(colour_codes(frames), axis=0)  # equal colours now stand in runs
    run_length = np.ones(codes.shape, np.int16)
    for i in range(1, len(codes)):
        same = codes[i] == codes[i - 1]
        run_length[i] += np.where(same, run_length[i - 1], 0)
    longest = run_length.argmax(0, keepdims=True)
    mode = np.take_along_axis(codes, longest, axis=0)[0]
    channels = np.stack([mode >> 16, mode >> 8, mode], -1) & 0xFF
    return channels.astype(np.uint8)


def in_region(y: Any, game: str | None) -> Any:
    """Whether each y is where the game's objects can be. Takes an array or a tensor."""
    top, bottom = REGIONS.get(game, (0, HEIGHT))
    return (y >= top) & (y < bottom)


def find_motion(frames: np.ndarray, game: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The background, and a box round each thing that differs from it: [sequences, length, M, 4], padded with zeros."""
    flat = frames.reshape(-1, HEIGHT, WIDTH, 3)
    spaced = np.linspace(0, len(flat) - 1, min(len(flat), BACKGROUND_FRAMES))
    examples = flat[spaced.astype(int)]
    background = empty_scene(mode_image(examples), examples)
    scenery = Scenery(background, game)
    groups = colour_groups(examples, scenery)

    found = []
    for frame in tqdm(flat, desc="motion"):
        codes = colour_codes(frame)
        found.append(motion_boxes(codes, scenery.moves(codes), groups))

    counts = [len(boxes) for boxes in found if len(boxes)]
    if not counts:
        raise ValueError("nothing moves in these frames, so there is nothing to learn from")
    most = math.ceil(np.quantile(counts, 0.999))  # one frame in a thousand may lose its smallest boxes
    most = min(most, MAX_MOTION_BOXES)
    padded = np.zeros((len(flat), most, 4), np.float32)
    for i, boxes in enumerate(found):
        area = boxes[:, W] * boxes[:, H]
        largest = np.argsort(-area)[:most]
        padded[i, : len(largest)] = boxes[largest]
    return background, padded.reshape(*frames.shape[:2], most, 4)


# ---- SPACE (section 2.2). The priors, the temperature and the stds are Table 2's. ----

CODE = 32  # the size of an appearance latent, and of a background component's
COMPONENTS = 3  # of the background
FOREGROUND_STD, BACKGROUND_STD = 0.2, 0.1
PRESENCE_PRIOR = (0.1, 1e-10)  # at the start of training, and at its end
SCALE_PRIOR_MEAN = (-2.0, -2.5)  # likewise
TEMPERATURE = 2.5  # of the relaxed Bernoulli that presence is sampled from
LOGIT_SCALE = 8.8  # SPACE has 8.8 tanh(.), which would saturate and never learn a rare object
DEPTH_SHARPNESS = 100  # how firmly the nearest object hides the others
MAX_SHIFT = 2  # how far a box's centre may be from its cell's, in cells
PRESENT = 0.5  # a cell whose probability is above this holds an object


class Cells(NamedTuple):
    """Each cell's posterior."""

    presence: Tensor  # [N, cells]: the logit, before LOGIT_SCALE
    mean: Tensor  # [N, cells, 5]: shift, scale and depth
    raw_std: Tensor  # [N, cells, 5]


class Latents(NamedTuple):
    """A sample of everything that a picture is drawn from."""

    presence: Tensor  # [N, K], from 0 to 1
    boxes: Tensor  # [N, K, 4]
    depth: Tensor  # [N, K]; less is nearer
    what: Tensor  # [N, K, CODE]: appearance
    background: Tensor  # [N, COMPONENTS, CODE]


class Inference(NamedTuple):
    cells: Cells
    logits: Tensor  # [N, cells]: of presence, in every cell
    p: Tensor  # [N, K]: the probability of presence, in the decoded cells
    z: Latents
    kl: Tensor  # summed over all latents and frames


def encoder(layers: list[tuple[int, int, int]]) -> nn.Sequential:
    """From a picture [N, 3, height, width]. Each layer divides the height and the width by its stride."""
    modules: list[nn.Module] = []
    inputs = 3
    for channels, kernel, stride in layers:
        padding = (kernel - stride + 1) // 2
        convolution = nn.Conv2d(inputs, channels, kernel, stride, padding, bias=False)
        modules += [convolution, nn.BatchNorm2d(channels), nn.ReLU()]
        inputs = channels
    return nn.Sequential(*modules)


def decoder(layers: list[tuple[int, int]]) -> nn.Sequential:
    """A code [N, CODE, 1, 1] to a picture [N, 4, size, size] of logits: red, green, blue and a mask."""
    modules: list[nn.Module] = []
    inputs, size = CODE, 1
    for channels, upscaling in layers:
        kernel = 1 if size == 1 else 3
        convolution = nn.Conv2d(inputs, channels * upscaling**2, kernel, padding="same")
        modules += [convolution, nn.PixelShuffle(upscaling), nn.CELU()]
        inputs = channels
        size *= upscaling
    return nn.Sequential(*modules[:-1])  # the logits get no activation


def cell_grid(architecture: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """The cells' centres [cells, 2], in the order of the head's outputs, and a cell's width and height, in pixels."""
    height, width = architecture.image_size
    subcells = architecture.subcells
    stride = math.prod(stride for _, _, stride in architecture.image_encoder)
    cell_size = np.array([WIDTH / width, HEIGHT / height]) * stride / subcells

    indices = np.indices((subcells, subcells, height // stride, width // stride))
    subrow, subcolumn, row, column = indices.reshape(4, -1)
    x = column * subcells + subcolumn + 0.5
    y = row * subcells + subrow + 0.5
    return np.stack([x, y], 1) * cell_size, cell_size


def anneal(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def pick(table: Tensor, rows: Tensor) -> Tensor:
    """table[n, rows[n, k]] for each frame n: [N, rows, C] and [N, K] to [N, K, C]."""
    index = rows[..., None].expand(-1, -1, table.shape[-1])
    return table.gather(1, index)


def sample_gaussian(
    mean: Tensor, raw_std: Tensor, prior_mean: Any = 0.0, prior_std: Any = 1.0
) -> tuple[Tensor, Tensor]:
    """A reparameterised sample of a Gaussian posterior, and its summed KL divergence from the prior."""
    std = F.softplus(raw_std - 3) + 1e-4  # starts narrow, and never reaches 0
    log_ratio = (prior_std / std).log()
    second_moment = std**2 + (mean - prior_mean) ** 2  # about the prior's mean
    kl = log_ratio + second_moment / (2 * prior_std**2) - 0.5
    return mean + std * torch.randn_like(std), kl.sum()


def bernoulli_kl(logits: Tensor, p: Tensor, prior: float) -> Tensor:
    """The summed KL divergence of Bernoulli(p) from Bernoulli(prior). The logs come from p's logits, to stay finite."""
    present = p * (F.logsigmoid(logits) - math.log(prior))
    absent = (1 - p) * (F.logsigmoid(-logits) - math.log1p(-prior))
    return (present + absent).sum()


class Space(nn.Module):
    grid: Tensor  # the cells' centres, in pixels: [cells, 2]
    cell_size: Tensor  # width and height
    screen: Tensor  # width and height

    def __init__(self, args: Args, background: np.ndarray) -> None:
        super().__init__()
        self.architecture = architecture = ARCHITECTURES[args.architecture]
        self.scale_prior_std = args.scale_prior_std

        # The foreground. The head gives each cell a presence, five means and five spreads.
        self.image_encoder = encoder(architecture.image_encoder)
        features, _, _ = architecture.image_encoder[-1]
        mean, raw_std = torch.zeros(5), torch.zeros(5)
        presence = torch.tensor([-0.6])  # at first, objects are rare
        mean[SCALE] = -2.5  # and small
        initial = torch.cat([presence, mean, raw_std])
        self.head = nn.Conv2d(features, len(initial) * architecture.subcells**2, 1)
        self.head.weight.data *= 0.1
        self.head.bias = nn.Parameter(initial.repeat_interleave(architecture.subcells**2))
        self.glimpse_encoder = encoder(architecture.glimpse_encoder)
        features, _, _ = architecture.glimpse_encoder[-1]
        self.what = nn.Linear(features, 2 * CODE)
        self.glimpse_decoder = decoder(architecture.glimpse_decoder)

        # The background. A component is a learned picture, which starts as the mode image, plus what its latent adds.
        self.background_encoder = nn.Sequential(
            encoder([(16, 4, 4), (32, 4, 4)]),  # a thumbnail [3, 53, 40] to [32, 3, 2]
            nn.Flatten(),
            nn.Linear(32 * 3 * 2, COMPONENTS * 2 * CODE),
        )
        self.background_decoder = decoder(architecture.background_decoder)
        colours = torch.tensor(background / 255).float().logit(eps=0.01)  # [210, 160, 3]
        picture = F.pad(colours, (0, 1)).flatten(0, 1)  # with a mask of zeros: [210 * 160, 4]
        self.background_pictures = nn.Parameter(picture.repeat(1, COMPONENTS))

        grid, cell_size = cell_grid(architecture)
        self.register_buffer("grid", torch.tensor(grid).float(), persistent=False)
        self.register_buffer("cell_size", torch.tensor(cell_size).float(), persistent=False)
        self.register_buffer("screen", torch.tensor([WIDTH, HEIGHT]).float(), persistent=False)

    def foreground_parameters(self) -> list[nn.Parameter]:
        modules = self.image_encoder, self.head, self.glimpse_encoder, self.what, self.glimpse_decoder
        return [parameter for module in modules for parameter in module.parameters()]

    def background_parameters(self) -> list[nn.Parameter]:
        return [self.background_pictures, *self.background_encoder.parameters(), *self.background_decoder.parameters()]

    def encode_cells(self, frames: Tensor) -> Cells:
        """From frames [N, 210, 160, 3]."""
        images = frames.permute(0, 3, 1, 2).float()  # BatchNorm takes care of the scale
        if self.architecture.image_size != (HEIGHT, WIDTH):
            images = F.interpolate(images, self.architecture.image_size, mode="bilinear")
        outputs = self.head(self.image_encoder(images))
        outputs = outputs.reshape(-1, 1 + 5 + 5, len(self.grid))  # [N, 11, cells]
        presence, mean, raw_std = outputs.split([1, 5, 5], dim=1)
        return Cells(presence.squeeze(1), mean.mT, raw_std.mT)

    def boxes(self, cells: Tensor, latents: Tensor) -> Tensor:
        """Equation 1: the latents [N, K, 5] of the given cells [N, K], as boxes [N, K, 4]."""
        shift = MAX_SHIFT * self.cell_size * latents[..., SHIFT].tanh()
        centre = self.grid[cells] + shift
        size = self.screen * latents[..., SCALE].sigmoid()
        return torch.cat([centre, size], -1)

    def crop(self, frames: Tensor, boxes: Tensor) -> Tensor:
        """A glimpse [N * K, 3, size, size] of each box [N, K, 4], by nearest pixel."""
        size = self.architecture.glimpse_size
        across = (torch.arange(size, device=boxes.device) + 0.5) / size - 0.5  # [size], from -0.5 to 0.5
        x = boxes[..., X, None] + across * boxes[..., W, None]  # [N, K, size]
        y = boxes[..., Y, None] + across * boxes[..., H, None]
        column = x.clamp(0, WIDTH - 1).long()
        row = y.clamp(0, HEIGHT - 1).long()

        frame = torch.arange(frames.shape[0], device=boxes.device)
        row = row + HEIGHT * frame[:, None, None]  # as if the frames were stacked into one tall picture
        index = row[..., :, None] * WIDTH + column[..., None, :]  # [N, K, size, size]
        glimpses = frames.reshape(-1, 3).index_select(0, index.flatten())
        glimpses = glimpses.reshape(-1, size, size, 3)
        return glimpses.permute(0, 3, 1, 2).float()

    def encode_what(self, frames: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the raw std [N, K, CODE] of the appearance in each box [N, K, 4]."""
        features = self.glimpse_encoder(self.crop(frames, boxes)).flatten(1)
        posterior = self.what(features).reshape(-1, boxes.shape[1], 2 * CODE)
        return posterior[..., :CODE], posterior[..., CODE:]

    def encode_background(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the raw std [N, COMPONENTS, CODE] of each component's latent."""
        thumbnails = frames[:, ::4, ::4].permute(0, 3, 1, 2).float()
        posterior = self.background_encoder(thumbnails).view(-1, COMPONENTS, 2 * CODE)
        return posterior[..., :CODE], posterior[..., CODE:]

    def infer(self, frames: Tensor, moving: Tensor, glimpses: int, progress: float) -> Inference:
        """Sample every latent. Only `glimpses` cells a frame get more than a presence; in the paper, all do."""
        cells = self.encode_cells(frames)
        logits = LOGIT_SCALE * cells.presence  # [N, cells]
        p = logits.sigmoid()
        kl_presence = bernoulli_kl(logits, p, anneal(*PRESENCE_PRIOR, progress))
        chosen = cells_to_decode(p, moving, glimpses)  # [N, K]

        # z_pres: a relaxed Bernoulli sample, which has a gradient.
        chosen_logits = LOGIT_SCALE * cells.presence.gather(1, chosen)
        logistic_noise = torch.rand_like(chosen_logits).logit(eps=1e-6)
        presence = ((chosen_logits + logistic_noise) / TEMPERATURE).sigmoid()

        # z_shift, z_scale and z_depth. Only the scale's prior is not N(0, 1).
        mean, raw_std = pick(cells.mean, chosen), pick(cells.raw_std, chosen)  # [N, K, 5]
        prior_mean, prior_std = mean.new_zeros(5), mean.new_ones(5)
        prior_mean[SCALE] = anneal(*SCALE_PRIOR_MEAN, progress)
        prior_std[SCALE] = self.scale_prior_std
        where, kl_where = sample_gaussian(mean, raw_std, prior_mean, prior_std)
        boxes = self.boxes(chosen, where)

        what, kl_what = sample_gaussian(*self.encode_what(frames, boxes.detach()))
        background, kl_background = sample_gaussian(*self.encode_background(frames))

        z = Latents(presence, boxes, where[..., DEPTH], what, background)
        kl = kl_presence + kl_where + kl_what + kl_background
        return Inference(cells, logits, p.gather(1, chosen), z, kl)

    def render_foreground(self, z: Latents, points: Tensor) -> tuple[Tensor, Tensor]:
        """Equation 2, at points [N, 1, P, 2]: the mask α [N, 1, P] and the colour μ [N, 3, P]."""
        n, k = z.presence.shape
        sprites = self.glimpse_decoder(z.what.reshape(n * k, CODE, 1, 1)).sigmoid()  # [N * K, 4, size, size]

        # Paste each sprite at its box: look each point up in the sprite, which spans -1 to 1 and is 0 beyond.
        centre = z.boxes[:, :, None, CENTRE]  # [N, K, 1, 2]
        size = z.boxes[:, :, None, SIZE].clamp(min=1)
        within = 2 * (points - centre) / size  # [N, K, P, 2]
        pasted = F.grid_sample(sprites, within.view(n * k, 1, -1, 2), align_corners=False)
        pasted = pasted.view(n, k, 4, -1)  # [N, K, 4, P]

        masks = pasted[:, :, MASK] * z.presence[..., None]  # [N, K, P]
        importance = DEPTH_SHARPNESS * masks * (-z.depth[..., None]).sigmoid()
        masks = masks * importance.softmax(1)  # where objects overlap, the nearest wins
        alpha = masks.sum(1, keepdim=True)
        painted = masks[:, :, None] * pasted[:, :, RGB]  # [N, K, 3, P]
        return alpha, painted.sum(1) / (alpha + 1e-4)

    def render_background(self, z: Latents, points: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Each component's share π [N, COMPONENTS, P] and colour μ [N, COMPONENTS, 3, P]."""
        n = len(pixels)
        changes = self.background_decoder(z.background.reshape(-1, CODE, 1, 1))
        changes = changes.unflatten(0, (n, COMPONENTS)).flatten(1, 2)  # [N, COMPONENTS * 4, size, size]
        within = 2 * points / self.screen - 1  # the decoded pictures are stretched over the screen
        changes = F.grid_sample(changes, within, padding_mode="border", align_corners=False).squeeze(2)
        learned = F.embedding(pixels, self.background_pictures).mT  # [N, COMPONENTS * 4, P]
        logits = (changes + learned).reshape(n, COMPONENTS, 4, -1)
        return logits[:, :, MASK].softmax(1), logits[:, :, RGB].sigmoid()

    def render(self, z: Latents, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture at pixels [N, P], counted row by row: weights [N, 4, P] and colours [N, 4, 3, P].

        Of its four components, the first is the foreground, and so has the weight α.
        """
        x, y = pixels % WIDTH, pixels // WIDTH
        points = torch.stack([x, y], -1).unsqueeze(1) + 0.5  # the pixels' centres, [N, 1, P, 2]
        alpha, foreground = self.render_foreground(z, points)
        shares, background = self.render_background(z, points, pixels)
        weights = torch.cat([alpha, (1 - alpha) * shares], 1)
        colours = torch.cat([foreground.unsqueeze(1), background], 1)
        return weights, colours


def log_likelihood(colours: Tensor, weights: Tensor, means: Tensor) -> Tensor:
    """Equation 3: log p(x) [N, P] of the true colours [N, 3, P], under the mixture from `render`."""
    std = colours.new_tensor([FOREGROUND_STD] + [BACKGROUND_STD] * COMPONENTS).view(-1, 1, 1)
    standardised = (colours.unsqueeze(1) - means) / std  # [N, 4, 3, P]
    log_normal = -0.5 * standardised**2 - (std * math.sqrt(2 * math.pi)).log()
    log_weights = (weights.unsqueeze(2) + 1e-5).log()
    return (log_normal + log_weights).logsumexp(1).sum(1)  # mix the components, and multiply the channels


class Detector(nn.Module):
    """What is exported (section 3.1.1): the foreground's encoders, at their posterior means."""

    def __init__(self, model: Space, candidates: int, game: str | None) -> None:
        super().__init__()
        self.model = model
        self.candidates = candidates
        self.game = game

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Frames [N, 210, 160, 3] to boxes [N, K, 4], presence [N, K] and encodings [N, K, CODE]."""
        cells = self.model.encode_cells(frames)
        highest, likeliest = cells.presence.topk(self.candidates)
        boxes = self.model.boxes(likeliest, pick(cells.mean, likeliest))
        presence = (LOGIT_SCALE * highest).sigmoid()
        presence = torch.where(in_region(boxes[..., Y], self.game), presence, 0)
        codes, _ = self.model.encode_what(frames, boxes)
        return boxes, presence, F.normalize(codes, dim=-1)  # continuity trains angles, and k-means measures distances


# ---- MOC (sections 2.3 and A.1.2). The Greek names are Table 2's. ----

MOTION_COEF = 100  # λ_M
CONTINUITY_COEF = 10  # λ_OC
PRESENCE_COEF = 1000  # λ_pres
WHERE_COEF = 10_000  # λ_where
PIXEL_COEF = 0.04  # ours: what a pixel of error in a box adds to L_where
ALPHA_COEF = 5  # λ_α, as in the authors' code; Table 2 says 100
MATCH_COEF = 5  # β_differ
GAP_TOLERANCE = 0.1  # β_mismatch
GAP_COEF = 0.1
PAPER_SLACK = defaultdict(lambda: 1.25, Pong=1.5)  # β_underestimation, in each game
MISSED_GAP = 10  # the gap of a motion box in a frame where the model finds nothing
PAPER_CELLS = 256  # the schedule is written for means over this many cells
NEIGHBOURHOOD = 20  # how far continuity looks along each axis, in pixels


def motion_cells(centres: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The cell [N, M] of each motion box [N, M, 4]; and [N, cells], which is 1 in those cells and otherwise 0."""
    real = targets[..., W] > 0  # the rest is padding
    nudged = targets[..., CENTRE] + 0.2  # sprites often sit exactly on a border, and should always fall the same way
    nearest = torch.cdist(nudged, centres[None]).argmin(-1)
    boxes_in_cell = targets.new_zeros(len(targets), len(centres))
    boxes_in_cell.scatter_add_(1, nearest, real.float())
    return nearest, boxes_in_cell.clamp(max=1)


def paper_units(boxes: Tensor) -> Tensor:
    """Differences of boxes in the paper's units, where centres span -1 to 1 and sizes 0 to 1."""
    screen = boxes.new_tensor([WIDTH, HEIGHT])
    return boxes * torch.cat([2 / screen, 1 / screen])


def continuity_loss(what: Tensor, boxes: Tensor, p: Tensor) -> Tensor:
    """Equation 6: pull an object's code towards its code in the next frame, and away from its neighbours'.

    The arguments are [clips, T, K, CODE], [clips, T, K, 4] and [clips, T, K].
    """
    now, following = slice(None, -1), slice(1, None)
    codes = F.normalize(what, dim=-1)
    similarity = codes[:, now] @ codes[:, following].mT  # cosines, [clips, T - 1, K now, K following]
    offset = boxes[:, now, :, None] - boxes[:, following, None, :]  # [clips, T - 1, K now, K following, 4]

    # An object's candidates are the objects near it in the following frame.
    present = p > PRESENT
    both_present = present[:, now, :, None] & present[:, following, None, :]
    near = offset[..., CENTRE].abs().amax(-1) < NEIGHBOURHOOD
    candidate = both_present & near

    # It has a match if the candidate that looks most like it is also the nearest.
    best, likest = similarity.masked_fill(~candidate, -2).max(-1)  # -2 is below any cosine
    nearest = offset.norm(dim=-1).masked_fill(~candidate, math.inf).argmin(-1)
    matched = candidate.any(-1) & (likest == nearest)  # [clips, T - 1, K]

    loss = similarity.masked_fill(~candidate, 0).sum(-1) - MATCH_COEF * best
    return loss.masked_fill(~matched, 0).sum()


def summed_gaps(found: Inference, targets: Tensor) -> Tensor:
    """How far each motion box [N, M, 4] is from the nearest box that the model found, summed."""
    differences = found.z.boxes[:, None] - targets[:, :, None]  # [N, M, K, 4]
    gaps = paper_units(differences).abs().sum(-1)
    gaps = gaps.masked_fill(found.p[:, None] <= PRESENT, MISSED_GAP)
    padding = targets[..., W] == 0
    return gaps.amin(-1).masked_fill(padding, 0).sum()


def schedule(gap: float, predicted: float, moving: float, variance: float, slack: float) -> float:
    """Equation 7: λ is near 0 while boxes miss the motion or outnumber it, and near 1 once they agree.

    `predicted` and `moving` count a frame's objects, and `variance` is of their difference over recent steps.
    """
    misplaced = PAPER_CELLS * GAP_COEF * max(0, gap - GAP_TOLERANCE)
    surplus = max(0, predicted - slack * moving)
    unsteady = variance / PAPER_CELLS
    return 2 ** -(misplaced + surplus + unsteady)


def losses(
    model: Space, clips: Tensor, targets: Tensor, background: Tensor, glimpses: int, progress: float, args: Args
) -> dict[str, Tensor]:
    """The loss's terms and the schedule's inputs, summed over clips.

    `clips` is [clips, T, 210, 160, 3], and `targets` holds their motion boxes, [clips, T, M, 4].
    """
    by_clip = clips.shape[:2]
    frames = clips.flatten(0, 1)  # [N, 210, 160, 3]
    targets = targets.flatten(0, 1)  # [N, M, 4]
    nearest, moving = motion_cells(model.grid, targets)
    hints = moving if args.moc else torch.zeros_like(moving)
    found = model.infer(frames, hints, glimpses, progress)
    z = found.z

    # Equation 4: the ELBO. A sum over the sampled pixels, weighted by importance, estimates the sum over all.
    pixels, importance = sample_pixels(targets, args.pixels)  # [N, P]
    colours = pick(frames.flatten(1, 2), pixels)  # [N, P, 3]
    weights, means = model.render(z, pixels)
    log_p = log_likelihood(colours.mT / 255, weights, means)
    elbo = (importance * log_p).sum() - found.kl

    # Equation 5: motion supervises presence, boxes and α.
    error = model.boxes(nearest, pick(found.cells.mean, nearest)) - targets  # [N, M, 4], in pixels
    padding = targets[..., W, None] == 0
    error = error.masked_fill(padding, 0)
    p = found.logits.sigmoid()  # [N, cells]
    if args.pixel_losses:  # ours: the paper's squared errors, through a sigmoid, hardly correct a missed ball
        presence_loss = F.binary_cross_entropy_with_logits(found.logits, moving, reduction="sum")
        where_loss = PIXEL_COEF * error.abs().sum()
    else:
        presence_loss = (p - moving).square().sum()
        where_loss = paper_units(error).square().sum()
    alpha = weights[:, 0]  # [N, P]
    differs = (colours != background.flatten(0, 1)[pixels]).any(-1)
    alpha_loss = (importance * (alpha - differs.float()) ** 2).sum()
    motion_loss = PRESENCE_COEF * presence_loss + WHERE_COEF * where_loss + ALPHA_COEF * alpha_loss

    continuity = continuity_loss(
        z.what.unflatten(0, by_clip),
        z.boxes.unflatten(0, by_clip),
        found.p.unflatten(0, by_clip),
    )
    return {
        "elbo": elbo,
        "motion": motion_loss,
        "continuity": continuity,
        "gap": summed_gaps(found, targets),
        "predicted": p.sum(),
        "moving": moving.sum(),
    }


def total_loss(terms: dict[str, Tensor], lam: float, args: Args) -> Tensor:
    """Equation 8. As λ rises, continuity takes over from motion."""
    loss = -terms["elbo"]
    if args.moc:
        motion_share = max(1 - lam, args.motion_floor)
        loss = loss + MOTION_COEF * motion_share * terms["motion"]
        loss = loss + CONTINUITY_COEF * lam * terms["continuity"]
    return loss


# ---- Training ----

BACKGROUND_LEARNING_RATE = 1e-3
MAX_GRAD_NORM = 1e5  # the losses are sums with large coefficients
SCHEDULE_WINDOW = 20  # steps over which the schedule's variance is taken
PASTED_BYTES = 256  # of memory, for each frame, glimpse and pixel that go through the model at once
CPU_MEMORY = 2**32  # bytes that a step may take without a GPU
MAX_CANDIDATES = 64  # boxes that the detector reports for a frame
LOG_EVERY, SAVE_EVERY, DRAW_EVERY = 10, 100, 500  # steps


def train(
    args: Args, frames: np.ndarray, out: Path, checkpoint: dict[str, Any] | None
) -> tuple[Detector, dict[str, float]]:
    """Train on frames [sequences, length, 210, 160, 3]. Returns the detector, and the last step's figures."""
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and --help does not need it

    background, targets = find_motion(frames, args.game)
    most_boxes = targets.shape[2]
    glimpses = args.glimpses or most_boxes + 2
    slack = PAPER_SLACK[str(args.game)] if args.slack is None else args.slack

    done = checkpoint["step"] if checkpoint else 0
    torch.manual_seed(args.seed + (done << 32))  # a resumed run draws new samples
    rng = np.random.default_rng([args.seed, done])
    device = args.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    usual = torch.from_numpy(background).to(device)

    model = Space(args, background).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    detector = Detector(model, min(2 * most_boxes + 2, MAX_CANDIDATES), args.game)
    groups = [{"params": model.foreground_parameters()}, {"params": model.background_parameters()}]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    foreground_group, background_group = optimizer.param_groups

    clips_per_sequence = frames.shape[1] - args.clip_length + 1
    memory = torch.cuda.mem_get_info()[0] if device == "cuda" else CPU_MEMORY
    clips_at_once = max(1, memory // (PASTED_BYTES * args.clip_length * glimpses * args.pixels))
    excess: deque[float] = deque(maxlen=SCHEDULE_WINDOW)  # predicted objects less motion boxes
    lam = 0.0
    logs: dict[str, float] = {}
    steps = trange(done, args.steps, initial=done, total=args.steps, desc="training", mininterval=1)

    with SummaryWriter(str(out), purge_step=done + 1) as writer:
        try:
            for step in steps:
                progress = step / args.steps
                decay = 1 - progress if args.anneal_lr else 1
                foreground_group["lr"] = args.learning_rate * decay
                background_group["lr"] = BACKGROUND_LEARNING_RATE * decay
                batch = rng.integers(len(frames) * clips_per_sequence, size=args.batch_size)

                # One gradient step. The batch goes through in parts that fit in memory, and their gradients add up.
                optimizer.zero_grad()
                totals: dict[str, float] = defaultdict(float)
                for first in range(0, args.batch_size, clips_at_once):
                    part = batch[first : first + clips_at_once]
                    sequence, start = np.divmod(part[:, None], clips_per_sequence)
                    times = start + np.arange(args.clip_length)  # [clips, T]
                    clips = torch.from_numpy(frames[sequence, times]).to(device)
                    boxes = torch.from_numpy(targets[sequence, times]).to(device)
                    terms = losses(model, clips, boxes, usual, glimpses, progress, args)
                    total_loss(terms, lam, args).backward()
                    for name, value in terms.items():
                        totals[name] += value.item()
                norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM, foreach=True)
                if not norm.isfinite():
                    raise ValueError(f"training diverged at step {step + 1}; lower --learning-rate")
                optimizer.step()
                done = step + 1

                # The next step's λ, from this step's figures for a frame.
                num_frames = args.batch_size * args.clip_length
                logs = {name: total / num_frames for name, total in totals.items()}
                logs["gap"] = totals["gap"] / max(totals["moving"], 1)
                excess.append(logs["predicted"] - logs["moving"])
                variance = float(np.var(excess))
                lam = schedule(logs["gap"], logs["predicted"], logs["moving"], variance, slack)
                logs["lambda"] = lam

                if done % LOG_EVERY == 0:
                    for name, figure in logs.items():
                        writer.add_scalar(f"detector/{name}", figure, done)
                if done % DRAW_EVERY == 0 or done == args.steps:
                    writer.add_image("detector/frames", pictures(detector, clips[:6, 0], glimpses), done)
                if done % SAVE_EVERY == 0 or done == args.steps:
                    save_checkpoint(out, args, model, optimizer, done)
        except KeyboardInterrupt:
            save_checkpoint(out, args, model, optimizer, done)
            raise
    return detector, logs


# ---- Ours: cleaner motion boxes, since the detector learns their faults ----

EIGHT_NEIGHBOURS = np.ones((3, 3))  # pixels that touch at a corner belong together
ALL_COLOURS = 2**24
MAX_COLOURS = 256  # in one game
SAME_SPRITE = 0.9  # two colours are one sprite's if this share of the blobs with the one also has the other
ALONE = 0.1  # unless the other has this share of its blobs to itself


def empty_scene(mode: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """The mode image of frames [N, 210, 160, 3], without its resting objects."""
    usual = colour_codes(mode)
    colours, counts = np.unique(usual, return_counts=True)
    backdrop_colour = colours[counts.argmax()]
    backdrop = usual == backdrop_colour  # [210, 160]
    bare = colour_codes(frames) == backdrop_colour  # [N, 210, 160]

    # A thing in the mode image that is at times wholly gone is an object at rest, like a bowler or a pin.
    things, _ = ndimage.label(~backdrop, EIGHT_NEIGHBOURS)  # numbered from 1
    looks, resting_looks = [], []
    for thing, window in enumerate(ndimage.find_objects(things), 1):
        look = usual[window].tolist()
        looks.append(look)
        gone = bare[:, things == thing].all(1)  # [N]
        if gone.any():
            resting_looks.append(look)

    # So is anything that looks just the same, like a pin that random play never knocks down.
    resting = [thing for thing, look in enumerate(looks, 1) if look in resting_looks]
    background = mode.copy()
    background[np.isin(things, resting)] = mode[backdrop][0]
    return background


class Scenery:
    """The background as stripes, each the pixels of one colour in one row. An Atari recolours a stripe as a whole."""

    def __init__(self, background: np.ndarray, game: str | None) -> None:
        rows = np.arange(HEIGHT)[:, None]
        self.usual = colour_codes(background)
        self.watched = in_region(rows, game)
        _, stripes, self.sizes = np.unique(rows * ALL_COLOURS + self.usual, return_inverse=True, return_counts=True)
        self.stripes = stripes.reshape(HEIGHT, WIDTH)

    def moves(self, codes: np.ndarray) -> np.ndarray:
        """The pixels [210, 160] that differ from the background, unless most of their stripe has changed with them."""
        moves = (codes != self.usual) & self.watched
        stripe = self.stripes[moves]
        _, change, count = np.unique(stripe * ALL_COLOURS + codes[moves], return_inverse=True, return_counts=True)
        moves[moves] = count[change] <= self.sizes[stripe] / 2
        return moves


def patches_of(moves: np.ndarray) -> np.ndarray:
    """The number of the patch that each moving pixel belongs to, in the order of `np.nonzero(moves)`."""
    rows, columns = np.nonzero(moves)

    # Each pixel grows into a cross. That closes a sprite's gaps of up to two pixels, but keeps staggered pins apart.
    grown = np.zeros((HEIGHT + 2, WIDTH + 2), bool)  # with a margin of one pixel
    cross = ndimage.generate_binary_structure(rank=2, connectivity=1)  # [3, 3]
    for down, right in np.argwhere(cross):
        grown[rows + down, columns + right] = True
    patches, _ = ndimage.label(grown)
    return patches[rows + 1, columns + 1]


def colour_groups(frames: np.ndarray, scenery: Scenery) -> dict[int, int]:
    """Each colour's group. Colours that nearly always touch are one sprite's; two boxers, who meet at times, differ."""
    blobs = []  # the colours in each patch
    for codes in colour_codes(frames):
        moves = scenery.moves(codes)
        patch = patches_of(moves)
        moving_colours = codes[moves]
        blobs += [np.unique(moving_colours[patch == number]) for number in np.unique(patch)]

    colours = np.unique(np.concatenate([[0], *blobs]))  # with black, since there may be no blobs
    if len(colours) > MAX_COLOURS:
        raise ValueError("the frames have more colours than an Atari has; they must not be resized or compressed")
    has_colour = np.zeros((len(blobs), len(colours)))
    for i, blob in enumerate(blobs):
        has_colour[i] = np.isin(colours, blob)
    together = has_colour.T @ has_colour  # [colours, colours]: the blobs that have both
    linked = together > SAME_SPRITE * together.diagonal()
    alone = has_colour[has_colour.sum(1) == 1].sum(0) > ALONE * together.diagonal()  # such a colour is a whole sprite
    linked[alone] = False
    _, groups = connected_components(linked, directed=False)
    return dict(zip(colours.tolist(), groups.tolist(), strict=True))


def motion_boxes(codes: np.ndarray, moves: np.ndarray, groups: dict[int, int]) -> np.ndarray:
    """A box [boxes, 4] for each sprite in each patch of moving pixels. `codes` and `moves` are [210, 160]."""
    rows, columns = np.nonzero(moves)

    # A sprite is the pixels of one patch and one colour group. Colours that were never seen form group -1.
    colours, colour_index = np.unique(codes[rows, columns], return_inverse=True)
    group = np.array([groups.get(colour, -1) for colour in colours.tolist()], int)
    sprites = (MAX_COLOURS + 1) * patches_of(moves) + group[colour_index]

    boxes = []
    for sprite in np.unique(sprites):
        x = columns[sprites == sprite]
        y = rows[sprites == sprite]
        weight = np.bincount(x)[x] ** 2.0  # tall columns are the body, so a thin outstretched arm hardly counts
        centre_x = weight @ x / weight.sum() + 0.5
        centre_y = (y.min() + y.max() + 1) / 2
        boxes.append((centre_x, centre_y, np.ptp(x) + 1, np.ptp(y) + 1))
    return np.reshape(boxes, (-1, 4))


# ---- Ours: few cells and few pixels, which is what lets a CPU train it ----

WINDOW_MARGIN = 2  # pixels round a motion box that are sampled as often as the box


def cells_to_decode(p: Tensor, moving: Tensor, count: int) -> Tensor:
    """Of all cells [N, cells], the moving ones and then the likeliest, with ties broken at random: [N, count]."""
    priority = 2 * moving + p.detach() + 0.01 * torch.rand_like(p)
    return priority.topk(count).indices


def sample_pixels(targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pixels [N, P], most of them in or near a motion box, with weights that make a sum over them a sum over all."""
    n = len(targets)
    screen = targets.new_tensor([WIDTH, HEIGHT])

    # The windows are the motion boxes, with a margin, and last the whole screen. Each real one has an equal share.
    centre, size = targets[..., CENTRE], targets[..., SIZE]
    low = (centre - size / 2 - WINDOW_MARGIN).floor().clamp(min=0)
    high = (centre + size / 2 + WINDOW_MARGIN).ceil().minimum(screen)
    low = torch.cat([low, low.new_zeros(n, 1, 2)], 1)  # [N, M + 1, 2]
    high = torch.cat([high, screen.expand(n, 1, 2)], 1)
    real = (targets[..., W] > 0).float()
    share = F.normalize(F.pad(real, (0, 1), value=1), p=1)  # [N, M + 1]

    # Draw a window, and then a pixel in it.
    window = share.multinomial(count, replacement=True)  # [N, P]
    fraction = torch.rand(n, count, 2, device=targets.device)
    points = pick(low, window) + pick(high - low, window) * fraction
    points = points.floor().minimum(screen - 1)  # [N, P, 2]

    # A pixel could have come from any window that it is in.
    from_low = points[:, None] >= low[:, :, None]  # [N, M + 1, P, 2]
    below_high = points[:, None] < high[:, :, None]
    inside = (from_low & below_high).all(-1)
    window_density = share / (high - low).prod(-1)
    density = torch.where(inside, window_density[..., None], 0).sum(1)  # [N, P]
    pixels = (points[..., Y] * WIDTH + points[..., X]).long()
    return pixels, 1 / (count * density)


# ---- Pictures for TensorBoard ----


def draw_boxes(frame: Tensor, boxes: Tensor) -> Tensor:
    """A frame [210, 160, 3] as a picture [3, 210, 160], with an outline round each box."""
    picture = frame.permute(2, 0, 1) / 255
    magenta = picture.new_tensor([1, 0, 1]).view(3, 1, 1)
    for x, y, width, height in boxes.tolist():
        sides = np.round([x - width / 2 - 1, x + width / 2])
        ends = np.round([y - height / 2 - 1, y + height / 2])
        left, right = sides.clip(0, WIDTH - 1).astype(int).tolist()
        top, bottom = ends.clip(0, HEIGHT - 1).astype(int).tolist()
        picture[:, [top, bottom], left : right + 1] = magenta
        picture[:, top:bottom, [left, right]] = magenta
    return picture


@torch.no_grad()
def pictures(detector: Detector, frames: Tensor, glimpses: int) -> Tensor:
    """A column for each frame: its boxes, its reconstruction, and the foreground's mask. [3, 3 * 210, N * 160]."""
    model = detector.eval().model
    no_hints = torch.zeros(1, len(model.grid), device=frames.device)
    every_pixel = torch.arange(HEIGHT * WIDTH, device=frames.device)[None]
    columns = []
    for frame in frames:
        boxes, presence, _ = detector(frame[None])
        boxed = draw_boxes(frame, boxes[presence > PRESENT])
        z = model.infer(frame[None], no_hints, glimpses, progress=1).z
        weights, means = model.render(z, every_pixel)
        reconstruction = (weights.unsqueeze(2) * means).sum(1).view(3, HEIGHT, WIDTH)
        alpha = weights[:, 0].view(1, HEIGHT, WIDTH)
        columns.append(torch.cat([boxed, reconstruction, alpha.expand_as(boxed)], 1))
    detector.train()
    return torch.cat(columns, 2)


# ---- Files ----

FORMAT = 1
CALIBRATION_FRAMES = 256
LIBRARIES = ("ale-py", "gymnasium", "numpy", "onnx", "torch")


def check_format(path: Path, found: Any) -> None:
    if type(found) is not int:
        raise ValueError(f"{path} has format {found!r}, which is not a whole number")
    if found != FORMAT:
        raise ValueError(f"{path} has format {found!r}, and this release reads format {FORMAT}")


def load_frames(path: Path) -> tuple[Clips, str | None]:
    """A user's clips, and their game if the file names it."""
    with path.open("rb") as file:
        try:
            data = dict(np.load(file).items())
        except (zipfile.BadZipFile, zlib.error):
            raise ValueError(f"{path} is damaged") from None
        except Exception:  # numpy raises many kinds of error
            raise ValueError(f"{path} is not an .npz of plain arrays") from None
    if "format" in data:
        check_format(path, data["format"].tolist())
    if "frames" not in data:
        raise ValueError(f"{path} is not a file of clips: it has no array called `frames`")
    frames = data["frames"]
    if frames.dtype != np.uint8:
        raise ValueError(f"{path}: `frames` must be uint8, from 0 to 255, not {frames.dtype}")
    if frames.shape[2:] != (HEIGHT, WIDTH, 3) or not frames.size:
        raise ValueError(f"{path}: `frames` must have the shape [sequences, length, 210, 160, 3], not {frames.shape}")
    clips = Clips(frames, blended=bool(data.get("blended")))
    return clips, str(data["game"]) if "game" in data else None


def save_checkpoint(out: Path, args: Args, model: Space, optimizer: torch.optim.Optimizer, step: int) -> None:
    settings = json.loads(json.dumps(asdict(args), default=str))  # plain values, with paths as strings
    checkpoint = {
        "format": FORMAT,
        "args": settings,
        "step": step,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
    }
    buffer = io.BytesIO()  # torch's own writer hides a full disk behind a RuntimeError
    torch.save(checkpoint, buffer)
    write_file(out / "space.pt", buffer.getvalue())


def load_checkpoint(out: Path | None) -> dict[str, Any]:
    if not out:
        raise ValueError("--resume needs --out, the folder of the run to continue")
    path = out / "space.pt"
    data = path.read_bytes()
    if data.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path):  # torch's files are zip archives
        raise ValueError(f"{path} is damaged: its end is missing")
    try:
        checkpoint = dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except Exception:  # torch raises many kinds of error
        raise ValueError(f"{path} is not a checkpoint of space_moc.py") from None
    check_format(path, checkpoint.get("format", FORMAT))
    for key in ("format", "args", "step", "model", "optimizer"):
        if key not in checkpoint:
            raise ValueError(f"{path} is not a checkpoint of space_moc.py: it has no {key!r}")
    return checkpoint


def saved_settings(out: Path | None) -> dict[str, Any]:
    """The arguments of the run in `out`."""
    saved = load_checkpoint(out)["args"]
    settings = {name: value for name, value in saved.items() if hasattr(Args, name)}
    if saved.get("game") == "Pong" and "pong_slack" in saved:  # earlier checkpoints hold Pong's under another name
        settings["slack"] = saved["pong_slack"]
    if settings.get("frames"):
        settings["frames"] = Path(settings["frames"])
    return settings


def export(detector: Detector, blended: bool) -> bytes:
    """The contents of detector.onnx."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example = torch.zeros(2, HEIGHT, WIDTH, 3, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            detector.cpu().eval(),
            (example,),
            input_names=["frames"],
            output_names=["boxes", "presence", "encodings"],
            dynamic_shapes=[{0: "N"}],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of whoever trained it
    program.model.metadata_props["format"] = str(FORMAT)
    program.model.metadata_props["blended"] = json.dumps(blended)
    if detector.game:
        program.model.metadata_props["game"] = detector.game
    return program.model_proto.SerializeToString()


def quantise(model: bytes, layers: int, frames: np.ndarray) -> bytes:
    """The model with its image encoder in 8-bit integers. Some of the frames show what range each layer needs."""
    import onnx
    from onnxruntime import quantization

    logging.getLogger().setLevel(logging.ERROR)  # or it advises a step that the exporter has taken
    graph = onnx.load_from_string(model)
    names = [node.name for node in graph.graph.node if node.op_type in ("Conv", "Relu")]
    spaced = np.linspace(0, len(frames) - 1, CALIBRATION_FRAMES).astype(int)
    batches = ({"frames": frame[None]} for frame in frames[spaced, 0])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "detector.onnx")
        quantization.quantize_static(
            graph,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            nodes_to_quantize=names[2 : 2 * layers],  # the first layer would be slower
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # or sums overflow on processors without VNNI
        )
        return path.read_bytes()


# ---- The run ----

LIMITS = {  # the least and the most that each number may be
    "seed": (0, 2**63 - 1),
    "sequences": (1, 50_000),
    "steps": (1, 10_000_000),
    "batch_size": (1, 1024),
    "clip_length": (2, 64),
    "learning_rate": (0, 1),
    "motion_floor": (0, 1),
    "slack": (0, 100),
    "glimpses": (0, PAPER_CELLS),
    "pixels": (1, HEIGHT * WIDTH),
    "scale_prior_std": (0.001, 100),
}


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


def game_name(text: str) -> str:
    """`pong` or `ALE/Pong-v5` as `Pong`."""
    ids = [env_id for env_id in gym.registry if env_id.startswith("ALE/")]
    names = [env_id.removeprefix("ALE/").removesuffix("-v5") for env_id in ids]
    games = {name.lower(): name for name in names}
    key = text.strip().lower().replace("_", "")
    key = key.removeprefix("ale/").removesuffix("-v5")
    if key not in games:
        nearest = ", ".join(games[match] for match in get_close_matches(key, games, cutoff=0))
        raise ValueError(f"unknown game {key!r}; the nearest are {nearest}")
    return games[key]


def check_args(args: Args) -> None:
    for name, (least, most) in LIMITS.items():
        value = getattr(args, name)
        if value is not None and not least <= value <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be from {least} to {most}, not {value}")
    devices = ["auto", "cpu", "cuda"] if torch.cuda.is_available() else ["auto", "cpu"]
    if args.device not in devices:
        raise ValueError(f"there is no device {args.device!r} here; use {' or '.join(devices)}")


def load_input(args: Args) -> tuple[Clips | None, str | None]:
    """The user's frames if there are any, and the game if it is known."""
    game = game_name(args.game) if args.game else None
    if not args.frames:
        if args.clip_length > SEQUENCE_LENGTH:
            raise ValueError(f"--clip-length is {args.clip_length}, but a collected sequence has {SEQUENCE_LENGTH}")
        return None, game or "Pong"
    clips, shown = load_frames(args.frames)
    length = clips.frames.shape[1]
    if length < args.clip_length:
        raise ValueError(f"the sequences have {length} frame(s), and --clip-length needs {args.clip_length}")
    shown = game_name(shown) if shown else None
    if game and shown and game != shown:
        raise ValueError(f"{args.frames} shows {shown}, not {game}")
    return clips, game or shown


def check_same_run(args: Args) -> None:
    """A resumed run may change its settings, but not what it is a model of, nor the model's shape."""
    saved = Args(resume=True, out=args.out)
    for name in ("game", "architecture"):
        before, now = getattr(saved, name), getattr(args, name)
        if before and before != now:
            raise ValueError(f"the run in {args.out} has --{name} {before}, and cannot resume with {now}")


def main(args: Args) -> None:
    start = time.perf_counter()
    check_args(args)
    clips, args.game = load_input(args)
    if args.resume:
        check_same_run(args)

    name = f"{args.game or 'frames'}__space_moc__{args.seed}"
    out = args.out or Path("runs") / f"{name}__{time.time_ns() // 1_000_000}"
    must_be_new = [] if args.resume else ["space.pt", "detector.onnx", "results.json"]
    with claim_folder(out, *must_be_new):
        print(f"Writing to {out}")
        checkpoint = None
        if args.resume:
            checkpoint = load_checkpoint(out)
            (out / "results.json").unlink(missing_ok=True)  # it is about to be out of date
        clips = clips or collect(str(args.game), args.sequences, args.seed)
        detector, logs = train(args, clips.frames, out, checkpoint)
        exported = export(detector, clips.blended)
        if args.quantise:
            exported = quantise(exported, len(detector.model.architecture.image_encoder), clips.frames)
        write_file(out / "detector.onnx", exported)
        seconds = time.perf_counter() - start
        save_results(out, args, train_seconds=seconds, last_batch=logs)

    print(f"Trained {out / 'detector.onnx'} in {seconds:.0f} s.")
    same_frames = f" --frames {quote(args.frames)}" if args.frames else ""
    print(f"Next: python kmeans_classifier.py --detector {quote(out)}{same_frames}")


def parse_args() -> Args:
    """First the few flags that choose the defaults, and then all of them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--paper", action="store_true", default=argparse.SUPPRESS)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--out", type=Path)
    given, _ = parser.parse_known_args()
    return tyro.cli(Args, default=Args(**vars(given)))


if __name__ == "__main__":
    gc.freeze()  # or Python spends a third of a second on sweeping up torch when it exits
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Slurm's way to stop a job acts as Ctrl-C
    threading.excepthook = lambda _: None  # TensorBoard's thread hands a full disk's error to ours, which reports it
    try:
        main(parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. If training had begun, continue with --resume --out, and the folder named above.")
