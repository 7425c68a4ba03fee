import errno
import functools
import importlib
import itertools
import json
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FIXTURES, PRETRAINED, ROOT, results, run_here
from gymnasium.utils.env_checker import check_env

import nsrl_blocks as blocks
import ppo_scobot
from nsrl_blocks import Args, BlocksWorld, arrange, lettered

ON_CHAINS = FIXTURES / "nsrl_blocks/chains.pt"
ON_AGENT = PRETRAINED / "blocks/ON-attention.pt"
TINY = dict(reasoner="mlp", total_timesteps=100, num_steps=50, episodes=2)


def random_state(rng, count):
    return arrange(np.split(rng.permutation(count) + 1, np.flatnonzero(rng.random(count) < 0.4)))


def matrices(state, entities):
    return torch.from_numpy(blocks.ground("ON", state, entities))[None]


# ---- The world ----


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
        distance = {s: min(d, 1 + min(distance[after] for after in blocks.successors(s))) for s, d in distance.items()}
    assert len(distance) == 501 and distance == {state: blocks.fewest_moves(task, state) for state in distance}


# ---- The reasoners ----


def rules(*lines):
    bodies, weights = zip(*(blocks.parse_rule(line, "ON") for line in lines), strict=True)
    return blocks.Rules(list(bodies), list(weights))


@pytest.mark.parametrize("seed", range(4))
def test_a_chains_product_counts_the_groundings_of_its_printed_clause(seed):
    rng = np.random.default_rng(seed)
    state = random_state(rng, 4)
    obs = matrices(state, 5)
    above = {(x, y) for column in state for i, x in enumerate(column) for y in (0, *column[:i])}
    facts = {
        "On": {(x, y) for column in state for y, x in itertools.pairwise((0, *column))},
        "Top": {(column[-1],) for column in state},
        "Floor": {(0,)},
        "GoalOn": {(1, 2)},
        "Above": above,
        "Below": {(y, x) for x, y in above},
    }
    for _ in range(30):
        chain = list(rng.choice(list(blocks.HOP_ATOMS), rng.integers(1, 5)))
        if set(chain) == {"Top"}:
            assert not rules(blocks.clause(blocks.chain_body(chain)))(obs).any()
            continue
        printed = blocks.clause(blocks.chain_body(chain))
        atoms = re.findall(r"(\w+)\((.*?)\)", printed.split("←")[1])
        variables = "XYZWV"[: len(chain) - chain.count("Top") + 1]
        expected = torch.zeros(5, 5)
        for values in itertools.product(range(5), repeat=len(variables)):
            bound = dict(zip(variables, values, strict=True))
            holds = all(tuple(map(bound.get, names.split(","))) in facts[name] for name, names in atoms)
            expected[values[:2]] += holds and bound["X"] != bound["Y"]
        product = functools.reduce(torch.matmul, [blocks.derive(obs)[name][0] for name in chain])
        assert torch.equal(blocks.without_diagonal(product), expected), chain
        unnamed = sum(not re.search(rf"\b{variable}\b", printed) for variable in variables)  # as between two Alls
        assert torch.equal(rules(f"1 {printed}")(obs)[0] * 5**unnamed, expected), chain


def by_hand():
    """3/4 on Top and 1/4 on On, and then On: only lengths 1 (0.4) and 2 (0.6) count."""
    on_predicates = torch.tensor([[[0.25, 0.75, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]]])
    return blocks.Attention(on_predicates, torch.tensor([[0.4, 0.6, 0, 0]]))


def test_kappa_by_hand():
    kappa = blocks.multi_hop(matrices(lettered("abc"), 4), by_hand())
    expected = [[0, 0, 0, 0], [0.1, 0, 0, 0], [0.15, 0.1, 0, 0], [0, 0.15, 0.1 + 0.45, 0.3]]
    torch.testing.assert_close(kappa[0], torch.tensor(expected))


def test_the_strongest_chain_and_the_entropy_by_hand():
    state, attention = matrices(lettered("abc"), 4), by_hand()
    assert blocks.strongest_chain(state, attention, 0, 3, 2) == ((blocks.TOP, blocks.ON), pytest.approx(0.45))
    assert blocks.strongest_chain(state, attention, 0, 2, 1) == ((blocks.ON,), pytest.approx(0.1))
    assert attention.on_chain((blocks.ON, blocks.ON)).item() == pytest.approx(0.15)
    assert attention.entropy().item() == pytest.approx(0.5623 + 0.6730, abs=1e-3)


