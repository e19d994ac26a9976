//! The state that every route shares.

use berth_store::Store;
use tokio::sync::{mpsc, watch};

use crate::handle::Supervisor;
use crate::listeners::ClientSettings;
use crate::reload::ReloadCaller;

#[derive(Clone)]
pub struct App {
    pub supervisor: Supervisor,
    pub reloads: mpsc::UnboundedSender<ReloadCaller>,
    pub store: Store,
    pub clients: watch::Receiver<ClientSettings>,
}
