//! Draws `ctl list` and `ctl devices`.

use berth_api::{DeviceStatus, ListedModel, ModelOrigin, size_text};

use crate::draw_status::{NO_MODELS, state};
use crate::output::{plain, table};

pub fn models(models: &[ListedModel]) -> String {
    if models.is_empty() {
        return NO_MODELS.into();
    }
    let rows = models.iter().map(|model| {
        let origin = match model.origin {
            ModelOrigin::Configured => "config",
            ModelOrigin::Pulled => "pull",
            ModelOrigin::File => "path",
        };
        [
            model.name.clone(),
            state(model.state),
            model.size.map_or("unreadable".into(), size_text),
            origin.into(),
            plain(&model.path.to_string_lossy()),
        ]
    });
    table(["MODEL", "STATE", "SIZE", "FROM", "FILE"], rows)
}

pub fn devices(devices: &[DeviceStatus]) -> String {
    let Some(first) = devices.first() else {
        return "No GPU was found, so models run on the host.".into();
    };
    let rows = devices.iter().map(|device| {
        let size = |bytes| match device.missing {
            Some(_) => "-".into(),
            None => size_text(bytes),
        };
        let about = match &device.missing {
            Some(reason) => format!("missing: {reason}"),
            None if device.unified => format!("{} (shares the host's memory)", device.description),
            None => device.description.clone(),
        };
        [
            device.name.clone(),
            device.id.clone(),
            size(device.memory),
            size(device.budget),
            size(device.booked),
            plain(&about),
        ]
    });
    let table = table(
        ["DEVICE", "ID", "MEMORY", "BUDGET", "BOOKED", "DESCRIPTION"],
        rows,
    );
    format!(
        "{table}\nTo name a device in the config:\n\n[devices.NAME]\nid = \"{}\"",
        first.id
    )
}
