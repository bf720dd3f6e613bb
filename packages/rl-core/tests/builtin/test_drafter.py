"""What the drafter guesses, and how much it keeps."""

import numpy as np

from rl_core.builtin import drafter
from rl_core.builtin.drafter import QUANTILES, SKETCH_LOGITS, Drafter, PassCost, Stem

PROMPT, ROOMY = (1, 2, 3), PassCost(12, 3)


def tree_of(guesser, response, *, prompt=PROMPT, others=(), uniform=0.5, most=3, excluded=()):
    text = guesser.follow(prompt, response)
    (tree,) = guesser.propose([Stem(text, [uniform] * most, most, 1.0, excluded)], [text, *others])
    return tree


def guessed(*arguments, **settings):
    return [node.token for node in tree_of(*arguments, **settings).nodes[1:]]


def teach(guesser, response, quantiles):
    tree = tree_of(guesser, response, most=0)
    guesser.learn([tree], [[quantiles[0]]], np.array([quantiles]), np.zeros((1, SKETCH_LOGITS), np.float32))


def test_it_continues_the_prompt_its_own_text_and_a_sibling():
    guesser = Drafter(ROOMY)
    assert guessed(guesser, [20], prompt=(20, 21, 22, 23, 24)) == [21, 22, 23]
    assert guessed(guesser, [30, 31, 32, 33, 30]) == [31, 32, 33]
    assert guessed(guesser, [40], others=[guesser.follow(PROMPT, [40, 41, 42])]) == [41, 42]
    assert guessed(guesser, [40], others=[guesser.follow((9, 9), [40, 41, 42])]) == []


def test_the_longest_suffix_wins_and_excluded_tokens_are_skipped():
    response = [5, 6, 10, 7, 6, 11, 8, 6, 11, 5, 6]
    assert guessed(Drafter(ROOMY), response, most=1) == [10]
    assert guessed(Drafter(ROOMY), response, most=2, excluded={10})[0] == 11


def test_it_finds_the_responses_of_the_last_epoch_also_if_not_all_fit(monkeypatch):
    monkeypatch.setattr(drafter, "KEPT_TOKENS", 100)
    guesser, prompts = Drafter(ROOMY), [(100 + number,) for number in range(20)]
    for _ in range(2):
        for prompt in prompts:
            guesser.keep_response(prompt, [50, 51, 52, prompt[0] + 100])
    found = [guessed(guesser, [50], prompt=prompt) for prompt in prompts]
    assert found == [[51, 52, 200 + number] for number in range(7)] + [[]] * 13  # each takes 13 tokens


def test_the_position_s_number_picks_from_a_remembered_distribution():
    guesser = Drafter(ROOMY)
    teach(guesser, [60], np.where(QUANTILES < 0.7, 61, 62))
    assert [guessed(guesser, [60], uniform=number, most=1) for number in (0.3, 0.9)] == [[61], [62]]


def test_it_forgets_the_oldest_distributions(monkeypatch):
    monkeypatch.setattr(drafter, "KEPT_DISTRIBUTIONS", 8)
    guesser = Drafter(ROOMY)
    for token in range(100, 130):
        teach(guesser, [token], np.full(len(QUANTILES), token + 100))
    assert guessed(guesser, [127], most=1) == [227]
    assert 200 not in guessed(guesser, [100], most=10)


def test_drafts_grow_past_the_free_width_while_they_are_right_and_vanish_while_they_are_wrong():
    def last_size(is_right):
        guesser = Drafter(PassCost(4, 3))
        for start in range(1000, 20000, 100):
            tree = tree_of(guesser, [start], prompt=tuple(range(start, start + 40)), most=16)
            nodes = len(tree.nodes)
            drawn = [node.token + 1 for node in tree.nodes] if is_right else [0]
            quantiles = np.repeat([[node.token + 1] for node in tree.nodes], len(QUANTILES), 1)
            guesser.learn([tree], [drawn], quantiles, np.zeros((nodes, SKETCH_LOGITS), np.float32))
        return nodes

    assert last_size(is_right=True) > 8 and last_size(is_right=False) == 1
