import contextlib
import json
import multiprocessing
import ntpath
import pickle
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import FIXTURES, PRETRAINED, ROOT
from gymnasium.utils.env_checker import check_env

import relations
import tracker
from relations import RELATIONS, Env, Focus, Scene, VectorEnv, load_policy, make_env, make_focus, score
from tracker import Objects, Variant

SCENE = Scene((30, 190), (7.5, 1), *np.zeros((6, relations.MEMORY, 1, 1)))


def thing(**values):
    return Objects(*(np.atleast_2d(np.float32(values.get(name, 0))) for name in Objects._fields))


def play(env, actions):
    """The features after each action."""
    env.reset(seed=0)
    return np.array([env.step(action)[0] for action in actions])


# ---- Relations ----


@pytest.mark.parametrize(
    "name, expected",
    [
        ("dx", -40),
        ("dy", 30),
        ("abs_dx", 40),
        ("abs_dy", 30),
        ("distance", 50),
        ("mid_x", 120),
        ("mid_y", 115),
        ("line_dy", 30 + 40 * 2),  # the slope is 8 / (4.1 - 0.1)
        ("line_dx", -40 - 30 / 2),
        ("bounce_dy", 32),  # these three are at their bounds
        ("bounce_dx", -32),
        ("meet_in", 8),
    ],
)
def test_pair_relations_by_hand(name, expected):
    value = RELATIONS[name](SCENE, thing(x=140, y=100), thing(x=100, y=130, vx=4.1, vy=8))
    assert value.item() == pytest.approx(expected, abs=1e-3)


def test_properties_by_hand():
    a = thing(x=10, y=20, vx=-3, vy=4, red=250, green=2, width=6, height=9, orientation=10)
    red = sorted(relations.ImageColor.colormap).index("red")
    expected = dict(prev_x=13, prev_y=16, speed=5, sign_vx=-1, sign_vy=1, colour=red, width=6, height=9, heading=2.5)
    assert {name: RELATIONS[name](SCENE, a).item() for name in expected} == expected


def test_the_gap_between_two_objects_by_hand():
    objects = thing(x=10, y=100), thing(x=30, y=20), thing(x=60, y=40)
    assert RELATIONS["gap_dx"](SCENE, *objects).item() == 35
    assert RELATIONS["gap_dy"](SCENE, *objects).item() == -70


def test_bounces_by_hand():
    paddle = thing(x=140, y=100)
    falling = thing(x=150, y=80, vx=5, vy=4)  # in 5 steps it flies to x = 175, and so bounces back from 160 to 145
    assert relations.bounce_dx(SCENE, paddle, falling).item() == 5
    leaving = thing(x=130, y=110, vx=-2, vy=4)
    assert relations.bounce_dy(SCENE, paddle, leaving).item() == 10
    assert relations.meet_in(SCENE, paddle, leaving).item() == 0
    assert relations.meet_in(SCENE, paddle, thing(x=130, vx=4)).item() == 2.5


def test_bounce_agrees_with_simulation():
    rng = np.random.default_rng(0)
    for _ in range(100):
        start, vy, steps = rng.uniform(30, 190), rng.uniform(-12, 12), rng.integers(1, 60)
        y, v = start, vy
        for _ in range(steps):
            y += v
            if not 30 <= y <= 190:
                y, v = (60 if y < 30 else 380) - y, -v
        value = relations.bounce_dy(SCENE, thing(x=140, y=y - 7), thing(x=140 - 2 * steps, y=start, vx=2, vy=vy))
        assert value.item() == pytest.approx(7, abs=1e-2)


def test_every_relation_is_bounded():
    rng = np.random.default_rng(0)
    objects = []
    for _ in range(3):
        vx, vy = rng.choice([0, 0.1, 1e-7, -1, 40], (2, 999))
        objects.append(thing(x=rng.uniform(0, 160, 999), y=rng.uniform(0, 210, 999), vx=vx, vy=vy))
    for name, function in RELATIONS.items():
        assert np.abs(function(SCENE, *objects[: relations.arity(name)])).max() <= 1000, name


