"""space_moc.py, kmeans_classifier.py and eval_detector.py."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, results

import eval_detector
import kmeans_classifier
import space_moc
import tracker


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


def test_the_kl_divergence_is_torchs():
    mean, raw = torch.tensor([0.5, -2.0]), torch.tensor([3.0, 1.0])
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(mean, (raw - 3).exp().log1p() + 1e-4), normal(-2.5, 0.1)).sum()
    assert space_moc.sample(mean, raw, -2.5, 0.1)[1].item() == pytest.approx(expected.item())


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
    assert space_moc.schedule(gap=0.05, predicted=3, moving=3, wobble=0, slack=1.25) == 1
    assert space_moc.schedule(gap=0.2, predicted=6, moving=4, wobble=0, slack=1.25) == pytest.approx(2**-3.56)


def test_duplicates_merge_but_a_ball_on_a_paddle_does_not():
    boxes = torch.tensor([[[142, 100, 4, 16], [141, 101, 2, 4], [142.3, 100.4, 4, 15]]])
    assert space_moc.merge_duplicates(boxes, torch.tensor([[0.45, 0.42, 0.4]]))[0].tolist() == pytest.approx(
        [0.85, 0.42, 0]
    )


def test_the_papers_model_takes_a_step():
    args, clips = space_moc.Args(**space_moc.PAPER | {"pixels": 64}), toy_clips(1, 0)
    background = np.full((210, 160, 3), 120, np.uint8)
    model = space_moc.Space(args, background)
    tensors = torch.from_numpy(clips["frames"]), torch.tensor(clips["boxes"]).float(), torch.from_numpy(background)
    terms, _ = space_moc.losses(model, *tensors, args.glimpses, progress=0.5)
    (terms["motion"] - terms["elbo"]).backward()
    assert len(model.centres) == 16 * 16 and all(each.grad.isfinite().all() for each in model.parameters())


def test_it_learns_to_see_a_users_own_clips(tmp_path, monkeypatch):
    np.savez(tmp_path / "train.npz", frames=toy_clips(128, 0)["frames"])
    np.savez(tmp_path / "test.npz", **toy_clips(32, 1))
    settings = dict(frames=tmp_path / "train.npz", out=tmp_path / "detector", batch_size=4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(space_moc, "trange", lambda *_, **__: (i if i < 20 else interrupt() for i in range(21)))
        space_moc.main(space_moc.Args(steps=400, **settings))
    monkeypatch.setattr("sys.argv", ["", "--resume", "--out", str(settings["out"])])
    args, checkpoint = space_moc.parse_args()
    assert (checkpoint["step"], args.steps) == (20, 400)
    space_moc.main(args, checkpoint)

    shared = dict(detector=settings["out"], frames=tmp_path / "test.npz")
    kmeans_classifier.main(kmeans_classifier.Args(clusters=6, out=tmp_path / "clusters", **shared))
    eval_detector.main(eval_detector.Args(out=tmp_path / "scores", **shared))
    assert results(tmp_path / "scores")["f_score"] > 0.9
    with pytest.raises(ValueError, match="--overwrite"):
        kmeans_classifier.main(kmeans_classifier.Args(**shared))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "shape, message", [((2, 4, 84, 84, 3), "must be uint8"), ((2, 4, 210, 160, 3), "nothing moves")]
)
def test_useless_frames_are_refused(tmp_path, shape, message):
    np.savez(tmp_path / "frames.npz", frames=np.zeros(shape, np.uint8))
    with pytest.raises(ValueError, match=message):
        space_moc.main(space_moc.Args(frames=tmp_path / "frames.npz", out=tmp_path / "out"))


def test_the_copies_agree(tmp_path):
    assert space_moc.game_name("ale/space_invaders-v5") == tracker.game_name("ale/space_invaders-v5") == "SpaceInvaders"
    np.savez(tmp_path / "frames.npz", **toy_clips(2, 0))
    ours, theirs = (
        space_moc.load_frames(tmp_path / "frames.npz")[0],
        tracker.labelled_frames(tmp_path / "frames.npz", None, 0, 0),
    )
    np.testing.assert_array_equal(ours.reshape(4, 210, 160, 3), theirs["frames"])


def test_unlabelled_frames_give_numbered_clusters_with_their_colours(tmp_path):
    shutil.copy(PRETRAINED / "Pong/detector.onnx", tmp_path)
    np.savez(tmp_path / "frames.npz", frames=tracker.labelled_frames(None, "Pong", 60, 0)["frames"][:, None])
    kmeans_classifier.main(kmeans_classifier.Args(tmp_path, frames=tmp_path / "frames.npz", clusters=3, out=tmp_path))
    clusters = json.loads((tmp_path / "classifier.json").read_text())["clusters"]
    assert [each["name"] for each in clusters] == [f"Kind{i}_" for i in (1, 2, 3)]
    assert [92, 186, 92] in [each["rgb"] for each in clusters]


def test_without_a_class_called_player_the_first_true_object_is_the_player(tmp_path):
    shutil.copy(PRETRAINED / "Pong/detector.onnx", tmp_path)
    data = tracker.labelled_frames(None, "Pong", 60, 0)
    data["classes"] = np.char.replace(data["classes"], "Player", "Racket")  # last in the alphabet
    np.savez(tmp_path / "frames.npz", **{key: data[key][:, None] for key in ("frames", "boxes", "classes")})
    kmeans_classifier.main(kmeans_classifier.Args(tmp_path, frames=tmp_path / "frames.npz", out=tmp_path))
    assert tracker.TrackedGames("Pong", 1, tmp_path).slot_names() == ["Racket", "Ball", "Enemy"]


def test_the_vote_is_a_majority_of_neighbours():
    encodings = np.arange(100.0)[:, None]
    assert kmeans_classifier.vote(np.zeros(1), encodings, ["Tree"] * 5 + ["Flag"] * 19 + ["Tree"] * 76) == "Flag"


def test_scores_by_hand():
    truth = np.array([[80, 100, 2, 4], [20, 50, 4, 16], [140, 50, 4, 16]])  # the ball allows 1.8 pixels sideways
    boxes = np.array([[81, 100, 9, 9], [80, 100, 2, 4], [20, 53, 4, 16], [140, 70, 4, 16]])
    classes, true_classes = np.array(["Ball", "Ball", "Player", "Player"]), np.array(["Ball", "Enemy", "Player"])
    pairs = eval_detector.pair_up(boxes, classes, np.array([0.9, 0.8, 0.7, 0.6]), truth, true_classes)
    assert sorted(pair[:2] for pair in pairs) == [
        ("Ball", "Ball"), ("Enemy", "Player"), ("Player", "not_detected"),
        ("not_an_object", "Ball"), ("not_an_object", "Player"),
    ]  # fmt: skip
    assert eval_detector.scores(pairs, list(true_classes)) == dict(
        precision=1 / 4, recall=1 / 3, f_score=2 / 7, center_error=1
    )
    assert tracker.match_boxes(np.array([[82, 100, 2, 4]]), np.ones(1), truth).tolist() == [-1]


@pytest.mark.parametrize("game, least", [("Pong", 0.98), ("Boxing", 0.98), ("Skiing", 0.93)])
def test_the_pretrained_detectors(tmp_path, game, least):
    eval_detector.main(eval_detector.Args(PRETRAINED / game, num_frames=150, out=tmp_path))
    assert results(tmp_path)["f_score"] >= least
