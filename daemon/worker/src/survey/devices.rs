//! The dummy devices on which a survey lays a model out.

use berth_ggml::DummyDevice;

/// A dummy device for each kind of work, so that each kind's compute buffer is measured apart.
pub struct DummyDevices {
    pub layers: DummyDevice,
    pub output: DummyDevice,
    /// Holds the experts of one layer, the largest.
    pub experts: DummyDevice,
}
