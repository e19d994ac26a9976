//! Draws `ctl status`: the models, the machine's memory, and each loaded model's plan.

use berth_api::control::Reloaded;
use berth_api::{ModelState, ModelStatus, Status, StoredModel, size_text};
use console::style;

use crate::draw_plan;
use crate::output::{plain, table};

pub const NO_MODELS: &str = "No models yet. Fetch one with `ctl pull`, or add one to the config.";
const BAR_CELLS: usize = 30;

pub fn status(status: &Status) -> String {
    let rejection = status.config_error.iter().map(|error| {
        let head = style("The config on disk is rejected, and the one before it stays in force:");
        format!("{}\n{}\n", head.red().bold(), plain(error))
    });
    let details = status.models.iter().filter_map(details);
    let sections: Vec<_> = rejection
        .chain([models(&status.models), memory(status)])
        .chain(details)
        .collect();
    sections.join("\n")
}

/// What `ctl load` ends with.
pub fn loaded(model: &ModelStatus) -> String {
    let plan = model.plan.as_ref().map(draw_plan::plan).unwrap_or_default();
    format!(
        "{} is {}. {plan}{}",
        model.name,
        model.state,
        pin_note(model)
    )
}

pub fn pulled(model: &StoredModel) -> String {
    let (name, quant, size) = (&model.name, &model.quant, size_text(model.bytes));
    plain(&format!(
        "Pulled {name} ({quant}, {size}). Try it: ctl chat {name}"
    ))
}

pub fn reloaded(Reloaded { changes, earlier }: &Reloaded) -> String {
    let earlier = earlier.iter().map(|change| format!("Earlier: {change}"));
    let lines: Vec<_> = earlier.chain(changes.iter().cloned()).collect();
    match lines.len() {
        0 => "The config on disk is in force.".into(),
        _ => plain(&lines.join("\n")),
    }
}

pub fn state(state: ModelState) -> String {
    let text = style(state);
    match state {
        ModelState::Ready => text.green(),
        ModelState::Failed => text.red(),
        ModelState::Unloaded => text.dim(),
        ModelState::Waiting | ModelState::Loading | ModelState::Draining => text.yellow(),
    }
    .to_string()
}

fn models(models: &[ModelStatus]) -> String {
    if models.is_empty() {
        return format!("{NO_MODELS}\n");
    }
    let rows = models.iter().map(|model| {
        let of_worker = |text: String| model.pid.map_or("-".into(), |_| text);
        let progress = model
            .progress
            .map(|share| format!(" {:.0}%", share * 100.0));
        [
            model.name.clone(),
            state(model.state) + &progress.unwrap_or_default(),
            of_worker(model.pid.unwrap_or(0).to_string()),
            model.active.to_string(),
            model.queued.to_string(),
            of_worker(model.tokens.to_string()),
            of_worker(size_text(model.pinned)),
            model
                .hit_rate
                .map_or("-".into(), |rate| format!("{:.1}%", rate * 100.0)),
        ]
    });
    table(
        [
            "MODEL", "STATE", "PID", "ACTIVE", "QUEUED", "TOKENS", "PINNED", "HIT RATE",
        ],
        rows,
    )
}

fn memory(status: &Status) -> String {
    let (devices, host, pin) = (&status.devices, status.host, &status.pin);
    let row = |name: &str, used: u64, of: u64, remark: String| {
        let sizes = format!("{} of {}{remark}", size_text(used), size_text(of));
        [name.into(), bar(used, of), sizes]
    };
    let devices = devices.iter().map(|device| match &device.missing {
        Some(reason) => [
            device.name.clone(),
            style("missing").red().to_string(),
            plain(reason),
        ],
        None => row(&device.name, device.booked, device.budget, String::new()),
    });
    let host = row("host", host.booked, host.budget, String::new());
    let peak = format!(", peak {}", size_text(pin.peak));
    let pinned = row("pinned", pin.used, pin.cap, peak);
    let notes: String = pin.notes.iter().map(|note| warning(note)).collect();
    table(["MEMORY", "", ""], devices.chain([host, pinned])) + &notes
}

fn bar(used: u64, of: u64) -> String {
    let share = (used as f64 / of.max(1) as f64).min(1.0);
    let full = (share * BAR_CELLS as f64).ceil() as usize;
    format!(
        "[{}{}]",
        style("#".repeat(full)).cyan(),
        style("·".repeat(BAR_CELLS - full)).dim()
    )
}

/// `None` where there is no more to say than the model's row does.
fn details(model: &ModelStatus) -> Option<String> {
    let Some(plan) = &model.plan else {
        return Some(plain(model.reason.as_ref()?) + "\n");
    };
    let mut text = format!("{}: context {}", style(&model.name).bold(), plan.context);
    if let Some(reason) = &model.reason {
        let conjunction = match model.state {
            ModelState::Ready => "but",
            _ => "because",
        };
        text += &format!("; {} {conjunction} {}", model.state, plain(reason));
    }
    text += &format!("\n{}", draw_plan::places(plan));
    if model.lease > 0 {
        let by = model.pinned_by;
        let [pinned, lease, weights, staging, engine] =
            [model.pinned, model.lease, by.weights, by.staging, by.engine].map(size_text);
        text += &format!(
            "Pinned {pinned} of a lease of {lease}: weights {weights}, staging {staging}, engine {engine}\n"
        );
    }
    if let Some(cache) = model.cache {
        text += &format!(
            "Expert cache: {} hits in {} uses, {} uploads\n",
            cache.hits, cache.uses, cache.uploads
        );
    }
    Some(text + &pin_note(model))
}

fn pin_note(model: &ModelStatus) -> String {
    model.pin_note.as_deref().map(warning).unwrap_or_default()
}

fn warning(text: &str) -> String {
    format!("{} {}\n", style("warning:").yellow().bold(), plain(text))
}
