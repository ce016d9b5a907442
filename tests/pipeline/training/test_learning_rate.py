from types import SimpleNamespace

import pytest
import torch

from pipeline.training.handlers import learning_rate


def test_the_schedule_ends_within_the_minutes_and_across_an_interruption(monkeypatch):
    clock, end_times = SimpleNamespace(now=10.0), []
    monkeypatch.setattr(learning_rate, "time", SimpleNamespace(monotonic=lambda: clock.now))
    budget = learning_rate.Budget(max_minutes=2, max_epochs=None, samples_only=False, device="cpu")

    def run_steps(started, state, steps):
        schedule = learning_rate.LearningRateHandler(
            budget, torch.optim.SGD([torch.zeros(1)]), [SimpleNamespace(learning_rate=1.0)], started
        )
        schedule.reserved_seconds = 5
        if state:
            schedule.load_state_dict(state)
        schedule._set_deadline()
        while steps and not end_times:
            clock.now, steps = clock.now + 0.5, steps - 1
            schedule._update_progress(SimpleNamespace(terminate=lambda: end_times.append(schedule.seconds)))
        return schedule.state_dict()

    state = run_steps(0.0, None, 60)
    clock.now = 1010.0
    assert run_steps(1000.0, state, 1000)["step"] == pytest.approx(2 * (120 - 10 - 10 - 5), abs=1)
    assert end_times == [pytest.approx(115, abs=0.5)]


def test_each_stage_of_a_cascade_has_a_whole_schedule():
    budget = learning_rate.Budget(max_minutes=None, max_epochs=20, samples_only=False, device="cpu")
    optimizer, stages = torch.optim.SGD([torch.zeros(1)]), [SimpleNamespace(learning_rate=rate) for rate in (4.0, 1.0)]
    schedule, rates = learning_rate.LearningRateHandler(budget, optimizer, stages, 0.0), {True: [], False: []}
    for _ in range(budget.steps):
        schedule._set_learning_rate()
        rates[schedule.is_coarse].append(optimizer.param_groups[0]["lr"])
        schedule._update_progress(SimpleNamespace(terminate=lambda: None))
    for values, stage in zip(rates.values(), stages, strict=True):
        assert max(values) == pytest.approx(0.96 * stage.learning_rate)
        assert max(values[0], values[-1]) <= 0.01 * stage.learning_rate
