//! Writes Hopper's matmuls. The instruction names each register, so C++ cannot vary its width.

use super::source::Source;
use crate::core::Dtype;

impl Source {
    /// Defines `start_matmul`, which starts `c = a * b` or `c += a * b` for 64 x `width` x 16. `b`
    /// describes lines in shared memory, which are its depth if `TRANSPOSED` and else its columns.
    /// `a` does too, or is fragments in registers.
    pub fn wgmma(self, dtype: Dtype, width: usize) -> Self {
        let count = width / 2;
        let list = |item: &dyn Fn(usize) -> String| Vec::from_iter((0..count).map(item)).join(", ");
        let registers = list(&|n| format!("%{n}"));
        let sums = list(&|n| format!(r#""+f"(c[{}][{}])"#, n / 4, n % 4));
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

    /// For attention, whose scores and results may differ in width.
    pub fn wgmma_for(self, dtype: Dtype, keys: usize, value_width: usize) -> Self {
        match self.wgmma(dtype, keys) {
            source if keys == value_width => source,
            source => source.wgmma(dtype, value_width),
        }
    }
}
