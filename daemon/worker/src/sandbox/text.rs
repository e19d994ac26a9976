//! Turns tokens' bytes into text that is safe to send: whole characters, and no part of a stop string.

#[derive(Clone)]
pub struct TextStream {
    stops: Vec<String>,
    /// The start of a character whose end has not come.
    partial: Vec<u8>,
    /// Text that may turn out to be the start of a stop string.
    held: String,
}

impl TextStream {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self {
            stops,
            partial: Vec::new(),
            held: String::new(),
        }
    }

    /// The text that can be sent now, and the stop string that has ended the answer, if one has.
    pub fn push(&mut self, bytes: &[u8]) -> (String, Option<String>) {
        self.partial.extend(bytes);
        let unfinished = self
            .partial
            .utf8_chunks()
            .last()
            .map(|chunk| chunk.invalid());
        let unfinished = unfinished
            .filter(|tail| str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()));
        let rest = self
            .partial
            .split_off(self.partial.len() - unfinished.map_or(0, <[u8]>::len));
        self.held += &String::from_utf8_lossy(&std::mem::replace(&mut self.partial, rest));

        // The one that is complete first, so that the cut does not depend on where tokens end.
        let found = self.stops.iter().filter_map(|stop| {
            self.held
                .find(stop)
                .map(|start| (start + stop.len(), start, stop))
        });
        if let Some((_, start, stop)) = found.min() {
            self.held.truncate(start);
            self.partial.clear();
            return (std::mem::take(&mut self.held), Some(stop.clone()));
        }
        let begins_a_stop = |&start: &usize| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&self.held[start..]))
        };
        let keep_from = self
            .held
            .char_indices()
            .map(|(start, _)| start)
            .find(begins_a_stop)
            .unwrap_or(self.held.len());
        (self.held.drain(..keep_from).collect(), None)
    }

    /// What was held back, once no more tokens will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
            + &String::from_utf8_lossy(&std::mem::take(&mut self.partial))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn stream<'b>(tokens: impl Iterator<Item = &'b [u8]>, stops: &[String]) -> (String, bool) {
        let (mut stream, mut sent) = (TextStream::new(stops.to_vec()), String::new());
        for token in tokens {
            let (text, stopped) = stream.push(token);
            sent += &text;
            if stopped.is_some() {
                return (sent + &stream.finish(), true);
            }
        }
        (sent + &stream.finish(), false)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, cases: 2000, ..Default::default() })]

        #[test]
        fn the_text_is_the_same_wherever_tokens_end(
            fragments in prop::collection::vec(prop::sample::select(vec![
                &b"a"[..], b"b", "é".as_bytes(), "語".as_bytes(), "🦀".as_bytes(), b"\xff", b"\xe8\xaa",
            ]), 0..20),
            stops in prop::collection::vec("[abé🦀]{1,3}", 0..3),
            token_length in 1..6usize,
        ) {
            let bytes = fragments.concat();
            let whole = String::from_utf8_lossy(&bytes);
            let cut = stops.iter().filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start))).min();
            let expected = (whole[..cut.map_or(whole.len(), |(_, start)| start)].to_owned(), cut.is_some());
            prop_assert_eq!(stream(bytes.chunks(token_length), &stops), expected);
        }
    }

    #[test]
    fn text_is_held_only_while_it_could_begin_a_stop_string() {
        let mut stream = TextStream::new(vec!["END".into(), String::new()]);
        assert_eq!(stream.push(b"the EN"), ("the ".into(), None));
        assert_eq!(stream.push(b"Vy E"), ("ENVy ".into(), None));
        assert_eq!(stream.push(b"ND."), (String::new(), Some("END".into())));
    }
}
