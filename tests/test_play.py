import json

import numpy as np
import pytest
from conftest import PRETRAINED, results
from PIL import Image

import play

FEATURES, ACTIONS = ["dy(Player,Ball)", "vy(Player)"], ["NOOP", "RIGHT", "LEFT"]


def rule_file(rules, features=FEATURES):
    return {"format": 1, "game": "Pong", "features": features, "actions": ACTIONS, "default": "NOOP", "rules": rules}


def example():
    terms = {"dy(Player,Ball)": 1, "vy(Player)": -0.5}
    return rule_file([
        {"if": [{"terms": terms, "op": ">", "value": 6}], "then": "LEFT"},
        {"if": [{"terms": terms, "op": "<=", "value": -6}], "then": "RIGHT"},
    ])  # fmt: skip


def test_rules_by_hand():
    rules = play.Rules(example())
    assert rules(np.float32([[7, 0], [7, 2], [-6, 0], [0, -14]])).tolist() == [2, 0, 1, 2]
    assert rules.fired.tolist() == [2, 1, 1]
    assert rules.text(0, "Pong") == ["IF dy(Player,Ball) - 0.5 vy(Player) > 6", "THEN LEFT (down)"]
    assert rules.text(1, "Pong", np.float32([-8, 2]))[0] == "IF dy(Player,Ball)[-8] - 0.5 vy(Player)[2] <= -6"


@pytest.mark.parametrize("seed", range(20))
def test_the_exported_function_takes_the_same_actions(seed):
    rng, names = np.random.default_rng(seed), ["a", "b", "'] + exit() #\n"]

    def condition():
        terms = {str(name): rng.integers(-9, 9) / 10 for name in rng.permutation(names)[: rng.integers(1, 4)]}
        return {"terms": terms, "op": str(rng.choice([">", "<="])), "value": rng.integers(-9, 9) / 10}

    listed = [
        {"if": [condition() for _ in range(rng.integers(4))], "then": rng.choice(ACTIONS)} for _ in range(seed % 7)
    ]
    rules, module = play.Rules(json.loads(json.dumps(rule_file(listed, names)))), {}
    exec(play.export(rules), module)
    states = rng.integers(-3, 4, (300, 3)).astype(np.float32)  # small integers, so that sums land on thresholds
    assert [module["policy"](dict(zip(names, each, strict=True))) for each in states] == [
        ACTIONS[i] for i in rules(states)
    ]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"vy(Player)": -0.5}, "op": "<="', '"vy(Playr)": 1}, "op": "<="', r"rule 2: .* nearest are vy\(Player\)"),
        ('"then": "LEFT"', '"then": "LFET"', "rule 1: .* nearest are LEFT"),
        ('"<="', '"<"', 'rule 2: "op" is "<"'),
        ('"then": "LEFT"', '"than": "LEFT"', 'rule 1: "then" is missing; is "than"'),
        ('"value": 6', '"value": "6"', "rule 1: .* not a finite number"),
        ('"value": 6', '"value": NaN', "rule 1: .* not a finite number"),
        ('"value": 6', '"value": 6, "value": 7', '"value" is given twice'),
        ('"format": 1', '"format": 2', "format 2"),
        ("Ball", "Puck", "unknown object 'Puck'"),
        ("}]}", "},]}", "line 1"),
    ],
)
def test_a_bad_edit_names_the_rule_and_the_fix(tmp_path, old, new, message):
    (tmp_path / "rules.json").write_text(json.dumps(example()).replace(old, new))
    with pytest.raises(ValueError, match=message):
        play.load_policy(play.Args(policy=tmp_path / "rules.json"))


def test_rules_as_people_save_them_play_and_are_drawn(tmp_path, capsys):
    text = json.dumps(example(), indent=1).replace('"then": "LEFT"', '"then": "left"').replace("\n", "\r\n")
    (tmp_path / "Rules.JSON").write_bytes(text.encode("utf-8-sig"))
    extras = dict(gif=True, gif_steps=40, save_frames=2, export=tmp_path / "policy.py")
    play.main(play.Args(policy=tmp_path / "Rules.JSON", episodes=1, out=tmp_path, **extras))
    assert "THEN RIGHT (up)" in capsys.readouterr().out and -21 <= results(tmp_path)["returns"][0] <= 21
    assert Image.open(tmp_path / "play.gif").n_frames > 20
    frames = np.load(tmp_path / "frames.npz")
    assert frames["frames"].shape == (2, 4, 210, 160, 3) and "Ball" in frames["classes"]
    with pytest.raises(FileExistsError):
        play.main(play.Args(policy=tmp_path / "Rules.JSON", export=tmp_path / "policy.py", out=tmp_path / "again"))


@pytest.mark.parametrize("game, least", [("Pong", 17), ("Boxing", 80)])
@pytest.mark.parametrize("pixels", [False, True])
def test_the_pretrained_agents_win(tmp_path, game, least, pixels):
    detector = PRETRAINED / game if pixels else None
    play.main(play.Args(policy=PRETRAINED / game / "agent.pt", detector=detector, episodes=2, out=tmp_path))
    assert np.mean(results(tmp_path)["returns"]) >= least


def test_random_play_loses(tmp_path):
    play.main(play.Args(game="pong", episodes=2, out=tmp_path))
    assert np.mean(results(tmp_path)["returns"]) <= -18