def test_kappa_is_the_weighted_sum_of_every_chain():
    torch.manual_seed(0)
    agent, state = blocks.NSRL("ON", paper=True), matrices(random_state(np.random.default_rng(0), 7), 8)
    for weights in agent.parameters():
        weights.data.normal_(std=0.1)
    every = blocks.surest_rules(agent, state, count=3 + 9 + 27 + 81)
    assert every.weights.sum().item() == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(blocks.without_diagonal(blocks.multi_hop(state, agent.reasoner(state))), every(state))


def test_paper_has_the_papers_predicates_a_network_for_each_hop_and_v0_in_eq_11():
    agent, seen = blocks.NSRL("ON", paper=True), []
    state = matrices(lettered("abcd"), 8)
    agent.reasoner.over_paths.register_forward_pre_hook(lambda _, tokens: seen.extend(tokens))
    agent(state)
    assert agent.names == ["On", "Top", "GoalOn"]
    assert len({hop.first.linear1.weight.sum().item() for hop in agent.reasoner.over_predicates}) == 4
    assert seen[0].shape == (1, 5, 64) and torch.equal(seen[0][:, 0], state.flatten(2).mean(dim=1))


@pytest.mark.parametrize(
    "chain, body",
    [
        ("Top GoalOn Top", "Top(X) ∧ GoalOn(X,Y) ∧ Top(Y)"),
        ("Top Top On", "Top(X) ∧ On(X,Y)"),
        ("Top On Floor Floor", "Top(X) ∧ Floor(Y)"),
        ("Top Above Floor", "Top(X) ∧ Above(X,Z) ∧ Floor(Y)"),  # Above counts the height
    ],
)
def test_a_clause_has_no_idle_atoms(chain, body):
    short = blocks.without_idle_atoms(blocks.chain_body(chain.split()), "ON")
    assert blocks.clause(short) == f"Move(X,Y) ← {body} ∧ X ≠ Y"


def test_agreement_shares_a_tie():
    state = matrices(lettered("a/b/c"), 4)
    a_onto_b, any_two = rules("Move(X,Y) <- GoalOn(X,Y)"), rules("Move(X,Y) <- Top(X), Top(Y)")
    assert blocks.agreement(a_onto_b, a_onto_b, state) == blocks.agreement(any_two, any_two, state) == 1
    assert blocks.agreement(any_two, a_onto_b, state) == pytest.approx(1 / 6)
    assert blocks.agreement(rules("Move(X,Y) <- On(X,Y)"), a_onto_b, state) == 0


@pytest.mark.parametrize("task", blocks.TABLE)
def test_the_pretrained_agents_play_by_their_printed_rules(tmp_path, task):
    blocks.main(Args(load=PRETRAINED / f"blocks/{task}-attention.pt", episodes=5, out=tmp_path))
    figures = results(tmp_path)
    shares = [float(re.search(r"decides (.*)%", line)[1]) for line in figures["rules"]]
    assert figures["agreement"] >= 0.9 and sum(shares) == pytest.approx(100, abs=0.5)
    assert np.mean(list(figures["returns"].values())) > 0.88
    printed, shipped = blocks.load(tmp_path / "rules.txt"), blocks.load(PRETRAINED / f"blocks/{task}-rules.txt")
    assert printed[1:] == shipped[1:] == (task, "rules") and printed[0].bodies[0] == shipped[0].bodies[0]


# ---- Learning ----


def test_ppo_agrees_with_ppo_scobots():
    rng = np.random.default_rng(0)
    rewards, values = rng.normal(size=(2, 30, 1))
    last = np.arange(30)[:, None] % 10 == 9
    rollout = ppo_scobot.Rollout(None, None, rewards=rewards, terminated=last, truncated=last, died=last, next_obs=None)
    theirs = ppo_scobot.gae(rollout, values, np.roll(values, -1), 0.99, 0.95)
    np.testing.assert_allclose(blocks.gae(rewards[:, 0], values[:, 0], last[:, 0]), theirs[:, 0])
    ratio, advantages = torch.tensor(rewards).exp(), torch.tensor(values)
    assert blocks.clipped_loss(ratio, advantages, 0.2) == ppo_scobot.clipped_loss(ratio, advantages, 0.2)


