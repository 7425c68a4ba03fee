import json
import math
import signal
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, command, results

import ppo_scobot
import refine_rules
import relations
from refine_rules import Args, SoftRules


def soft(weights, actions, count=3):
    weights = torch.tensor(weights, dtype=torch.float32)
    used = weights != 0
    used[..., -1] = used.any(-1)
    return SoftRules(weights, used, torch.eye(count)[actions].log())


def inputs(rows, features, seed=0):
    x = torch.randn(rows, features + 1, generator=torch.Generator().manual_seed(seed))
    return x.index_fill(1, torch.tensor(features), 1)


def fake_arena(states, features, actions):
    arena = object.__new__(refine_rules.Arena)
    arena.states, arena.mean, arena.std = states, states.mean(0), states.std(0)
    arena.envs = SimpleNamespace(focus=relations.Focus("Pong", features, actions))
    return arena


def test_soft_rules_by_hand():
    # Rule 1 fires with chance 1/2 x 3/4, and rule 2, whose second condition is cut, with chance 1/4.
    rules = soft([[[1, 0, 0], [0, 1, 0]], [[0, -1, 0], [0, 0, 0]]], [0, 1, 2])
    x = torch.tensor([[0, math.log(3), 1]])
    assert rules.policy(rules.holds(x))[0].tolist() == pytest.approx([3 / 8, 5 / 32, 15 / 32], abs=1e-5)
    slopes = rules.slopes(x, torch.tensor([[1.0, 0, 0]]))[1][0]
    assert slopes.flatten().tolist() == pytest.approx([2, 4 / 3, 0, 0], rel=0.01)  # of log(a b): 1/a and 1/b


def test_natural_step_by_hand():
    # One threshold at even odds. Each row's score is ±1/2, and its advantage has the same sign.
    rules = SoftRules(torch.zeros(1, 1, 1), torch.ones(1, 1, 1, dtype=torch.bool), torch.eye(2).log())
    refine_rules.natural_step(rules, torch.ones(2, 1), torch.eye(2), torch.tensor([1.0, -1]), 2, size=0.01)
    assert rules.weights.item() == pytest.approx(0.5 / (1.3 / 4 + 0.02) * math.sqrt(0.04), rel=0.01)


def test_gae_is_ppos():
    rng = np.random.default_rng(0)
    rewards, values, ended = rng.normal(size=(9, 4)), rng.normal(size=(10, 4)), rng.random((9, 4)) < 0.2
    theirs = ppo_scobot.gae(rewards, values[:-1], values[1:], ended, np.zeros_like(ended), 0.9, 0.8)
    assert np.allclose(refine_rules.gae(*map(torch.from_numpy, (rewards, values, ended)), 0.9, 0.8), theirs)


def test_pruning_moves_a_cut_terms_weight_to_its_twin():
    x = inputs(4000, 3)
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    rules = soft([[[2, 2, 3, 0]]], [0, 1])
    refine_rules.prune(rules, x, rules.policy(rules.holds(x)).round(), None, numbers=3, terms=5)
    assert sorted(rules.weights[0, 0, :3].tolist()) == pytest.approx([0, 3, 4], abs=0.1)


@pytest.mark.parametrize("seed", range(8))
def test_pruning_meets_its_limits(seed):
    torch.manual_seed(seed)
    x, numbers = inputs(300, 8, seed), [2, 3, 9, 20][seed % 4]
    rules = soft(torch.randn(4, 3, 9).tolist(), [0, 1, 2, 0, 1])
    chosen = torch.eye(3)[torch.randint(3, (300,))]
    refine_rules.prune(rules, x, chosen, torch.randn(300) if seed > 3 else None, numbers, terms=3)
    terms = rules.used[..., :-1].sum(-1)
    assert 2 <= rules.used.sum() <= numbers and terms.max() <= 3 and len(rules.logits) == len(rules.weights) + 1
    assert torch.equal(terms > 0, rules.used[..., -1]) and rules.weights.isfinite().all()


