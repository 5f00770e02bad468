"""Four controlled outcomes at a boundary, and the arithmetic of one budget. Nothing waits."""

from stopcard import CancellationSource, CancellationToken, DeadlineBudget, StopReport, observe
from stopcard.testing import ManualClock


def run(scenario: str) -> StopReport[str]:
    with CancellationSource() as caller, CancellationSource() as deadline:

        def operation(token: CancellationToken) -> str:
            if scenario in ("caller", "both"):
                caller.cancel()
            if scenario in ("deadline", "both"):
                deadline.cancel()
            token.check()
            return "ready"

        return observe(operation, caller=caller.token, deadline=deadline.token)


for scenario in ("none", "caller", "deadline", "both"):
    print(f"{scenario}: {run(scenario).kind}")

for spent_ms in (1500, 2500):
    clock = ManualClock()
    budget = DeadlineBudget(2, clock=clock)
    clock.advance(spent_ms / 1000)
    print(f"remaining after {spent_ms} ms: {budget.remaining * 1000:.0f} ms")
