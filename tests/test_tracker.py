import ast
import importlib
import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
from ale_py import Action
from conftest import FIXTURES, PRETRAINED, ROOT, results

import tracker
from benchmarks import decoders
from tracker import Objects, Variant

PONG = FIXTURES / "tracker"  # Pong's detector and classifier, in format 1


# ---- The tracker ----


def follow(frames, slot_class=(0, 0), patience=0):
    """Track one game's frames, each a list of (x, y, class), and return the last tracks."""
    tracks = np.zeros((len(Objects._fields), 1, len(slot_class)), np.float32)
    for frame in frames:
        rows = [(x, y, 4, 4, 0, 0, 0, 0, kind) for x, y, kind in frame] or [(tracker.UNUSED,) * 9]
        seen = tracker.Detections(*np.array(rows, np.float32).T[:, None])
        tracks = tracker.track(tracks, np.array(slot_class), seen, patience)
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


def test_padding_for_other_games_does_not_break_a_tie():
    frames = [[(0, 0, 0), (2, 0, 0)], [(2, 0, 0), (4, 0, 0)]]  # both move two pixels, or one moves four
    padded = [frame + [(0, 0, tracker.UNUSED)] * 2 for frame in frames]
    np.testing.assert_array_equal(follow(padded, [0, 0, 0]), follow(frames, [0, 0, 0]))


def test_the_emulator_is_v5_as_registered():
    env = gym.make("ALE/Pong-v5")
    ale = tracker.make_emulator("Pong", int(np.int32(env.reset(seed=3)[1]["seeds"][1])))
    for action in np.random.default_rng(0).integers(6, size=300):
        assert ale.act(ale.getMinimalActionSet()[action]) == env.step(action)[1]
        assert (ale.getRAM() == env.unwrapped.ale.getRAM()).all()


def test_pong_is_cut_off_before_its_cartridge_rewrites_the_scores():
    limits = [tracker.make_emulator(game, 0).getInt("max_num_frames_per_episode") for game in ("Pong", "Tennis")]
    assert limits[0] < 4 * 16_302  # an endless rally was paid 17 points at that step
    assert limits[1] == gym.spec("ALE/Tennis-v5").kwargs["max_num_frames_per_episode"]


def test_a_reset_clears_velocities():
    games = tracker.TrackedGames("Boxing", 1)
    games.reset([0], [0])
    for _ in range(20):
        games.step({0: Action.DOWN})
    assert Objects(*games.tracks).vy.any()
    games.reset([0])
    now = Objects(*games.tracks)
    assert now.present.all() and not (now.vx.any() or now.vy.any() or now.age.any())


def test_game_names():
    assert {tracker.game_name(name) for name in ("pong", "PONG", "ALE/Pong-v5")} == {"Pong"}
    with pytest.raises(ValueError, match="nearest are Boxing"):
        tracker.game_name("Boxng")


def test_a_seed_may_be_a_32_bit_integer_as_on_windows():
    seeds = [np.int32(2**31 - 1), np.uint32(2**31 + 5), np.int32(-7)]
    found = [tracker.make_emulator("Boxing", seed).getInt("random_seed") for seed in seeds]
    assert found == [2**31 - 1, 5 - 2**31, -7]


def test_seeded_resets_do_not_keep_old_emulators(monkeypatch):
    class Counted(tracker.ale_py.ALEInterface):
        def __init__(self):
            super().__init__()
            alive.add(self)

    alive = weakref.WeakSet()
    games = tracker.TrackedGames("Boxing", 1)
    monkeypatch.setattr(tracker.ale_py, "ALEInterface", Counted)
    for seed in range(3):
        games.reset([0], [seed])
    assert len(alive) == len(games.source.decoders) == 1


# ---- Changed games ----


def two_games(game, variant, steps, action=Action.NOOP):
    """The tracks of a first game and of one after a reset. Each field is [steps + 1, slots]."""
    games = tracker.TrackedGames(game, 1, variant=variant)
    for seeds in ([1], None):
        games.reset([0], seeds)
        history = [games.tracks[:, 0].copy()]
        for _ in range(steps):
            games.step({0: action})
            history.append(games.tracks[:, 0].copy())
        yield Objects(*np.stack(history, axis=1))


