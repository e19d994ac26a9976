"""OpenAI's own package, with every response checked against its types."""

import math
from typing import Any, Literal, cast

import openai
import pytest
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import FunctionToolParam, ResponseInputParam

from conftest import Door
from questions import CAPITAL, FORECAST, MODEL, TOO_LONG, WEATHER, Capital, Weather


@pytest.fixture
def client(door: Door) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{door.url}/v1",
        api_key=door.key,
        http_client=door.http_client(),
        max_retries=0,
        _strict_response_validation=True,
    )


def asking(text: str) -> list[ChatCompletionMessageParam]:
    return [{"role": "user", "content": text}]


def test_chat(client: openai.OpenAI) -> None:
    answer = client.chat.completions.create(
        model=MODEL, messages=asking(CAPITAL), n=2, max_completion_tokens=12, logprobs=True
    )
    assert ["Paris" in (choice.message.content or "") for choice in answer.choices] == [True, True]


def test_chat_stream(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model=MODEL, messages=asking(CAPITAL), stop=".", stream_options={"include_usage": True}
    ) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        answer = stream.get_final_completion()
    assert "Paris" in text
    assert answer.choices[0].message.content == text
    assert answer.usage
    assert answer.usage.completion_tokens > 0


def test_chat_reasoning(client: openai.OpenAI) -> None:
    answer = client.chat.completions.create(
        model=MODEL, messages=asking(CAPITAL), reasoning_effort="low", max_completion_tokens=4
    )
    assert answer.choices[0].message.to_dict()["reasoning_content"]
    assert answer.usage
    assert answer.usage.completion_tokens_details
    assert answer.usage.completion_tokens_details.reasoning_tokens == 4


def test_chat_tool_call_and_its_round_trip(client: openai.OpenAI) -> None:
    messages, tools = asking(WEATHER), [openai.pydantic_function_tool(Weather)]
    with client.chat.completions.stream(
        model=MODEL,
        messages=messages,
        tools=tools,
        tool_choice={"type": "function", "function": {"name": "Weather"}},
        parallel_tool_calls=False,
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [call] = choice.message.tool_calls or []
    assert call.function.parsed_arguments == Weather(city="Paris")

    messages.append(cast(ChatCompletionMessageParam, choice.message.model_dump()))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": FORECAST})
    answer = client.chat.completions.create(
        model=MODEL, messages=messages, tools=tools, tool_choice="none", max_completion_tokens=8
    )
    assert answer.choices[0].message.content


def test_chat_schema(client: openai.OpenAI) -> None:
    answer = client.chat.completions.parse(
        model=MODEL, messages=asking(CAPITAL), response_format=Capital
    )
    assert isinstance(answer.choices[0].message.parsed, Capital)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completion(client: openai.OpenAI) -> None:
    answer = client.completions.create(model=MODEL, prompt="1, 2, 3,", max_tokens=2, logprobs=1)
    assert answer.choices[0].text == " 4"


def test_response(client: openai.OpenAI) -> None:
    response = client.responses.create(
        model=MODEL, instructions="Be brief.", input=CAPITAL, max_output_tokens=12, top_logprobs=1
    )
    assert "Paris" in response.output_text


@pytest.mark.parametrize("summary", [None, "auto"])
def test_response_stream_cut_in_its_reasoning(
    client: openai.OpenAI, summary: Literal["auto"] | None
) -> None:
    with client.responses.stream(
        model=MODEL,
        input=CAPITAL,
        reasoning={"effort": "low", "summary": summary},
        max_output_tokens=4,
    ) as stream:
        *_, last = stream
    assert last.type == "response.incomplete"
    [item] = last.response.output
    assert item.type == "reasoning"
    assert (bool(item.summary), bool(item.content)) == (bool(summary), not summary)


def test_response_tool_call_and_its_round_trip(client: openai.OpenAI) -> None:
    schema = Weather.model_json_schema()
    tools: list[FunctionToolParam] = [
        {"type": "function", "name": "weather", "parameters": schema, "strict": True}
    ]
    items: ResponseInputParam = [{"role": "user", "content": WEATHER}]
    with client.responses.stream(
        model=MODEL, input=items, tools=tools, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        [call] = stream.get_final_response().output
    assert call.type == "function_call"
    assert call.parsed_arguments == {"city": "Paris"}

    items.append(cast(Any, call.model_dump()))
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": FORECAST})
    response = client.responses.create(
        model=MODEL, input=items, tools=tools, tool_choice="none", max_output_tokens=8
    )
    assert response.output_text


def test_response_stream_with_a_schema(client: openai.OpenAI) -> None:
    with client.responses.stream(model=MODEL, input=CAPITAL, text_format=Capital) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert response.output_parsed == Capital.model_validate_json("".join(deltas))
    earlier = cast(Any, [item.model_dump(warnings=False) for item in response.output])
    again: ResponseInputParam = [{"role": "user", "content": CAPITAL}, *earlier]
    again.append({"role": "user", "content": "Thanks"})
    assert client.responses.create(model=MODEL, input=again, max_output_tokens=2).output_text


def test_embeddings(client: openai.OpenAI) -> None:
    texts = ["The cat sleeps.", "A kitten is asleep.", "SELECT id FROM users;"]
    floats = client.embeddings.create(model=MODEL, input=texts, encoding_format="float")
    cat, kitten, query = (each.embedding for each in floats.data)
    assert math.dist(cat, kitten) < math.dist(cat, query)

    # The package asks for base64, and then its own type does not hold until it has decoded that.
    client._strict_response_validation = False
    [short] = client.embeddings.create(model=MODEL, input=texts[0], dimensions=64).data
    length = math.hypot(*cat[:64])
    assert short.embedding == pytest.approx([value / length for value in cat[:64]], abs=0.03)


def test_models(client: openai.OpenAI) -> None:
    assert MODEL in [model.id for model in client.models.list()]
    assert client.models.retrieve("org/smol:q8").id == "org/smol:q8"


def test_errors(client: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model=MODEL, messages=asking(TOO_LONG), stream=True)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(model=MODEL, input=CAPITAL, previous_response_id="resp_1")
    assert refused.value.param == "previous_response_id"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("unknown")


@pytest.mark.parametrize("door", ["tcp"], indirect=True)
def test_wrong_key(client: openai.OpenAI) -> None:
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
