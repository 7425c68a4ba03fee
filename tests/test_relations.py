import contextlib
import multiprocessing

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import relations
from relations import RELATIONS, Focus, Scene, VectorEnv, make_env, make_focus
from tracker import Objects

SCENE = Scene(np.zeros((5, 4, 1, 1)), (30, 190))


def thing(**values):
    return Objects(*(np.atleast_2d(np.float32(values.get(name, 0))) for name in Objects._fields))


@pytest.mark.parametrize(
    "name, expected",
    dict(
        dx=-40, dy=30, distance=50, mid_x=120, mid_y=115,
        line_dy=30 + 40 * 2, line_dx=-40 - 30 / 2,  # the slope is 8 / (4.1 - 0.1)
        bounce_dy=32, meet_in=8,  # at their bounds
    ).items(),
)  # fmt: skip
def test_pair_relations_by_hand(name, expected):
    value = RELATIONS[name](SCENE, thing(x=140, y=100), thing(x=100, y=130, vx=4.1, vy=8))
    assert value.item() == pytest.approx(expected, abs=1e-3)


def test_properties_by_hand():
    a = thing(x=10, y=20, vx=-3, vy=4, red=250, green=2)
    values = {name: RELATIONS[name](SCENE, a).item() for name in ("prev_x", "prev_y", "speed", "sign_vx", "colour")}
    red = sorted(relations.ImageColor.colormap).index("red")
    assert values == dict(prev_x=13, prev_y=16, speed=5, sign_vx=-1, colour=red)


def test_bounce_agrees_with_simulation():
    rng = np.random.default_rng(0)
    for _ in range(100):
        start, vy, steps = rng.uniform(30, 190), rng.uniform(-12, 12), rng.integers(1, 60)
        y, v = start, vy
        for _ in range(steps):
            y += v
            if not 30 <= y <= 190:
                y, v = (60 if y < 30 else 380) - y, -v
        value = relations.bounce_dy(SCENE, thing(x=140), thing(x=140 - 2 * steps, y=start, vx=2, vy=vy))
        assert value.item() == pytest.approx(y, abs=1e-2)


def test_every_relation_is_bounded():
    rng = np.random.default_rng(0)
    speeds = [0, 0.1, 1e-7, -1, 40]
    a, b = (
        thing(
            x=rng.uniform(0, 160, 999),
            y=rng.uniform(0, 210, 999),
            vx=rng.choice(speeds, 999),
            vy=rng.choice(speeds, 999),
        )
        for _ in range(2)
    )
    for name, function in RELATIONS.items():
        assert np.abs(function(SCENE, *[a, b][: relations.arity(name)])).max() <= 1000, name


@pytest.mark.parametrize(
    "game, pruned, count",
    [("Pong", 0, 90), ("Pong", 1, 25), ("Boxing", 0, 46), ("Boxing", 1, 8),
     ("Skiing", 1, 29), ("Freeway", 1, 43), ("Bowling", 1, 54)],
)  # fmt: skip
def test_the_papers_feature_counts(game, pruned, count):
    assert len(set(make_focus(game, pruned, paper=True).features)) == count


def test_a_crowded_game_gets_a_workable_set():
    env = make_env("MsPacman")
    assert len(env.focus.features) < 400 and env.reset(seed=0)[0].any()


def test_objects_are_numbered_by_distance_and_absent_ones_are_zero():
    names = [f"distance(Chicken1,Car{i})" for i in range(1, 11)]
    env = relations.Env(Focus("Freeway", ["x(Chicken1)", *names], ["UP"]))
    env.reset(seed=0)
    for _ in range(100):
        x, *distances = env.step(0)[0]
        assert x == 47 and distances == sorted(distances)
    pong = relations.Env(Focus("Pong", ["present(Ball)", "dx(Player,Ball)", "x(Player)"], ["NOOP"]))
    assert pong.reset(seed=0)[0].tolist() == [0, 0, 142]


def test_the_previous_action_is_a_feature():
    env = relations.Env(Focus("Boxing", ["joy_x", "joy_y", "joy_fire", "fire_2_ago"], ["UPLEFTFIRE", "RIGHT"]))
    env.reset(seed=0)
    assert [env.step(each)[0].tolist() for each in (0, 0, 1)] == [[-1, -1, 1, 0], [-1, -1, 1, 1], [1, 0, 0, 1]]
    assert not env.reset()[0].any()


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_it_is_a_gymnasium_environment_that_stable_baselines_trains_on():
    from stable_baselines3 import PPO

    check_env(make_env("Pong", pruned=True, render_mode="rgb_array"))
    assert PPO("MlpPolicy", make_env("Pong", pruned=True), n_steps=64, device="cpu").learn(128).num_timesteps == 128


