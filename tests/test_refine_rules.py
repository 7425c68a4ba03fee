import json
import math
import random
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import FIXTURES, PRETRAINED, results, run_here

import refine_rules
import relations
import rules
from refine_rules import Args, Candidate, Game, Population, Race

ACTIONS = rules.ACTIONS
STEERING = """# Mine.
game: Pong

[vertical]
# Meet the ball.
IF bounce_dy(Player,Ball) - 10 push_y > 10 THEN DOWN
IF bounce_dy(Player,Ball) - 10 push_y < -10 THEN UP
"""


def lists(text):
    return rules.from_text(text).lists


def returns(*totals, cut_off=False):
    result = relations.Returns(totals)
    result.lengths, result.cut_off = [1] * len(totals), np.broadcast_to(cut_off, len(totals)).tolist()
    return result


def is_plain(condition):
    """The definition in docs/refine_rules.md, written out apart from the code that makes conditions."""
    (first, weight), *others = condition.terms
    relation = first.split("(")[0]
    if condition.op in (rules.YES, rules.NO):
        return relation in relations.YES_NO and not others
    if weight != 1 or condition.value != int(condition.value) or len(others) > 1:
        return False
    for feature, multiple in others:
        place = re.fullmatch(r"(?:d|gap_d|bounce_d)?([xy])", relation)
        motion = re.fullmatch(r"(?:v|push_)([xy])", feature.split("(")[0].replace("heading", "vx"))
        if not (place and motion and place[1] == motion[1] and 2 * multiple == int(2 * multiple)):
            return False
    return True


def assert_plain(policy):
    assert all(len(rule.conditions) <= 3 for rule in rules.all_rules(policy))
    assert all(map(is_plain, rules.all_conditions(policy)))


def population_of(*games):
    """From pairs of a policy and its returns."""
    population = Population()
    for policy, totals in games:
        for total in totals:
            population.add(Candidate(policy, family=0), total)
    return population


def games_of(population):
    return {policy: member.returns for policy, member in population.members.items()}


@pytest.fixture
def small(monkeypatch):
    """A few short games at a time."""
    for name, value in dict(EMULATORS=3, REPLAYS=1, FIRST_GAMES=1, HEATS=(80,), SAMPLE=200, TRIAL_GAMES=1).items():
        monkeypatch.setattr(refine_rules, name, value)
    monkeypatch.setattr(relations.tracker, "MAX_FRAMES", 4 * 170)


# ---- The mathematics ----


def test_the_population_by_hand():
    one, other, stalling = lists("OTHERWISE UP"), lists("IF x > 1 THEN UP"), lists("OTHERWISE DOWN")
    population = population_of((one, [8, 12, 8, 12]), (other, [11]), (stalling, [99]), ((), [-90]))
    population.ban(stalling)
    population.add(Candidate(stalling, family=0), 99)
    steady, lucky, idle = population.members.values()  # one stall is the end
    noise = math.sqrt(16 / 3)
    assert population.noise == pytest.approx(noise)
    assert population.bound(steady, -1) == pytest.approx(10 - 0.08 * noise - noise / 2)
    assert population.bound(lucky, 1) == pytest.approx(11 - 3 * 0.08 * noise + noise)  # a rule and two numbers
    assert population.ranking() == [steady, lucky, idle]  # one good game does not lead
    assert population.promising([]) is lucky
    assert population.promising([lucky] * 29) is steady  # thirty games are enough


def test_wild_returns_do_not_price_good_rules_out():
    good = lists("IF x > 1 THEN UP\n" * 5)
    population = population_of((lists("OTHERWISE UP"), [50]), (good, [1000, 1000, 1000, 1000, 46_250] * 2))
    assert population.price == pytest.approx(0.015 * (10_050 - 50))
    assert population.ranking()[0].lists == good


def test_a_safe_leader_is_not_played_again():
    population = population_of((lists("OTHERWISE UP"), [9, 11] * 15), (lists("OTHERWISE DOWN"), [7]))
    assert population.promising([]) is None