def test_the_previous_actions_are_features():
    env = Env(Focus("Boxing", ["joy_x", "joy_y", "joy_fire", "fire_2_ago", "push_x"], ["UPLEFTFIRE", "RIGHT"]))
    assert play(env, [0, 0, 1]).tolist() == [[-1, -1, 1, 0, -1], [-1, -1, 1, 1, -1], [1, 0, 0, 1, 1]]
    assert not env.reset()[0].any()


def test_pushing_up_moves_pongs_paddle_up():
    env = Env(Focus("Pong", ["joy_x", "joy_y", "push_x", "push_y", "sign_vy(Player)"], ["UP", "DOWN"]))
    assert play(env, [0] * 3)[-1].tolist() == [1, 0, 0, -1, -1]
    assert play(env, [1] * 3)[-1].tolist() == [-1, 0, 0, 1, 1]


@pytest.mark.parametrize("game", relations.HEADINGS)
def test_the_heading_follows_the_joystick(game):
    headings = play(Env(Focus(game, ["heading(Player)"], ["LEFT", "RIGHT"])), [0] * 60 + [1] * 40)[:, 0]
    assert headings[59] <= -1 and headings[-1] >= 1


def test_objects_are_numbered_by_distance_and_absent_ones_are_zero():
    names = [f"distance(Chicken1,Car{i})" for i in range(1, 11)]
    for x, *distances in play(Env(Focus("Freeway", ["x(Chicken1)", *names], ["UP"])), [0] * 100):
        assert x == 47 and distances == sorted(distances)
    pong = Env(Focus("Pong", ["present(Ball)", "dx(Player,Ball)", "x(Player)"], ["NOOP"]))
    assert pong.reset(seed=0)[0].tolist() == [0, 0, 142]


def test_distances_are_from_the_player_in_whichever_slot_it_is():
    env = Env(Focus("Freeway", ["x(Chicken1)", *(f"distance(Chicken1,Car{i})" for i in range(1, 11))], ["NOOP"]))
    play(env, [0] * 20)
    env.batch.games.tracks[:, :, 0] = 0  # as when a detector's mistake has held the first slot, and is gone
    ((x, *distances),) = env.batch.features()
    assert x > 100 and distances == sorted(distances) and distances[0] > 0


@pytest.mark.parametrize(
    "hidden, seen",
    [("car1", [0, 1, 0, 1]), ("Car2", [1, 0, 1, 1]), ("car", [0, 0, 0, 1]), ("Chicken1", [1, 1, 0, 0])],
)
def test_a_hidden_object_or_class_is_absent(hidden, seen):
    focus = Focus("Freeway", ["y(Car1)", "present(Car2)", "dy(Chicken1,Car1)", "x(Chicken1)"], ["NOOP"])
    (whole,) = play(Env(focus), [0])
    (features,) = play(Env(replace(focus, hidden=(hidden,))), [0])
    assert whole.all() and features.tolist() == np.where(seen, whole, 0).tolist()


# ---- Names, feature sets and focus files ----


def test_the_first_of_a_class_of_one_has_both_names():
    known = ["Chicken", *(f"Car{i}" for i in range(1, 12))]
    assert relations.parse("dy(chicken1, car1)", known) == ("dy", ["Chicken", "Car1"])
    assert relations.parse("y(car11)", known) == ("y", ["Car11"])
    for name in "Car", "Car21":  # the first might mean any car, and the second is not Car2
        with pytest.raises(ValueError, match=f"unknown object '{name}'"):
            relations.parse(f"y({name})", known)


@pytest.mark.parametrize(
    "game, pruned, count",
    [
        ("Pong", False, 90),
        ("Pong", True, 25),
        ("Boxing", False, 46),
        ("Boxing", True, 8),
        ("Skiing", True, 29),
        ("Freeway", True, 43),
        ("Bowling", True, 54),
    ],
)
def test_the_papers_feature_counts(game, pruned, count):
    assert len(set(make_focus(game, pruned, paper=True).features)) == count


