//! Fused CPU kernels for routed experts, straight from the file's layout.
//!
//! One pass does gate, up, the activation and down for all of a layer's experts on the host.
//! Activations are quantised to 8 bits in groups of 32. A pair's result is the same whatever else
//! is in the batch, and on any number of threads.

#![allow(unsafe_code)]

mod activation;
mod fused;
mod heads;
mod layer;
mod quantized;
mod team;

#[cfg(target_arch = "x86_64")]
mod attention;
#[cfg(target_arch = "x86_64")]
mod formats;
#[cfg(target_arch = "x86_64")]
mod multiply;
#[cfg(target_arch = "x86_64")]
mod simd;

pub use activation::Activation;
pub use fused::Kernels;
pub use heads::{Attention, Heads};
pub use layer::{Format, Layer, Projection};

/// A set of vector instructions that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instructions(Set);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

impl Instructions {
    /// Fastest first. Empty on a CPU for which berth has no kernels.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2
                && has!("avx512f")
                && has!("avx512bw")
                && has!("avx512dq")
                && has!("avx512vnni");
            [(avx512, Set::Avx512Vnni), (avx2, Set::Avx2)]
                .into_iter()
                .filter(|set| set.0)
                .map(|set| Self(set.1))
                .collect()
        }
        #[cfg(not(target_arch = "x86_64"))]
        Vec::new()
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512Vnni => "AVX-512 VNNI",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => "AVX2",
        }
    }

    fn multiplier(self, format: Format) -> fused::Multiply {
        match (self.0, format) {
            #[cfg(target_arch = "x86_64")]
            (Set::Avx512Vnni, format) => multiply::avx512(format),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx2, format) => multiply::avx2(format),
        }
    }
}