def test_growth_and_gradients_find_the_feature_that_pays():
    rules, x = soft([[[1, 0, 0, 0]]], [0, 1], 2), inputs(4000, 3)
    torch.manual_seed(0)
    for step in range(40):
        first = torch.rand(4000) < rules.policy(rules.holds(x))[:, 0]
        reward = (first == (x[:, 0] - 2 * x[:, 2] > 0)).float()
        experience = x, torch.stack([first, ~first], 1).float(), (reward - reward.mean()) / reward.std()
        if step == 0:
            refine_rules.grow(rules, *experience, count=1)
        refine_rules.natural_step(rules, *experience, 4000, size=1e-3)
    assert rules.used[0, 0].tolist() == [True, False, True, True]
    assert (rules.weights[0, 0, 2] / rules.weights[0, 0, 0]).item() == pytest.approx(-2, abs=0.2)


@pytest.mark.parametrize("seed", range(10))
def test_softening_and_hardening_keep_the_decisions(seed, tmp_path):
    rng, features, actions = np.random.default_rng(seed), list("abcd"), ["NOOP", "LEFT", "RIGHT"]
    states = (rng.normal(size=(3000, 4)) * [1, 5, 40, 3] + [0, 10, 100, 0]).astype(np.float32)

    def condition():
        row = rng.normal(size=4) / states.std(0)
        value = float(np.quantile(states @ row, rng.uniform(0.2, 0.8)))
        return {"terms": dict(zip(features, row.tolist(), strict=True)), "op": rng.choice([">", "<="]), "value": value}

    header = {"format": 1, "features": features, "actions": actions}
    listed = [{"if": [condition() for _ in range(1 + i)], "then": actions[1 + i % 2]} for i in range(3)]
    before, arena = (
        relations.Rules(header | {"default": "NOOP", "rules": listed}),
        fake_arena(states, features, actions),
    )
    refine_rules.save(
        tmp_path / "r.json", header | refine_rules.harden(refine_rules.soften(before, arena), arena, False)
    )
    after = relations.Rules(json.loads((tmp_path / "r.json").read_text()))
    assert np.mean(after(states) == before(states)) > 0.99 and after.size() == before.size()
    assert all(len(repr(float(number))) <= 10 for number in [*after.weights.data, *after.values.flat])


def test_it_finds_rules_within_the_limits_that_box(tmp_path):
    settings = dict(max_rules=6, max_numbers=40, candidates=1, total_timesteps=70_000, eval_episodes=2)
    refine_rules.main(Args(PRETRAINED / "Boxing/agent.pt", out=tmp_path, **settings))
    rules, figures = relations.load_policy(tmp_path / "rules.json")[0], results(tmp_path)
    assert figures["rules"] == len(rules.rules) - 1 <= 6 and figures["numbers"] <= 40 and figures["steps"] > 70_000
    assert all(len(rule) <= 3 and all(len(terms) <= 5 for terms, _, _ in rule) for rule in rules.rules)
    assert np.mean(figures["returns"]) > 20  # random play scores 0


def test_an_interruption_leaves_rules(tmp_path):
    arguments = command("refine_rules.py", "--policy", PRETRAINED / "Pong/rules.json", "--out", tmp_path)
    arguments += ["--total-timesteps", "63000"]
    process = subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # background jobs ignore it
    )
    while process.poll() is None and not (tmp_path / "rules.json").exists():
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in process.communicate()[1] and process.returncode == 1
    given = relations.load_policy(PRETRAINED / "Pong/rules.json")[0]
    assert relations.load_policy(tmp_path / "rules.json")[0].rules == given.rules


def test_rules_too_large_to_tune_are_refused(tmp_path):
    with pytest.raises(ValueError, match="at most 1 rules"):
        refine_rules.main(Args(PRETRAINED / "Pong/rules.json", max_rules=1, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("game, least, most_rules, most_numbers", [("Pong", 17, 8, 40), ("Boxing", 80, 24, 200)])
@pytest.mark.parametrize("pixels", [False, True])
def test_the_pretrained_rules_are_short_and_win(game, least, most_rules, most_numbers, pixels):
    rules, focus, _ = relations.load_policy(
        PRETRAINED / game / "rules.json", None, PRETRAINED / game if pixels else None
    )
    assert rules.size()["rules"] <= most_rules and rules.size()["numbers"] <= most_numbers
    assert np.mean(relations.score(focus, rules, 2, seed=1)) >= least