def test_a_gain_must_exceed_noise_and_a_cut_off_game_never_wins():
    given = returns(-2, 2, -2, 2)  # two of these differ by a standard error of the square root of 8/3, or 1.63
    assert refine_rules.clearly_better(returns(1.3, 5.3, 1.3, 5.3), given)
    assert not refine_rules.clearly_better(returns(1.2, 5.2, 1.2, 5.2), given)
    assert not refine_rules.clearly_better(returns(0, 0), returns(0, 0))
    assert not refine_rules.clearly_better(returns(9, 9, cut_off=True), given)
    assert not refine_rules.clearly_better(returns(-20, -20), returns(0, 0, cut_off=True))
    assert refine_rules.clearly_better(returns(5, 6), returns(0, 0, cut_off=True))


def test_advice_by_hand():
    network = SimpleNamespace(logits=lambda states: np.log([[0.9, 0.1], [0.7, 0.3]]))
    theirs = relations.Focus("Boxing", ["joy_x"], ["UPFIRE", "DOWN"])
    ours = relations.Focus("Boxing", ["joy_x"], ["UP", "DOWN", "UPFIRE", "LEFT"])
    worth = refine_rules.advice(network, theirs, ours, np.zeros((2, 1)))
    keen = 0.1 / (0.1 + 0.01)  # each chance is one standard deviation, of 0.1, from its mean
    assert worth == pytest.approx(keen * np.array([[1, -1, 2, 0], [-1, 1, -2, 0]]))


def mutations_in(objects, seed=0, controls=refine_rules.CONTROLS, **columns):
    """On random states, in which each object is there half of the time. `columns` fixes relations of them all."""
    words = refine_rules.vocabulary(objects)
    features = [word.feature for word in words]
    states = np.random.default_rng(seed).normal(0, 9, (50, len(features))).astype(np.float32)
    for column, feature in enumerate(features):
        states[:, column] = columns.get(feature.split("(")[0], states[:, column])
    problem = refine_rules.Problem(relations.Focus("Boxing", features, []), "Player", words, controls, None, (), "")
    mutations = refine_rules.Mutations(problem, random.Random(seed))
    mutations.look_at(states)
    return mutations


def test_no_word_stands_in_for_another():
    there = np.arange(50) % 2
    mutations = mutations_in(["Player", "Bar"], present=there, y=170 * there, width=8 * there)
    features = {word.feature for word in mutations.words}
    assert {"present(Bar)", "dx(Player,Bar)"} <= features
    assert not {"dy(Player,Bar)", "abs_dy(Player,Bar)", "y(Bar)", "width(Bar)"} & features


def test_a_shift_moves_the_aim_and_the_trigger_alike():
    text = "[vertical]\nIF y(Ball) > {} THEN DOWN\nIF y(Ball) < {} THEN UP\n[button]\nIF y(Ball) < {} THEN FIRE"
    mutations = mutations_in(["Player", "Ball"])
    mutations.attend(lists(text.format(4, -4, 5)))
    shifted = mutations.shift(lists(text.format(4, -4, 5)))
    step = int(shifted[0].rules[0].conditions[0].value) - 4
    assert step and shifted == lists(text.format(4 + step, -4 + step, 5 + step))


def test_facing_turns_only_when_the_object_is_behind():
    mutations = mutations_in(["Player", "Shark"])
    mutations.attend(())
    assert list(map(rules.rule_text, mutations.face((), "horizontal"))) == [
        "IF dx(Player,Shark) > 0 AND heading(Player) < 0 THEN RIGHT",
        "IF dx(Player,Shark) < 0 AND heading(Player) > 0 THEN LEFT",
    ]


def test_every_deletion():
    (whole,) = lists("IF a - 2 b > 0 AND c THEN UP\nIF d THEN DOWN\nOTHERWISE FIRE")
    found = ["; ".join(map(rules.rule_text, listed)) for listed in refine_rules.shortened(whole.rules)]
    assert found == [
        "IF d THEN DOWN; OTHERWISE FIRE",
        "IF a - 2 b > 0 AND c THEN UP; OTHERWISE FIRE",
        "IF a - 2 b > 0 AND c THEN UP; IF d THEN DOWN",
        "IF c THEN UP; IF d THEN DOWN; OTHERWISE FIRE",
        "IF a - 2 b > 0 THEN UP; IF d THEN DOWN; OTHERWISE FIRE",
        "IF a - 2 b > 0 AND c THEN UP; OTHERWISE DOWN",
        "IF a > 0 AND c THEN UP; IF d THEN DOWN; OTHERWISE FIRE",
    ]