def rollout(workers):
    with contextlib.closing(VectorEnv(make_focus("Boxing", pruned=True), 3, workers)) as envs:
        envs.reset(seed=1)
        return np.stack([envs.step(each)[0] for each in np.random.default_rng(0).integers(18, size=(40, 3))])


@pytest.mark.parametrize(
    "method", [each for each in ("fork", "spawn") if each in multiprocessing.get_all_start_methods()]
)
def test_workers_change_nothing(method, monkeypatch):
    monkeypatch.setattr(relations, "multiprocessing", multiprocessing.get_context(method))
    np.testing.assert_array_equal(rollout(workers=2), rollout(workers=1))


def test_a_dead_worker_is_an_error():
    with contextlib.closing(VectorEnv(make_focus("Pong", pruned=True), 2, 2)) as envs:
        envs.reset(seed=0)
        envs.processes[0].kill()
        with pytest.raises(ChildProcessError):
            envs.step(np.zeros(2, int))


@pytest.mark.parametrize("limit, flags", [(108_000, (True, False)), (400, (False, True))])
def test_both_endings_and_the_same_step_reset(limit, flags, monkeypatch):
    class Limited(relations.ale_py.ALEInterface):
        def setInt(self, key, value):
            super().setInt(key, limit if key == "max_num_frames_per_episode" else value)

    monkeypatch.setattr(relations.ale_py, "ALEInterface", Limited)
    envs = VectorEnv(make_focus("Pong", pruned=True), 1)
    first, _ = envs.reset(seed=0)
    while not (step := envs.step(np.zeros(1, int)))[4]["_final_obs"][0]:
        pass
    assert (step[2][0], step[3][0]) == flags
    assert (step[0] == first).all() and (step[4]["final_obs"] != first).any()


def test_focus_files_as_people_save_them(tmp_path):
    path = tmp_path / "focus.toml"
    path.write_bytes(
        b'\xef\xbb\xbfObjects = ["player", "BALL"]\r\n\r\nrelations = ["y", "DY( Player, ball )"]\r\nactions = ["noop"]'
    )
    assert make_focus("Pong", focus=path) == Focus("Pong", ["y(Player)", "y(Ball)", "dy(Player,Ball)"], ["NOOP"])


@pytest.mark.parametrize(
    "text, message",
    [
        ('relations = ["distanse(Player,Ball)"]', "nearest are distance"),
        ('relations = ["x(Bal)"]', "nearest are Ball"),
        ('relations = ["dx(Ball)"]', "takes 2"),
        ('relations = ["x(Ball)"]\nactions = ["RIHGT"]', "nearest are RIGHT"),
        ('relation = ["x(Ball)"]', "nearest are relations"),
        ('relations = "x"', "must be a list"),
        ('relations = ["x", "joy_x"]', "needs `objects`"),
        ("", "0 features"),
        ("relations = [", "focus.toml"),
    ],
)
def test_bad_focus_files(tmp_path, text, message):
    (tmp_path / "focus.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_focus("Pong", focus=tmp_path / "focus.toml")


def test_no_pruned_set_says_how_to_write_one():
    with pytest.raises(ValueError, match="python relations.py --game Tennis"):
        make_focus("Tennis", pruned=True)


def test_the_first_of_a_class_of_one_has_both_names():
    assert relations.parse("dy(chicken1, car1)", ["Chicken", "Car1", "Car2"]) == ("dy", ["Chicken", "Car1"])
    with pytest.raises(ValueError, match="unknown object 'Car'"):  # it might mean any of them
        relations.parse("y(Car)", ["Chicken", "Car1", "Car2"])


def test_scoring_gives_up_only_when_no_game_has_rewards():
    def steps_taken(game, patience):
        calls = []
        focus = relations.make_focus(game, pruned=True)
        returns = relations.score(focus, lambda x: calls.append(1) or np.zeros(len(x), int), 1, 1, patience=patience)
        return len(calls), returns

    assert steps_taken("Bowling", 100) == (100, [0])  # without FIRE, the ball is never thrown
    assert steps_taken("Pong", 100) == steps_taken("Pong", np.inf)
