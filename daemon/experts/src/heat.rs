//! How likely each expert is to be used by the next token.

/// Half-lives in tokens. The first follows the text at hand, the second the workload.
const RECENT_HALF_LIFE: f32 = 24.0;
const LASTING_HALF_LIFE: f32 = 4096.0;
/// The lasting rate's weight in an expert's score.
const LASTING_WEIGHT: f32 = 0.3;
/// Smaller rates count as none, before they become denormal and slow.
const NEGLIGIBLE: f32 = 1e-12;

/// Two decayed use counts for each expert, both in uses a token.
#[derive(Clone, Debug)]
pub struct Heat {
    /// In each layer.
    experts: usize,
    recent: Vec<f32>,
    lasting: Vec<f32>,
    /// For each layer, how many tokens the lasting rates stand for.
    tokens: Vec<f32>,
}

impl Heat {
    pub fn new(layers: usize, experts: usize) -> Self {
        Self {
            experts,
            recent: vec![0.0; layers * experts],
            lasting: vec![0.0; layers * experts],
            tokens: vec![0.0; layers],
        }
    }

    /// `ids` holds the `used` experts of each token, in order.
    pub fn record(&mut self, layer: usize, ids: &[usize], used: usize) {
        let range = layer * self.experts..(layer + 1) * self.experts;
        let (recent, lasting) = (&mut self.recent[range.clone()], &mut self.lasting[range]);
        let count = (ids.len() / used) as f32;

        let decay = 0.5f32.powf(1.0 / RECENT_HALF_LIFE);
        fade(recent, decay.powf(count));
        let mut weight = 1.0 - decay;
        for token in ids.rchunks(used) {
            token.iter().for_each(|&id| recent[id] += weight);
            weight *= decay;
        }

        // A plain mean at first, so that a new model's lasting rates are not all near zero.
        let earlier = self.tokens[layer] * 0.5f32.powf(count / LASTING_HALF_LIFE);
        self.tokens[layer] = earlier + count;
        fade(lasting, earlier / self.tokens[layer]);
        ids.iter()
            .for_each(|&id| lasting[id] += 1.0 / self.tokens[layer]);
    }

    /// For each expert of each layer.
    pub fn scores(&self) -> Vec<f32> {
        let blend = |(recent, lasting): (&f32, &f32)| recent + LASTING_WEIGHT * (lasting - recent);
        self.recent.iter().zip(&self.lasting).map(blend).collect()
    }

    /// A layer's lasting rates, and the tokens that they stand for. This is what is saved.
    pub(crate) fn lasting(&self, layer: usize) -> (&[f32], f32) {
        (
            &self.lasting[layer * self.experts..][..self.experts],
            self.tokens[layer],
        )
    }

    /// `rates` has one value for each expert of the layer.
    pub(crate) fn restore(&mut self, layer: usize, rates: &[f32], tokens: f32) {
        for table in [&mut self.recent, &mut self.lasting] {
            table[layer * self.experts..][..self.experts].copy_from_slice(rates);
        }
        self.tokens[layer] = tokens;
    }
}

fn fade(rates: &mut [f32], factor: f32) {
    rates.iter_mut().for_each(|rate| {
        *rate = if *rate > NEGLIGIBLE {
            *rate * factor
        } else {
            0.0
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_counts_as_its_tokens_do_one_by_one() {
        let ids = [0, 1, 1, 2, 1, 3, 0, 1];
        let (mut batched, mut stepped) = (Heat::new(2, 4), Heat::new(2, 4));
        batched.record(1, &ids, 2);
        ids.chunks(2).for_each(|token| stepped.record(1, token, 2));
        let scores = batched.scores();
        assert!(
            scores
                .iter()
                .zip(stepped.scores())
                .all(|(a, b)| (a - b).abs() < 1e-3)
        );
        assert_eq!(scores[..4], [0.0; 4]);
        assert!(scores[5] > scores[4] && scores[4] > scores[7] && scores[7] > scores[6]);
    }
}