def test_a_race_stops_the_worse_half_but_sets_no_standard_by_the_idle():
    race = Race(random.Random(0))

    def stopped(steps, total, rewarded_at):
        return race.falls_behind(Game(None, True, steps, total, rewarded_at))

    assert not stopped(450, -3, 440) and not stopped(450, -3, 440)  # nothing tells these apart
    assert not stopped(450, -1, 440)
    assert stopped(450, -9, 440)
    assert not stopped(449, -9, 440)  # between heats
    assert not stopped(450, 0, 0) and stopped(450, -5, 100)  # the idle are judged
    assert list(race.rivals[450]) == [-3, -3, -1, -9]
    race.finish(Game(None, True, 100, 7, 100))
    assert race.rivals[150][-1] == race.rivals[1350][-1] == 7
    assert not stopped(150, 0, 0)  # but not in the first heat


def test_half_of_those_that_tie_play_on():
    def stopped(seed):
        race = Race(random.Random(seed))
        race.rivals[150].extend([1, 5, 5, 5, 9])
        return race.falls_behind(Game(None, True, 150, 5, 150))

    assert 80 < sum(map(stopped, range(200))) < 120


def test_a_game_that_stalls_bans_its_policy():
    policy = lists("OTHERWISE UP")
    search = SimpleNamespace(population=population_of((policy, [5])), focus=SimpleNamespace(game="Tennis"))
    game = Game(Candidate(policy, family=0), racing=False, steps=1098, total=1, rewarded_at=100)
    assert not refine_rules.Search.is_over(search, game, 0, False)
    assert refine_rules.Search.is_over(search, game, 0, False)
    assert search.population.stalled == {policy} and not search.population.members


def test_an_endless_rally_ends_at_its_score():
    policy = lists("OTHERWISE UP")
    search = SimpleNamespace(population=Population(), focus=SimpleNamespace(game="Pong"))
    game = Game(Candidate(policy, family=0), racing=False, steps=3098, total=1, rewarded_at=100)
    assert not refine_rules.Search.is_over(search, game, 0, False)
    assert refine_rules.Search.is_over(search, game, 0, False)
    assert games_of(search.population) == {policy: [1]}


@pytest.mark.parametrize("text, opposite", [("> 3", "< 4"), ("< -3", "> -4"), (">= 2.5", "< 3")])
def test_negation_on_whole_numbers(text, opposite):
    assert refine_rules.negated(rules.parse_condition(f"x {text}")) == rules.parse_condition(f"x {opposite}")


@pytest.mark.parametrize("seed", range(5))
def test_mutations_stay_plain_and_readable(seed):
    controls = {"vertical": ["UP"], "horizontal": ["LEFT", "RIGHT"], "button": ["FIRE"]}
    mutations = mutations_in(["Player", "Ball", "Flag1", "Flag2"], seed, controls)
    features = mutations.problem.focus.features
    policy, met = mutations.fresh(), set()
    for _ in range(100):
        policy = mutations.mutate(policy)
        met.add(policy)
        assert all(map(is_plain, rules.all_conditions(policy)))
        assert "DOWN" not in {rule.action for rule in rules.all_rules(policy)}
        rules.check_lists(policy)
        states = mutations.states[:5]
        one_by_one = [rules.decide(policy, dict(zip(features, row, strict=True)), "Boxing", ACTIONS) for row in states]
        assert one_by_one == rules.Policy(rules.RuleFile({}, policy), features, list(ACTIONS))(states).tolist()
        assert lists(rules.to_text(rules.RuleFile({}, policy))) == policy
    assert len(met) > 75


# ---- Whole runs ----


def test_it_learns_to_return_the_ball(tmp_path, monkeypatch):
    for name, value in dict(EMULATORS=4, REPLAYS=1, FIRST_GAMES=1, HEATS=(150,), SAMPLE=500).items():
        monkeypatch.setattr(refine_rules, name, value)
    monkeypatch.setattr(relations.tracker, "MAX_FRAMES", 4 * 400)
    args = Args(policy=PRETRAINED / "Pong/agent.pt", total_timesteps=8000, max_rules=3, workers=1)
    population, figures = refine_rules.train(args, refine_rules.pose(args), tmp_path)
    assert np.mean(figures["curve"][-1]["returns"]) >= -2  # random play is at -9 by then
    for policy in population.members:
        assert_plain(policy)
        assert rules.size(policy)["rules"] <= 3


