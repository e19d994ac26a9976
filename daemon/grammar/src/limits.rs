//! Bounds on llguidance's work.

use llguidance::api::ParserLimits;

/// With these, a grammar takes about a second to build at most, and a token a tenth of one.
pub fn limits() -> ParserLimits {
    ParserLimits {
        max_items_in_row: 20_000,
        initial_lexer_fuel: 20_000_000,
        step_lexer_fuel: 2_000_000,
        step_max_items: 2_000_000,
        max_lexer_states: 50_000,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}