def trained(args, out):
    run = blocks.start_run(args.task, args.reasoner, args, out)
    blocks.train(run, args.task, args, out)
    blocks.save(out / "agent.pt", run, args)
    return run.agent


def test_ppo_teaches_the_attention_a_rule_and_sharpens_it(tmp_path, monkeypatch):
    start = lettered("a/b/c")
    state = matrices(start, 8)
    monkeypatch.setattr(blocks, "training_starts", lambda *_, **__: [start])
    settings = dict(total_timesteps=1200, num_steps=100, learning_rate=1e-3, sharpen_coef=0.3)
    agent = trained(Args(task="ON", reasoner="attention", **settings), tmp_path)
    assert blocks.log_policy(agent, state)[0, 8 * blocks.A + blocks.B].exp() > 0.6
    assert agent.attention.entropy().item() < 3  # 9.7 when uniform
    assert "GoalOn" in blocks.clause(blocks.cause(agent, "ON", state, blocks.A, blocks.B)[0])
    assert torch.equal(blocks.load(tmp_path / "agent.pt")[0](state), agent(state))


@pytest.mark.parametrize("kind", ["attention", "mlp"])
def test_ppo_teaches_the_papers_head_and_the_mlp_a_plan(tmp_path, monkeypatch, kind):
    start = lettered("ab")
    state = matrices(start, 8)[:, :2]
    monkeypatch.setattr(blocks, "training_starts", lambda *_, **__: [start])
    settings = dict(total_timesteps=400, update_epochs=3, head_learning_rate=0.2, small_learning_rate=0.03)
    agent = trained(Args(task="UNSTACK", reasoner=kind, paper=True, **settings), tmp_path)
    assert blocks.log_policy(agent, state)[0, 8 * blocks.B + blocks.FLOOR].exp() > 0.5  # 1/9 at first
    assert torch.equal(blocks.load(tmp_path / "agent.pt")[0](state), agent(state))


