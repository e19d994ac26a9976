use berth_ggml::StandIn;

/// A stand-in for each kind of work, so that each kind's compute buffer is measured apart.
pub struct StandIns {
    pub layers: StandIn,
    pub output: StandIn,
    /// Holds the experts of one layer, the largest.
    pub experts: StandIn,
}