def test_a_search_obeys_the_user_reports_each_rule_and_resumes(tmp_path, small, capsys):
    limits = dict(without=("Enemy", "vy"), forbid=("fire",), max_rules=2, max_conditions=2)
    refine_rules.main(Args(game="pong", total_timesteps=2000, eval_episodes=1, workers=1, out=tmp_path, **limits))
    saved = results(tmp_path)
    file = rules.read(tmp_path / "rules.txt")
    assert rules.read(tmp_path / "rules.json") == file
    assert len(saved["parts"]) == saved["rules"] == capsys.readouterr().out.count("; without it, ") > 0
    assert sum(part["share"] for part in saved["parts"]) <= 1
    assert saved["steps"] > saved["curve"][-1]["steps"]  # the games that pruned the winner count too
    _, before, _ = refine_rules.load_search(tmp_path)
    for policy in before.members:
        assert not re.search("Enemy|vy|FIRE", rules.to_text(rules.RuleFile({}, policy)))
        assert all(refine_rules.extent(policy) <= [2, 2, 3])

    with pytest.raises(ValueError, match="max_rules = 2, which cannot change"):
        refine_rules.main(Args(resume=True, out=tmp_path, max_rules=3))
    refine_rules.main(Args(resume=True, out=tmp_path, total_timesteps=4000, eval_episodes=0, workers=1))
    _, after, figures = refine_rules.load_search(tmp_path)
    assert figures["steps"] >= 3700 and figures["curve"][: len(saved["curve"])] == saved["curve"]
    assert all(games_of(after)[policy][: len(games)] == games for policy, games in games_of(before).items())


def test_a_released_search_opens_and_goes_on(tmp_path, small):
    shutil.copy(FIXTURES / "refine_rules" / "search.json", tmp_path)
    written = json.loads((tmp_path / "search.json").read_text())
    _, population, _ = refine_rules.load_search(tmp_path)
    assert list(games_of(population).values()) == list(written["returns"].values()) != []
    steps = written["figures"]["steps"] + 1500
    refine_rules.main(Args(resume=True, out=tmp_path, total_timesteps=steps, workers=1))
    assert results(tmp_path)["steps"] > written["figures"]["steps"]


def test_workers_change_nothing(tmp_path, small):
    args = Args(game="Pong", total_timesteps=2000)
    problem = refine_rules.pose(args)
    one, two = (refine_rules.train(replace(args, workers=n), problem, tmp_path)[0] for n in (1, 2))
    assert games_of(one) == games_of(two) != {}


def test_your_rules_come_back_whole_unless_they_are_beaten(tmp_path, small, capsys):
    (tmp_path / "mine.txt").write_text(STEERING)
    out = tmp_path / "run"
    refine_rules.main(Args(policy=tmp_path / "mine.txt", total_timesteps=2000, eval_episodes=0, workers=1, out=out))
    assert (out / "rules.txt").read_text() == STEERING.replace("Pong\n", "Pong\nseed: 1\n")
    printed = capsys.readouterr().out
    assert "Your rules. Return" in printed and "The best found. Return" in printed
    _, population, _ = refine_rules.load_search(out)
    children = [policy for policy in population.members if rules.all_rules(policy) != rules.all_rules(lists(STEERING))]
    assert any(rule.comment == "Meet the ball." for policy in children for rule in rules.all_rules(policy))


@pytest.mark.parametrize(
    "given, found, winner",
    [
        (returns(0, 1), returns(8, 9), "UP"),
        (returns(0, 1), returns(8, 9, cut_off=True), "FIRE"),
        (returns(0, 1, cut_off=True), returns(8, 9, cut_off=True), "FIRE"),
        (returns(0, 1, cut_off=True), returns(8, 9, cut_off=[True, False]), "UP"),
        (returns(0, 9), returns(1, 9), "FIRE"),
        (returns(0, 0, cut_off=True), returns(-9, -8), "FIRE"),
    ],
)
def test_new_games_decide_whether_your_rules_are_beaten(given, found, winner):
    played = {lists("OTHERWISE FIRE"): given, lists("OTHERWISE UP"): found}
    population = population_of(*((policy, [0.0]) for policy in played))
    problem = SimpleNamespace(given=lists("OTHERWISE FIRE"), policy=played.get, score=lambda games, *_: games)
    assert refine_rules.choose_winner(Args(), problem, population) == (lists(f"OTHERWISE {winner}"), 4)


