from rl_core.rewards import Attempt, RewardConfig
from rl_core.rewards.records import Failure, Score
from rl_launch.tools.check.gold import GoldTrials


def test_a_time_out_is_not_hidden_by_a_form_that_earns_nothing():
    slow = Failure("timeout", "took too long")

    def judge(attempt):
        return slow if "boxed" in attempt.response else Score(0.0)

    trials = GoldTrials(RewardConfig(path="mine.py", function="score"), judge, lambda text: [])
    assert trials.best(Attempt("?", "", answer="4")).outcome == slow
