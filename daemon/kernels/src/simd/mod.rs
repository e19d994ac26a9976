//! The vector operations that every kernel is written in, once for all instruction sets.
//!
//! A vector is 32-bit lanes: eight under AVX2, sixteen under AVX-512. The types that implement
//! [`Simd`] are private to this module, and only [`Instructions::run`] names one. So code that is
//! generic over `Simd` runs only on a CPU that has the instructions, and arithmetic is safe.
//!
//! A kernel is compiled for its instructions only as far as it is inlined into [`Simd::call`].
//! That is why its functions and closures are `#[inline(always)]`.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod ops;
mod vectors;

pub(crate) use ops::{CACHE_LINE, MOST_LANES, Simd, compiled, each, unrolled};
pub(crate) use vectors::{Floats, Indices, Words};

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

/// Work that is written for any instruction set.
pub(crate) trait Kernel {
    fn run<S: Simd>(self);
}

impl Instructions {
    /// Fastest first. Empty on a CPU for which berth has no kernels.
    pub fn available() -> Vec<Self> {
        let sets: &[(bool, Set)] = &[
            #[cfg(target_arch = "x86_64")]
            (avx512::is_available(), Set::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            (avx2::is_available(), Set::Avx2),
        ];
        let available = sets.iter().filter(|(has, _)| *has);
        available.map(|&(_, set)| Self(set)).collect()
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512Vnni => "AVX-512 VNNI",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => "AVX2",
        }
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512Vnni => kernel.run::<avx512::Avx512>(),
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => kernel.run::<avx2::Avx2>(),
        }
    }
}
