//! Turns the planner's types into the engine's devices and options.

use berth_ggml::{
    BlankVocabulary, CacheType, ContextOptions, Device, DummyDevice, LoadMode, Model, ModelOptions,
};
use berth_plan::{ContextShape, DeviceAddress, KvType, MemoryKind};
use berth_store::ModelFiles;
use berth_store::gguf::Value;

use crate::Error;

pub(crate) fn open_device(label: &str, address: &DeviceAddress) -> Result<Device, Error> {
    match address {
        DeviceAddress::Remote(endpoint) => Ok(Device::remote(endpoint)?),
        DeviceAddress::Dummy => Ok(DummyDevice::new(label).device()),
        DeviceAddress::Local { name, pci } => (Device::local().into_iter())
            .find(|device| {
                device.name() == *name && (pci.is_none() || device.pci_address() == *pci)
            })
            .ok_or_else(|| Error::NoDevice(label.to_owned())),
    }
}

/// For a dry run on the host. It leaves the tokenizer to [`Model::load_tokenizer`], unless the
/// header lacks its tokens, of which the engine then says what is wrong.
pub(crate) fn dry_run_options(files: &ModelFiles) -> ModelOptions {
    let known = files.metadata().architecture().zip(files.vocabulary());
    ModelOptions {
        mode: LoadMode::DryRun,
        blank_vocabulary: known.map(|(architecture, tokens)| BlankVocabulary {
            architecture: architecture.to_owned(),
            tokens: tokens as u32,
        }),
        ..ModelOptions::default()
    }
}

pub(crate) fn context_options(model: &Model, shape: ContextShape, threads: u32) -> ContextOptions {
    ContextOptions {
        context: shape.context,
        sequences: shape.sequences,
        batch: shape.batch,
        step: shape.longest_step(),
        outputs: shape.outputs(model.takes_whole_inputs()) as u32,
        cache: cache_type(shape.kv),
        threads,
    }
}

pub(crate) fn memory_kind(model: &Model) -> MemoryKind {
    match () {
        _ if model.takes_whole_inputs() => MemoryKind::WholeInputs,
        _ if model.window() > 0 || model.has_recurrent_state() => MemoryKind::Overwritten {
            window: model.window(),
        },
        _ => MemoryKind::Attention,
    }
}

pub(crate) fn cache_type(kv: KvType) -> CacheType {
    match kv {
        KvType::F16 => CacheType::F16,
        KvType::Q8_0 => CacheType::Q8_0,
        KvType::Q4_0 => CacheType::Q4_0,
    }
}

/// A number in the header, or the largest where each layer has its own.
pub(crate) fn header_max(files: &ModelFiles, key: &str) -> u32 {
    let number = match files.metadata().of_architecture(key) {
        Some(Value::Array(by_layer)) => by_layer.iter().filter_map(Value::as_u64).max(),
        value => value.and_then(Value::as_u64),
    };
    number.unwrap_or(0) as u32
}
