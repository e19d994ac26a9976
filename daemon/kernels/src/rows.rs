//! Activations, in the form in which a product takes them. Each row is a run of groups of 32.

use crate::simd::{CACHE_LINE, Floats, Simd, Words, each};
use crate::team::Shared;

pub(crate) const GROUP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Signed bytes on a scale of their own, as [`Quantized<1>`].
    Bytes,
    /// The same bytes as `16 * high + low`, in [`Quantized<2>`]. Products of whole bytes with
    /// 8-bit weights would overflow sums of 16 bits.
    Nibbles,
    /// As they are, for unquantised weights.
    Floats,
}

#[repr(C)]
pub(crate) struct Quantized<const PLANES: usize> {
    pub scale: f32,
    /// Of the scaled values, which the weights' offsets multiply: all of them, and then each half.
    pub sums: [f32; 3],
    pub planes: [[i8; GROUP]; PLANES],
}

impl Form {
    pub(crate) const fn group_bytes(self) -> usize {
        match self {
            Self::Bytes => size_of::<Quantized<1>>(),
            Self::Nibbles => size_of::<Quantized<2>>(),
            Self::Floats => size_of::<[f32; GROUP]>(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Line(#[expect(dead_code)] [u8; CACHE_LINE]);

/// Memory for rows of activations, which only grows.
#[derive(Debug, Default)]
pub(crate) struct Buffer(Vec<Line>);

/// Rows in a [`Buffer`].
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    first: Shared<u8>,
    stride: usize,
    form: Form,
}

impl Buffer {
    /// What it holds stays, if it held these rows before.
    pub(crate) fn rows(&mut self, form: Form, columns: usize, count: usize) -> Rows {
        // An odd number of lines, so that rows do not compete for the same sets of the cache.
        let lines = (columns.div_ceil(GROUP) * form.group_bytes()).div_ceil(CACHE_LINE) | 1;
        if self.0.len() < count * lines {
            self.0.resize(count * lines, Line([0; CACHE_LINE]));
        }
        Rows {
            first: Shared(self.0.as_mut_ptr().cast()),
            stride: lines * CACHE_LINE,
            form,
        }
    }
}

impl Rows {
    #[inline(always)]
    pub(crate) fn at(&self, row: usize) -> *const u8 {
        self.first.at(row * self.stride)
    }

    /// # Safety
    /// The buffer has this group of this row, and nothing else reads or writes it meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd>(&self, row: usize, group: usize, values: &[f32; GROUP]) {
        let to = self
            .first
            .at(row * self.stride + group * self.form.group_bytes());
        // SAFETY: the caller's promise. Every form's groups are aligned for floats.
        unsafe {
            match self.form {
                Form::Bytes => quantize::<S, 1>(values, &mut *to.cast()),
                Form::Nibbles => quantize::<S, 2>(values, &mut *to.cast()),
                Form::Floats => *to.cast() = *values,
            }
        }
    }

    /// Fills the last group up with zeros.
    ///
    /// # Safety
    /// As for [`Self::store`], for the whole row.
    #[inline(always)]
    pub(crate) unsafe fn store_row<S: Simd>(&self, row: usize, values: &[f32]) {
        let (groups, rest) = values.as_chunks();
        let mut last = [0.0; GROUP];
        last[..rest.len()].copy_from_slice(rest);
        for group in 0..values.len().div_ceil(GROUP) {
            // SAFETY: the caller's promise.
            unsafe { self.store::<S>(row, group, groups.get(group).unwrap_or(&last)) };
        }
    }
}

#[inline(always)]
fn quantize<S: Simd, const PLANES: usize>(values: &[f32; GROUP], to: &mut Quantized<PLANES>) {
    // As integers, so that a NaN is the largest and spoils the result, as it should.
    let mut peak = S::word(0);
    for values in values.chunks_exact(S::LANES) {
        peak = S::largest_words(peak, (Floats::<S>::load(values).bits() & 0x7fff_ffff).0);
    }
    let peak = f32::from_bits(S::largest_word(peak));
    let inverse = if peak > 1e-35 { 127.0 / peak } else { 0.0 };

    let mut sums = [Words::<S>::all(0); 2];
    for first in (0..GROUP).step_by(S::LANES) {
        let bytes = Words::<S>(S::round((Floats::<S>::load(&values[first..]) * inverse).0));
        sums[first / 16] = sums[first / 16] + bytes;
        let planes = if PLANES == 1 {
            [bytes; 2]
        } else {
            // Both lie within 8 of zero.
            let (raised, less) = (bytes + 136, 8u32.wrapping_neg());
            [(raised >> 4) + less, (raised & 15) + less]
        };
        each!(plane in PLANES => {
            // SAFETY: the plane has `LANES` bytes from `first`.
            unsafe { S::store_bytes(to.planes[plane][first..].as_mut_ptr(), planes[plane].0) }
        });
    }
    let [early, late, ..] = Floats::sums(each!(half in 4 => sums[half % 2].floats()));
    let scale = peak / 127.0;
    (to.scale, to.sums) = (scale, [early + late, early, late].map(|sum| sum * scale));
}
