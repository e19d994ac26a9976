//! A device that computes wrongly fails the load.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use berth_experts::PinControl;
use berth_plan::{DeviceAddress, DevicePlacement};
use berth_test_models::Spec;
use berth_tests::Lent;
use berth_worker::load::LoadedModel;

use crate::rig::{Generated, device_at, lend, load, placement};

/// The address of a device like `lent`, whose results have the wrong sign from this many bytes on.
fn faulty(lent: &Lent, least: usize) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, lent) = (listener.local_addr().unwrap(), lent.address());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(&lent).unwrap();
            let mut requests = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || {
                let _ = io::copy(&mut requests.0, &mut requests.1);
                requests.1.shutdown(Shutdown::Both)
            });
            // A reply is its size, and then its bytes.
            let mut size = [0; 8];
            while server.read_exact(&mut size).is_ok() {
                let mut reply = vec![0; usize::from_ne_bytes(size)];
                server.read_exact(&mut reply).unwrap();
                if reply.len() >= least {
                    reply.chunks_mut(4).for_each(|value| value[3] ^= 0x80);
                }
                client.write_all(&[&size, &reply[..]].concat()).unwrap();
            }
        }
    });
    address.to_string()
}

#[test]
fn a_wrong_result_from_the_cache_or_the_stream_fails_the_load_and_names_the_device() {
    let (_turn, lent) = lend::<4>();
    let model = Generated::new(Spec::moe());
    let (half, row) = (model.expert_bytes / 2, 4 * model.spec.width as usize);
    let cases = [
        (half, 0, usize::MAX, None),
        (half, 0, row, Some("one token")),
        (half, 0, 4 * row, Some("a prompt")),
        (0, half, row, Some("a prompt")),
    ];
    for (lent, (hot_cache, stream, least, fault)) in lent.iter().zip(cases) {
        let device = DevicePlacement {
            name: "card".into(),
            hot_cache,
            stream,
            ..device_at(DeviceAddress::Remote(faulty(lent, least)))
        };
        let load = load(&model.path, &placement(model.places(), vec![device]));
        let (_, pin_inbox) = PinControl::new(load.live, drop);
        let error = LoadedModel::load(&load, pin_inbox, &mut |_| {}).err();
        let said = error.map(|it| it.to_string().split(", so").next().unwrap().to_owned());
        let expected =
            |step| format!("device \"card\" computed the experts of layer 0 wrongly for {step}");
        assert_eq!(said, fault.map(expected));
    }
}