def test_the_default_features_are_the_players_view():
    features = relations.default_features(["Player", "Ball", "Flag1", "Flag2"])
    assert {"x(Player)", "width(Flag2)", "dy(Player,Ball)", "abs_dx(Player,Flag1)", "push_y"} <= set(features)
    assert not {"x(Ball)", "dy(Ball,Player)", "dx(Flag1,Flag2)", "heading(Ball)", "joy_y"} & set(features)
    assert [name for name in features if name.startswith("gap_dx")] == ["gap_dx(Player,Flag1,Flag2)"]


def test_a_new_relation_joins_the_default_features(monkeypatch):
    for table in relations.OUR_RELATIONS, RELATIONS:
        monkeypatch.setitem(table, "closing", lambda s, a, b: (a.vx - b.vx) * np.sign(b.x - a.x))
    assert "closing(Player,Ball)" in make_focus("Pong", pruned=True).features


def test_constants_are_left_out_but_not_what_random_play_never_meets():
    pong = set(make_focus("Pong").features)
    assert not {"x(Player)", "vx(Enemy)", "width(Ball)", "push_x", "heading(Player)"} & pong
    assert {"y(Player)", "vy(Enemy)", "present(Ball)", "push_y"} <= pong
    freeway = set(make_focus("Freeway").features)
    assert "reward_1_ago" in freeway and "joy_fire" not in freeway
    assert {"present(Submarine1)", "dx(Player,Submarine1)"} <= set(make_focus("Seaquest").features)


def test_things_bounce_at_the_bottom_of_a_taller_screen_unless_a_network_learned_otherwise():
    focus = Focus("AirRaid", ["x(Player)"], ["NOOP"])
    assert Env(focus).batch.scene.walls == (0, 250)
    assert Env(replace(focus, floor=210)).batch.scene.walls == (0, 210)


def test_a_lost_life_is_reported():
    env = Env(Focus("Breakout", ["x(Player)"], ["FIRE"]))
    env.reset(seed=0)
    losses, terminated = 0, False
    while not terminated:
        _, _, terminated, _, info = env.step(0)
        losses += info["life_lost"]
    assert losses == 5


def test_a_crowded_game_gets_a_workable_set():
    env = make_env("MsPacman")
    assert len(env.focus.features) < 400 and env.reset(seed=0)[0].any()
    with pytest.raises(ValueError, match="over 10000 features"):
        relations.expand(["gap_dx"], env.batch.names, env.batch.names)


def test_tracking_only_the_nearest_pills_changes_no_feature():
    features = ["x(Pill1)", "y(Pill1)", "x(Pill3)", "y(Pill3)", "speed(Pill3)", "vx(Ghost1)"]
    few, every = (Env(Focus("MsPacman", names, ["LEFT", "UP"])) for names in (features, [*features, "x(Pill252)"]))
    actions = [0] * 90 + [1] * 10
    seen = play(few, actions)
    np.testing.assert_array_equal(seen, play(every, actions)[:, :-1])
    assert len(set(seen[:, 0])) > 3  # the player has eaten its way along
    pills = few.batch.slots_of("Pill")
    assert Objects(*few.batch.objects()).present[0, pills].sum() == 3


def test_no_pruned_set_says_how_to_write_one():
    with pytest.raises(ValueError, match="python relations.py --game Assault"):
        make_focus("Assault", pruned=True)


def test_focus_files_as_people_save_them(tmp_path):
    path = tmp_path / "focus.toml"
    text = 'Objects = ["player", "BALL"]\r\n\r\nrelations = ["y", "DY( Player, ball )"]\r\nactions = ["noop", "up"]'
    path.write_bytes(text.encode("utf-8-sig"))
    expected = Focus("Pong", ["y(Player)", "y(Ball)", "dy(Player,Ball)"], ["NOOP", "RIGHT"])
    assert make_focus("Pong", focus=str(path)) == expected


