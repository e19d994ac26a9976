//! Unpacks 256 weights of each format, from the file's own bytes into the order of a
//! [`Block`](crate::quantized::Block).

use crate::Format;
use crate::simd::{Rows, Simd, Values};

/// A weight is `scale * value - offset`, times the format's unit.
pub(crate) struct Unpacked<S: Simd> {
    pub values: [[S::Ints; 4]; 2],
    /// Laid out as a block's factors are.
    pub scales: [S::Floats; 2],
    pub offsets: [S::Floats; 2],
}

#[inline(always)]
fn one_factor<S: Simd>(
    values: [[S::Ints; 4]; 2],
    scales: S::Floats,
    offsets: S::Floats,
) -> Unpacked<S> {
    Unpacked {
        values,
        scales: [scales; 2],
        offsets: [offsets; 2],
    }
}

pub(crate) trait Unpack {
    const FORMAT: Format;
    const VALUES: Values;

    /// # Safety
    /// The CPU has the instructions, and each row has the bytes of 256 weights.
    unsafe fn unpack<S: Simd>(rows: Rows) -> Unpacked<S>;
}

/// Defines the helpers below, which all have the safety rule of [`Unpack::unpack`].
macro_rules! helpers {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        unsafe fn $name<S: Simd>($($argument: $kind),*) -> $result {
            // SAFETY: the caller's promise; every load lies within the format's block.
            unsafe { $body }
        }
    )*};
}

