import importlib
import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from conftest import PRETRAINED

import relations
import tracker
from tracker import Objects


def follow(frames, slot_class=(0, 0), patience=0):
    """Track one game's frames, each a list of (x, y, class), and return the last tracks."""
    tracks = np.zeros((13, 1, len(slot_class)), np.float32)
    for frame in frames:
        rows = [(x, y, 4, 4, 0, 0, 0, 0, kind) for x, y, kind in frame] or [(-1,) * 9]
        tracks = tracker.track(tracks, np.array(slot_class), np.array([rows], np.float32), patience)
    return Objects(*tracks[:, 0])


def test_assignment_is_optimal_where_greedy_would_swap():
    now = follow([[(10, 0, 0), (20, 0, 0)], [(29, 0, 0), (19, 0, 0)]])
    assert now.x.tolist() == [19, 29] and now.vx.tolist() == [9, 9]


def test_a_jump_past_the_gate_is_a_new_object():
    now = follow([[(10, 10, 0)], [(12, 10, 0)], [(100, 10, 0)]], slot_class=[0])
    assert (now.x[0], now.vx[0], now.age[0], now.present[0]) == (100, 0, 0, 1)


def test_classes_never_share_a_track():
    now = follow([[(10, 10, 0)], [(11, 10, 1)]], slot_class=[0, 1])
    assert now.present.tolist() == [0, 1] and now.x.tolist() == [0, 11] and now.vx[1] == 0


def test_a_track_coasts_through_a_miss_and_then_ends():
    start = [[(10, 0, 0)], [(14, 0, 0)]]
    assert follow([*start, []], patience=2).x[0] == 18
    assert follow([*start, [], [(24, 0, 0)]], patience=2).vx[0] == 5  # ten pixels in two steps
    assert not np.any(follow([*start, [], [], []], patience=2))


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_detections_does_not_matter(seed):
    rng = np.random.default_rng(seed)
    points = np.c_[np.arange(5) * 30, rng.uniform(0, 200, 5), np.zeros(5)]
    steps = np.c_[rng.uniform(-5, 5, (5, 2)), np.zeros(5)]
    now = follow([points, rng.permutation(points + steps)], slot_class=[0] * 5)
    np.testing.assert_allclose(np.c_[now.vx, now.vy][np.argsort(now.x)], steps[:, :2], atol=1e-4)


def test_the_emulator_is_v5_as_registered():
    env = gym.make("ALE/Pong-v5")
    ale = tracker.make_emulator("Pong", int(np.int32(env.reset(seed=3)[1]["seeds"][1])))
    assert ale.getInt("max_num_frames_per_episode") == env.unwrapped.ale.getInt("max_num_frames_per_episode")
    for action in np.random.default_rng(0).integers(6, size=300):
        assert ale.act(ale.getMinimalActionSet()[action]) == env.step(action)[1]
        assert (ale.getRAM() == env.unwrapped.ale.getRAM()).all()


def test_a_reset_clears_velocities():
    games = tracker.TrackedGames("Boxing", 1)
    games.reset([0], [0])
    for _ in range(20):
        games.step({0: tracker.ale_py.Action.DOWN})
    assert Objects(*games.tracks).vy.any()
    games.reset([0])
    now = Objects(*games.tracks)
    assert now.present.all() and not (now.vx.any() or now.vy.any() or now.age.any())


def test_game_names():
    assert {tracker.game_name(each) for each in ("pong", "PONG", "ALE/Pong-v5")} == {"Pong"}
    with pytest.raises(ValueError, match="nearest are Boxing"):
        tracker.game_name("Boxng")


@pytest.mark.parametrize(
    "game, reason", [("TimePilot", "is broken"), ("Robotank", "no objects"), ("Zaxxon", "no RAM decoder")]
)
def test_undecodable_games_are_refused_with_the_reason(game, reason):
    with pytest.raises(ValueError, match=reason):
        tracker.RamObjects(game)


def test_missing_libgl_names_the_fix(monkeypatch):
    def fail(name):
        raise ImportError("libGL.so.1: cannot open shared object file")

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(ValueError, match="apt-get install libgl1"):
        tracker.ram_decoder("Pong")


def test_playing_from_pixels_reads_no_ram(monkeypatch):
    class ScreenOnly(tracker.ale_py.ALEInterface):
        def getRAM(self, *args):
            raise AssertionError("read RAM")

        cloneState = cloneSystemState = getRAM

    monkeypatch.setattr(tracker.ale_py, "ALEInterface", ScreenOnly)
    monkeypatch.setattr(tracker, "ram_decoder", ScreenOnly.getRAM)
    env = relations.make_env("Pong", pruned=True, detector=PRETRAINED / "Pong")
    env.reset(seed=0)
    ball = [env.step(0)[0][env.focus.features.index("x(Ball)")] for _ in range(60)]
    assert len(np.unique(np.round(ball))) > 20


def test_a_classifier_must_belong_to_its_detector_and_game(tmp_path):
    with pytest.raises(ValueError, match="belongs to Pong, not Boxing"):
        tracker.PixelObjects("Boxing", PRETRAINED / "Pong")
    shutil.copy(PRETRAINED / "Pong/detector.onnx", tmp_path)
    shutil.copy(PRETRAINED / "Boxing/classifier.json", tmp_path)
    with pytest.raises(ValueError, match="another detector"):
        tracker.PixelObjects("Pong", tmp_path)
    (tmp_path / "classifier.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        tracker.PixelObjects("Pong", tmp_path)
    (tmp_path / "detector.onnx").write_bytes(b"not a model")
    with pytest.raises(ValueError, match="not a working detector"):
        tracker.PixelObjects("Pong", tmp_path)
