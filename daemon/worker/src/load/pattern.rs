//! Builds the regular expressions over tensor names by which the engine places tensors.

use std::collections::{BTreeMap, BTreeSet};

use berth_experts::in_layer;

/// Matches exactly these tensors. The engine compiles it anew for each tensor of the model, so
/// names that differ only in their layer are written once.
pub fn of_names(names: &[String]) -> String {
    let mut choices = Vec::new();
    let mut layers_of: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
    for name in names {
        match in_layer(name) {
            Some((layer, role)) => drop(layers_of.entry(role).or_default().insert(layer)),
            None => choices.push(name.clone()),
        }
    }
    let mut roles_in: BTreeMap<BTreeSet<u32>, Vec<&str>> = BTreeMap::new();
    for (role, layers) in layers_of {
        roles_in.entry(layers).or_default().push(role);
    }
    choices.extend(roles_in.into_iter().map(|(layers, roles)| {
        let layers: Vec<String> = layers.iter().map(u32::to_string).collect();
        format!("blk.({}).({})", layers.join("|"), roles.join("|"))
    }));
    // The engine's tensor names hold no other character that a pattern would read.
    format!("^({})$", choices.join("|").replace('.', r"\."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_share_their_layers_are_written_once() {
        let names = [
            "blk.0.q.weight",
            "blk.0.k.weight",
            "blk.10.q.weight",
            "blk.10.k.weight",
            "blk.3.v.weight",
            "output.weight",
        ];
        assert_eq!(
            of_names(&names.map(String::from)),
            r"^(output\.weight|blk\.(0|10)\.(k\.weight|q\.weight)|blk\.(3)\.(v\.weight))$"
        );
    }
}