@pytest.mark.parametrize("modification, least, most", [("lazy_enemy", 0, 0), ("none", 40, 200)])
def test_the_lazy_enemy_rests_while_the_ball_flies_away(modification, least, most):
    ball, enemy = 1, 2
    for tracks in two_games("Pong", Variant(sticky=0, modification=modification), 98):
        second_serve = slice(82, None)
        assert (tracks.vx[second_serve, ball] == 4).all()
        assert least <= np.ptp(tracks.y[second_serve, enemy]) <= most
        assert np.ptp(tracks.y[tracks.vx[:, ball] < 0, enemy]) > 40  # it still plays the ball that comes to it


def test_stopped_cars_stand_on_either_side_of_the_chicken():
    for tracks in two_games("Freeway", Variant(modification="Stopped_Cars"), 45, Action.UP):
        assert (tracks.x[:, 2:] == [56] * 5 + [36] * 5).all() and not tracks.vx.any()
        assert (tracks.x[:, 0] == 47).all() and tracks.y[:, 0].min() < 40  # and nothing knocks it back


def test_switched_sides_start_in_the_other_corners_and_then_move():
    usual = next(two_games("Boxing", Variant(), 0))
    for tracks in two_games("Boxing", Variant(sticky=0, modification="switched_sides"), 3, Action.UP):
        np.testing.assert_allclose(tracks.x[0], usual.x[0, ::-1], atol=4)
        np.testing.assert_allclose(tracks.y[0], usual.y[0, ::-1], atol=4)
        assert (tracks.vy[1:, 0] < 0).all() and tracks.age[-1].tolist() == [3, 3]


def test_a_users_own_modification_sees_every_frame():
    frames, moves = [], []

    def hold_the_enemy(ale, before):
        frames.append(ale.getEpisodeFrameNumber())
        moves.append(int(ale.getRAM()[33]) - int(before[33]))
        ale.setRAM(33, before[33])

    for tracks in two_games("Boxing", Variant(modification=hold_the_enemy), 3):
        assert (tracks.x[:, 1] == 120).all()
    assert frames == [*range(13)] * 2 and min(moves) == -1


def test_a_modification_that_does_nothing_changes_nothing():
    idle = two_games("Pong", Variant(modification=lambda ale, before: None), 80, Action.RIGHT)
    np.testing.assert_array_equal(list(idle), list(two_games("Pong", Variant(), 80, Action.RIGHT)))


def test_a_mode_outlasts_a_reset():
    usual = two_games("Freeway", Variant(), 12)
    for changed, tracks in zip(two_games("Freeway", Variant(mode=3), 12), usual, strict=True):
        assert np.abs(changed.x[-1] - tracks.x[-1]).max() > 10


@pytest.mark.parametrize("difficulty, heights", [(None, [15, 15]), (1, [15, 7]), (2, [7, 15])])
def test_pongs_difficulty_halves_a_paddle(difficulty, heights):
    for tracks in two_games("Pong", Variant(difficulty=difficulty), 20):
        assert tracks.height[-1, [0, 2]].tolist() == heights  # OCAtari's paddles are a pixel short


def test_sticky_is_the_chance_of_repeating_an_action():
    for tracks in two_games("Boxing", Variant(sticky=0), 3, Action.DOWN):
        assert tracks.vy[2:, 0].tolist() == [4, 4]
    for tracks in two_games("Boxing", Variant(sticky=1), 3, Action.DOWN):
        assert not tracks.vy[:, 0].any()


@pytest.mark.parametrize(
    "variant, message",
    [
        (Variant(mode=9), "Pong has no mode 9; the choices are"),
        (Variant(difficulty=9), "Pong has no difficulty 9; the choices are"),
        (Variant(sticky=float("nan")), "between 0 and 1"),
        (Variant(modification="stopped_cars"), "the choices are lazy_enemy, none"),
    ],
)
def test_a_change_that_the_game_lacks_is_refused(variant, message):
    with pytest.raises(ValueError, match=message):
        tracker.make_emulator("Pong", 0, variant)


# ---- Objects from RAM ----


def decode(game, pokes, steps=20):
    """The decoder of a game that has begun, after each of these changes to its RAM."""
    ale = tracker.make_emulator(game, 0)
    decoder = tracker.Decoder(game, tracker.ram_decoder(game))
    for _ in range(steps):
        ale.act(Action.NOOP)
    for poke in pokes:
        for address, value in poke.items():
            ale.setRAM(address, value)
        decoder.update(ale)
        yield {found.category: found for found in decoder.visible(ale)}


