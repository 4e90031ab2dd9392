//! Writes Hopper's matmuls. The instruction names each register, so C++ cannot vary its width.

use super::source::Source;
use crate::core::Dtype;

impl Source {
    /// Defines `start_wgmma`, which starts `c = a * b` or `c += a * b` for 64 x `width` x 16. `b`
    /// describes lines in shared memory, which are its depth if `TRANSPOSED` and else its columns.
    /// `a` does too, or is fragments in registers.
    pub fn wgmma(self, dtype: Dtype, width: usize) -> Self {
        let (count, (registers, sums)) = (width / 2, sums(width));
        let [adds, b, a0, a1, a2, a3, transposed] = std::array::from_fn(|n| count + n);
        let start = format!(
            "{{ .reg .pred adds; setp.ne.b32 adds, %{adds}, 0; \
             wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{dtype}.{dtype} {{{registers}}}"
        );
        self.line(format_args!(
            r#"DEVICE void start_wgmma(float (&c)[{fragments}][4], u64 a, u64 b, bool adds) {{
    asm volatile("{start}, %{a0}, %{b}, adds, 1, 1, 0, 0; }}"
                 : {sums}
                 : "r"(int(adds)), "l"(b), "l"(a));
}}
template <bool TRANSPOSED, class Pair>
DEVICE void start_wgmma(float (&c)[{fragments}][4], const Pair (&a)[4], u64 b, bool adds) {{
    asm volatile("{start}, {{%{a0}, %{a1}, %{a2}, %{a3}}}, %{b}, adds, 1, 1, %{transposed}; }}"
                 : {sums}
                 : "r"(int(adds)), "l"(b), "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits),
                   "r"(a[3].bits), "n"(int(TRANSPOSED)));
}}"#,
            fragments = width / 8,
        ))
    }

    /// The first form alone, for 64 x `width` x 32 in FP8.
    pub fn fp8_wgmma(self, width: usize) -> Self {
        let (registers, sums) = sums(width);
        let [adds, a, b] = std::array::from_fn(|n| width / 2 + n);
        self.line(format_args!(
            r#"DEVICE void start_wgmma(float (&c)[{fragments}][4], u64 a, u64 b, bool adds) {{
    asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{adds}, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 {{{registers}}}, %{a}, %{b}, adds, 1, 1; }}"
                 : {sums}
                 : "r"(int(adds)), "l"(a), "l"(b));
}}"#,
            fragments = width / 8,
        ))
    }

    /// For attention, whose scores and results may differ in width.
    pub fn wgmma_for(self, dtype: Dtype, keys: usize, value_width: usize) -> Self {
        match self.wgmma(dtype, keys) {
            source if keys == value_width => source,
            source => source.wgmma(dtype, value_width),
        }
    }
}

/// A thread's sums, as the instruction names them and as operands.
fn sums(width: usize) -> (String, String) {
    let list = |item: &dyn Fn(usize) -> String| Vec::from_iter((0..width / 2).map(item)).join(", ");
    (
        list(&|n| format!("%{n}")),
        list(&|n| format!(r#""+f"(c[{}][{}])"#, n / 4, n % 4)),
    )
}