def test_the_generated_focus_file_does_what_its_edits_say(tmp_path, capsys):
    relations.main(relations.Args(pruned=True, difficulty=1, out=str(tmp_path)))
    assert capsys.readouterr().out.endswith(" --difficulty 1\n")
    path = tmp_path / "focus.toml"
    text = path.read_text()
    pruned = make_focus("Pong", pruned=True)
    assert make_focus("Pong", focus=path) == pruned

    path.write_text(text.replace('"Ball", ', "").replace(', "Ball"', ""))
    assert make_focus("Pong", focus=path).features == [name for name in pruned.features if "Ball" not in name]
    path.write_text(text.replace("relations = [", 'relations = ["y(Enemy)",'))
    assert make_focus("Pong", focus=path).features == ["y(Enemy)", *pruned.features]


@pytest.mark.parametrize(
    "text, message",
    [
        ('relations = ["distanse(Player,Ball)"]', "nearest are distance"),
        ('relations = ["x(Bal)"]', "nearest are Ball"),
        ('relations = ["dx(Ball)"]', "takes 2"),
        ('relations = ["heading(Ball)"]', "only the player"),
        ('relations = ["x(Ball)"]\nactions = ["RIHGT"]', "nearest are RIGHT"),
        ('relation = ["x(Ball)"]', "nearest are relations"),
        ('relations = "x"', "must be a list"),
        ('relations = ["x", "joy_x"]', "needs `objects`"),
        ('objects = ["Player"]\nrelations = ["x", "y(Ball)"]', r"y\(Ball\) names an object that `objects` lacks"),
        ("", "0 features"),
        ("relations = [", "focus.toml: it is not TOML"),
    ],
)
def test_bad_focus_files(tmp_path, text, message):
    (tmp_path / "focus.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_focus("Pong", focus=tmp_path / "focus.toml")


# ---- The environments ----


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_it_is_a_gymnasium_environment_that_stable_baselines_trains_on():
    from stable_baselines3 import PPO

    check_env(make_env("Pong", pruned=True, render_mode="rgb_array"))
    assert PPO("MlpPolicy", make_env("Pong", pruned=True), n_steps=64, device="cpu").learn(128).num_timesteps == 128
    with pytest.raises(ValueError, match="HumanRendering"):
        make_env("Pong", render_mode="human")


def test_a_pickled_environment_plays_the_same_games():
    env = make_env("Pong", pruned=True, render_mode="rgb_array", sticky=0.5)
    features = play(env, [2, 3] * 15)
    copy = pickle.loads(pickle.dumps(env))
    np.testing.assert_array_equal(play(copy, [2, 3] * 15), features)
    assert copy.render_mode == "rgb_array" and copy.render().shape == (210, 160, 3)


def test_the_manuals_way_to_normalise_observations():
    (line,) = re.findall(r"envs = .*NormalizeObservation.*", (ROOT / "docs/relations.md").read_text("utf-8"))
    names = {"gym": gym, "make_env": make_env}
    exec(line, names)
    with contextlib.closing(names["envs"]) as envs:
        envs.reset(seed=0)
        features = envs.step(np.full(envs.num_envs, 2))[0]
        assert np.abs(features).max() < 10  # the paddle's x is 142 in game units


def test_a_changed_game_reaches_the_emulator():
    def paddle_moves(**changes):
        focus = Focus("Pong", ["push_y", "vy(Player)"], ["UP"])
        return play(make_env(focus, **changes), [0] * 4)[1:, 1].any()

    assert paddle_moves() and not paddle_moves(sticky=1)  # which repeats the first NOOP for ever
    usual, switched = (make_env("Boxing", True, True, modification=name) for name in (None, "switched_sides"))
    column = usual.focus.features.index("dx(Player,Enemy)")
    assert play(usual, [0])[0, column] > 0 > play(switched, [0])[0, column]
    with pytest.raises(ValueError, match="Pong has no mode 9"):
        make_env("Pong", mode=9)


def test_a_paused_game_keeps_its_features():
    envs = VectorEnv(Focus("Pong", ["vy(Player)", "joy_x", "fire_2_ago"], ["NOOP", "RIGHTFIRE"]), 2, workers=1)
    envs.reset(seed=0)
    for _ in range(3):
        before = envs.step([1, 1])[0]
    paused, playing = envs.step([-1, 0])[0]
    assert paused.all() and (paused == before[0]).all() and playing[1:].tolist() == [0, 1]


def rollout(workers):
    with contextlib.closing(VectorEnv(make_focus("Boxing", pruned=True), 3, workers)) as envs:
        envs.reset(seed=1)
        return np.stack([envs.step(actions)[0] for actions in np.random.default_rng(0).integers(18, size=(40, 3))])


def test_workers_change_nothing(monkeypatch):
    alone = rollout(workers=1)
    for method in sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())):
        monkeypatch.setattr(relations, "multiprocessing", multiprocessing.get_context(method))
        np.testing.assert_array_equal(rollout(workers=2), alone, err_msg=method)


