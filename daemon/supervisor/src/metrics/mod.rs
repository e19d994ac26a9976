//! What is counted for `/metrics`. Figures that `ctl status` has are taken from there when scraped.

mod meters;
mod scrape;

pub use meters::{DROPPED_LOG_LINES, Metrics, ModelMeters, RequestMeter};
pub use scrape::CONTENT_TYPE;
