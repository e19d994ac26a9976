//! The store and the kernels each list block sizes, and both must have the engine's.

use berth_ggml::sys;
use berth_kernels::Format;
use berth_store::gguf::TensorType;

#[test]
fn the_store_has_the_engines_types_and_block_sizes() {
    for id in 0..sys::GGML_TYPE_COUNT {
        #[allow(unsafe_code)]
        // SAFETY: the engine has static traits for each id, with a name.
        let (name, traits) = unsafe {
            let traits = &*sys::ggml_get_type_traits(id);
            (std::ffi::CStr::from_ptr(traits.type_name), traits)
        };
        // A type that the engine has retired keeps its id, and has no size.
        let engine = (traits.type_size > 0).then(|| {
            let name = name.to_string_lossy().to_uppercase();
            (name, traits.blck_size as u64, traits.type_size as u64)
        });
        let store = TensorType::from_id(id);
        let store = store.map(|it| (it.to_string(), it.block_values(), it.block_bytes()));
        assert_eq!(store, engine, "type {id}");
    }
    let is_known = |&kind: &TensorType| (kind as u32) < sys::GGML_TYPE_COUNT;
    assert!(TensorType::ALL.iter().all(is_known));
}

#[test]
fn the_kernels_have_the_stores_block_sizes() {
    for format in Format::ALL {
        let named = |kind: &&TensorType| kind.name().eq_ignore_ascii_case(format.name());
        let kind = TensorType::ALL.iter().find(named).unwrap();
        let block = (kind.block_values() as usize, kind.block_bytes() as usize);
        assert_eq!(format.block(), block, "{kind}");
    }
}
