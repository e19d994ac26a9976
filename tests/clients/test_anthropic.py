"""Anthropic's own package, with every response checked against its types."""

from typing import cast

import anthropic
import pytest
from anthropic.types import MessageParam, ToolParam, ToolResultBlockParam
from anthropic.types.shared import ErrorResponse

from conftest import Door
from questions import CAPITAL, FORECAST, MODEL, TOO_LONG, WEATHER, Capital, Weather


@pytest.fixture
def client(door: Door) -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=door.url,
        api_key=door.key,
        http_client=door.http_client(),
        max_retries=0,
        _strict_response_validation=True,
    )


def asking(text: str) -> list[MessageParam]:
    return [{"role": "user", "content": text}]


def test_message_and_its_count(client: anthropic.Anthropic) -> None:
    message = client.messages.create(model=MODEL, max_tokens=12, messages=asking(CAPITAL))
    [block] = message.content
    assert block.type == "text"
    assert "Paris" in block.text
    count = client.beta.messages.count_tokens(
        model=MODEL, messages=[{"role": "user", "content": CAPITAL}]
    )
    usage = message.usage
    assert count.input_tokens == usage.input_tokens + (usage.cache_read_input_tokens or 0)


def test_stream_from_a_prefill_to_a_stop_sequence(client: anthropic.Anthropic) -> None:
    prefill: MessageParam = {"role": "assistant", "content": "The capital of France is"}
    with client.messages.stream(
        model=MODEL, max_tokens=12, messages=[*asking(CAPITAL), prefill], stop_sequences=["."]
    ) as stream:
        assert "".join(stream.text_stream) == " Paris"
        message = stream.get_final_message()
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")


def test_thinking(client: anthropic.Anthropic) -> None:
    with client.messages.stream(
        model=MODEL,
        max_tokens=16,
        messages=asking(CAPITAL),
        thinking={"type": "enabled", "budget_tokens": 4},
        output_config={"effort": "low"},
    ) as stream:
        message = stream.get_final_message()
    thought = message.content[0]
    assert thought.type == "thinking"
    assert thought.thinking
    assert thought.signature
    assert [block.type for block in message.content[1:]] == ["text"]


def test_tool_call_and_its_round_trip(client: anthropic.Anthropic) -> None:
    tools: list[ToolParam] = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    messages = asking(WEATHER)
    with client.messages.stream(
        model=MODEL,
        max_tokens=100,
        messages=messages,
        tools=tools,
        tool_choice={"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    ) as stream:
        message = stream.get_final_message()
    [call] = message.content
    assert call.type == "tool_use"
    assert (message.stop_reason, call.input) == ("tool_use", {"city": "Paris"})

    result = ToolResultBlockParam(type="tool_result", tool_use_id=call.id, content=FORECAST)
    messages.append(cast(MessageParam, message.model_dump(include={"role", "content"})))
    messages.append({"role": "user", "content": [result]})
    answer = client.messages.create(
        model=MODEL, max_tokens=8, messages=messages, tools=tools, tool_choice={"type": "none"}
    )
    assert [block.type for block in answer.content] == ["text"]


def test_schema(client: anthropic.Anthropic) -> None:
    message = client.messages.parse(
        model=MODEL, max_tokens=100, messages=asking(CAPITAL), output_format=Capital
    )
    assert isinstance(message.parsed_output, Capital)


def test_models(client: anthropic.Anthropic) -> None:
    assert MODEL in [model.id for model in client.models.list()]
    assert client.models.retrieve("org/smol:q8").id == "org/smol:q8"


def test_errors(client: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        client.messages.create(model=MODEL, max_tokens=1, messages=asking(TOO_LONG), stream=True)
    assert ErrorResponse.model_validate(refused.value.body).error.type == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError) as unknown:
        client.models.retrieve("unknown")
    assert ErrorResponse.model_validate(unknown.value.body).error.type == "not_found_error"


@pytest.mark.parametrize("door", ["tcp"], indirect=True)
def test_wrong_key(client: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.create(
            model=MODEL, max_tokens=1, messages=asking(CAPITAL)
        )
    assert ErrorResponse.model_validate(refused.value.body).error.type == "authentication_error"
