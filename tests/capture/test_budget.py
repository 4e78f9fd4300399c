from ppo_lab.capture.budget import RecaptureBudget


def rounds_until_spent(every, kind="act"):
    budget = RecaptureBudget()
    for number in range(1000):
        if number % every == 0:
            budget.spend(kind)
        if budget.is_spent("act"):
            return number + 1
        budget.next_round()
    return None


def test_the_fifth_change_in_a_row_spends_the_budget():
    """1 + 0.9 + 0.81 + 0.729 is 3.439, and the limit is 3.5."""
    assert rounds_until_spent(1) == rounds_until_spent(1, kind=None) == 5


def test_rare_changes_and_those_of_another_kind_never_do():
    """In the long run the count is 1 / (1 - 0.9^every): 3.69 for every third round, and 2.91 for every fourth."""
    assert rounds_until_spent(3) is not None
    assert rounds_until_spent(4) is rounds_until_spent(1, kind="update") is None
