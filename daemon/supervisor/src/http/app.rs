use berth_store::Store;
use tokio::sync::watch;

use crate::handle::Supervisor;
use crate::listeners::ClientSettings;
use crate::reload::Reloads;

/// What every route can reach.
#[derive(Clone)]
pub struct App {
    pub supervisor: Supervisor,
    pub reloads: Reloads,
    pub store: Store,
    pub clients: watch::Receiver<ClientSettings>,
}
