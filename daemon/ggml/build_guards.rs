//! Links every bound function to a guard around it, so that no call can let a C++ exception into
//! Rust. See `GUARD` in shim/guard.h.

use bindgen::callbacks::{ItemInfo, ItemKind, ParseCallbacks};

const PREFIX: &str = "berth_guarded_";

#[derive(Debug)]
pub struct LinkToGuards;

impl ParseCallbacks for LinkToGuards {
    fn generated_link_name_override(&self, item: ItemInfo) -> Option<String> {
        matches!(item.kind, ItemKind::Function).then(|| format!("{PREFIX}{}", item.name))
    }
}

/// The C++ that defines the guards which these bindings link to.
pub fn source(bindings: &str) -> String {
    let names = (bindings.split(PREFIX).skip(1)).filter_map(|rest| rest.split('"').next());
    let guards: String = names.map(|name| format!("GUARD({name})\n")).collect();
    format!("#include \"bindings.h\"\n#include \"guard.h\"\n{guards}")
}
