//! For any deltas that a worker may send, a client that follows a stream ends up with the whole
//! answer. Each API's client is played here, and checks the order of events as it goes.

use berth_protocol::{Answer, Delta, Finish, Logprob, TokenLogprobs, TokenUsage};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::transcript::Transcript;
use super::{ReplyWriter, SseStream};
use crate::reading::testing::fields;
use crate::{anthropic, openai, responses};

const TEXT: &str = "[a\"\\\\\n\r é€🦀]{1,3}";

fn prose() -> impl Strategy<Value = Delta> {
    let text = TEXT.prop_map(|text| {
        let chosen = Logprob {
            bytes: text.clone().into(),
            logprob: -0.5,
        };
        let top = vec![chosen.clone()];
        let logprobs = vec![TokenLogprobs { chosen, top }];
        Delta::Text { text, logprobs }
    });
    prop_oneof![text, TEXT.prop_map(Delta::Reasoning)]
}

/// Its arguments come a character at a time, or not at all, and prose may interrupt them.
fn call() -> impl Strategy<Value = Vec<Delta>> {
    let interruption = proptest::option::of((prose(), 1..12usize));
    (any::<u32>(), proptest::option::of(TEXT), interruption).prop_map(
        |(id, value, interruption)| {
            let mut deltas = vec![Delta::Call {
                id: id.to_string(),
                name: "f".into(),
            }];
            let arguments = value.map_or(String::new(), |value| json!({ "x": value }).to_string());
            deltas.extend(arguments.chars().map(|each| Delta::Arguments(each.into())));
            if let Some((prose, at)) = interruption {
                deltas.insert(at.min(deltas.len()), prose);
            }
            deltas
        },
    )
}

fn choice() -> impl Strategy<Value = Vec<Delta>> {
    let runs = vec(prop_oneof![vec(prose(), 1..4), call()], 0..5);
    (runs, 0..4, 0..6usize).prop_map(|(runs, ending, lost)| {
        let mut deltas = runs.concat();
        let finish = match ending {
            0 => Finish::End,
            1 => Finish::Stop("x".into()),
            2 => Finish::Calls,
            _ => {
                deltas.truncate(deltas.len().saturating_sub(lost));
                Finish::Length
            }
        };
        deltas.push(Delta::Finish(finish));
        deltas
    })
}

/// The events and the whole answer. The choices take turns, with a silence before each round.
fn write(writer: impl ReplyWriter, choices: &[Vec<Delta>]) -> (Vec<Value>, Value) {
    let mut stream = SseStream::new(writer, Transcript::new(choices.len() as u32, 9));
    stream.transcript.keeps_logprobs = true;
    for round in 0..choices.iter().map(Vec::len).max().unwrap() {
        stream.keep_alive();
        for (choice, deltas) in (0..).zip(choices) {
            if let Some(delta) = deltas.get(round).cloned() {
                stream.add(Ok(Answer::Delta { choice, delta }));
            }
        }
    }
    let usage = TokenUsage {
        prompt: 9,
        cached: 4,
        completion: 7,
        reasoning: 2,
    };
    stream.add(Ok(Answer::Done { usage }));
    let lines = stream.unsent.0.split(['\n', '\r']);
    let data =
        lines.filter_map(|line| line.strip_prefix("data: ").filter(|data| *data != "[DONE]"));
    let events = data
        .map(|data| serde_json::from_str(data).unwrap())
        .collect();
    (
        events,
        serde_json::from_str(&stream.writer.whole(&stream.transcript)).unwrap(),
    )
}

/// Strings and lists grow, items with an `index` are merged by it, and null changes nothing.
fn accumulate(into: &mut Value, delta: &Value) {
    match (into, delta) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => text.push_str(more),
        (into, Value::Object(fields)) => {
            for (name, value) in fields.iter().filter(|(name, _)| *name != "index") {
                let name = if name == "delta" { "message" } else { name };
                accumulate(&mut into[name], value);
            }
        }
        (Value::Array(items), Value::Array(more)) => {
            for item in more {
                let index = item["index"]
                    .as_u64()
                    .map_or(items.len(), |index| index as usize);
                if index == items.len() {
                    items.push(Value::Null);
                }
                accumulate(&mut items[index], item);
            }
        }
        (into, Value::Array(_)) => {
            *into = json!([]);
            accumulate(into, delta);
        }
        (into, _) => *into = delta.clone(),
    }
}

fn index(event: &Value, name: &str) -> usize {
    event[name].as_u64().unwrap() as usize
}

fn follow_response(events: &[Value]) -> Value {
    let (mut output, mut open) = (Vec::<Value>::new(), false);
    assert_eq!(events[0]["type"], "response.created");
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        let kind = &event["type"].as_str().unwrap()["response.".len()..];
        let Some((kind_of_item, stage)) = kind.split_once('.') else {
            assert_eq!(
                (open, &event["response"]["output"]),
                (false, &json!(output))
            );
            continue;
        };
        if kind == "output_item.added" {
            assert!(!std::mem::replace(&mut open, true));
            output.push(event["item"].clone());
        }
        assert_eq!(
            (open, index(event, "output_index")),
            (true, output.len() - 1)
        );
        let item = output.last_mut().unwrap();
        assert_eq!(
            &item["id"],
            event.get("item_id").unwrap_or(&event["item"]["id"])
        );
        let list = if kind_of_item.contains("summary") {
            "summary"
        } else {
            "content"
        };
        match (kind_of_item, stage) {
            ("output_item", "added") => {}
            ("output_item", _) => {
                item["status"] = event["item"]["status"].clone();
                assert_eq!(*item, event["item"]);
                open = false;
            }
            (_, "added") => item[list]
                .as_array_mut()
                .unwrap()
                .push(event["part"].clone()),
            ("content_part" | "reasoning_summary_part", _) => {
                assert_eq!(item[list][0], event["part"])
            }
            ("function_call_arguments", "delta") => {
                accumulate(&mut item["arguments"], &event["delta"])
            }
            ("function_call_arguments", _) => assert_eq!(item["arguments"], event["arguments"]),
            (_, "delta") => {
                accumulate(&mut item[list][0]["text"], &event["delta"]);
                if let Some(logprobs) = event.get("logprobs") {
                    accumulate(&mut item[list][0]["logprobs"], logprobs);
                }
            }
            _ => assert_eq!(item[list][0]["text"], event["text"]),
        }
    }
    events.last().unwrap()["response"].clone()
}

