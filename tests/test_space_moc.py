"""space_moc.py. The equations are numbered as in docs/space_moc.md."""

import errno
import lzma
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FIXTURES, ROOT, results, run_here

import eval_detector
import kmeans_classifier
import space_moc
import tracker
from space_moc import Args

FRAMES = FIXTURES / "space_moc/frames.npz"
GREY = np.full((210, 160, 3), 120, np.uint8)


def toy_clips(sequences, seed):
    """A red square and a blue bar that drift over grey, with their true boxes and classes."""
    rng = np.random.default_rng(seed)
    frames, boxes = np.full((sequences, 2, 210, 160, 3), 120, np.uint8), np.zeros((sequences, 2, 2, 4))
    for s, t, i in np.ndindex(sequences, 2, 2):
        (w, h), colour = [((8, 8), (220, 30, 30)), ((4, 16), (30, 30, 220))][i]
        x, y = boxes[s, 0, i, :2].astype(int) + 3 if t else rng.integers(20, 140, 2)
        frames[s, t, y - h // 2 : y + h // 2, x - w // 2 : x + w // 2] = colour
        boxes[s, t, i] = x, y, w, h
    return dict(frames=frames, boxes=boxes, classes=np.tile(["Square", "Bar"], (sequences, 2, 1)))


# ---- Motion ----


def test_the_mode_image_and_motion_boxes():
    clips = toy_clips(8, 0)
    background, boxes = space_moc.find_motion(clips["frames"], None)
    assert (background == 120).all()
    np.testing.assert_allclose(np.sort(boxes, axis=2), np.sort(clips["boxes"], axis=2))


def test_an_object_at_rest_is_found_but_a_counter_is_not():
    frames = np.full((10, 210, 160, 3), 120, np.uint8)
    frames[1:, 100:104, 50:52] = 200  # a pin, which is down in one frame
    frames[:, 10:20, 10:12] = frames[3:, 10:12, 12:18] = 200  # a digit that changes shape
    frames[:, 150:152] = 200  # a line that is always there
    boxes = space_moc.find_motion(frames[:, None], None)[1]
    assert boxes[:, 0].tolist() == [[[0, 0, 0, 0]]] + [[[51, 102, 2, 4]]] * 9


def test_staggered_pins_are_apart_and_one_that_never_falls_is_found_by_its_looks():
    frames = np.full((10, 210, 160, 3), 120, np.uint8)
    frames[1:, 101:105, 51:53] = frames[:, 107:111, 55:57] = 200
    frames[:, 150:155, 51:53] = 200  # a post of another shape
    frames[0, 50:52, 20:22] = frames[0, 54:56, 20:22] = 200  # one sprite, with a gap
    boxes = space_moc.find_motion(frames[:, None], None)[1][:, 0].tolist()
    assert boxes == [[[21, 53, 2, 6], [56, 109, 2, 4]]] + [[[52, 103, 2, 4], [56, 109, 2, 4]]] * 9


def test_touching_sprites_are_split_unless_they_always_touch():
    frames = toy_clips(8, 0)["frames"]
    frames[0, 0, 170:178, 20:28], frames[0, 0, 170:186, 28:32] = (220, 30, 30), (30, 30, 220)
    for i, frame in enumerate(frames[:, 0]):
        frame[190:196, 9 * i : 9 * i + 6], frame[196:200, 9 * i : 9 * i + 6] = (0, 200, 0), (200, 200, 0)
    boxes = space_moc.find_motion(frames, None)[1][0, 0].round(3).tolist()
    assert all(box in boxes for box in ([24, 174, 8, 8], [30, 178, 4, 16], [3, 195, 6, 10]))


# ---- The mathematics ----


def test_a_stripe_that_changes_colour_as_a_whole_does_not_move():
    frames = np.full((10, 210, 160, 3), 120, np.uint8)
    frames[0, 50:60] = 30  # the sea flashes
    frames[0, 52:56, 80:82] = 200  # with a fish in it
    _, boxes = space_moc.find_motion(frames[:, None], None)
    assert boxes[0, 0].tolist() == [[81, 54, 2, 4]]


def test_only_games_that_flicker_are_blended():
    assert [space_moc.flickers(game) for game in ("Asteroids", "Pong")] == [True, False]


def test_a_box_by_hand():
    model = space_moc.Space(Args(), GREY)
    latents = torch.tensor([[[math.atanh(0.5), math.atanh(-0.25), 0, math.log(1 / 9), 7]]])
    cell = model.grid.tolist().index([22, 50])  # cells are 4 pixels wide and high
    box = model.boxes(torch.tensor([[cell]]), latents)
    assert box[0, 0].tolist() == pytest.approx([22 + 4, 50 - 2, 80, 21])


def render(sprites, presence, boxes, depth, points):
    """Space.render at (x, y) points, with decoders that give known pictures. `sprites` is [objects, 4, 12, 12]."""
    mode = np.full((210, 160, 3), 51, np.uint8)  # 0.2
    mode[200, 3] = 204  # 0.8
    model = space_moc.Space(Args(), mode)
    model.glimpse_decoder.forward = lambda _: sprites.logit()
    changes = torch.zeros(3, 4, 4, 4)  # [components, RGB and mask, height, width]
    changes[0, 3] = math.log(2)  # so the shares are 2 : 1 : 1
    changes[1, 0] = math.log(4)  # and the odds of the second's red are four times the mode image's
    model.background_decoder.forward = lambda _: changes
    z = space_moc.Latents(
        presence=torch.tensor([presence]),
        boxes=torch.tensor([boxes]).float(),
        depth=torch.tensor([depth]),
        what=torch.zeros(1, len(sprites), 32),
        background=torch.zeros(1, 3, 32),
    )
    weights, colours = model.render(z, torch.tensor([[160 * y + x for x, y in points]]))
    return weights[0].T.detach().numpy(), colours[0].permute(2, 0, 1).detach().numpy()  # a row for each point


def test_rendering_by_hand():
    red_and_blue = torch.tensor([[0.9, 0.1, 0.1, 0.5], [0.1, 0.1, 0.7, 0.5]])[..., None, None].expand(2, 4, 12, 12)
    boxes = [[50, 100, 12, 12], [58, 100, 12, 12]]  # they overlap from x = 52 to 56
    in_red, in_both, outside = (46, 100), (54, 100), (3, 200)

    # The masks are 0.5 * 0.8 and 0.5 * 1. At these depths both have importance 20, so each gets half where they meet.
    weights, colours = render(red_and_blue, [0.8, 1], boxes, [0, math.log(1.5)], [in_red, in_both, outside])
    expected = [[0.4, 0.3, 0.15, 0.15], [0.45, 0.275, 0.1375, 0.1375], [0, 0.5, 0.25, 0.25]]
    np.testing.assert_allclose(weights, expected, atol=1e-5)
    np.testing.assert_allclose(colours[0, 0], np.array([0.36, 0.04, 0.04]) / 0.4001, atol=1e-5)
    np.testing.assert_allclose(colours[1, 0], np.array([0.205, 0.045, 0.195]) / 0.4501, atol=1e-5)
    np.testing.assert_allclose(colours[0, 1:], [[0.2, 0.2, 0.2], [0.5, 0.2, 0.2], [0.2, 0.2, 0.2]], atol=1e-5)
    np.testing.assert_allclose(colours[2, 1:], [[0.8, 0.8, 0.8], [16 / 17, 0.8, 0.8], [0.8, 0.8, 0.8]], atol=1e-5)

    # Further back, blue is hidden, although its mask is the stronger.
    weights, colours = render(red_and_blue, [0.8, 1], boxes, [0.0, 5.0], [in_both])
    assert weights[0, 0] == pytest.approx(0.4) and colours[0, 0] == pytest.approx([0.9, 0.1, 0.1], abs=1e-3)


def test_a_sprite_is_pasted_upright_and_stretched_to_its_box():
    sprite = torch.full((1, 4, 12, 12), 0.5)
    sprite[0, 3, 2, 9] = 0.9  # row 2, column 9 of the mask
    box = [[50, 100, 12, 36]]  # from (44, 82); a row of the sprite is three of the screen
    weights, _ = render(sprite, [1.0], box, [0.0], [(53, 89), (53, 90), (52, 89), (55, 89), (56, 89)])
    assert weights[:, 0] == pytest.approx([0.9, 0.9 - 0.4 / 3, 0.5, 0.5, 0], abs=1e-5)


def test_the_presence_kl_by_hand():
    p = torch.tensor([0.8])
    expected = 0.8 * math.log(0.8 / 0.1) + 0.2 * math.log(0.2 / 0.9)
    assert space_moc.bernoulli_kl(p.logit(), p, 0.1).item() == pytest.approx(expected)


def test_the_total_loss_by_hand():
    terms = {"elbo": 7, "motion": 3, "continuity": -2}
    assert space_moc.total_loss(terms, 0.25, Args()) == -7 + 75 * 3 - 2.5 * 2
    assert space_moc.total_loss(terms, 1, Args()) == -7 + 10 * 3 - 10 * 2  # motion keeps its floor
    assert space_moc.total_loss(terms, 1, Args(paper=True)) == -7 - 10 * 2
    assert space_moc.total_loss(terms, 0.25, Args(moc=False)) == -7


def test_the_kl_divergence_is_torchs():
    mean, raw = torch.tensor([0.5, -2.0]), torch.tensor([3.0, 1.0])
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(mean, (raw - 3).exp().log1p() + 1e-4), normal(-2.5, 0.1)).sum()
    assert space_moc.sample_gaussian(mean, raw, -2.5, 0.1)[1].item() == pytest.approx(expected.item())


