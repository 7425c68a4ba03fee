"""kmeans_classifier.py and eval_detector.py."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import sklearn.cluster
from conftest import FIXTURES, PRETRAINED, results, run_here

import eval_detector
import kmeans_classifier
import tracker

PONG = FIXTURES / "tracker"
FRAMES = PONG / "frames.npz"


@pytest.fixture
def folder(tmp_path):
    """With Pong's detector, and no classifier."""
    folder = tmp_path / "my eyes"
    folder.mkdir()
    shutil.copy(PONG / "detector.onnx", folder)
    return folder


def cluster(folder, frames=FRAMES, **settings):
    settings = {"clusters": 6, "out": folder / "run"} | settings
    kmeans_classifier.main(kmeans_classifier.Args(folder, frames=frames, **settings))
    return json.loads((folder / "classifier.json").read_text())


def relabel(folder, old, new):
    data = dict(np.load(FRAMES))
    data["classes"] = np.char.replace(data["classes"], old, new)
    np.savez(folder / "frames.npz", **data)
    return folder / "frames.npz"


# ---- The classifier ----


def test_the_vote_is_a_majority_of_neighbours():
    encodings = np.arange(100.0)[:, None]
    assert kmeans_classifier.vote(np.zeros(1), encodings, ["Tree"] * 5 + ["Flag"] * 19 + ["Tree"] * 76) == "Flag"


def test_clusters_are_named_and_then_score_well(folder, capsys):
    cluster(folder, out=str(folder / "run"))
    assert f"--detector {kmeans_classifier.quote(folder)}" in capsys.readouterr().out
    lower_case = relabel(folder, "Ball", "ball")
    eval_detector.main(eval_detector.Args(str(folder), frames=str(lower_case), out=str(folder / "scores")))
    scores = results(folder / "scores")
    assert scores["f_score"] > 0.95 and list(scores["classes"]) == ["Enemy", "Player", "ball"]
    with pytest.raises(ValueError, match="--overwrite"):
        cluster(folder)


def test_alignment_moves_boxes_to_the_true_ones_and_gives_their_orientation(folder):
    data = dict(np.load(FRAMES))
    data["boxes"][..., 1] += 1
    data["orientations"] = np.where(data["classes"] == "Player", 4, 0)
    np.savez(folder / "frames.npz", **data)
    seen = {}
    for align in False, True:
        cluster(folder, folder / "frames.npz", align=align, overwrite=True, out=folder / str(align))
        seen[align], _ = tracker.PixelObjects("Pong", folder).in_frames(data["frames"][:, 0])
    player = seen[True].category == 0
    assert np.median((seen[True].y - seen[False].y)[player]) == pytest.approx(1, abs=0.5)
    assert set(seen[True].orientation[player]) == {4} and not seen[False].orientation.any()


def test_an_offset_cannot_turn_a_box_inside_out(folder):
    saved = cluster(folder)
    for line in saved["clusters"]:
        line["offset"] = [0, 0, 0, -30]
    (folder / "classifier.json").write_text(json.dumps(saved))
    seen, _ = tracker.PixelObjects("Pong", folder).in_frames(np.load(FRAMES)["frames"][:, 0])
    assert seen.height.min() == 0
    eval_detector.main(eval_detector.Args(folder, frames=FRAMES, out=folder / "scores"))  # which draws the boxes
    assert results(folder / "scores")["f_score"] > 0.9


@pytest.mark.parametrize("align, most", [(False, 2), (True, 1)])
def test_alignment_tracks_no_more_of_a_class_than_the_labels_have(folder, monkeypatch, align, most):
    monkeypatch.setattr(kmeans_classifier, "most_at_once", lambda frame: 2)
    cluster(folder, align=align)
    assert tracker.PixelObjects("Pong", folder).classes == {"Player": most, "Ball": most, "Enemy": most}


def test_the_papers_preset_is_a_cluster_for_each_class(folder):
    kmeans_classifier.main(kmeans_classifier.Args(folder, paper=True, frames=FRAMES, out=folder))
    assert sum(results(folder)["clusters"].values()) == 3 and results(folder)["args"]["init"] == "random"
    assert kmeans_classifier.Args(folder, paper=True, clusters=5).clusters == 5


def test_unlabelled_frames_give_numbered_clusters_with_their_colours(folder):
    np.savez(folder / "frames.npz", frames=np.load(FRAMES)["frames"])
    clusters = cluster(folder, folder / "frames.npz", clusters=3)["clusters"]
    assert [line["name"] for line in clusters] == ["Kind1_", "Kind2_", "Kind3_"]
    assert [92, 186, 92] in [line["rgb"] for line in clusters]


def test_without_a_class_called_player_the_first_true_object_is_the_player(folder):
    cluster(folder, relabel(folder, "Player", "Racket"))  # last in the alphabet
    assert tracker.TrackedGames("Pong", 1, folder).slot_names() == ["Racket", "Ball", "Enemy"]


def test_labels_that_no_classifier_can_hold_write_nothing(folder):
    with pytest.raises(ValueError, match="'Small ball'"):
        cluster(folder, relabel(folder, "Ball", "Small ball"))
    assert not list(folder.rglob("*.json"))


