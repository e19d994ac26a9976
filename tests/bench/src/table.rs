//! Sums figures up and lines them up.

/// The value that this share of the values lie below. There must be at least one.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[place as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// The median, and half the range as a share of it.
pub fn summary(values: &[f64]) -> String {
    let median = median(values);
    if values.len() == 1 {
        return format!("{median:.1}");
    }
    let range = quantile(values, 1.0) - quantile(values, 0.0);
    format!("{median:.1} ±{:.0}%", 50.0 * range / median)
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Of fixed widths, so that a row can be written before the later ones are measured.
pub fn row(label: &str, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let cell = |text: &str| format!(" {text:>14}");
    let cells: String = cells.into_iter().map(|text| cell(text.as_ref())).collect();
    format!("{label:<44}{cells}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_has_the_median_and_half_the_range() {
        assert_eq!(summary(&[7.0]), "7.0");
        assert_eq!(summary(&[130.0, 90.0, 100.0]), "100.0 ±20%");
        assert_eq!(summary(&[12.0, 8.0, 9.0, 11.0]), "10.0 ±20%");
    }
}
