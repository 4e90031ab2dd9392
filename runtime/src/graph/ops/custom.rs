//! Users' own kernels.

use super::region::Storage;
use super::{Effect, Op, Operation};
use crate::core::{Error, Result};
use crate::graph::model::Axis;
use crate::graph::recorder::View;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor};

use crate::graph::StateId;

const MOST_THREADS: usize = 1024;

/// A kernel of your own, for both back ends.
#[derive(Debug)]
pub struct CustomKernel {
    /// The function in `cuda` that every thread of the grid runs.
    pub name: &'static str,
    /// CUDA C++ with no includes. The function returns `void`, and takes a `const T*` for each
    /// input, a `T*` for each output, an `i64` for each size and a `float` for each scalar. `T` is
    /// the run's type; `widen(T)` gives a `float`, and `narrow<T>(float)` rounds one.
    pub cuda: &'static str,
    /// The same for the CPU. Its outputs are rounded to the run's type afterwards.
    pub cpu: fn(CustomOperands),
}

/// What a [`CustomKernel`] is given on the CPU. Tensors are dense, with the last axis innermost.
#[non_exhaustive]
pub struct CustomOperands<'a> {
    pub inputs: Vec<&'a [f32]>,
    pub outputs: Vec<&'a mut [f32]>,
    pub sizes: &'a [usize],
    pub scalars: &'a [f32],
    /// In [`Recorder::custom_per_sequence`], the sequence that this call is for, and its state.
    pub sequence: Sequence,
    pub state: &'a mut [f32],
}

/// The tokens that one sequence has in a step. CUDA has a struct with the same fields, as `int`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Sequence {
    /// Where they start along `tokens`.
    pub first_row: usize,
    pub rows: usize,
    /// That of the first of them.
    pub first_position: usize,
}

/// One use of a [`CustomKernel`].
#[derive(Clone, Copy, Debug)]
pub struct CustomCall<'a> {
    pub inputs: &'a [Tensor],
    pub sizes: &'a [usize],
    pub scalars: &'a [f32],
    /// The grid on the GPU, which has one dimension.
    pub blocks: usize,
    pub threads: usize,
}

/// Another way to make a [`CustomCall`] on the GPU, which `tune` may find quicker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CustomTactic {
    /// A function in the kernel's `cuda`, with the same parameters and results as its own.
    pub function: &'static str,
    pub blocks: usize,
    pub threads: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Custom {
    pub kernel: &'static CustomKernel,
    /// Whole buffers or weight buffers of the run's type.
    pub inputs: Vec<Storage>,
    pub outputs: Vec<Matrix>,
    pub sizes: Vec<usize>,
    pub scalars: Vec<f32>,
    pub default: CustomTactic,
    /// The others, of which no two are the same.
    pub tactics: Vec<CustomTactic>,
    pub is_per_sequence: bool,
    pub state: Option<StateId>,
}

impl Operation for Custom {
    fn reads(&self) -> Vec<BufferId> {
        self.inputs.iter().filter_map(Storage::buffer).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        self.outputs.iter().map(|out| out.buffer).collect()
    }

    fn effect(&self) -> Effect {
        self.state.map_or(Effect::None, |_| Effect::State)
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::Region {
            name: self.kernel.name,
            origin: "extern",
        }]
    }
}

impl CustomTactic {
    pub(crate) fn check(self) -> Result<()> {
        let Self {
            function,
            blocks,
            threads,
        } = self;
        if (1..=i32::MAX as usize).contains(&blocks) && (1..=MOST_THREADS).contains(&threads) {
            return Ok(());
        }
        Err(Error::Model(format!(
            "`{function}` cannot run on {blocks} blocks of {threads} threads"
        )))
    }
}

impl Recorder {
    /// A tensor's axes, each with the run of it that this rank holds.
    pub fn axes(&self, tensor: Tensor) -> Vec<Axis> {
        self.view(tensor).axes
    }