def test_an_empty_cluster_is_left_out(folder, monkeypatch):
    class WithEmptyClusters(sklearn.cluster.KMeans):
        def fit(self, encodings):
            super().fit(encodings)
            self.cluster_centers_ = np.pad(self.cluster_centers_, [(1, 1), (0, 0)])
            self.labels_ += 1

    expected = cluster(folder)
    monkeypatch.setattr(sklearn.cluster, "KMeans", WithEmptyClusters)
    assert cluster(folder, overwrite=True, out=folder / "again") == expected


# ---- The scores ----


def test_scores_by_hand():
    truth = np.array([[80, 100, 2, 4], [20, 50, 4, 16], [140, 50, 4, 16]])  # the ball allows 1.8 pixels sideways
    boxes = np.array([[81, 100, 9, 9], [80, 100, 2, 4], [20, 53, 4, 16], [140, 70, 4, 16]])
    classes, true_classes = np.array(["Ball", "Ball", "Player", "Player"]), np.array(["Ball", "Enemy", "Player"])
    pairs = eval_detector.pair_up(boxes, classes, np.array([0.9, 0.8, 0.7, 0.6]), truth, true_classes)
    assert eval_detector.confusion_matrix(pairs, list(true_classes)) == {
        "Ball": {"Ball": 1, "Enemy": 0, "Player": 0, "not_detected": 0},
        "Enemy": {"Ball": 0, "Enemy": 0, "Player": 1, "not_detected": 0},
        "Player": {"Ball": 0, "Enemy": 0, "Player": 0, "not_detected": 1},
        "not_an_object": {"Ball": 1, "Enemy": 0, "Player": 1, "not_detected": 0},
    }
    expected = {"precision": 1 / 4, "recall": 1 / 3, "f_score": 2 / 7, "center_error": 1}
    assert eval_detector.scores(pairs, list(true_classes)) == expected
    assert tracker.match_boxes(np.array([[82, 100, 2, 4]]), np.ones(1), truth).tolist() == [-1]


def test_what_stands_still_is_left_out_of_the_moving_score():
    def frame(step):
        boxes = np.array([[step, 50, 4, 4], [80, 80, 8, 20], [100, 50, 4, 4]])  # the second chicken never moves
        classes = np.array(["Chicken", "Ladder", "Chicken"])
        return eval_detector.Frame(boxes[:2], classes[:2], np.ones(2), boxes, classes)

    last = eval_detector.on_moving_objects([frame(step) for step in range(10)])[-1]
    assert last.true_boxes.tolist() == [[9, 50, 4, 4]] and last.classes.tolist() == ["Chicken"]


def test_a_game_without_true_objects_is_not_scored(folder, monkeypatch):
    monkeypatch.setitem(tracker.REFUSED, "Pong", "is empty")
    with pytest.raises(ValueError, match="give labelled --frames"):
        eval_detector.main(eval_detector.Args(PONG, out=folder / "run"))
    assert not (folder / "run").exists()


@pytest.mark.parametrize("game", sorted(path.parent.name for path in PRETRAINED.glob("*/rules.txt")))
def test_the_pretrained_detectors(tmp_path, game):
    eval_detector.main(eval_detector.Args(PRETRAINED / game, num_frames=100, out=tmp_path))
    assert results(tmp_path)["moving"]["f_score"] >= (0.98 if game in ("Pong", "Boxing") else 0.85)


# ---- Runs ----


def test_a_second_run_cannot_take_the_classifier_or_the_folder(folder):
    writing = kmeans_classifier.claim_classifier(folder / "classifier.json", overwrite=False)
    with writing, pytest.raises(ValueError, match="another run is writing .*classifier.json"):
        cluster(folder, overwrite=True)
    with tracker.claim_folder(folder / "run"):
        with pytest.raises(ValueError, match="another run is writing to"):
            cluster(folder)
        with pytest.raises(ValueError, match="another run is writing to"):
            eval_detector.main(eval_detector.Args(PONG, frames=FRAMES, out=folder / "run"))
    assert not list(folder.rglob("*.json"))


@pytest.mark.parametrize("file", ["results.json", "classifier.json"])
def test_the_same_command_works_after_a_full_disk(folder, monkeypatch, file):
    write_bytes = Path.write_bytes

    def fill_up(path, data):
        write_bytes(path, data)
        if path.name.startswith(file):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", fill_up)
        cluster(folder)
    assert not list(folder.rglob("*.json*"))
    assert cluster(folder)["player"] == "Player"


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot catch SIGTERM")
@pytest.mark.parametrize("script, flags", [("kmeans_classifier.py", ["--overwrite"]), ("eval_detector.py", [])])
def test_sigterm_acts_as_ctrl_c(folder, monkeypatch, script, flags):
    shutil.copy(PONG / "classifier.json", folder)
    monkeypatch.setattr(tracker, "labelled_frames", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="Interrupted"):
        run_here(script, "--detector", folder, *flags)
    assert (folder / "classifier.json").read_bytes() == (PONG / "classifier.json").read_bytes()
