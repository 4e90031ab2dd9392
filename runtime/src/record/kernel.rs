//! The form in which the compiler hands over a fused run of pointwise and row operations.

/// One region, for both back ends.
#[derive(Debug)]
pub struct Kernel {
    pub name: &'static str,
    /// The `.model` line that it comes from.
    pub origin: &'static str,
    pub outputs: &'static [Output],
    /// The body of a function of `row`; see `cuda/kernels/region.cuh`.
    pub cuda: &'static str,
    pub cpu: fn(&mut Row),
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

/// Makes a dense tensor of the run's type, for operations that take no other.
pub(crate) static COPY: Kernel = Kernel {
    name: "copy",
    origin: "runtime",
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

/// The largest element of each row.
pub(crate) static MAX: Kernel = Kernel {
    name: "max",
    origin: "runtime",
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
