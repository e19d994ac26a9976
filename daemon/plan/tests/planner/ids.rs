//! Device ids, and joining the lists of several back ends.

use berth_plan::{DeviceAddress, DeviceId, DeviceKind, FoundDevice, join_devices};

const UUID: &str = "GPU-5f1c0000-aaaa-bbbb-cccc-0123456789ab";

fn listed(name: &str, pci: Option<&str>, gib: u64) -> FoundDevice {
    FoundDevice {
        addresses: vec![DeviceAddress::Local {
            name: name.into(),
            pci: pci.map(String::from),
        }],
        description: String::new(),
        kind: DeviceKind::Discrete,
        uuid: None,
        memory: gib << 30,
        free: gib << 30,
        dedicated: 0,
    }
}

#[test]
fn an_id_reads_the_same_however_a_tool_prints_it() {
    for (typed, id) in [
        (&*UUID.to_uppercase(), UUID),
        (&UUID[4..], UUID),
        ("00000000:C1:00.0", "0000:c1:00.0"),
        ("c1:00.0", "0000:c1:00.0"),
        (" CUDA0 ", "cuda:0"),
        ("Vulkan:12", "vulkan:12"),
        ("rpc://127.0.0.1:50052/", "rpc://127.0.0.1:50052"),
    ] {
        assert_eq!(typed.parse::<DeviceId>().unwrap().to_string(), id);
    }
    for wrong in [
        "",
        "0",
        "cuda",
        "cdua:0",
        "GPU-5f1c",
        "rpc://host",
        "127.0.0.1:50052",
    ] {
        let error = wrong.parse::<DeviceId>().unwrap_err().to_string();
        assert!(error.contains("`ctl devices`"), "{error}");
    }
}

#[test]
fn two_back_ends_that_number_the_cards_differently_are_joined_by_address() {
    let (big, small) = (Some("0000:01:00.0"), Some("0000:02:00.0"));
    let cards = join_devices(vec![
        listed("Vulkan0", small, 8),
        listed("Vulkan1", big, 24),
        FoundDevice {
            uuid: Some(UUID.into()),
            ..listed("CUDA0", big, 24)
        },
        listed("CUDA1", small, 8),
    ]);
    let ids: Vec<String> = cards.iter().map(FoundDevice::id).collect();
    assert_eq!(ids, [UUID, "0000:02:00.0"]);
    for (id, gib, engine_name) in [
        (UUID, 24, "CUDA0"),
        ("01:00.0", 24, "CUDA0"),
        ("vulkan:1", 24, "Vulkan1"),
        ("vulkan:0", 8, "Vulkan0"),
        ("cuda:1", 8, "CUDA1"),
    ] {
        let id = id.parse().unwrap();
        let found = cards
            .iter()
            .filter_map(|c| Some((c.memory >> 30, c.matching(&id)?)));
        let found: Vec<_> = found.collect();
        assert!(
            matches!(found[..], [(size, DeviceAddress::Local { name, .. })]
                if size == gib && name == engine_name),
            "{id}: {found:?}"
        );
    }
}

#[test]
fn devices_are_never_joined_by_index_or_within_one_back_end() {
    let unknown = vec![listed("ROCm0", None, 8), listed("Vulkan0", None, 8)];
    assert_eq!(join_devices(unknown).len(), 2);
    let at = Some("0000:01:00.0");
    let partitions = vec![listed("CUDA0", at, 10), listed("CUDA1", at, 10)];
    assert_eq!(join_devices(partitions).len(), 2);
}
