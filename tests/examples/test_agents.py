"""What docs/agents.md says, with the real libraries, a model on loopback and virtual time."""

import asyncio
import time
from threading import Timer

import pytest

from stopcard import (
    CancellationSource,
    DeadlineBudget,
    DeadlineExceeded,
    commit,
    guard,
    shield,
    time_limit,
)
from stopcard.integrations.executors import to_thread
from stopcard.patching import patch_blocking
from tests.examples.stand_ins import agent_libraries, stalling_model

with agent_libraries():
    from langchain_core.messages import AIMessage
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from mcp import Client
    from mcp.server.mcpserver import MCPServer
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.models.test import TestModel as CallsEachTool
    from pydantic_ai.providers.openai import OpenAIProvider

CHAT, QUESTION = {"configurable": {"thread_id": "1"}}, {"messages": ["A story?"]}


@pytest.fixture(autouse=True)
def patched(virtual_time):
    with agent_libraries(), patch_blocking():
        yield


@pytest.fixture
def model():
    with stalling_model() as server:
        yield server


def stop(work, by):
    """Run `work()` until the stop button, the deadline or its own idle limit, each after 5 s."""
    if by == "idle limit":  # with no budget around, whose error would stop what is left
        with pytest.raises(DeadlineExceeded, match="idle limit"):
            work()
        return
    button = CancellationSource()
    if by == "button":
        Timer(5, button.cancel).start()
    report = DeadlineBudget(5 if by == "deadline" else 60, caller=button.token).run(
        lambda _: work()
    )
    kind = "caller-requested" if by == "button" else "deadline-requested"
    assert (report.kind, report.elapsed) == (kind, 5)


def idle(by):
    return 5 if by == "idle limit" else None


def hang() -> str:
    """A tool that blocks."""
    time.sleep(600)
    return "late"


def graph_of(**nodes):
    steps = StateGraph(MessagesState).add_sequence(list(nodes.items()))
    return steps.add_edge(START, next(iter(nodes))).compile(checkpointer=InMemorySaver())


def saved(graph):
    state = graph.get_state(CHAT)
    return [message.content for message in state.values["messages"]], state.next


def says(text):
    return lambda state: {"messages": [("ai", text)]}


def asks(model):
    chat = ChatOpenAI(model="writer", base_url=model.url, api_key="fake")
    return lambda state: {"messages": [chat.invoke(state["messages"])]}


@pytest.mark.parametrize("by", ["button", "idle limit"])
@pytest.mark.parametrize("form", ["stream", "astream"])
def test_a_graphs_stream_stops_and_keeps_only_the_finished_steps(model, form, by):
    graph, words = graph_of(research=says("notes"), write=asks(model)), []
    stream = getattr(graph, form)(QUESTION, CHAT, stream_mode="messages")

    def read():
        words.extend(chunk.content for chunk, _ in guard(stream, idle=idle(by)))

    async def read_async():
        async for chunk, _ in guard(stream, idle=idle(by)):
            words.append(chunk.content)

    stop(read if form == "stream" else lambda: asyncio.run(read_async()), by)
    assert (words, saved(graph)) == (["Once", " upon"], (["A story?", "notes"], ("write",)))
    assert model.hung_up.acquire(timeout=60)


@pytest.mark.parametrize("form", ["invoke", "ainvoke"])
def test_parallel_nodes_stop_and_hang_up(model, form):
    steps = StateGraph(MessagesState)
    for name in ("one", "other"):
        steps.add_node(name, asks(model)).add_edge(START, name)
    graph = steps.compile()
    if form == "invoke":
        stop(lambda: graph.invoke(QUESTION), "deadline")
    else:
        stop(lambda: asyncio.run(graph.ainvoke(QUESTION)), "deadline")
    assert model.hung_up.acquire(timeout=60) and model.hung_up.acquire(timeout=60)