@pytest.mark.parametrize("game, steps", [("Asterix", 150), ("Assault", 100), ("Qbert", 150)])
def test_boxes_are_on_the_screen_and_do_not_depend_on_the_batch(game, steps):
    figures = decoders.check(game, steps, seed=1)
    assert figures["differing_steps"] == 0
    assert sum(figures["empty"].values()) < 0.02 * sum(figures["boxes"].values())


@pytest.mark.parametrize("game", ["Breakout", "Kangaroo", "Seaquest"])
def test_a_hastened_decoder_finds_what_ocatari_does(game):
    ale = tracker.make_emulator(game, 0)
    decoder = tracker.Decoder(game, tracker.ram_decoder(game))
    original = importlib.import_module(f"ocatari.ram.{game.lower()}")
    objects = original._init_objects_ram(False)
    rng = np.random.default_rng(0)
    for _ in range(30):
        for address in rng.integers(42, size=4):  # the wall's bricks, Kangaroo's level and Seaquest's lanes
            ale.setRAM(address, rng.integers(3))
        decoder.update(ale)
        original._detect_objects_ram(objects, ale.getRAM().astype(int), False)
        if decoder.correct:
            decoder.correct(objects, ale.getRAM())
        ours, theirs = (
            [(found.category, found.xywh) for found in side if found] for side in (decoder.objects, objects)
        )
        assert ours == theirs


def test_enduros_player_is_not_thrown_off_the_screen():
    left, right = (found["Player"].x for found in decode("Enduro", [{46: 10}, {46: 245}]))
    assert (left, right) == (72, 84)


def test_kangaroos_coconut_is_seen_once_thrown_and_its_bell_returns():
    pokes = [{25: 21, 28: 88, 31: 0, 41: 128}, {31: 1, 41: 0}]
    held, thrown = decode("Kangaroo", pokes)
    assert "ThrownCoconut" not in held and "Bell" not in held
    assert thrown["ThrownCoconut"].xy == (103, 169) and thrown["Bell"].xy == (93, 36)


def test_krulls_web_stays_in_its_room():
    assert ["Line" in found for found in decode("Krull", [{34: 2}, {34: 3}, {34: 2}])] == [True, False, True]


def test_a_box_off_the_screen_is_no_object():
    games = tracker.TrackedGames("Boxing", 1)
    games.reset([0], [0])
    for player_x, present in ((154, 1), (155, 0)):  # the box begins five pixels further right
        games.emulators[0].setRAM(32, player_x)
        games.look([0], first_frame=False)
        assert Objects(*games.tracks).present[0].tolist() == [present, 1]


def test_every_decoder_that_assigns_a_global_is_listed():
    folder = Path(tracker.ram_decoder("Pong").__file__).parent
    found = set()
    for path in folder.glob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "  global " in source and any(isinstance(node, ast.Global) for node in ast.walk(ast.parse(source))):
            found.add(tracker.game_name(path.stem))
    assert found - tracker.STATEFUL == {"Boxing"}  # whose globals are its scores, which we do not decode


@pytest.mark.parametrize(
    "game, reason",
    [
        ("KingKong", "is empty"),
        ("TimePilot", "fails on every frame"),
        ("Galaxian", "where none is drawn"),
        ("Zaxxon", "no RAM decoder"),
    ],
)
def test_undecodable_games_are_refused_with_the_reason(game, reason):
    with pytest.raises(ValueError, match=f"{reason}.*space_moc.py"):
        tracker.TrackedGames(game, 1)


def test_the_sweep_and_the_docs_cover_the_supported_games():
    sweep = json.loads((ROOT / "benchmarks/results/decoders.json").read_text())
    games = {tracker.game_name(name) for name in gym.registry if name.startswith("ALE/")}
    decoded = {game for game in games if importlib.util.find_spec(f"ocatari.ram.{game.lower()}")}
    assert set(sweep["supported"]) == decoded - set(tracker.REFUSED)
    assert not any(decoders.faults(figures) for figures in sweep["supported"].values())
    page = (ROOT / "docs/tracker.md").read_text(encoding="utf-8")
    assert f"{len(sweep['supported'])} games are supported" in page and all(game in page for game in decoded)