def test_only_rules_that_pay_their_price_stay():
    def score(policy, *_):
        pressed = {rule.action for rule in rules.all_rules(policy)}
        total = 10 * ("UP" in pressed) + 2 * ("DOWN" in pressed) - ("LEFT" in pressed)
        return returns(total, cut_off="FIRE" not in pressed)

    whole = lists("IF a > 0 THEN LEFT\nIF b > 0 THEN UP\nIF c > 0 THEN DOWN\nOTHERWISE FIRE")
    problem = SimpleNamespace(given=(), policy=lambda lists: lists, score=score)
    # A rule and its two numbers cost 3.
    winner, with_all, without, _ = refine_rules.prune(Args(), problem, whole, price=1)
    assert winner == lists("IF b > 0 THEN UP\nOTHERWISE FIRE")
    assert with_all == [10]
    assert without == [[0], [10]]  # but without FIRE, the game stalls
    problem.given = whole
    assert refine_rules.prune(Args(), problem, whole, price=1)[0] == whole


def test_the_best_of_each_smaller_size_is_saved(tmp_path):
    texts = ["OTHERWISE UP", "OTHERWISE DOWN", "IF joy_fire THEN UP\nOTHERWISE DOWN"]
    population = population_of(*((lists(text), [total]) for total, text in enumerate(texts)))
    problem = refine_rules.Problem(relations.Focus("Pong", [], []), "Player", [], {}, None, (), "")
    refine_rules.save_smaller(tmp_path, Args(), problem, population, lists(texts[2]))
    assert {path.name: rules.read(path).lists for path in tmp_path.glob("smaller/*")} == {
        "rules-1.txt": lists(texts[1])
    }


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "give --game, or a --policy"),
        (["--resume"], "--resume needs --out"),
        (["--game", "Pong", "--without", "Enemey"], "nearest are Enemy"),
        (["--game", "Pong", "--forbid", "UP", "DOWN", "FIRE"], "leave nothing"),
        (["--game", "Pong", "--max-rules", "0"], "--max-rules must be between"),
        (["--policy", "mine.txt", "--without", "Ball"], "mine.txt: line 6 uses what --without"),
        (["--policy", "long.txt"], "long.txt: it has over 400"),
        (["--resume", "--out", "."], "search.json is not a search"),
    ],
)
def test_bad_input_is_named_and_creates_nothing(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text(STEERING)
    (tmp_path / "long.txt").write_text("game: Pong\n" + "IF joy_x > 0 THEN UP\n" * 200)
    (tmp_path / "search.json").write_text(json.dumps({"format": 1}))
    with pytest.raises(SystemExit, match=message):
        run_here("refine_rules.py", *flags)
    assert len(list(tmp_path.iterdir())) == 3


# ---- The pretrained rules ----


@pytest.mark.parametrize("path", sorted(PRETRAINED.glob("*/rules.txt")), ids=lambda path: path.parent.name)
def test_the_pretrained_rules_are_plain_and_as_the_search_found_them(path):
    file = rules.read(path)
    assert_plain(file.lists)
    assert all(refine_rules.extent(file.lists) <= [12, 24, 3])
    assert rules.read(path.with_suffix(".json")) == file
    runs = (PRETRAINED.parent / "benchmarks" / "results").glob(f"plain-{path.parent.name.lower()}-*/rules.txt")
    assert rules.logic(file.lists) in [rules.logic(rules.read(run).lists) for run in runs]


@pytest.mark.parametrize("game, least", [("Boxing", 60), ("Bowling", 160), ("Freeway", 30), ("Skiing", -4000)])
def test_the_pretrained_rules_win(game, least):
    policy, focus, seed = relations.load_policy(PRETRAINED / game / "rules.txt")
    assert relations.score(focus, policy, 1, seed)[0] >= least
