//! Decode and prefill on the device, a row for each case.

use std::path::Path;
use std::process::{Command, Stdio};

use berth_api::{CacheCounts, size_text};
use berth_tests::{Lent, Socket, free_port};

use super::{Experts, Options, PIN_ALL};
use crate::client::{Client, PREFILL_TOKENS};
use crate::model::Model;
use crate::server::{Peer, Server};
use crate::table::{percent, row, summary};
use crate::{Result, attempt};

/// Enough for an empty cache to fill and settle.
const WARM_UP_TOKENS: usize = 384;
const DECODE_TOKENS: usize = 256;
const LONG_PROMPT: usize = 4096;
const NONE: &str = "-";

/// Prints each row as it is measured, and goes on after a case that fails.
struct Table<'o> {
    options: &'o Options,
    failures: usize,
}

impl<'o> Table<'o> {
    fn new(options: &'o Options, server: &str) -> Self {
        let heads = [
            "decode",
            "4 clients",
            "prefill 512",
            "prefill 4096",
            "hit rate",
            "VRAM used",
            "pinned",
        ];
        println!("{}", row(&format!("{server}, tokens a second"), heads));
        Self {
            options,
            failures: 0,
        }
    }

    fn add(&mut self, label: &str, case: impl FnOnce() -> Result<Vec<String>>) {
        let wanted = &self.options.cases;
        if !wanted.is_empty() && !wanted.iter().any(|part| label.contains(part)) {
            return;
        }
        match attempt(case) {
            Ok(cells) => println!("{}", row(label, cells)),
            Err(error) => {
                println!("{label}: FAILED: {error}");
                self.failures += 1;
            }
        }
    }

    fn finish(self) -> Result<()> {
        match self.failures {
            0 => Ok(()),
            count => Err(format!("{count} of the cases failed").into()),
        }
    }
}

struct Rounds<'m>(Vec<Client<'m>>);

impl<'m> Rounds<'m> {
    fn warmed_up(options: &Options, model: &'m Model, socket: &Socket) -> Self {
        let client = |round| Client {
            socket: socket.clone(),
            model,
            round,
        };
        // With a prompt and a seed of its own.
        let warming = client(options.rounds);
        warming.prefill_of(LONG_PROMPT);
        warming.warm_up(WARM_UP_TOKENS);
        Self((0..options.rounds).map(client).collect())
    }

    fn summary(&self, measure: impl Fn(&Client) -> f64) -> String {
        summary(&self.0.iter().map(measure).collect::<Vec<_>>())
    }

    fn decode(&self) -> String {
        self.summary(|client| client.decode(DECODE_TOKENS))
    }

    /// The columns after the first.
    fn batches(&self) -> [String; 3] {
        let clients = self.summary(|client| client.clients_at_once());
        let [short, long] =
            [PREFILL_TOKENS, LONG_PROMPT].map(|tokens| self.summary(|it| it.prefill_of(tokens)));
        [clients, short, long]
    }
}

fn vram(options: &Options) -> String {
    options.card("memory.used").unwrap_or(NONE.into())
}

pub fn of_berth(options: &Options, model: &Model) -> Result<()> {
    let model = &model.with_room_for(LONG_PROMPT);
    model.read_into_page_cache()?;
    let measure = |experts, pin_cap: &str| -> Result<_> {
        let mut running = options.start_berth(model, experts, pin_cap)?;
        let berth = &mut running.berth;
        berth.wait_for_pins();
        let rounds = Rounds::warmed_up(options, model, &berth.socket());
        let before = berth.status().cache;
        let decode = rounds.decode();
        let status = berth.status();
        let hit_rate = |(before, after): (CacheCounts, CacheCounts)| {
            percent((after.hits - before.hits) as f64 / (after.uses - before.uses) as f64)
        };
        let hit_rate = before.zip(status.cache).map_or(NONE.into(), hit_rate);
        let pinned = size_text(status.pinned);
        let cells = [
            &[decode],
            &rounds.batches()[..],
            &[hit_rate, vram(options), pinned],
        ]
        .concat();
        berth.stop();
        if let Some(note) = status.pin_note {
            println!("In the next row: {note}");
        }
        Ok((cells, status.pinned_by))
    };

    let mut table = Table::new(options, "berth");
    for (label, experts) in [
        ("All on the GPU", Experts::AllOnDevice),
        ("15/16 on the GPU", Experts::NearlyAll),
    ] {
        table.add(label, || Ok(measure(experts, PIN_ALL)?.0));
    }
    let mut buffers = None;
    table.add("A quarter hot, all pinned", || {
        let (cells, pinned) = measure(Experts::QuarterHot, PIN_ALL)?;
        buffers = Some(pinned.engine + pinned.staging);
        Ok(cells)
    });
    table.add("A quarter hot, no experts pinned", || {
        let buffers = buffers.ok_or("its pin cap comes from the case with all pinned")?;
        Ok(measure(
            Experts::QuarterHot,
            &format!("{}KiB", buffers.div_ceil(4096) * 4),
        )?
        .0)
    });
    table.finish()
}

