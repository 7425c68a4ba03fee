import itertools
import re

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, results
from gymnasium.utils.env_checker import check_env

import nsrl_blocks as blocks
import ppo_scobot
from nsrl_blocks import BlocksWorld, arrange, lettered


def random_state(rng, count):
    return arrange(np.split(rng.permutation(count) + 1, np.flatnonzero(rng.random(count) < 0.4)))


def matrices(state, entities):
    return torch.from_numpy(blocks.ground("ON", state, entities))[None]


def test_moves():
    state = lettered("ab/c")
    assert blocks.move(state, 2, 3) == lettered("a/cb") and blocks.move(state, 2, 0) == lettered("a/b/c")
    for x, y in (1, 3), (3, 1), (0, 2), (2, 2), (3, 0), (2, 5):  # covered, onto covered, floor, itself, there, absent
        assert blocks.move(state, x, y) == state


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_returns_are_nlrls():
    env = BlocksWorld("UNSTACK", [lettered("abcd")])
    check_env(env)
    env.reset()
    assert [env.step(5 * x)[1:3] for x in (4, 3, 2, 0)] == [(-0.02, False)] * 3 + [(1, True)]
    env.reset()
    steps = [env.step(0) for _ in range(50)]
    assert sum(step[1] for step in steps) == pytest.approx(-0.98) and [step[3] for step in steps].index(True) == 49


@pytest.mark.parametrize("task", blocks.TABLE)
def test_the_search_agrees_with_value_iteration(task):
    def solved(state):
        on = blocks.ground(task, state, 6)[0]
        return {"UNSTACK": on[1:, 0].all(), "STACK": len(state) == 1, "ON": on[1, 2]}[task]

    distance = {state: 0 if solved(state) else 99 for state in blocks.all_states(5)}
    for _ in range(6):
        distance = {s: min(d, 1 + min(distance[each] for each in blocks.successors(s))) for s, d in distance.items()}
    assert len(distance) == 501 and distance == {state: blocks.fewest_moves(task, state) for state in distance}


@pytest.mark.parametrize("seed", range(10))
def test_proofs_count_the_groundings_of_the_printed_clause(seed):
    rng = np.random.default_rng(seed)
    state = random_state(rng, 4)
    above = {(x, y) for column in state for i, x in enumerate(column) for y in (0, *column[:i])}
    facts = {
        "On": {(x, y) for column in state for y, x in itertools.pairwise((0, *column))},
        "Top": {(column[-1],) for column in state}, "Floor": {(0,)}, "GoalOn": {(1, 2)},
        "Above": above, "Below": {(y, x) for x, y in above},
    }  # fmt: skip
    for _ in range(40):
        chain = tuple(rng.choice(list(blocks.ATOMS), rng.integers(1, 5)))
        atoms = re.findall(r"(\w+)\((.*?)\)", blocks.clause(chain).split("←")[1])
        variables, expected = ["X", "Y", *"ZWV"[: max(len(chain) - chain.count("Top") - 1, 0)]], np.zeros((5, 5))
        for values in itertools.product(range(5), repeat=len(variables)):
            bound = dict(zip(variables, values, strict=True))
            if values[0] != values[1] and set(chain) != {"Top"}:
                expected[values[:2]] += all(
                    tuple(map(bound.get, names.split(","))) in facts[name] for name, names in atoms
                )
        np.testing.assert_array_equal(blocks.proofs([chain], matrices(state, 5))[0, 0], expected, str(chain))


def test_kappa_is_the_weighted_sum_of_every_chain():
    torch.manual_seed(0)
    agent, state = blocks.Attention(), matrices(random_state(np.random.default_rng(0), 7), 8)
    rules = blocks.confident_rules(agent, state, count=3 + 9 + 27 + 81)
    assert rules.weights.sum().item() == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(blocks.multi_hop(state, *agent.attend(state)) * (1 - torch.eye(8)), rules(state))


def test_a_clause_reads_as_in_the_paper():
    assert blocks.clause(("Top", "GoalOn", "Top")) == "Move(X,Y) ← Top(X) ∧ GoalOn(X,Y) ∧ Top(Y)"


@pytest.mark.parametrize("task", blocks.TABLE)
def test_renaming_blocks_changes_nothing_under_chains(task):
    rng, (agent, _, _) = np.random.default_rng(0), blocks.load(PRETRAINED / f"blocks/{task}-chains.pt")
    for _ in range(10):
        state, names = matrices(random_state(rng, 9), 10), [0, *rng.permutation(9) + 1]
        torch.testing.assert_close(agent(state[:, :, names][..., names]), agent(state)[:, names][..., names])


def test_ppo_agrees_with_ppo_scobots():
    rng = np.random.default_rng(0)
    (rewards, values), last = rng.normal(size=(2, 30)), np.arange(30) % 10 == 9
    columns = (each[:, None] for each in (rewards, values, np.roll(values, -1), last, last))
    np.testing.assert_allclose(blocks.gae(rewards, values, last), ppo_scobot.gae(*columns, 0.99, 0.95)[:, 0])
    ratio, advantages = torch.tensor(rewards).exp(), torch.tensor(values)
    assert blocks.clipped_loss(ratio, advantages, 0.2) == ppo_scobot.clipped_loss(ratio, advantages, 0.2)


@pytest.mark.parametrize("reasoner", ["chains", "attention", "mlp"])
def test_it_learns_to_unstack(tmp_path, reasoner):
    blocks.main(blocks.Args(reasoner=reasoner, total_timesteps=50_000, episodes=30, out=tmp_path / "a"))
    assert results(tmp_path / "a")["returns"]["abcd"] > 0.8
    blocks.main(blocks.Args(load=tmp_path / "a/agent.pt", episodes=30, out=tmp_path / "b"))
    assert results(tmp_path / "a")["returns"] == results(tmp_path / "b")["returns"]


def test_it_solves_a_users_arrangement(tmp_path, capsys):
    blocks.main(blocks.Args(load=PRETRAINED / "blocks/ON-chains.pt", start="A, red, d / b, e", out=tmp_path))
    printed = capsys.readouterr().out
    assert re.search(r"4\. Move\(a,b\) +Move\(X,Y\) ←", printed) and "Solved in 4 moves" in printed


@pytest.mark.parametrize(
    "start, message",
    [("a,,b", "not a block"), ("a b", "not a block"), ("a,b/a", "twice"),
     ("a,c", "needs both"), ("a,b,c,d,e,f,g,h", "at most 7")],
)  # fmt: skip
def test_bad_starts(start, message):
    with pytest.raises(ValueError, match=message):
        blocks.parse_start(start, "ON", "attention")