def test_missing_libgl_names_the_fix(monkeypatch):
    def fail(name):
        raise ImportError("libGL.so.1: cannot open shared object file")

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(ValueError, match="apt-get install libgl1"):
        tracker.ram_decoder("Pong")


# ---- Objects from pixels ----


def test_playing_from_pixels_reads_no_ram(monkeypatch):
    class ScreenOnly(tracker.ale_py.ALEInterface):
        def getRAM(self, *args):
            raise AssertionError("read RAM")

        cloneState = cloneSystemState = getRAM

    monkeypatch.setattr(tracker.ale_py, "ALEInterface", ScreenOnly)
    monkeypatch.setattr(tracker, "ram_decoder", ScreenOnly.getRAM)
    games = tracker.TrackedGames("Pong", 1, str(PONG))
    games.reset([0], [0])
    for _ in range(20):
        games.step({0: Action.NOOP})
    now = Objects(*games.tracks[:, 0, games.slot_names().index("Ball")])
    assert (now.x, now.y, now.vx, now.vy) == pytest.approx((58, 138, -4, 4), abs=1)


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    program = """
import os, sys

def stop_at_the_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(stop_at_the_import)
import eval_detector, kmeans_classifier, tracker
tracker.Detector("tests/fixtures/tracker")
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr


def test_released_files_open_whole(tmp_path):
    source = tracker.PixelObjects(None, PONG)
    assert list(source.classes.items()) == [("Player", 1), ("Ball", 1), ("Enemy", 1)] and source.game == "Pong"
    data = tracker.labelled_frames(str(PONG / "frames.npz"), None, 0, 0)
    seen, _ = source.in_frames(data["frames"])
    players = tracker.boxes_of(seen)[seen.category == 0]
    np.testing.assert_allclose(players, data["boxes"][data["classes"] == "Player"], atol=2.5)

    shutil.copy(PONG / "detector.onnx", tmp_path)
    shutil.copy(PONG / "numbered.json", tmp_path / "classifier.json")
    assert list(tracker.PixelObjects("Pong", tmp_path).classes) == ["Kind1_", "Kind2_", "Kind3_"]


def test_weights_in_a_second_file_are_loaded_and_hashed(tmp_path):
    model = onnx.load(PONG / "detector.onnx")
    onnx.save(model, tmp_path / "detector.onnx", save_as_external_data=True, location="detector.onnx.data")
    frames = np.load(PONG / "frames.npz")["frames"][0]
    detector = tracker.Detector(tmp_path)
    np.testing.assert_equal(detector(frames), tracker.Detector(PONG)(frames))

    weights = tmp_path / "detector.onnx.data"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes([1, 0, 0, 0]))
    assert tracker.Detector(tmp_path).sha256 != detector.sha256
    weights.unlink()
    with pytest.raises(ValueError, match="second file.*detector.onnx.data"):
        tracker.Detector(tmp_path)


def test_wrong_folders_and_detectors_are_refused_by_their_fault(tmp_path):
    with pytest.raises(ValueError, match="belongs to Pong, not Boxing"):
        tracker.PixelObjects("Boxing", PONG)
    with pytest.raises(ValueError, match="holds no detector.onnx"):
        tracker.PixelObjects("Pong", PONG / "detector.onnx")
    shutil.copy(PONG / "detector.onnx", tmp_path)
    with pytest.raises(ValueError, match="holds no classifier.json"):
        tracker.PixelObjects("Pong", tmp_path)
    shutil.copy(PRETRAINED / "Boxing/classifier.json", tmp_path)
    with pytest.raises(ValueError, match="another detector"):
        tracker.PixelObjects("Pong", tmp_path)

    model = onnx.load(PONG / "detector.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, tmp_path / "detector.onnx")
    with pytest.raises(ValueError, match="not a working detector.*Got: 2 Expected: 1"):
        tracker.Detector(tmp_path)
    (tmp_path / "detector.onnx").write_bytes(b"x,y\n1,2\n")
    with pytest.raises(ValueError, match="not an ONNX model"):
        tracker.Detector(tmp_path)


# ---- classifier.json ----


@pytest.fixture(scope="module")
def detector():
    return tracker.Detector(PONG)


def classifier_text(detector, edits=(), **header):
    """A classifier of two balls, a player and an ignored cluster, with `edits` by cluster."""
    clusters = []
    for i, name in enumerate(["Ball", "Player", "Ball", None]):
        cluster = {"name": name, "most": 1, "rgb": [i, 0, 0], "centroid": [i / 4] * detector.dimensions}
        clusters.append(cluster | dict(edits).get(i, {}))
    saved = {"format": 1, "game": "Pong", "player": "Player", "detector_sha256": detector.sha256, "clusters": clusters}
    return json.dumps(saved | header).encode()


@pytest.mark.parametrize("player", ["Chicken", "", None])
def test_a_classifier_that_never_found_the_player_opens(detector, player):
    classifier = tracker.parse_classifier(classifier_text(detector, player=player), detector)
    assert list(classifier.classes) == ["Ball", "Player"]


def test_names_in_any_letter_case_are_one_class(detector):
    text = classifier_text(detector, {0: {"name": "ball", "most": 2}}, player="PLAYER", game="pong")
    classifier = tracker.parse_classifier(text, detector)
    assert list(classifier.classes.items()) == [("Player", 1), ("Ball", 2)]
    assert classifier.categories.tolist() == [1, 0, 1, tracker.UNUSED] and classifier.game == "Pong"


@pytest.mark.parametrize(
    "edit, message",
    [
        ({"name": "Big ball"}, "cluster 3 has the name 'Big ball'"),
        ({"name": 7}, "cluster 3 has the name 7"),
        ({"name": "null"}, "null without quotes"),
        ({"name": "ball1"}, "ball1 could be of the class Ball or ball1"),
        ({"most": 0}, "`most` of cluster 3"),
        ({"most": 1.5}, "`most` of cluster 3"),
        ({"most": True}, "`most` of cluster 3"),
        ({"most": 10**9}, "`most` of cluster 3"),
        ({"most": 1000}, "1001 objects at once"),
        ({"rgb": [1, 2]}, "`rgb` of cluster 3"),
        ({"rgb": [1, 2, 300]}, "`rgb` of cluster 3"),
        ({"centroid": [0.5]}, "`centroid` of cluster 3"),
        ({"nmae": "Ball"}, "cluster 3 has the unknown key 'nmae'"),
    ],
)
def test_a_wrong_cluster_is_refused(detector, edit, message):
    with pytest.raises(ValueError, match=message):
        tracker.parse_classifier(classifier_text(detector, {2: edit}), detector)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("0.25,", "NaN,", "`centroid` of cluster 2 must be .* finite"),
        ("0.25,", "1e39,", "`centroid` of cluster 2 must be .* finite"),
        ("0.25,", '"0.25",', "`centroid` of cluster 2"),
        ('"most": 1,', '"most": 1, "most": 2,', "'most' is given twice"),
        ('"most": 1,', "", "cluster 1 has no key 'most'"),
        ('"format": 1', '"format": "1"', "format is '1', which is not a whole number"),
        ('"format": 1', '"format": 2', "has format 2"),
        ('"format": 1,', "", "not a classifier"),
        ('"player"', '"Player"', "unknown key 'Player'"),
        ('"player": "Player"', '"player": "Plyer"', "unknown `player` 'Plyer'; the nearest are Player"),
        ('"Pong"', '"Pnog"', "unknown game"),
        ("{", "GIF89a", "not JSON"),
    ],
)
def test_a_wrong_classifier_is_refused(detector, old, new, message):
    text = classifier_text(detector).replace(old.encode(), new.encode(), 1)
    with pytest.raises(ValueError, match=message):
        tracker.parse_classifier(text, detector)


def test_the_fingerprint_changes_exactly_when_what_is_seen_does(detector):
    def fingerprint(text):
        return tracker.fingerprint(detector, tracker.parse_classifier(text, detector))

    original = classifier_text(detector)
    saved = json.loads(original)
    same = [
        b"\xef\xbb\xbf" + json.dumps(saved, indent=4, sort_keys=True).replace("\n", "\r\n").encode(),
        original.replace(b"Ball", b"ball").replace(b"0.0,", b"-0.0,").replace(b'"most": 1', b'"most": 1.0'),
        classifier_text(detector, clusters=saved["clusters"][::-1]),
        classifier_text(detector, {3: {"rgb": [9, 9, 9], "most": 5}}),  # of the ignored cluster
        classifier_text(detector, game=None),
    ]
    assert {fingerprint(text) for text in same} == {fingerprint(original)}
    different = [
        original,
        classifier_text(detector, player="Ball"),
        classifier_text(detector, {0: {"name": "Player"}, 1: {"name": "Ball"}}),
        classifier_text(detector, {0: {"name": None}}),
        classifier_text(detector, {0: {"most": 2}}),
        classifier_text(detector, {0: {"rgb": [9, 9, 9]}}),
        original.replace(b"Ball", b"Bomb"),
        original.replace(b"0.75,", b"0.76,", 1),  # the ignored cluster takes other objects
    ]
    assert len({fingerprint(text) for text in different}) == len(different)


# ---- Frames ----

FRAMES = np.zeros((1, 2, *tracker.SCREEN), np.uint8)
TRUTH = {"boxes": np.ones((1, 2, 1, 4)), "classes": np.full((1, 2, 1), "Ball")}


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"frames": FRAMES / 255}, "must be uint8, from 0 to 255, not float64"),
        ({"frames": FRAMES[0]}, r"not \[2, 210, 160, 3\]"),
        ({"format": "1"}, "format is '1', which is not a whole number"),
        ({"game": "Boxing"}, "shows Boxing, not Pong"),
        ({"boxes": TRUTH["boxes"]}, "both `boxes` and `classes`"),
        (TRUTH | {"classes": np.zeros((1, 2, 1), int)}, "`classes` must be strings"),
        (TRUTH | {"boxes": np.ones((1, 2, 3, 4))}, r"`boxes` must be \[1, 2, 1, 4\]"),
        (TRUTH | {"boxes": TRUTH["boxes"] * np.nan}, "`boxes` must be finite"),
    ],
)
def test_wrong_arrays_are_refused_by_their_fault(tmp_path, arrays, message):
    np.savez(tmp_path / "frames.npz", **{"frames": FRAMES} | arrays)
    with pytest.raises(ValueError, match=message):
        tracker.labelled_frames(tmp_path / "frames.npz", "Pong", 0, 0)


@pytest.mark.parametrize("data, message", [(b"x,y\n1,2\n", "is not an .npz"), (b"PK\x03\x04cut", "is damaged")])
def test_only_a_damaged_file_is_called_damaged(tmp_path, data, message):
    (tmp_path / "frames.npz").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        tracker.labelled_frames(tmp_path / "frames.npz", None, 0, 0)


@pytest.mark.parametrize("metadata, blended", [({}, False), ({"blended": "true"}, True)])
def test_a_detector_gets_the_kind_of_frames_that_it_learned_from(tmp_path, metadata, blended):
    model = onnx.load(PONG / "detector.onnx")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "detector.onnx")
    classifier = json.loads((PONG / "classifier.json").read_text())
    classifier["detector_sha256"] = tracker.Detector(tmp_path).sha256
    (tmp_path / "classifier.json").write_text(json.dumps(classifier))
    games = tracker.TrackedGames("Pong", 1, tmp_path)
    games.reset([0], [1])
    assert games.emulators[0].getBool("color_averaging") == blended


def test_a_detector_of_blended_frames_refuses_plain_ones():
    with pytest.raises(ValueError, match="needs blended frames"):
        tracker.labelled_frames(PONG / "frames.npz", "Pong", 0, 0, blended=True)


def test_a_sequence_stays_within_one_game(monkeypatch):
    monkeypatch.setattr(tracker, "SEQUENCE_GAP", 2)
    ale = tracker.make_emulator("Boxing", 0)
    steps = iter(range(1, 100))

    def advance():  # the player's x counts the steps, and a new game begins at the fourth
        step = next(steps)
        ale.setRAM(32, step)
        return step == 4

    boxes = tracker.record_frames("Boxing", ale, advance, sequences=2, length=2)["boxes"]
    assert (boxes[:, :, 0, 0] - 12).tolist() == [[7, 8], [11, 12]]


def test_a_game_without_a_decoder_gives_frames_without_labels():
    data = tracker.labelled_frames(None, "KingKong", 2, 0)
    assert data["frames"].any() and set(data) == {"frames", "game"}


def test_the_script_counts_tracks(tmp_path):
    tracker.main(tracker.Args("boxing", steps=5, out=str(tmp_path)))
    assert results(tmp_path)["tracks"] == 2 and (tmp_path / "tracks.gif").read_bytes().startswith(b"GIF")
