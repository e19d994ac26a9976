//! The way to a lent device, with the faults of a real link.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::Lent;

const TICK: Duration = Duration::from_millis(20);

/// Limits are on the bytes that one client has sent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Flaw {
    #[default]
    None,
    StallsAfter(usize),
    BreaksAfter(usize),
    /// The device's replies come at this many bytes a second.
    Trickles(usize),
}

pub struct Wire {
    port: u16,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    flaw: Mutex<Flaw>,
    stalls: AtomicUsize,
}

impl Wire {
    pub fn to(lent: &Lent) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let wire = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::default(),
        };
        let (address, state) = (lent.address(), wire.state.clone());
        thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let Ok(device) = TcpStream::connect(&address) else {
                    return;
                };
                for (from, to, is_upward) in [(&client, &device, true), (&device, &client, false)] {
                    let [from, to] = [from, to].map(|end| end.try_clone().unwrap());
                    let state = state.clone();
                    thread::spawn(move || state.carry(from, to, is_upward));
                }
            }
        });
        wire
    }

    pub fn id(&self) -> String {
        format!("rpc://127.0.0.1:{}", self.port)
    }

    pub fn set(&self, flaw: Flaw) {
        *self.state.flaw.lock().unwrap() = flaw;
    }

    /// How many clients have been left without an answer.
    pub fn stalls(&self) -> usize {
        self.state.stalls.load(Ordering::Relaxed)
    }
}

impl State {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream, is_upward: bool) {
        to.set_nodelay(true).unwrap();
        let (mut buffer, mut sent) = (vec![0; 1 << 16], 0);
        'link: while let Ok(count @ 1..) = from.read(&mut buffer) {
            sent += if is_upward { count } else { 0 };
            let flaw = *self.flaw.lock().unwrap();
            let (piece, pause) = match flaw {
                Flaw::BreaksAfter(limit) if sent > limit => break,
                Flaw::StallsAfter(limit) if sent > limit => {
                    self.stalls.fetch_add(1, Ordering::Relaxed);
                    let _ = std::io::copy(&mut from, &mut std::io::sink());
                    break;
                }
                Flaw::Trickles(rate) if !is_upward => {
                    (rate * TICK.as_millis() as usize / 1000, TICK)
                }
                _ => (count, Duration::ZERO),
            };
            for bytes in buffer[..count].chunks(piece) {
                thread::sleep(pause.mul_f64(bytes.len() as f64 / piece as f64));
                if to.write_all(bytes).is_err() {
                    break 'link;
                }
            }
        }
        for end in [from, to] {
            let _ = end.shutdown(Shutdown::Both);
        }
    }
}
