//! Draws a plan: a stacked bar for each place, its layers, and the reasons.

use berth_api::{Place, Plan, ranges_text, size_text};
use console::{Color, style};

const BAR_CELLS: usize = 48;
const FREE: char = '·';

/// One kind of bytes. Its letter fills it, so that the bar reads without colour.
#[derive(Clone)]
struct Segment {
    label: &'static str,
    letter: char,
    colour: Color,
    bytes: u64,
}

fn segments(place: &Place) -> [Segment; 5] {
    [
        ("weights", 'W', Color::Green, place.weights),
        ("state", 'S', Color::Yellow, place.state),
        ("compute", 'X', Color::Magenta, place.compute),
        ("hot", 'H', Color::Red, place.hot),
        ("cold", 'C', Color::Cyan, place.cold),
    ]
    .map(|(label, letter, colour, bytes)| Segment {
        label,
        letter,
        colour,
        bytes,
    })
}

/// The whole plan, with its reasons. Every line ends in a newline.
pub fn plan(plan: &Plan) -> String {
    let mut text = format!("Context: {} tokens\n\n{}", plan.context, places(plan));
    if !plan.notes.is_empty() {
        text.push('\n');
    }
    for note in &plan.notes {
        text += &format!("- {note}\n");
    }
    text
}

/// Only the bars and what they hold. Every line ends in a newline.
pub fn places(plan: &Plan) -> String {
    let places = || plan.devices.iter().chain([&plan.host]);
    let names = places().map(|place| place.name.chars().count());
    let width = names.max().unwrap_or(0);
    let mut text = String::new();
    for place in places() {
        text += &format!(
            "{}  [{}]  {} of {}\n",
            style(format!("{:width$}", place.name)).bold(),
            bar(place),
            size_text(place.total),
            size_text(place.budget),
        );
        for line in [sizes(place), contents(place)] {
            if !line.is_empty() {
                text += &format!("{:width$}  {line}\n", "");
            }
        }
    }
    text
}

/// Every segment that has bytes gets a cell, and the other cells are shared out by size.
fn bar(place: &Place) -> String {
    let segments = segments(place)
        .into_iter()
        .filter(|segment| segment.bytes > 0);
    let shared = (BAR_CELLS - segments.clone().count()) as f64;
    let whole = place.budget.max(place.sum()) as f64;
    let (mut bar, mut bytes, mut cells) = (String::new(), 0, 0);
    for (index, segment) in segments.enumerate() {
        bytes += segment.bytes;
        let end = index + 1 + (bytes as f64 / whole * shared).round() as usize;
        let letters = segment.letter.to_string().repeat(end - cells);
        bar += &style(letters).fg(segment.colour).to_string();
        cells = end;
    }
    let free = FREE.to_string().repeat(BAR_CELLS - cells);
    bar + &style(free).dim().to_string()
}

fn sizes(place: &Place) -> String {
    let mut sizes: Vec<String> = segments(place)
        .iter()
        .filter(|segment| segment.bytes > 0)
        .map(|segment| {
            let letter = style(segment.letter).fg(segment.colour);
            format!("{letter} {} {}", segment.label, size_text(segment.bytes))
        })
        .collect();
    let free = place.budget.saturating_sub(place.total);
    sizes.push(format!("{FREE} free {}", size_text(free)));
    sizes.join("   ")
}

fn contents(place: &Place) -> String {
    let layers = |what: &str, layers: &[u32]| match layers {
        [] => None,
        [layer] => Some(format!("{what} {layer}")),
        _ => Some(format!("{what}s {}", ranges_text(layers))),
    };
    let mapped = format!("{} read from disk as needed", size_text(place.mapped));
    let contents = [
        layers("layer", &place.layers),
        place.output.then(|| "the output".to_owned()),
        layers("all experts of layer", &place.expert_layers),
        (place.mapped > 0).then_some(mapped),
    ];
    let contents: Vec<String> = contents.into_iter().flatten().collect();
    contents.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn place(name: &str, budget: u64, fill: impl FnOnce(&mut Place)) -> Place {
        let mut place = Place {
            name: name.into(),
            budget,
            ..Place::default()
        };
        fill(&mut place);
        place.total = place.sum();
        place
    }

    #[test]
    fn a_plan_reads_without_colour() {
        let card = place("gpu", 16 * GIB, |card| {
            (card.weights, card.state, card.compute) = (4 * GIB, 2 * GIB, 1 << 20);
            (card.hot, card.output) = (6 * GIB, true);
            (card.layers, card.expert_layers) = (vec![0, 1, 2, 3], vec![1, 2, 5]);
        });
        let host = place("host", 8 * GIB, |host| {
            (host.cold, host.mapped) = (8 * GIB, 27 * GIB);
        });
        let drawn = plan(&Plan {
            context: 4096,
            notes: vec!["Because.".into()],
            devices: vec![card],
            host,
            pin: 0,
            kernels: Vec::new(),
            batch: 512,
        });
        let expected = "\
Context: 4096 tokens

gpu   [WWWWWWWWWWWWSSSSSSSXHHHHHHHHHHHHHHHHH···········]  12.0 GiB of 16.0 GiB
      W weights 4.0 GiB   S state 2.0 GiB   X compute 1.0 MiB   H hot 6.0 GiB   · free 4.0 GiB
      layers 0-3; the output; all experts of layers 1-2, 5
host  [CCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCC]  8.0 GiB of 8.0 GiB
      C cold 8.0 GiB   · free 0 B
      27.0 GiB read from disk as needed

- Because.
";
        assert_eq!(console::strip_ansi_codes(&drawn), expected);
    }

    #[test]
    fn a_bar_keeps_its_width_when_empty_or_past_its_budget() {
        for (budget, weights) in [(0, 0), (GIB, 0), (0, GIB), (GIB, 3 * GIB)] {
            let bar = bar(&place("gpu", budget, |gpu| gpu.weights = weights));
            assert_eq!(console::measure_text_width(&bar), BAR_CELLS);
        }
    }
}
