import json

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, results
from torch import nn

import eclaire
import play
from eclaire import Condition, Rule


def corner_network():
    """Output 1 wins where x0 > 0.5 and x1 > 0.5. x2 is ignored."""
    network = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 2))
    values = [[-1.0, 0, 0], [0, -1, 0]], [0.5, 0.5], [[1000.0, 1000], [0, 0]], [0, 1e-3]
    network.load_state_dict(dict(zip(network.state_dict(), map(torch.tensor, values), strict=True)))
    return network


def extract(folder, network, states):
    torch.save(network.state_dict(), folder / "network.pt")
    np.save(folder / "states.npy", states)
    eclaire.main(eclaire.Args(folder / "network.pt", folder / "states.npy", out=folder / "out"))
    return json.loads((folder / "out/rules.json").read_text())


def test_it_recovers_a_known_rule(tmp_path):
    saved = extract(tmp_path, corner_network(), np.random.default_rng(0).random((3000, 3)))
    (rule,) = [rule for rule in saved["rules"] if rule["then"] == "y1"]
    assert sorted((*each["terms"], each["op"], round(each["value"], 2)) for each in rule["if"]) == [
        ("x0", ">", 0.5),
        ("x1", ">", 0.5),
    ]
    assert results(tmp_path / "out")["fidelity"] > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_the_saved_rules_have_the_reported_fidelity(tmp_path, seed):
    torch.manual_seed(seed)
    network, states = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3, bias=False)), 5 * torch.randn(1000, 4)
    saved = extract(tmp_path, network, states.numpy())
    agree = play.Rules(saved)(states[800:].numpy()) == network(states[800:]).argmax(1).numpy()
    assert agree.mean() == results(tmp_path / "out")["fidelity"] > 0.7
    confidences = [rule["confidence"] for rule in saved["rules"]]
    assert confidences == sorted(confidences, reverse=True)


def test_an_agents_rules_are_in_game_units(tmp_path):
    policy, focus, _ = play.load_policy(play.Args(policy=PRETRAINED / "Pong/agent.pt"))
    env = play.relations.Env(focus)
    states = [env.reset(seed=0)[0]]
    for _ in range(1499):
        states.append(env.step(policy(states[-1][None])[0])[0])
    np.save(tmp_path / "states.npy", states)
    eclaire.main(eclaire.Args(PRETRAINED / "Pong/agent.pt", tmp_path / "states.npy", out=tmp_path))
    rules, same, _ = play.load_policy(play.Args(policy=tmp_path / "rules.json"))
    held_out = np.array(states[1200:])
    assert same == focus and (rules(held_out) == policy(held_out)).mean() == results(tmp_path)["fidelity"]


def test_shortening_drops_only_the_needless_condition():
    needed, needless = Condition(0, True, 0), Condition(1, True, 0)
    assert eclaire.shorten({needed: 0b11110000, needless: 0b11001100}, 0b11110000, 0b11111111) == (
        (needed,),
        0b11110000,
    )
    assert eclaire.pessimistic_error(10, 10) == pytest.approx(0.455 / 10.455, abs=1e-4)


def test_substitution_multiplies_confidences():
    states = np.arange(100, dtype=np.float32)[:, None]
    rules = eclaire.substitute(Rule((Condition(0, False, -120),), 7, 0.5), -2 * states, states, eclaire.Args(None))
    assert rules == [Rule((Condition(0, True, 59.5),), 7, 0.5 * 41 / 42)]


@pytest.mark.parametrize("states, message", [(np.zeros((50, 4)), "of 3 features"), (np.full((50, 3), np.nan), "NaN")])
def test_bad_states_are_refused_before_any_work(tmp_path, states, message):
    with pytest.raises(ValueError, match=message):
        extract(tmp_path, corner_network(), states)
    assert not (tmp_path / "out").exists()


def test_other_layers_are_refused(tmp_path):
    with pytest.raises(ValueError, match="not a chain of Linear"):
        extract(tmp_path, nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2)), np.zeros((50, 3)))
