//! What the driver says of its devices, and drivers that say nothing.

use berth_pin::{CudaDevice, CudaRegistry, cuda_devices};

use crate::child::in_child;
use crate::driver::{counts, search_first, with_driver};

#[test]
fn devices_are_named_as_nvidia_smi_and_the_engine_name_them() {
    with_driver(&[("CARDS", 2)], || {
        let card = |ordinal, uuid: &str, pci: &str, integrated| CudaDevice {
            ordinal,
            uuid: uuid.into(),
            pci: pci.into(),
            integrated,
            memory: 24 << 30,
        };
        assert_eq!(
            cuda_devices().unwrap(),
            [
                card(
                    0,
                    "GPU-ffeeddcc-bbaa-9988-7766-554433221100",
                    "0000:c1:00.0",
                    false
                ),
                card(
                    1,
                    "GPU-ffeeddcc-bbaa-9988-7766-554433221101",
                    "0000:c2:00.0",
                    true
                ),
            ]
        );
        // A context would cost every card hundreds of megabytes.
        assert_eq!(counts().retained, 0);
        let error = CudaRegistry::new(&[0, 2]).unwrap_err().to_string();
        assert!(error.contains("has 2 devices"), "{error}");
    });
}

#[test]
fn without_a_driver_there_are_no_devices() {
    // The loader stops at these empty files, and so misses a real driver too.
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(folder.path().join(name), "").unwrap();
    }
    in_child(
        |command| search_first(command, folder.path()),
        || {
            assert_eq!(cuda_devices().unwrap(), []);
            assert!(CudaRegistry::new(&[0]).is_err());
        },
    );
}

#[test]
fn a_driver_without_cards_has_no_devices() {
    with_driver(&[("CARDS", 0)], || assert_eq!(cuda_devices().unwrap(), []));
}

#[test]
fn a_driver_that_fails_to_start_gives_its_reason() {
    with_driver(&[("START_ERROR", 803)], || {
        for error in [
            cuda_devices().unwrap_err(),
            CudaRegistry::new(&[0]).unwrap_err(),
        ] {
            assert!(
                error.to_string().contains("SYSTEM_DRIVER_MISMATCH"),
                "{error}"
            );
        }
    });
}