@pytest.mark.parametrize("by", ["button", "deadline"])
def test_a_stopped_tool_leaves_its_call_with_no_result_and_runs_again_on_resuming(by):
    def search() -> str:
        """Hangs the first time."""
        runs.append(None)
        return hang() if len(runs) == 1 else "found"

    runs, call = [], AIMessage("calling", tool_calls=[{"name": "search", "args": {}, "id": "1"}])
    tools = ToolNode([search], handle_tool_errors=True)
    graph = graph_of(plan=lambda state: {"messages": [call]}, tools=tools)
    stop(lambda: graph.invoke(QUESTION, CHAT), by)
    assert saved(graph) == (["A story?", "calling"], ("tools",))
    graph.invoke(None, CHAT)
    assert saved(graph) == (["A story?", "calling", "found"], ())


@pytest.mark.parametrize("by", ["button", "deadline"])
def test_a_budget_leaves_time_to_save_a_step_that_has_committed(by):
    def pay(state):
        with commit("charge", grace=30):
            button.cancel()
            time.sleep(10)
        return {"messages": [("ai", "paid")]}

    graph, button = graph_of(pay=pay, write=lambda state: hang()), CancellationSource()
    budget = DeadlineBudget(600, caller=button.token) if by == "button" else DeadlineBudget(5)
    assert not budget.run(lambda _: graph.invoke(QUESTION, CHAT))
    assert saved(graph) == (["A story?", "paid"], ("write",))


@pytest.mark.parametrize("by", ["button", "deadline"])
def test_a_graph_that_saves_only_at_its_exit_saves_after_a_stop(by):
    graph = graph_of(research=says("notes"), write=lambda state: hang())
    stop(lambda: graph.invoke(QUESTION, CHAT, durability="exit"), by)
    assert saved(graph) == (["A story?", "notes"], ("write",))


def agent_of(model):
    provider = OpenAIProvider(base_url=model.url, api_key="fake")
    return Agent(OpenAIChatModel("writer", provider=provider))


@pytest.mark.parametrize("by", ["button", "idle limit"])
def test_an_agents_stream_stops_and_hangs_up(model, by):
    async def read():
        async with agent.run_stream("A story?") as result:
            async for text in guard(result.stream_text(debounce_by=None), idle=idle(by)):
                texts.append(text)

    agent, texts = agent_of(model), []
    stop(lambda: asyncio.run(read()), by)
    assert texts[-1] == "Once upon" and model.hung_up.acquire(timeout=60)


def test_an_agents_run_stops_and_hangs_up(model):
    agent = agent_of(model)
    stop(lambda: asyncio.run(agent.run("A story?")), "deadline")
    assert model.hung_up.acquire(timeout=60)


def test_run_sync_stops_in_a_blocking_tool():
    with asyncio.Runner():  # closes the loop, which `run_sync` would leave open
        stop(lambda: Agent(CallsEachTool(), tools=[hang]).run_sync("A story?"), "button")


async def wait_for(call, seconds):
    """A client that gives up, and knows nothing of stopcard."""
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call, seconds)


def test_an_mcp_tool_stops_for_its_client_or_its_limit_and_a_plain_one_runs_on(virtual_time):
    server, lasted = MCPServer("reports", log_level="CRITICAL"), []

    @server.tool()
    def plain() -> str:
        began = virtual_time.elapsed
        try:
            return hang()
        finally:
            lasted.append(round(virtual_time.elapsed - began))

    @server.tool()
    @time_limit(30)
    async def limited() -> str:
        return await to_thread(plain)

    async def main():
        async with Client(server, mode="legacy") as client:  # which sends real messages
            await wait_for(client.call_tool("limited"), 5)
            assert (await client.call_tool("limited")).is_error
            await wait_for(client.call_tool("plain"), 5)
            await asyncio.sleep(600)

    asyncio.run(main())
    assert lasted == [5, 30, 600]


def test_a_shield_keeps_the_callers_stop_out_of_a_server_in_the_same_process():
    server = MCPServer("reports", log_level="CRITICAL")

    @server.tool()
    async def build() -> str:
        with shield(None), time_limit(30):
            return await to_thread(hang)

    async def main():
        async with Client(server, mode="legacy") as client:
            with pytest.raises(DeadlineExceeded), time_limit(5):
                await client.call_tool("build")
            assert (await client.call_tool("build")).is_error

    asyncio.run(main())
