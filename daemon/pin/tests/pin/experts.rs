//! Memory laid out as a model's: tensors of experts that start and end within pages, with other
//! weights between them.

use std::fs::{self, File};
use std::io::Write;
use std::ops::{Deref, Range};

use berth_pin::{Backing, CudaRegistry, PinSetup, Pins};
use berth_tests::MIB;
use memmap2::{Mmap, MmapMut};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

pub const CHUNK: u64 = 256 << 10;
/// The least staging.
pub const STAGING: u64 = 2 * MIB;
const TENSOR: usize = (3 << 20) + 12_320;
const GAP: usize = 40_032;
const TENSORS: usize = 6;

pub struct Experts {
    pub file: File,
    pub memory: Box<dyn Deref<Target = [u8]>>,
    /// What was written.
    pub truth: Vec<u8>,
    backing: Backing,
}

impl Experts {
    pub fn new(backing: Backing) -> Self {
        let mut truth = vec![0; TENSORS * (GAP + TENSOR)];
        SmallRng::seed_from_u64(1).fill_bytes(&mut truth);
        // On a disk: /tmp may be in memory, where nothing can be paged out.
        let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        file.write_all(&truth).unwrap();
        file.sync_all().unwrap();
        let memory: Box<dyn Deref<Target = [u8]>> = match backing {
            // SAFETY: the file has no name, and a test that cuts it reads no further.
            Backing::File => Box::new(unsafe { Mmap::map(&file) }.unwrap()),
            Backing::Anonymous => {
                let mut memory = MmapMut::map_anon(truth.len()).unwrap();
                memory.copy_from_slice(&truth);
                Box::new(memory)
            }
        };
        Self {
            file,
            memory,
            truth,
            backing,
        }
    }

    /// Offsets into the memory.
    pub fn tensor(index: usize) -> Range<usize> {
        let end = (index + 1) * (GAP + TENSOR);
        end - TENSOR..end
    }

    pub fn tensors() -> impl Iterator<Item = Range<usize>> {
        (0..TENSORS).map(Self::tensor)
    }

    pub fn addresses(&self, offsets: Range<usize>) -> Range<usize> {
        let start = self.memory.as_ptr() as usize;
        start + offsets.start..start + offsets.end
    }

    /// Declared after the experts, the pins are dropped before them.
    pub fn pins(&self, uploads: Option<u64>, cards: &[u32]) -> Pins {
        self.limited_pins(uploads, cards, None)
    }

    pub fn limited_pins(
        &self,
        uploads: Option<u64>,
        cards: &[u32],
        most_experts: Option<u64>,
    ) -> Pins {
        let setup = PinSetup {
            experts: Self::tensors()
                .map(|tensor| self.addresses(tensor))
                .collect(),
            backing: self.backing,
            engine: 0,
            uploads,
            cuda: (!cards.is_empty()).then(|| CudaRegistry::new(cards).unwrap()),
            most_experts,
        };
        // SAFETY: the memory is as `backing` says, is never written, and outlives the pins.
        unsafe { Pins::new(setup) }
    }

    /// Makes one tensor the only hot one.
    pub fn heat(&self, pins: &mut Pins, tensor: usize) {
        pins.set_heat([(self.addresses(Self::tensor(tensor)), 1.0)].into_iter());
        while pins.pin_next() {}
    }

    /// The parts of the memory that the kernel keeps apart.
    pub fn areas(&self) -> Vec<Area> {
        let ours = self.addresses(0..self.memory.len());
        let mut areas = areas_of(std::process::id());
        areas.retain(|area| area.addresses.start < ours.end && ours.start < area.addresses.end);
        areas
    }

    /// The bytes of the file's mapping that anonymous memory replaces.
    pub fn copied(&self) -> u64 {
        let copies = self.areas().into_iter().filter(|area| area.inode == 0);
        copies.map(|area| area.addresses.len() as u64).sum()
    }
}

pub fn lease(pins: &mut Pins, bytes: u64, register: bool) {
    pins.set_lease(bytes, register).unwrap();
    while pins.pin_next() {}
}

#[derive(Debug)]
pub struct Area {
    pub addresses: Range<usize>,
    /// In its file.
    pub offset: usize,
    /// 0 for anonymous memory.
    pub inode: u64,
    pub locked: bool,
}

pub fn areas_of(pid: u32) -> Vec<Area> {
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let text = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let mut areas: Vec<Area> = Vec::new();
    for line in text.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        if words[0] == "VmFlags:" {
            areas.last_mut().unwrap().locked = words.contains(&"lo");
        } else if let Some((start, end)) = words[0].split_once('-') {
            areas.push(Area {
                addresses: hex(start)..hex(end),
                offset: hex(words[2]),
                inode: words[4].parse().unwrap(),
                locked: false,
            });
        }
    }
    areas
}
