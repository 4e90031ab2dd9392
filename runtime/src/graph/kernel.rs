//! The form in which the compiler hands over a fused run of pointwise and row operations.

/// One region, for both back ends.
#[derive(Debug)]
pub struct Kernel {
    pub name: &'static str,
    /// The `.model` line that it comes from.
    pub origin: &'static str,
    pub outputs: &'static [Output],
    /// The body of a function of `row`; see `cuda/ops/region/region.cuh`.
    pub cuda: &'static str,
    pub cpu: fn(&mut Row),
    /// Whether it is just GELU in its form with `tanh`, which a library's matmul can apply.
    pub is_gelu: bool,
    /// Whether it must not be chained to another region.
    pub stays_apart: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// A value for each element, in the run's type.
    Element,
    /// A value for each element, in f32.
    WideElement,
    /// One f32 for each row.
    PerRow,
}

/// One row of a region's operands, for its CPU twin. Broadcast inputs are expanded to the width.
pub struct Row<'a> {
    pub(crate) width: usize,
    pub(crate) inputs: Vec<&'a [f32]>,
    pub(crate) scalars: &'a [f32],
    pub(crate) outputs: Vec<&'a mut [f32]>,
}

impl<'a> Row<'a> {
    pub fn width(&self) -> usize {
        self.width
    }

    /// The inputs, the scalars and the outputs.
    pub fn unpack<const I: usize, const S: usize, const O: usize>(
        &mut self,
    ) -> ([&'a [f32]; I], [f32; S], [&'a mut [f32]; O]) {
        (
            std::array::from_fn(|index| self.inputs[index]),
            std::array::from_fn(|index| self.scalars[index]),
            std::array::from_fn(|index| std::mem::take(&mut self.outputs[index])),
        )
    }
}

impl Row<'_> {
    /// 1 for each of the `count` elements with the largest values, the earliest among equals, else 0.
    pub fn top(&self, count: f32, value: impl Fn(usize) -> f32) -> Vec<f32> {
        let mut flags = vec![0.0; self.width];
        for index in largest(count as usize, &Vec::from_iter((0..self.width).map(value))) {
            flags[index] = 1.0;
        }
        flags
    }
}

/// The indices of the `count` largest values, the largest and then the earliest first.
pub(crate) fn largest(count: usize, values: &[f32]) -> Vec<usize> {
    let mut places = Vec::from_iter(0..values.len());
    // Adding zero makes the two zeros equal.
    places.sort_by(|&a, &b| (values[b] + 0.0).total_cmp(&(values[a] + 0.0)));
    places.truncate(count);
    places
}

/// Makes a dense tensor of the run's type, for operations that take no other.
pub(crate) static COPY: Kernel = Kernel {
    name: "copy",
    origin: "runtime",
    is_gelu: false,
    stays_apart: false,
    outputs: &[Output::Element],
    cuda: "row.each([&](auto at) { at.out(0, at.in(0)); });",
    cpu: |row| {
        let ([from], [], [to]) = row.unpack();
        to.copy_from_slice(from);
    },
};

pub(crate) static WIDE_COPY: Kernel = Kernel {
    outputs: &[Output::WideElement],
    ..COPY
};

/// Stores what a MoE combine gives.
pub(crate) static COMBINE: Kernel = Kernel {
    name: "store",
    ..COPY
};

pub(crate) static ADD: Kernel = Kernel {
    name: "add",
    origin: "runtime",
    is_gelu: false,
    stays_apart: false,
    outputs: &[Output::Element],
    cuda: "row.each([&](auto at) { at.out(0, at.in(0) + at.in(1)); });",
    cpu: |row| {
        let ([a, b], [], [sums]) = row.unpack();
        for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
            *sum = a + b;
        }
    },
};

/// The largest element of each row.
pub(crate) static MAX: Kernel = Kernel {
    name: "max",
    origin: "runtime",
    is_gelu: false,
    stays_apart: false,
    outputs: &[Output::PerRow],
    cuda: "
        float largest = -infinity();
        row.each([&](auto at) { largest = fmaxf(largest, at.in(0)); });
        largest = row.max(largest);
        row.put(0, largest);
    ",
    cpu: |row| {
        let ([values], [], [largest]) = row.unpack();
        largest[0] = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    },
};