def test_a_run_stopped_by_sigterm_resumes_with_its_settings_and_networks(tmp_path, monkeypatch):
    flags = ["--task", "ON", "--reasoner", "mlp", "--paper", "--num-steps", "50", "--episodes", "2"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Interrupted.*--resume"):
        patch.setattr("tqdm.tqdm.update", lambda *_: signal.raise_signal(signal.SIGTERM))
        run_here("nsrl_blocks.py", *flags, "--out", tmp_path)
    with pytest.raises(ValueError, match="trained with --task ON, which cannot change"):
        blocks.main(Args(resume=True, task="STACK", out=tmp_path))

    before = blocks.load_run(tmp_path / "agent.pt", Args(resume=True, out=tmp_path))
    run_here("nsrl_blocks.py", "--resume", "--total-timesteps", before.steps + 1, "--out", tmp_path)
    after = blocks.load_run(tmp_path / "agent.pt", Args(resume=True, out=tmp_path))
    figures = results(tmp_path)
    assert (figures["args"]["task"], figures["args"]["num_steps"], figures["steps"]) == ("ON", 50, after.steps)
    assert 0 < before.steps < after.steps
    for old, new in (before.agent, after.agent), (before.critic, after.critic):
        assert 0 < (new[1].weight - old[1].weight).abs().max() < 0.002  # a few of Adam's steps of 1e-4


def test_a_released_agent_cannot_be_resumed(tmp_path):
    (tmp_path / "agent.pt").write_bytes(ON_CHAINS.read_bytes())
    with pytest.raises(ValueError, match="is for --load and cannot be resumed"):
        Args(resume=True, out=tmp_path)


# ---- Arguments ----


def test_paper_is_a_preset_that_main_and_help_can_see(capsys):
    assert (Args(paper=True).num_steps, Args(paper=True, num_steps=7).num_steps, Args().num_steps) == (100, 7, 500)
    with pytest.raises(AttributeError):
        Args(num_step=7)
    with pytest.raises(SystemExit):
        run_here("nsrl_blocks.py", "--paper", "--help")
    assert "2000000" in capsys.readouterr().out


@pytest.mark.parametrize(
    "given, message",
    [
        (dict(load=ON_CHAINS, task="UNSTACK"), "is for --task ON, not UNSTACK"),
        (dict(load=ON_CHAINS, reasoner="attention"), "holds rules, not --reasoner attention"),
        (dict(goal="c,d", start="abcd"), "--goal needs --task ON"),
        (dict(task="ON", goal="c,d"), "and a --start"),
        (dict(task="ON", goal="c,c", start="abcd"), "two different blocks"),
        (dict(task="ON", goal="cd", start="abcd"), "two different blocks"),
        (dict(task="ON", goal="c,e", start="abcd"), "puts c on e, so --start needs both"),
        (dict(task="on"), "--task must be"),
        (dict(reasoner="chain"), "--reasoner must be"),
        (dict(num_steps=10**9, total_timesteps=10**9), "--num-steps must be between"),
        (dict(episodes=10**9), "--episodes must be between"),
        (dict(seed=-1), "--seed must be between"),
        (dict(learning_rate=float("nan")), "--learning-rate must be between"),
        (dict(total_timesteps=10), "at least one batch"),
    ],
)
def test_bad_arguments_create_nothing(tmp_path, given, message):
    with pytest.raises(ValueError, match=message):
        blocks.main(Args(out=tmp_path / "run", **given))
    assert not (tmp_path / "run").exists()


def test_it_solves_a_users_arrangement_with_paths_given_as_strings(tmp_path, capsys):
    blocks.main(Args(load=str(ON_CHAINS), task="ON", start="A, red, d / b, e", out=str(tmp_path)))
    printed = capsys.readouterr().out
    assert re.search(r"4\. Move\(a,b\)\s+Move\(X,Y\) ←", printed) and "Solved in 4 moves" in printed
    assert results(tmp_path)["args"]["reasoner"] == "rules"


def test_the_trace_shows_columns_bindings_and_proofs(tmp_path, capsys):
    (tmp_path / "rules.txt").write_text("task: UNSTACK\nMove(X,Y) <- Top(X) & Above(X,Z) & Floor(Y)")
    blocks.main(Args(load=tmp_path / "rules.txt", start="ab/c", out=tmp_path / "run"))
    lines = [line.removeprefix(blocks.INDENT) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:-1] == [
        "b",
        "a c",
        "---",
        "  1. Move(b,floor)",
        "Move(X,Y) ← Top(X) ∧ Above(X,Z) ∧ Floor(Y) ∧ X ≠ Y",
        "2 proofs:",
        "  X = b, Y = floor, Z = floor",
        "  X = b, Y = floor, Z = a",
        "a b c",
        "-----",
        "Solved in 1 moves; the optimum is 1.",
    ]


@pytest.mark.parametrize("agent", [ON_AGENT, PRETRAINED / "blocks/ON-rules.txt"], ids=["network", "rules"])
def test_another_goal(tmp_path, capsys, agent):
    blocks.main(Args(load=agent, start="a,c,d/b,e", goal="C, e", out=tmp_path))
    assert re.search(r"Move\(c,e\)\n.*GoalOn.*\n.*\n.*X = c, Y = e[^.]*Solved", capsys.readouterr().out)


def test_a_heads_moves_are_given_no_rule(tmp_path, capsys):
    blocks.main(Args(load=FIXTURES / "nsrl_blocks/attention.pt", start="abc", out=tmp_path))
    printed = capsys.readouterr().out
    assert "1. Move(" in printed and "←" not in printed


@pytest.mark.parametrize("task", blocks.TABLE)
def test_a_start_means_what_the_table_means(task):
    for row, _ in blocks.TABLE[task]:
        assert blocks.parse_start(row, task, "attention")[0] == lettered(row)


def test_the_tables_two_columns_take_two_moves(tmp_path, capsys):
    blocks.main(Args(load=PRETRAINED / "blocks/UNSTACK-rules.txt", start="ba/cd", out=tmp_path))
    assert "Solved in 2 moves" in capsys.readouterr().out
    figures = [results(tmp_path)[name]["ba/cd"] for name in ("returns", "optimal", "lengths", "cut_off")]
    assert figures == [0.96, 0.96, 3, 0]


@pytest.mark.parametrize(
    "start, columns",
    [
        ("BA / cd", [["b", "a"], ["c", "d"]]),
        ("b,a/c,d", [["b", "a"], ["c", "d"]]),
        ("red,blue/green", [["red", "blue"], ["green"]]),
        ("red,/blue", [["red"], ["blue"]]),
        ("b1/b2", [["b1"], ["b2"]]),
    ],
)
def test_both_notations(start, columns):
    assert blocks.split_start(start) == columns


@pytest.mark.parametrize(
    "start, message",
    [
        ("a,,b", "not a block"),
        ("a b", "not a block"),
        ("ab/", "not a block"),
        ("", "not a block"),
        ("a,b/a", "twice"),
        ("red/green", "longer names need a comma"),
        ("a,c", "needs both"),
        ("abcdefgh", "at most 7"),
    ],
)
def test_bad_starts(start, message):
    with pytest.raises(ValueError, match=message):
        blocks.parse_start(start, "ON", "attention")


def test_episodes_that_time_out_are_reported(tmp_path, capsys):
    (tmp_path / "idle.txt").write_text("task: UNSTACK\n100 Move(X,Y) <- On(X,Y)")  # each block to where it is
    blocks.main(Args(load=tmp_path / "idle.txt", episodes=3, out=tmp_path / "table"))
    assert re.search(r"abcd +-0\.980 ± 0\.000 +0\.940 +0\.939 +3\n", capsys.readouterr().out)
    assert (results(tmp_path / "table")["lengths"]["abcd"], results(tmp_path / "table")["cut_off"]["abcd"]) == (50, 3)
    blocks.main(Args(load=tmp_path / "idle.txt", start="ab", out=tmp_path / "start"))
    assert "cut off after 49 moves" in capsys.readouterr().out and results(tmp_path / "start")["cut_off"] == {"ab": 1}


# ---- Files ----


@pytest.mark.parametrize(
    "name, kind", [("attention", "attention"), ("mlp", "mlp"), ("chains", "rules"), ("format-2", "attention")]
)
def test_a_saved_agent_gives_the_scores_that_it_gave(name, kind):
    agent, *header = blocks.load(FIXTURES / f"nsrl_blocks/{name}.pt")
    expected = json.loads((FIXTURES / "nsrl_blocks/scores.json").read_text())[name]  # of Move(d, y) in acd/be
    assert header == ["ON", kind]
    assert agent(matrices(lettered("acd/be"), 8))[0, 4].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_released_rules_txt_plays_as_its_agent_did():
    written, _, _ = blocks.load(FIXTURES / "nsrl_blocks/chains.txt", "ON")
    states = blocks.sample_states("ON")
    torch.testing.assert_close(written(states), blocks.load(ON_CHAINS)[0](states))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_rules_as_people_type_them(tmp_path, encoding):
    typed = "# mine\r\n\r\n Task : on\r\n2.5 move(x, y) :- top(x) and GOALON(x,y), x != y.  # last\r\nMove(X,Y)←On(X,Y)"
    typed += " ∧ X =\u0338 Y"  # ≠ as two characters
    (tmp_path / "MINE.TXT").write_bytes(typed.encode(encoding))
    agent, task, _ = blocks.load(tmp_path / "MINE.TXT")
    assert (task, agent.weights.tolist()) == ("ON", [2.5, 10])
    assert agent.bodies == [(("Top", "X"), ("GoalOn", "XY")), (("On", "XY"),)]


@pytest.mark.parametrize(
    "text, message",
    [
        ("task: ON", "has no rules"),
        ("task: ON\n# caf\xe9", "not saved as UTF-8"),
        ("Move(X,Y) <- Top(X)", "must begin with task"),
        ("task: ON\nTop(X)", "line 2: a rule reads like"),
        ("task: ON\nMove(X,Y) <- Clear(X)", "Clear is no predicate"),
        ("task: STACK\nMove(X,Y) <- GoalOn(X,Y)", "GoalOn is no predicate"),
        ("task: ON\nMove(X,Y) <- On(X)", "On is written like On.X,Z."),
        ("task: ON\nMove(X,Y) <- On(X,floor)", "cannot read"),
        ("task: ON\nMove(X,Y) <- Above(X, a)", "a names a block"),
        ("task: ON\nMove(X,Y) <- not Top(X)", "no OR or NOT"),
        ("task: ON\n2000000 Move(X,Y) <- Top(X)", "a weight must be between"),
        ("task: ON\nMove(X,Y) <- On(X,Z) & Z != Y", "cannot read Z!=Y"),
        ("task: ON\nMove(X,Y) <- On(P,Q) & On(R,S)", "at most 5 variables"),
    ],
)
def test_bad_rules(tmp_path, text, message):
    (tmp_path / "rules.txt").write_text(text, "latin-1")
    with pytest.raises(ValueError, match=f"rules.txt.*{message}"):
        blocks.load(tmp_path / "rules.txt")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": 3}, "has format 3, and this release reads formats 1 and 2"),
        ({"format": "1"}, "has format '1', which is not a whole number"),
        ({"task": "JUGGLE"}, "is damaged"),
        ({"task": "STACK"}, "is damaged"),  # which has no GoalOn
        ({"chains": [("On",)]}, "is damaged"),
        ({"weights": {"weights": torch.full((4,), torch.nan)}}, "not finite"),
    ],
)
def test_a_bad_checkpoint_is_refused_for_its_cause(tmp_path, change, message):
    torch.save(torch.load(FIXTURES / "nsrl_blocks/chains.pt") | change, tmp_path / "agent.pt")
    with pytest.raises(ValueError, match=message):
        blocks.load(tmp_path / "agent.pt")