def test_the_likelihood_by_hand():
    weights, means = torch.tensor([0.25, 0.75, 0, 0]).view(1, 4, 1), torch.tensor([0.5, 0.4, 0, 0]).view(1, 4, 1, 1)
    expected = 3 * math.log((0.25 / 0.2 + 0.75 / 0.1 * math.exp(-0.5)) / math.sqrt(2 * math.pi))
    found = space_moc.log_likelihood(torch.full((1, 3, 1), 0.5), weights, means.expand(1, 4, 3, 1))
    assert found.item() == pytest.approx(expected, abs=1e-3)


def test_sampled_pixels_estimate_a_sum_over_all():
    torch.manual_seed(0)
    pixels, weights = space_moc.sample_pixels(
        torch.tensor([[[50.0, 60, 8, 8], [54, 60, 4, 16], [0, 0, 0, 0]]]), 200_000
    )
    patch = ((pixels % 160 - 50).abs() <= 2) & ((pixels // 160 - 60).abs() <= 2)
    assert (weights.sum().item(), weights[patch].sum().item()) == pytest.approx((210 * 160, 25), rel=0.02)


def test_the_continuity_loss_by_hand():
    what = torch.tensor([[[[1.0, 0], [0, 1]], [[0.8, 0.6], [0.6, 0.8]]]])
    boxes = torch.tensor([[10.0, 10, 4, 4], [20, 10, 4, 4]]).expand(1, 2, 2, 4)
    present = torch.ones(1, 2, 2)
    assert space_moc.continuity_loss(what, boxes, present).item() == pytest.approx(2 * (0.8 + 0.6 - 5 * 0.8))
    swapped = torch.stack([what[:, 0], what[:, 1].flip(1)], 1)  # the likest is no longer the nearest
    assert space_moc.continuity_loss(swapped, boxes, present).item() == 0


def test_the_schedule_by_hand():
    assert space_moc.schedule(gap=0.05, predicted=3, moving=3, variance=0, slack=1.25) == 1
    assert space_moc.schedule(gap=0.2, predicted=6, moving=4, variance=0, slack=1.25) == pytest.approx(2**-3.56)


def test_the_papers_model_takes_a_step():
    args, clips = Args(paper=True, pixels=64), toy_clips(1, 0)
    model = space_moc.Space(args, GREY)
    tensors = torch.from_numpy(clips["frames"]), torch.tensor(clips["boxes"]).float(), torch.from_numpy(GREY)
    terms = space_moc.losses(model, *tensors, glimpses=8, progress=0.5, args=args)
    space_moc.total_loss(terms, 0.5, args).backward()
    assert len(model.grid) == args.glimpses == 16 * 16
    optimised = model.foreground_parameters() + model.background_parameters()
    assert len(optimised) == len(set(optimised)) and set(optimised) == set(model.parameters())
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in optimised)


# ---- Whole runs ----


def test_it_learns_to_see_a_users_own_clips(tmp_path, monkeypatch):
    np.savez(tmp_path / "train.npz", frames=toy_clips(128, 0)["frames"])
    np.savez(tmp_path / "test.npz", **toy_clips(32, 1))
    out = tmp_path / "detector"

    def interrupted(*_, **__):
        yield from range(20)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(space_moc, "trange", interrupted)
        space_moc.main(Args(frames=tmp_path / "train.npz", out=out, batch_size=4, steps=400))
    assert space_moc.load_checkpoint(out)["step"] == 20
    space_moc.main(Args(resume=True, out=out))
    assert space_moc.load_checkpoint(out)["step"] == 400

    shared = dict(detector=out, frames=tmp_path / "test.npz")
    kmeans_classifier.main(kmeans_classifier.Args(clusters=6, out=tmp_path / "clusters", **shared))
    eval_detector.main(eval_detector.Args(out=tmp_path / "scores", **shared))
    assert results(tmp_path / "scores")["f_score"] > 0.9
    assert b"QuantizeLinear" in (out / "detector.onnx").read_bytes()


@pytest.fixture
def no_export(monkeypatch):
    """Exporting is slow, and these tests do not read the detector."""
    monkeypatch.setattr(space_moc, "export", lambda *_: b"")
    monkeypatch.setattr(space_moc, "quantise", lambda *_: b"")


@pytest.fixture
def released_run(tmp_path, monkeypatch):
    """A format 1 run of one step, on the frames.npz in the current folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(FRAMES, tmp_path)
    Path("run").mkdir()
    Path("run/space.pt").write_bytes(lzma.decompress((FIXTURES / "space_moc/space.pt.xz").read_bytes()))
    return Path("run")


def test_released_files_open_whole(released_run, no_export):
    (frames, blended), game = space_moc.load_frames(FRAMES)
    assert not blended
    assert (frames.shape, frames.sum(dtype=np.int64), game) == ((3, 4, 210, 160, 3), 118_622_556, "Pong")

    checkpoint = space_moc.load_checkpoint(released_run)
    detector, _ = space_moc.train(Args(resume=True, out=released_run), frames, released_run, checkpoint)
    boxes, _, encodings = detector.eval()(torch.from_numpy(frames[0, :1]))
    assert boxes[0, 0].tolist() == pytest.approx([157.9778, 45.6285, 11.7040, 15.8027], abs=1e-3)  # as they were then
    assert encodings[0, 0, :3].tolist() == pytest.approx([-0.0725, -0.1165, 0.3744], abs=1e-3)
    parameters = detector.model.foreground_parameters() + detector.model.background_parameters()
    moments = checkpoint["optimizer"]["state"]
    assert [moments[i]["exp_avg"].shape for i in range(len(moments))] == [weights.shape for weights in parameters]

    space_moc.main(Args(resume=True, out=released_run, steps=2))
    assert space_moc.load_checkpoint(released_run)["step"] == 2


def test_presets_are_defaults_that_flags_override(released_run, monkeypatch, capsys):
    def parse(*flags):
        monkeypatch.setattr(sys, "argv", ["space_moc.py", *flags])
        return space_moc.parse_args()

    paper = parse("--paper", "--steps", "7")
    assert paper == Args(paper=True, steps=7)
    assert (paper.steps, paper.batch_size, paper.architecture, paper.slack) == (7, 16, "paper", None)
    resumed = parse("--resume", "--out", "run", "--steps", "7")
    assert resumed == Args(resume=True, out=released_run, steps=7)
    assert (resumed.steps, resumed.batch_size, resumed.frames) == (7, 2, Path("frames.npz"))
    with pytest.raises(SystemExit):
        parse("--paper", "--help")
    assert "16384" in capsys.readouterr().out
    with pytest.raises(ValueError, match="--resume needs --out"):
        parse("--resume")
    with pytest.raises(AttributeError, match="stpes"):
        Args(stpes=7)


@pytest.mark.parametrize("game, given, used", [("Pong", 2, 2), ("Pong", None, 1.5), ("Boxing", None, 1.25)])
def test_the_schedule_gets_the_slack_that_is_given_or_the_papers(tmp_path, monkeypatch, game, given, used):
    slacks = []
    monkeypatch.setattr(space_moc, "schedule", lambda *figures: slacks.append(figures[-1]) or 0)
    args = Args(game=game, slack=given, steps=1, batch_size=1, device="cpu")
    space_moc.train(args, np.load(FRAMES)["frames"], tmp_path, None)
    assert slacks == [used]


def test_a_released_run_of_pong_keeps_its_slack(released_run):
    checkpoint = space_moc.load_checkpoint(released_run)
    checkpoint["args"] |= {"game": "Pong", "pong_slack": 1.5}
    torch.save(checkpoint, released_run / "space.pt")
    assert Args(resume=True, out=released_run).slack == 1.5


@pytest.mark.parametrize("change", [{"architecture": "paper"}, {"game": "Boxing", "frames": None}])
def test_a_run_cannot_resume_as_another(released_run, change):
    with pytest.raises(ValueError, match="cannot resume with"):
        space_moc.main(Args(resume=True, out=released_run, **change))


def test_sigterm_saves_and_leaves_no_stale_results(released_run, monkeypatch):
    (released_run / "results.json").write_text("{}")

    def terminated(*_, **__):
        yield 1
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("tqdm.trange", terminated)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)  # the script sets its own
    with pytest.raises(SystemExit, match="Interrupted"):
        run_here("space_moc.py", "--resume", "--out", released_run, "--steps", 50)
    assert space_moc.load_checkpoint(released_run)["step"] == 2
    assert not (released_run / "results.json").exists()


def test_a_folder_in_use_is_refused_even_to_a_resume(released_run):
    (released_run / "results.json").write_text("{}")
    with space_moc.claim_folder(released_run), pytest.raises(ValueError, match="another run is writing"):
        space_moc.main(Args(resume=True, out=released_run))
    assert (released_run / "results.json").exists()
    with pytest.raises(ValueError, match="space.pt exists"):
        space_moc.main(Args(frames=FRAMES, out=released_run))


@pytest.mark.parametrize("file, resume", [("space.pt", False), ("results.json", True)])
def test_a_run_can_go_on_after_a_full_disk(tmp_path, monkeypatch, no_export, file, resume):
    write_bytes = Path.write_bytes

    def fill_up(path, data):
        write_bytes(path, data[:10] if path.name.startswith(file) else data)
        if path.name.startswith(file):
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = dict(frames=FRAMES, out=tmp_path, steps=1, batch_size=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", fill_up)
        space_moc.main(Args(**settings))
    assert not list(tmp_path.glob(f"{file}*"))
    space_moc.main(Args(resume=resume, **settings))
    assert results(tmp_path)["args"]["steps"] == 1


def test_a_diverged_run_exports_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(space_moc, "FOREGROUND_STD", math.nan)
    with pytest.raises(ValueError, match="diverged at step 1"):
        space_moc.main(Args(frames=FRAMES, out=tmp_path, steps=1, batch_size=1))
    assert not (tmp_path / "space.pt").exists() and not (tmp_path / "detector.onnx").exists()


def test_telemetry_is_off_before_any_library_loads():
    spy = (
        "import os, sys\n"
        "def report(event, args):\n"
        "    if event == 'import' and args[0] in ('torch', 'ale_py', 'onnxruntime'):\n"
        "        print(os.environ['ORT_DISABLE_TELEMETRY'], flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(report)\n"
        "import space_moc"
    )
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", spy], cwd=ROOT, env=environment, text=True) == "1\n"


# ---- Bad input ----


def refuses(message, tmp_path, **settings):
    with pytest.raises(ValueError, match=re.escape(message)):
        space_moc.main(Args(out=tmp_path / "out", **settings))
    return not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"frames": np.zeros((1, 2, 84, 84, 3), np.uint8)}, "not (1, 2, 84, 84, 3)"),
        ({"frames": np.zeros((1, 2, 210, 160, 3), np.float32)}, "must be uint8, from 0 to 255, not float32"),
        ({"frames": GREY[None, None]}, "have 1 frame(s)"),
        ({"images": GREY}, "no array called `frames`"),
        ({"format": "1"}, "format '1', which is not a whole number"),
        ({"format": 2}, "format 2, and this release reads format 1"),
    ],
)
def test_wrong_arrays_are_refused_by_their_fault(tmp_path, arrays, message):
    np.savez(tmp_path / "frames.npz", **arrays)
    assert refuses(message, tmp_path, frames=tmp_path / "frames.npz")


def test_still_frames_are_refused():
    with pytest.raises(ValueError, match="nothing moves"):
        space_moc.find_motion(np.stack([GREY, GREY])[None], None)


@pytest.mark.parametrize(
    "data, message",
    [(b"x,y\n1,2\n", "is not a"), (b"GIF89a\x01\x00", "is not a"), (FRAMES.read_bytes()[:1000], "is damaged")],
    ids=["csv", "gif", "truncated"],
)
def test_only_a_damaged_file_is_called_damaged(tmp_path, data, message):
    (tmp_path / "space.pt").write_bytes(data)
    assert refuses(f"space.pt {message}", tmp_path, frames=tmp_path / "space.pt")
    with pytest.raises(ValueError, match=f"space.pt {message}"):
        Args(resume=True, out=tmp_path)


@pytest.mark.parametrize("name", ["sequences", "steps", "batch_size", "clip_length", "glimpses", "pixels"])
@pytest.mark.parametrize("value", [-1, 10**9])
def test_absurd_sizes_are_refused_at_once(tmp_path, name, value):
    assert refuses(f"--{name.replace('_', '-')} must be from", tmp_path, **{name: value})


def test_clips_longer_than_a_sequence_are_refused_before_collecting(tmp_path):
    assert refuses("--clip-length is 5", tmp_path, clip_length=5)


@pytest.mark.parametrize("name", ["ale/space_invaders-v5", " PONG "])
def test_games_are_named_as_in_the_tracker(name):
    assert space_moc.game_name(name) == tracker.game_name(name)