fn follow_message(events: &[Value]) -> Value {
    let mut message = events[0]["message"].clone();
    let (mut open, mut input) = (None, String::new());
    assert_eq!(events.last().unwrap()["type"], "message_stop");
    for event in &events[1..] {
        let (delta, blocks) = (&event["delta"], message["content"].as_array_mut().unwrap());
        match event["type"].as_str().unwrap() {
            "content_block_start" => {
                assert_eq!(
                    (open.replace(blocks.len()), index(event, "index")),
                    (None, blocks.len())
                );
                blocks.push(event["content_block"].clone());
            }
            "content_block_delta" => {
                assert_eq!(open, Some(index(event, "index")));
                match delta["type"].as_str().unwrap().trim_end_matches("_delta") {
                    "input_json" => input += delta["partial_json"].as_str().unwrap(),
                    field => accumulate(&mut blocks[open.unwrap()][field], &delta[field]),
                }
            }
            "content_block_stop" => {
                assert_eq!(open.take(), Some(index(event, "index")));
                if let Ok(input) = serde_json::from_str(&std::mem::take(&mut input)) {
                    blocks.last_mut().unwrap()["input"] = input;
                }
            }
            "message_delta" => {
                assert_eq!(open, None);
                accumulate(&mut message, delta);
                message["usage"] = event["usage"].clone();
            }
            kind => assert!(matches!(kind, "ping" | "message_stop")),
        }
    }
    message
}

/// What one kind of delta said, whatever came between.
fn said(deltas: &[Delta], pick: fn(&Delta) -> Option<&String>) -> String {
    deltas.iter().filter_map(pick).map(String::as_str).collect()
}

proptest! {
    #![proptest_config(Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_streamed_chat_adds_up_to_the_whole(choices in vec(choice(), 1..4)) {
        let body = json!({
            "model": "m", "messages": [{ "role": "user", "content": "Hi" }], "logprobs": true,
            "tools": [{ "function": { "name": "f" } }], "stream_options": { "include_usage": true },
        });
        let call = openai::parse_chat(fields(body, json!({})).unwrap()).unwrap();
        let (events, whole) = write(call.writer, &choices);
        let mut streamed = Value::Null;
        for event in &events {
            accumulate(&mut streamed, &event["choices"]);
        }
        prop_assert_eq!(&events.last().unwrap()["usage"], &whole["usage"]);
        for (index, deltas) in choices.iter().enumerate() {
            let (streamed, whole) = (&streamed[index], &whole["choices"][index]);
            for field in ["role", "content", "reasoning_content", "tool_calls"] {
                prop_assert_eq!(&streamed["message"][field], &whole["message"][field]);
            }
            prop_assert_eq!(&streamed["finish_reason"], &whole["finish_reason"]);
            let tokens = |choice: &Value| choice["logprobs"]["content"].as_array().cloned();
            prop_assert_eq!(tokens(streamed).unwrap_or_default(), tokens(whole).unwrap());

            let text = said(deltas, |delta| match delta {
                Delta::Text { text, .. } => Some(text),
                _ => None,
            });
            prop_assert_eq!(whole["message"]["content"].as_str().unwrap_or(""), text);
            let arguments = said(deltas, |delta| match delta {
                Delta::Arguments(text) => Some(text),
                _ => None,
            });
            let calls = whole["message"]["tool_calls"].as_array().into_iter().flatten();
            let written = calls.filter_map(|call| call["function"]["arguments"].as_str());
            prop_assert_eq!(written.filter(|text| *text != "{}").collect::<String>(), arguments);
        }
    }

    #[test]
    fn a_streamed_response_adds_up_to_the_whole(deltas in choice(), summarised: bool) {
        let reasoning = json!({ "reasoning": { "summary": summarised.then_some("auto") } });
        let body = json!({ "model": "m", "input": "Hi" });
        let call = responses::parse(fields(body, reasoning).unwrap()).unwrap();
        let (events, whole) = write(call.writer, &[deltas]);
        prop_assert_eq!(follow_response(&events), whole);
    }

    #[test]
    fn a_streamed_message_adds_up_to_the_whole(deltas in choice(), omitted: bool) {
        let thinking = json!({ "type": "adaptive", "display": omitted.then_some("omitted") });
        let body = json!({ "model": "m", "max_tokens": 7, "messages": [{ "role": "user", "content": "Hi" }] });
        let call = anthropic::parse(fields(body, json!({ "thinking": thinking })).unwrap()).unwrap();
        let (events, whole) = write(call.writer, &[deltas]);
        prop_assert_eq!(follow_message(&events), whole);
    }
}