helpers! {
    fn all(lane: u32) -> S::Ints { S::lanes([lane; 8]) }

    /// The same four lanes in both halves.
    fn twice(lanes: [u32; 4]) -> S::Ints {
        let [a, b, c, d] = lanes;
        S::lanes([a, b, c, d, a, b, c, d])
    }

    /// Four runs of 32 bytes, `stride` apart, each turned into a column of lanes.
    fn columns(rows: Rows, stride: usize) -> [S::Ints; 4] {
        S::transpose([S::load(rows), S::load(rows.skip(stride)), S::load(rows.skip(2 * stride)), S::load(rows.skip(3 * stride))])
    }

    /// The low halves of 128 bytes as the first set, and the high halves as the second.
    fn nibbles(rows: Rows) -> [[S::Ints; 4]; 2] {
        let mut sets = [columns::<S>(rows, 32); 2];
        let [low, high] = &mut sets;
        for (low, high) in low.iter_mut().zip(high) {
            *low = S::and(*low, all::<S>(0x0f0f_0f0f));
            *high = S::and(S::shift_right(*high, all::<S>(4)), all::<S>(0x0f0f_0f0f));
        }
        sets
    }

    /// Q4_K and Q5_K start with two 16-bit floats, and a 6-bit scale and offset for each group.
    /// Those of groups 0 to 3 are the low bits of bytes 4 to 11. The others have four bits in bytes
    /// 12 to 15, and two at the top of bytes 4 to 11. One multiplication joins them, times 16.
    fn with_packed_factors(values: [[S::Ints; 4]; 2], rows: Rows) -> Unpacked<S> {
        const fn by_group(early: [u8; 4], late: [u8; 4], step: u32) -> [u32; 8] {
            let (early, late) = (u32::from_le_bytes(early), u32::from_le_bytes(late));
            [early, early + 2 * step, late, late + 2 * step, early + step, early + 3 * step, late + step, late + 3 * step]
        }
        let sources = S::lanes(const { by_group([4, 4, 8, 8], [12, 4, 12, 8], 0x0101_0101) });
        let masks = S::lanes(const { by_group([0x3f, 0, 0x3f, 0], [0x0f, 0xc0, 0xf0, 0xc0], 0) });
        let weights = S::lanes(const { by_group([16, 0, 16, 0], [16, 4, 1, 4], 0) });
        let both = S::multiply_bytes(S::and(S::pick_bytes(S::load_twice(rows), sources), masks), weights);
        let [scale, offset] = S::load_half_pair(rows);
        let scales = S::multiply(scale, S::to_floats(S::and(both, all::<S>(0xffff))));
        one_factor::<S>(values, scales, S::multiply(offset, S::to_floats(S::shift_right(both, all::<S>(16)))))
    }

    fn q4_k(rows: Rows) -> Unpacked<S> {
        with_packed_factors::<S>(nibbles::<S>(rows.skip(16)), rows)
    }

    /// Bit `g` of each of the 32 bytes after the factors is the fifth bit of a value of group `g`.
    fn q5_k(rows: Rows) -> Unpacked<S> {
        let (mut values, tops) = (nibbles::<S>(rows.skip(48)), S::load(rows.skip(16)));
        let [low, high] = &mut values;
        for (vector, (low, high)) in (0..).zip(low.iter_mut().zip(high)) {
            let tops = S::pick_bytes(tops, all::<S>(0x0302_0100 + vector * 0x0404_0404));
            let tops = S::shift_right(tops, twice::<S>([0, 2, 4, 6]));
            *low = S::or(*low, S::and(S::shift_left(tops, all::<S>(4)), all::<S>(0x1010_1010)));
            *high = S::or(*high, S::and(S::shift_left(tops, all::<S>(3)), all::<S>(0x1010_1010)));
        }
        with_packed_factors::<S>(values, rows)
    }

    /// After the low bits come 32 bytes with the top two of groups 0 to 3, the same for groups 4
    /// to 7, a signed scale for each half group, and a 16-bit float.
    fn q6_k(rows: Rows) -> Unpacked<S> {
        let mut values = nibbles::<S>(rows);
        let (early, late) = (S::load(rows.skip(128)), S::load(rows.skip(160)));
        let [low, high] = &mut values;
        for ((low, high), tops) in low.iter_mut().zip(high).zip(S::transpose([early, early, late, late])) {
            *low = S::or(*low, S::and(S::shift_left(tops, twice::<S>([4, 2, 4, 2])), all::<S>(0x3030_3030)));
            *high = S::or(*high, S::and(S::shift_right(tops, twice::<S>([0, 2, 0, 2])), all::<S>(0x3030_3030)));
        }
        const fn into_top_bytes(first: u32) -> [u32; 8] {
            let mut lanes = [0, 2, 8, 10, 1, 3, 9, 11];
            let mut lane = 0;
            while lane < 8 {
                lanes[lane] = (first + lanes[lane]) << 24 | 0x0080_8080;
                lane += 1;
            }
            lanes
        }
        let (table, [_, scale]) = (S::load_twice(rows.skip(192)), S::load_half_pair(rows.skip(206)));
        let (mut scales, mut offsets) = ([scale; 2], [scale; 2]);
        for (set, indices) in const { [into_top_bytes(0), into_top_bytes(4)] }.into_iter().enumerate() {
            let whole = S::shift_right_signed(S::pick_bytes(table, S::lanes(indices)), all::<S>(24));
            scales[set] = S::multiply(scale, S::to_floats(whole));
            offsets[set] = S::multiply(scales[set], S::float_lanes(&[32.0; 8]));
        }
        Unpacked { values, scales, offsets }
    }

    /// Each group is a 16-bit float and 32 signed bytes.
    fn q8_0(rows: Rows) -> Unpacked<S> {
        let values = [columns::<S>(rows.skip(2), 34), columns::<S>(rows.skip(4 * 34 + 2), 34)];
        let scales = S::gather_halves(rows, |row| std::array::from_fn(|group| row.add(34 * group).cast::<u16>().read_unaligned()));
        one_factor::<S>(values, scales, S::multiply(scales, S::float_lanes(&[S::SIGNED_OFFSET; 8])))
    }

    /// Each group is an exponent and 16 bytes, whose low halves come first. A half is a 4-bit
    /// float, which a table doubles and raises by 12.
    fn mxfp4(rows: Rows) -> Unpacked<S> {
        let word = u32::from_le_bytes;
        let table = twice::<S>([word([12, 13, 14, 15]), word([16, 18, 20, 24]), word([12, 11, 10, 9]), word([8, 6, 4, 0])]);
        let mut values = [[table; 4]; 2];
        for (index, set) in values.iter_mut().enumerate() {
            for (column, vector) in set.iter_mut().enumerate() {
                *vector = S::load_twice(rows.skip(17 * (4 * index + column) + 1));
            }
            *set = S::transpose(*set);
            for vector in set {
                let codes = S::and(S::shift_right(*vector, S::lanes([0, 0, 0, 0, 4, 4, 4, 4])), all::<S>(0x0f0f_0f0f));
                *vector = S::pick_bytes(table, codes);
            }
        }
        let exponents = S::gather(rows, |row| std::array::from_fn(|group| i32::from(*row.add(17 * group))));
        let scales = S::bits_as_floats(S::shift_left(exponents, all::<S>(23)));
        one_factor::<S>(values, scales, S::multiply(scales, S::float_lanes(&[12.0; 8])))
    }
}

macro_rules! formats {
    ($($format:ident: $unpack:ident, $values:ident;)*) => {$(
        pub(crate) struct $format;

        impl Unpack for $format {
            const FORMAT: Format = Format::$format;
            const VALUES: Values = Values::$values;

            #[inline(always)]
            unsafe fn unpack<S: Simd>(rows: Rows) -> Unpacked<S> {
                // SAFETY: the caller's promise.
                unsafe { $unpack::<S>(rows) }
            }
        }
    )*};
}

formats! {
    Q4K: q4_k, Under16;
    Q5K: q5_k, Under32;
    Q6K: q6_k, Under64;
    Q8_0: q8_0, Signed;
    Mxfp4: mxfp4, Under32;
}
