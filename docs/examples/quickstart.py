"""One request, four stages, one second for all of them. Four ways in which it can go."""

import asyncio

from stopcard import CancellationSource, DeadlineBudget, StopReport, sleep


def call(service: str, seconds: float) -> str:
    """Stands in for a network call. Like any stopcard wait, it listens to the current token."""
    sleep(seconds)
    return service


def home_page(profile_takes: float, orders_take: float, suggestions_take: float) -> StopReport[str]:
    def workflow(budget: DeadlineBudget) -> str:
        parts = []
        with budget.stage("profile"):
            parts.append(call("profile", profile_takes))
        with budget.stage("orders"):
            parts.append(call("orders", orders_take))
        # At most 0.3 s, and never the last 0.2 s. If that is too little, go on without.
        with budget.stage("suggestions", limit=0.3, reserve=0.2, optional=True):
            parts.append(call("suggestions", suggestions_take))
        with budget.stage("render"):
            return call(" + ".join(parts), 0.1)

    return DeadlineBudget(1.0, name="GET /home").run(workflow)


async def abandoned_home_page() -> StopReport[str]:
    async def workflow(budget: DeadlineBudget) -> str:
        with budget.stage("profile"):
            await asyncio.sleep(0.15)
        with budget.stage("orders"):
            await asyncio.sleep(60)  # knows nothing of stopcard, and is interrupted all the same
        return "profile + orders"

    client = CancellationSource()
    asyncio.get_running_loop().call_later(0.4, client.cancel, "client hung up")
    return await DeadlineBudget(1.0, caller=client.token, name="GET /home").run_async(workflow)


def show(heading: str, report: StopReport[str]) -> None:
    print(heading, "-" * len(heading), report.timeline(), sep="\n")
    print(f"page: {report.value if report else 'none'}\n")


if __name__ == "__main__":
    show("1. Everything answers in time", home_page(0.15, 0.2, 0.1))
    show("2. Suggestions are slow, and are dropped", home_page(0.15, 0.2, 60))
    show("3. The budget runs out in stage two", home_page(0.6, 60, 0.1))
    show("4. Under asyncio, the caller stops the request", asyncio.run(abandoned_home_page()))