    /// How long this rank's run of each of the tensor's axes is.
    pub fn shape(&self, tensor: Tensor) -> Vec<usize> {
        self.axes(tensor).iter().map(|axis| axis.len).collect()
    }

    /// Runs a kernel of your own, which must write every element of outputs with these axes.
    pub fn custom<const N: usize>(
        &self,
        kernel: &'static CustomKernel,
        call: CustomCall,
        outputs: [&[Axis]; N],
    ) -> Result<[Tensor; N]> {
        self.custom_tuned(kernel, call, &[], outputs)
    }

    /// As [`Self::custom`], with tactics for `tune` to try. It warns of one that cannot run.
    pub fn custom_tuned<const N: usize>(
        &self,
        kernel: &'static CustomKernel,
        call: CustomCall,
        tactics: &[CustomTactic],
        outputs: [&[Axis]; N],
    ) -> Result<[Tensor; N]> {
        self.any_custom(kernel, call, tactics, None, outputs)
    }

    /// As [`Self::custom`], but the whole grid runs once for each sequence, and writes that sequence's rows.
    ///
    /// The CUDA function takes a `Sequence` and a `float*` after its scalars. The pointer leads to `state` numbers
    /// that last from step to step, and are zeros at position 0.
    pub fn custom_per_sequence<const N: usize>(
        &self,
        kernel: &'static CustomKernel,
        call: CustomCall,
        state: usize,
        outputs: [&[Axis]; N],
    ) -> Result<[Tensor; N]> {
        self.any_custom(kernel, call, &[], Some(state), outputs)
    }

    fn any_custom<const N: usize>(
        &self,
        kernel: &'static CustomKernel,
        call: CustomCall,
        tactics: &[CustomTactic],
        state: Option<usize>,
        outputs: [&[Axis]; N],
    ) -> Result<[Tensor; N]> {
        const { assert!(N > 0, "a kernel needs an output") };
        let CustomCall {
            blocks, threads, ..
        } = call;
        let inputs = call.inputs.iter().map(|&input| self.whole_storage(input));
        let inputs = inputs.collect::<Result<_>>()?;
        let outputs = outputs.map(|axes| self.allocate(axes, self.dtype));
        let has_work = outputs.iter().all(|(_, out)| out.elements() > 0);
        let default = CustomTactic {
            function: kernel.name,
            blocks,
            threads,
        };
        if has_work {
            default.check()?;
        }
        let mut others = Vec::new();
        for &tactic in tactics {
            if tactic != default && !others.contains(&tactic) {
                others.push(tactic);
            }
        }
        self.push(Op::Custom(Custom {
            kernel,
            inputs,
            outputs: outputs.map(|(_, out)| out).to_vec(),
            sizes: call.sizes.to_vec(),
            scalars: call.scalars.to_vec(),
            default,
            tactics: others,
            is_per_sequence: state.is_some(),
            state: state.filter(|&len| len > 0).map(|len| self.new_state(len)),
        }));
        Ok(outputs.map(|(tensor, _)| tensor))
    }

    /// The buffer or weight buffer that holds just this tensor in the run's type, which may be a copy.
    fn whole_storage(&self, tensor: Tensor) -> Result<Storage> {
        let view = self.view(tensor);
        let stored = match view.storage {
            Storage::Buffer(buffer) => self.record.borrow().buffers[buffer].len,
            Storage::Weight(weight_buffer) => {
                self.record.borrow().weight_buffers[weight_buffer].bytes() / self.dtype.size()
            }
            _ => 0,
        };
        let is_whole = stored == Axis::held(&view.axes)
            && view.strides == View::dense(view.storage, &view.axes).strides
            && self.dtype_of_tensor(tensor) == self.dtype;
        let whole = if is_whole {
            tensor
        } else {
            self.copy(tensor, self.dtype)?
        };
        Ok(self.view(whole).storage)
    }
}