pub fn of_peer(options: &Options, model: &Model) -> Result<()> {
    let program = options.peer.as_ref().expect("this step requires it");
    let model = &model.with_room_for(LONG_PROMPT);
    model.read_into_page_cache()?;
    let measure = |experts: &str| {
        let lender = options.lent.then(|| lend_to_peer(program));
        let device = lender.as_ref().map_or("--device CUDA0".into(), |lender| {
            format!("--rpc {} --device RPC0", lender.address())
        });
        // Without a mapping it pins all of its host experts. At this verbosity it logs its hits.
        let settings = format!(
            "{device} --gpu-layers all --flash-attn on --load-mode none --verbosity 4 \
             --batch-size {LONG_PROMPT} --ubatch-size {LONG_PROMPT} {experts}"
        );
        let mut peer = Peer::start(program, model, options.threads(), &settings)?;
        let rounds = Rounds::warmed_up(options, model, &peer.socket());
        let (decode, batches, vram) = (rounds.decode(), rounds.batches(), vram(options));
        let hit_rate = logged_hit_rate(&peer.stop());
        if hit_rate.is_none() && experts.contains("--moe-cache-mib") {
            return Err("the peer ran without its cache".into());
        }
        let hit_rate = hit_rate.map_or(NONE.into(), percent);
        Ok([&[decode], &batches[..], &[hit_rate, vram, NONE.into()]].concat())
    };

    let mut table = Table::new(options, "The peer");
    table.add("All on the GPU", || measure(""));
    for (label, experts, sixteenths) in [
        ("15/16", Experts::NearlyAll, 1),
        ("A quarter", Experts::QuarterHot, 12),
    ] {
        let layers = format!("--n-cpu-moe {}", model.layers * sixteenths / 16);
        table.add(&format!("{label} as whole layers"), || measure(&layers));
        table.add(&format!("{label} whole, the rest repacked"), || {
            measure(&format!("{layers} --no-host"))
        });
        // It does not cache experts that it has repacked.
        let cache = format!(
            "--cpu-moe --no-repack --moe-cache-mib {}",
            experts.mib(model)
        );
        for share in [0.0, 0.5, 0.9] {
            table.add(&format!("{label} cached, CPU share {share}"), || {
                measure(&format!("{cache} --moe-cache-cpu-share {share}"))
            });
        }
    }
    table.finish()
}

/// The peer speaks a later RPC protocol than `berthd lend`, so it gets its own lender.
fn lend_to_peer(server: &Path) -> Lent {
    let program = server.with_file_name("ggml-rpc-server");
    assert!(program.exists(), "{} is missing", program.display());
    let port = free_port();
    let mut command = Command::new(program);
    command.args(["--host", "127.0.0.1", "--device", "CPU", "--threads", "1"]);
    command
        .args(["--port", &port.to_string()])
        .stderr(Stdio::null());
    Lent::start_with(command, port)
}

/// The first rate that the peer logs as it ends, which is that of its decode steps.
fn logged_hit_rate(log: &str) -> Option<f64> {
    let (_, rest) = log.split_once("hit rate = ")?;
    Some(rest.split_once('%')?.0.parse::<f64>().ok()? / 100.0)
}
