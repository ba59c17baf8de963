import itertools

import pytest

from fla.data.mix import taken_by, whose_turn
from fla.data.order import Order, Place

SIZE = 960


def tokens_of(phases):
    """The tokens of each sequence that the phases take, each phase being a length, a seed and a count."""
    place, found = Place(), []
    for length, seed, count in phases:
        order = Order(SIZE, length, seed, place.phases.get("a", ()))
        found += [set(range(n * length, (n + 1) * length)) for n in map(order.drawn, range(count))]
        place = place.after({"a": count}, length, seed)
    return found


def test_phases_of_one_length_and_seed_are_one_run():
    assert tokens_of([(8, 0, 50), (8, 0, 100), (8, 0, 7)]) == tokens_of([(8, 0, 157)])


@pytest.mark.parametrize(
    "phases",
    [
        [(8, 0, 50), (8, 1, 70)],
        [(8, 0, 50), (4, 0, 100), (4, 0, 10), (2, 5, 60)],
        [(16, 0, 10), (8, 0, 30), (4, 0, 140)],
    ],
)
def test_other_lengths_and_seeds_finish_the_epoch(phases):
    assert sorted(itertools.chain(*tokens_of(phases))) == list(range(SIZE))


def test_longer_sequences_avoid_what_the_last_epoch_had_and_then_begin_a_new_one():
    seen = set().union(*tokens_of([(8, 0, 140)])[120:])
    count = sum(seen.isdisjoint(range(start, start + 20)) for start in range(0, SIZE, 20))
    later = tokens_of([(8, 0, 140), (20, 0, count + 48)])[140:]
    assert count > 10 and len(set().union(*later[:count]) - seen) == 20 * count
    assert set().union(*later[count:]) == set(range(SIZE))


def test_the_counts_are_those_of_the_turns():
    weights, counts = [7, 3, 1, 9, 2], [0] * 5
    for turn in range(100):
        assert taken_by(turn, weights) == counts
        counts[whose_turn(turn, weights)[0]] += 1
