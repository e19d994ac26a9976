//! The proxy, the cache and the stream on a real GPU back end. `make test-vulkan` runs this.

use berth_ggml::LoadMode;
use berth_plan::{DeviceAddress, DevicePlacement};
use berth_test_models::{Family, Spec};

use crate::rig::{Generated, RUNNING, Script, device_at, errors, placement, with_executor};

#[test]
#[ignore = "needs the Vulkan plug-in and a Vulkan device"]
fn vulkan_agrees_with_the_cpu_within_rounding() {
    for family in Family::WITH_EXPERTS {
        // Unquantised, since the CPU also quantises activations, and then routes some tokens elsewhere.
        let weights = berth_test_models::TensorType::F32;
        let model = Generated::new(Spec {
            weights,
            experts: 16,
            experts_used: 4,
            ffn: 128,
            skew: 1.0,
            ..Spec::new(family)
        });
        let mut script = Script::varied();
        script.0.extend(std::iter::repeat_n((0..2, 1, true), 10));
        let plain = script.run_plain(&model.path);
        for (dense_layers, stream) in [
            (model.places(), 0),
            (model.places(), model.expert_bytes / 8),
            (0, 0),
        ] {
            let gpu = device_at(DeviceAddress::Local {
                name: "Vulkan0".into(),
                pci: None,
            });
            let gpu = DevicePlacement {
                dense_layers,
                stream,
                hot_cache: model.expert_bytes / 2,
                ..gpu
            };
            with_executor(
                &model.path,
                &placement(model.places(), vec![gpu]),
                LoadMode::Map,
                RUNNING,
                |_, context, executor| {
                    let errors = errors(
                        &script.run(context, || executor.tend()),
                        &plain,
                        model.spec.vocabulary as usize,
                    );
                    let (counts, median, worst) = (
                        executor.counts(),
                        errors[errors.len() / 2],
                        errors[errors.len() - 1],
                    );
                    println!(
                        "{family:?}, {dense_layers} dense layers: median error {median:.1e}, worst {worst:.1e}; {counts:?}"
                    );
                    assert!(counts.hits > 0 && counts.hits < counts.uses && counts.uploads > 0);
                    assert_eq!(counts.streamed > 0, stream > 0);
                    assert!(worst < 0.01);
                },
            );
        }
    }
}