def test_a_damaged_file_is_told_from_one_of_another_kind(tmp_path):
    good = (FIXTURES / "nsrl_blocks/attention.pt").read_bytes()
    flipped = bytearray(good)
    flipped[-3000] ^= 1  # in the weights
    np.savez(tmp_path / "states.npz", np.zeros(3))
    for data, message in [
        (good[:1000], "is damaged"),
        (flipped, "is damaged"),
        (b"a,b\n1,2\n", "is not a checkpoint"),
        (b"GIF89a", "is not a checkpoint"),
        ((tmp_path / "states.npz").read_bytes(), "is not a checkpoint"),
        ((FIXTURES / "nsrl_montezuma/attention-ram.pt").read_bytes(), "is not a checkpoint"),
    ]:
        (tmp_path / "agent.pt").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            blocks.load(tmp_path / "agent.pt")


def test_a_folder_in_use_is_refused(tmp_path):
    with blocks.claim_folder(tmp_path), pytest.raises(ValueError, match="another run is writing"):
        blocks.main(Args(out=tmp_path, **TINY))


def test_after_a_full_disk_the_agent_is_kept_and_resumes(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    args = Args(out=tmp_path, **TINY)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(blocks, "save_results", full)
        blocks.main(args)
    kept, _, _ = blocks.load(tmp_path / "agent.pt")
    blocks.main(Args(resume=True, out=tmp_path))
    resumed, _, _ = blocks.load(tmp_path / "agent.pt")
    assert all(map(torch.equal, kept.parameters(), resumed.parameters())) and results(tmp_path)["steps"] >= 100


@pytest.mark.parametrize("platform, word", [("linux", "'my run/agent.pt'"), ("win32", '"my run/agent.pt"')])
def test_the_next_command_suits_the_shell(monkeypatch, platform, word):
    monkeypatch.setattr(sys, "platform", platform)
    assert blocks.quote(Path("my run/agent.pt")).replace("\\", "/") == word


def test_the_ablations(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    ablations = importlib.import_module("nsrl_ablations")
    monkeypatch.setattr(ablations, "LARGE_TRIES", 2)
    monkeypatch.setattr(ablations, "LARGE_SIZES", [12])
    blocks.main(Args(load=ON_AGENT, episodes=3, out=tmp_path / "network"))
    blocks.main(Args(load=ON_CHAINS, episodes=1, out=tmp_path / "rules"))
    ablations.main([tmp_path / "network", tmp_path / "rules"])
    figures = results(tmp_path / "network")
    assert figures["uniform_attention"]["returns"]["abcdefg"] < 0 < 0.8 < figures["rules_alone"]["returns"]["abcdefg"]
    assert figures["large"]["12"]["solved"] == 2
    assert results(tmp_path / "rules")["large"]["12"] == {"tried": 2, "solved": 2, "cut_off": 0, "extra_moves": 0}