def test_a_dead_worker_is_an_error():
    with contextlib.closing(VectorEnv(make_focus("Pong", pruned=True), 2, 2)) as envs:
        envs.reset(seed=0)
        envs.processes[0].kill()
        with pytest.raises(ChildProcessError):
            envs.step(np.zeros(2, int))


def match_point(ale, before):
    """Pong's enemy starts with 20 points."""
    ale.setRAM(13, max(20, ale.getRAM()[13]))


@pytest.mark.parametrize("limit, flags", [(108_000, (True, False)), (100, (False, True))])
def test_both_endings_and_the_same_step_reset(limit, flags, monkeypatch):
    focus = Focus("Pong", ["y(Enemy)", "y(Ball)", "reward_1_ago"], ["NOOP"], variant=Variant(modification=match_point))
    envs = VectorEnv(focus, 1)
    monkeypatch.setattr(tracker, "MAX_FRAMES", limit)
    first, _ = envs.reset(seed=0)
    info = {"_final_obs": [False]}
    while not info["_final_obs"][0]:
        features, _, terminated, truncated, info = envs.step(np.zeros(1, int))
    assert (terminated[0], truncated[0]) == flags
    assert (features == first).all() and (info["final_obs"] != first).any()


def test_a_mask_resets_only_its_games():
    envs = VectorEnv(Focus("Pong", ["y(Player)", "push_y"], ["UP"]), 2, workers=2)
    mask = {"reset_mask": np.array([False, True])}
    with pytest.raises(ValueError, match="must follow a reset"):
        envs.reset(options=mask)
    first, _ = envs.reset(seed=0)
    for _ in range(5):
        moved, *_ = envs.step(np.zeros(2, int))
    features, _ = envs.reset(options=mask)
    envs.close()
    assert features.tolist() == [moved[0].tolist(), first[1].tolist()] != moved.tolist()


# ---- Saved policies ----

CHASER = {
    "format": 1,
    "game": "Pong",
    "features": ["bounce_dy(Player,Ball)", "joy_x"],
    "actions": ["NOOP", "RIGHT", "LEFT"],
    "default": "NOOP",
    "rules": [
        {"if": [{"terms": {"bounce_dy(Player,Ball)": 1, "joy_x": 10}, "op": ">", "value": 10}], "then": "LEFT"},
        {"if": [{"terms": {"bounce_dy(Player,Ball)": 1, "joy_x": 10}, "op": "<=", "value": -10}], "then": "RIGHT"},
    ],
}
CHASER_TEXT = """game: pong
IF Bounce_dy(player, ball) + 10 joy_x > 10 THEN down
IF bounce_dy(Player,Ball1) - 10 push_y <= -10 THEN UP
"""


def saved(tmp_path, text, name="rules.txt"):
    (tmp_path / name).write_text(text)
    return str(tmp_path / name)


def trace(path):
    """ALE's name for each action that a policy takes."""
    policy, focus, seed = load_policy(path)
    env = Env(focus)
    features, _ = env.reset(seed=seed)
    names = []
    for _ in range(150):
        (action,) = policy(features[None])
        features, *_ = env.step(action)
        names.append(focus.actions[action])
    return names


