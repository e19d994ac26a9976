//! Gives any bytes to the reader of each API, as the supervisor's routes do.

#![no_main]

mod mutate;

use berth_fuzz::{in_proportion, replace};
use berth_protocol::{Answer, Delta, Finish, Task, TokenUsage};
use berth_translations::{
    ApiError, Fields, GenerationRequest, ReplyWriter, SseStream, Transcript, anthropic, embeddings,
    openai, read_json, responses,
};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use serde_json::Value;

type Parser<T> = fn(Fields) -> Result<T, ApiError>;

fuzz_target!(|body: &[u8]| {
    generate(body, openai::parse_chat);
    generate(body, openai::parse_completion);
    generate(body, responses::parse);
    generate(body, anthropic::parse);
    if let Some((_, chat)) = read(body, anthropic::parse_count) {
        send_to_worker(body, Task::Count(chat));
    }
    if let Some((task, mut list)) = read(body, embeddings::parse) {
        send_to_worker(body, task);
        empty_answer(0).for_each(|answer| list.add(answer));
        serde_json::from_str::<Value>(&list.into_pieces().collect::<String>()).unwrap();
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    match mutate::mutate(&data[..size], seed) {
        Some(json) if json.len() <= max_size => replace(data, &json),
        _ => fuzzer_mutate(data, size, max_size),
    }
});

/// `None` if the request is refused, which has to be as the client's fault.
fn read<T>(body: &[u8], parse: Parser<T>) -> Option<T> {
    let error = match in_proportion(body, || parse(Fields::new(read_json(body)?)?)) {
        Ok(request) => return Some(request),
        Err(error) => error,
    };
    assert!(error.status.is_client_error(), "{error:?}");
    assert!(!error.to_string().is_empty(), "{error:?}");
    None
}

fn generate<W: ReplyWriter>(body: &[u8], parse: Parser<GenerationRequest<W>>) {
    let Some(mut request) = read(body, parse) else {
        return;
    };
    let choices = request.generation.choices;
    assert!(choices > 0);
    send_to_worker(body, Task::Generate(request.generation));
    let mut transcript = Transcript::new(choices, 1);
    if request.stream {
        let mut stream = SseStream::new(request.writer, transcript);
        empty_answer(choices).for_each(|answer| stream.add(Ok(answer)));
        let events = stream.take().unwrap();
        let data = events
            .lines()
            .filter_map(|line| line.strip_prefix("data: "));
        for json in data.filter(|&data| data != "[DONE]") {
            assert!(serde_json::from_str::<Value>(json).unwrap().is_object());
        }
    } else {
        empty_answer(choices).for_each(|answer| transcript.add(answer, |_, _, _| {}));
        let whole: Value = serde_json::from_str(&request.writer.whole(&transcript)).unwrap();
        assert!(whole.is_object());
    }
}

fn empty_answer(choices: u32) -> impl Iterator<Item = Answer> {
    let finish = |choice| Answer::Delta {
        choice,
        delta: Delta::Finish(Finish::End),
    };
    let usage = TokenUsage::default();
    (0..choices).map(finish).chain([Answer::Done { usage }])
}

/// A sandbox dies of a line that it cannot read.
fn send_to_worker(body: &[u8], task: Task) {
    let sampling = |task: &Task| match task {
        Task::Generate(generation) => Some(generation.sampling.clone()),
        _ => None,
    };
    let (sent, line) = (sampling(&task), serde_json::to_string(&task).unwrap());
    assert!(!line.contains('\n'));
    assert!(line.len() <= 1024 + 128 * body.len(), "{}", line.len());
    let task: Task = serde_json::from_str(&line).unwrap();
    // A number that is not finite is written as null, and would arrive as no setting at all.
    assert_eq!(sampling(&task), sent);
}
