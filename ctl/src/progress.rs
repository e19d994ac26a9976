//! Progress on standard error: a bar on a terminal, and elsewhere a line for each step.

use std::time::Duration;

use berth_api::PullProgress;
use berth_api::control::LoadProgress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::{Output, plain};

const SPINNER: &str = "{spinner} {wide_msg}";
const SHARE: &str = "{spinner} {msg} [{wide_bar}] {percent:>3}%";
const BYTES: &str = "{spinner} {msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// The bar is cleared when this is dropped.
pub struct Progress {
    output: Output,
    step: Option<(String, ProgressBar)>,
}

impl Progress {
    pub fn new(output: Output) -> Self {
        Self { output, step: None }
    }

    pub fn load(&mut self, model: &str, progress: LoadProgress) {
        match progress {
            LoadProgress::Waiting(reason) => self.waiting(reason),
            LoadProgress::Planning => self.waiting(format!("planning {model}")),
            LoadProgress::Loading(share) => self.show(
                format!("loading {model}"),
                SHARE,
                (share * 1000.0) as u64,
                1000,
            ),
        }
    }

    pub fn pull(&mut self, PullProgress { step, done, total }: PullProgress) {
        self.show(step, if total == 0 { SPINNER } else { BYTES }, done, total);
    }

    pub fn waiting(&mut self, step: String) {
        self.show(step, SPINNER, 0, 0);
    }

    fn show(&mut self, step: String, template: &str, done: u64, total: u64) {
        self.step
            .take_if(|(shown, bar)| *shown != step || bar.length() != Some(total));
        let (_, bar) = self.step.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(template).expect("the templates are valid");
            let bar = ProgressBar::new(total)
                .with_style(style.progress_chars("=> "))
                .with_message(plain(&step))
                .with_finish(ProgressFinish::AndClear)
                .with_position(done);
            if !bar.is_hidden() {
                // Bytes from before a break must not count towards the speed.
                bar.reset_eta();
                bar.enable_steady_tick(Duration::from_millis(100));
            } else if !self.output.json {
                eprintln!("{}", plain(&step));
            }
            (step, bar)
        });
        bar.set_position(done);
    }
}