def test_every_spelling_of_a_policy_plays_alike(tmp_path):
    clean = json.dumps(CHASER)
    expected = trace(saved(tmp_path, clean, "clean.json"))
    assert set(expected) == {"NOOP", "RIGHT", "LEFT"}
    assert trace(saved(tmp_path, clean.lower(), "lower.json")) == expected
    assert trace(saved(tmp_path, clean.replace("RIGHT", "UP").replace("LEFT", "DOWN"), "up.json")) == expected
    assert trace(saved(tmp_path, CHASER_TEXT)) == expected


@pytest.mark.parametrize(
    "text, message",
    [
        ("game: Freeway\nOTHERWISE LEFT", "line 2: unknown Freeway action 'LEFT'"),
        ("game: Pong\n\nIF y(Bal) > 0 THEN UP", "line 3: unknown object 'Bal'; the nearest are Ball"),
        ("game: Pong\nIF yv(Ball) > 0 THEN UP", "line 2: unknown relation 'yv'"),
        ("game: Pong\nIF vy(Ball) THEN UP", r"line 2: vy\(Ball\) is not a yes/no feature"),
        ("game: Pnog", "nearest are Pong"),
        ("game: Pong\nmodification: lazy", "no modification 'lazy'"),
        ("game: Pong\ndetector: gone", "no detector in .*gone; say where it is with --detector"),
        ("game: Pong\nseed: -1", "seed cannot be negative"),
        ("OTHERWISE UP", "give --game"),
    ],
)
def test_rules_are_checked_against_their_game(tmp_path, text, message):
    with pytest.raises(ValueError, match="rules.txt: .*" + message):
        load_policy(saved(tmp_path, text))


def test_format_1_may_not_declare_an_action_that_the_game_lacks(tmp_path):
    table = CHASER | {"game": "Freeway", "features": [], "rules": []}
    with pytest.raises(ValueError, match="unknown Freeway action 'RIGHT'"):
        load_policy(saved(tmp_path, json.dumps(table), "rules.json"))


def test_a_policy_records_its_changed_game_and_can_be_overridden(tmp_path):
    path = saved(tmp_path, "difficulty: 1\nmodification: lazy_enemy\n" + CHASER_TEXT)
    assert load_policy(path, mode=None)[1].variant == Variant(difficulty=1, modification="lazy_enemy")
    _, focus, _ = load_policy(path, difficulty=0, sticky=0)
    assert focus.variant == Variant(difficulty=0, sticky=0, modification="lazy_enemy")
    assert Focus.read_from(tmp_path, focus.saved_in(tmp_path)) == focus


def test_a_format_1_network_gives_the_logits_that_its_release_gave():
    network, focus, seed = load_policy(str(FIXTURES / "ppo_scobot/agent.pt"))
    assert focus == Focus("Pong", ["dy(Player,Ball)", "vy(Ball)", "joy_x"], ["NOOP", "RIGHT", "LEFT"], floor=210)
    assert seed == 1
    assert network.logits(np.float32([10, -2, 1])) == pytest.approx([-0.233054, 0.176747, 0.076847], abs=1e-5)


NAN_NORMALISER = {"mean": torch.full([3], torch.nan), "std": torch.ones(3), "clip": 10.0}


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda path: path.write_text("a,b\n1,2\n"), "not a checkpoint"),
        (lambda path: shutil.copy(FIXTURES / "rules/actions.npz", path), "not a checkpoint"),
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "damaged"),
        (lambda path: torch.save(torch.load(path) | {"format": "1"}, path), "'1', which is not a whole number"),
        (lambda path: torch.save(torch.load(path) | {"actions": ["NOOP"]}, path), "does not fit"),
        (lambda path: torch.save(torch.load(path) | {"normaliser": NAN_NORMALISER}, path), "NaN"),
    ],
)
def test_a_bad_network_is_refused_for_its_own_fault(tmp_path, fault, message):
    shutil.copy(FIXTURES / "ppo_scobot/agent.pt", tmp_path)
    fault(tmp_path / "agent.pt")
    with pytest.raises(ValueError, match="agent.pt: .*" + message):
        load_policy(tmp_path / "agent.pt")


@pytest.mark.parametrize("changed", ["classifier", "detector"])
def test_a_policy_notices_a_changed_detector_unless_one_is_given(tmp_path, changed):
    eyes = shutil.copytree(PRETRAINED / "Pong", tmp_path / "eyes")
    fingerprint = make_focus("Pong", detector=str(eyes)).fingerprint
    path = saved(tmp_path, f"detector: eyes\nfingerprint: {fingerprint}\n{CHASER_TEXT}")
    assert load_policy(path)[1].detector.samefile(eyes)

    text = (eyes / "classifier.json").read_text()
    if changed == "classifier":
        text = re.sub('"(Ball|Enemy)"', lambda match: '"Enemy"' if match[1] == "Ball" else '"Ball"', text)
    else:
        before = tracker.Detector(eyes).sha256
        shutil.copy(PRETRAINED / "Boxing/detector.onnx", eyes)
        text = text.replace(before, tracker.Detector(eyes).sha256)
    (eyes / "classifier.json").write_text(text)
    with pytest.raises(ValueError, match="not the one that the policy learned with"):
        load_policy(path)
    assert load_policy(path, detector=str(eyes))[1].fingerprint not in (None, fingerprint)


@pytest.mark.parametrize("game", ["Pong", "Boxing", "Skiing"])
def test_a_policy_of_a_first_pretrained_detector_still_gets_it(tmp_path, game):
    first = PRETRAINED / game / "first"
    fingerprint = tracker.PixelObjects(game, first).fingerprint
    header = f"game: {game}\ndetector: {json.dumps(str(first.parent))}\n"
    assert load_policy(saved(tmp_path, f"{header}fingerprint: {fingerprint}\n"))[1].detector.samefile(first)
    assert load_policy(saved(tmp_path, header))[1].detector.samefile(first.parent)

    early = {"format": 1, "game": game, "detector": str(first.parent), "default": "NOOP", "rules": []}
    (tmp_path / "early.json").write_text(json.dumps(early | {"features": ["x(Player)"], "actions": ["NOOP"]}))
    assert load_policy(tmp_path / "early.json")[1].detector.samefile(first)


def test_a_detector_on_another_windows_drive_is_recorded_whole(tmp_path, monkeypatch):
    drives = SimpleNamespace(relpath=lambda path, start: ntpath.relpath(f"D:{path}", f"C:{start}"))
    monkeypatch.setattr(relations, "os", SimpleNamespace(path=drives))
    focus = Focus("Pong", ["joy_x"], ["NOOP"], detector=tmp_path.resolve() / "eyes")
    table = focus.saved_in(tmp_path / "run")
    assert table["detector"] == focus.detector.as_posix()
    assert Focus.read_from(tmp_path / "run", table) == focus


# ---- Scoring ----


def test_a_stalled_game_is_cut_off_and_a_lost_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(relations, "STALL_STEPS", 100)
    policy, focus, seed = load_policy(saved(tmp_path, "game: Tennis\nOTHERWISE NOOP"))  # it never serves
    stalled = score(focus, policy, 2, seed, workers=1)
    assert stalled.figures() == {"returns": [0, 0], "lengths": [100, 100], "cut_off": [True, True]}
    assert "2 of 2 games were cut off" in stalled.summary()

    monkeypatch.setattr(relations, "STALL_STEPS", 10)  # less than any rally, but Pong serves by itself
    policy, focus, seed = load_policy(saved(tmp_path, "game: Pong"))
    lost = score(replace(focus, variant=Variant(modification=match_point)), policy, 1, seed)
    assert lost == [-21] and lost.lengths[0] > 30 and lost.cut_off == [False]
    assert "cut off" not in lost.summary()

    monkeypatch.setattr(tracker, "MAX_FRAMES", 200)
    out_of_time = score(focus, policy, 1, seed)
    assert out_of_time.lengths == [50] and out_of_time.cut_off == [True]


def test_absurd_sizes_are_refused():
    focus = Focus("Pong", ["joy_x"], ["NOOP"])
    with pytest.raises(ValueError, match="games can be played"):
        VectorEnv(focus, 10**12)
    with pytest.raises(ValueError, match="games can be scored"):
        score(focus, None, 10**12, 1)
