//! A user's function, inside a kernel of ours. So NVRTC checks its parameters against the call.

use xxhash_rust::xxh3::xxh3_64;

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Param, Source, files};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, Tactic, TuningCandidate};
use crate::graph::Record;
use crate::graph::ops::{Custom, Storage};

use crate::cuda::compile::{Params, params};
use crate::cuda::lower::{SequenceRows, THREADS};
use crate::graph::StateId;

params! {
    struct SequenceParams {
        sequences: *const SequenceRows,
        states: *mut f32,
    }
}

impl Lower for Custom {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(self
            .state
            .map(|state| cx.clear_states(state))
            .into_iter()
            .chain([cx.custom(self)?])
            .map(Launch::Kernel)
            .collect())
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        (!self.is_per_sequence).then(|| candidate(cx.record, self))
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lowering<'_> {
    fn custom(&self, custom: &Custom) -> Result<KernelLaunch> {
        let tactic = match self.tactic {
            Tactic::Custom(tactic) => tactic,
            _ => custom.default,
        };
        tactic.check()?;
        let inputs = custom
            .inputs
            .iter()
            .map(|&input| ("const T*", self.storage(input).0));
        let values = inputs
            .chain(custom.outputs.iter().map(|&out| ("T*", self.address(out))))
            .chain(custom.sizes.iter().map(|&size| ("i64", size as u64)))
            .chain(
                custom
                    .scalars
                    .iter()
                    .map(|scalar| ("float", scalar.to_bits().into())),
            );
        let mut params = Vec::from_iter(values.enumerate().map(|(index, (c_type, value))| Param {
            c_type,
            name: format!("argument_{index}").into(),
            value: value.into(),
        }));
        let mut names = Vec::from_iter(params.iter().map(|param| &*param.name)).join(", ");
        let mut source = Source::new("custom", files!["custom.cu"]);
        if custom.is_per_sequence {
            names += ", sequence, states + i64(slot) * STATE";
            params.extend(self.sequence_params(custom.state).into_list());
            source = source
                .declare::<SequenceRows>()
                .line("struct Sequence { int first_row, rows, first_position; };")
                .int(
                    "STATE",
                    custom.state.map_or(0, |state| self.record.states[state]),
                )
                .line("#define PER_SEQUENCE");
        }
        let height = if custom.is_per_sequence {
            self.shape.sequences
        } else {
            1
        };
        let source = source
            .dtype("T", self.record.dtype(custom.outputs[0]))
            // Our own names stay out of the way of the user's, and errors count from their first line.
            .line(format_args!(
                "namespace user {{\n#line 1 \"cuda\"\n{}\n}}",
                custom.kernel.cuda
            ))
            .line(format_args!(
                "#define USER_CALL user::{}({names})",
                tactic.function
            ));
        Ok(KernelLaunch::new(source, tactic.blocks, tactic.threads, params).with_height(height))
    }

    fn sequence_params(&self, state: Option<StateId>) -> SequenceParams {
        SequenceParams {
            sequences: self.step(self.shape.layout().chunks),
            states: state.map_or(0, |state| self.addresses.states[state]),
        }
    }

    fn clear_states(&self, state: StateId) -> KernelLaunch {
        let source = Source::new("clear_states", files!["clear_states.cu"])
            .declare::<SequenceRows>()
            .int("STATE", self.record.states[state]);
        KernelLaunch::new(
            source,
            self.shape.sequences,
            THREADS,
            self.sequence_params(Some(state)),
        )
    }
}

fn candidate(record: &Record, custom: &Custom) -> TuningCandidate {
    let stored = custom.inputs.iter().filter_map(Storage::buffer);
    let buffers = stored.chain(custom.outputs.iter().map(|out| out.buffer));
    let lengths = Vec::from_iter(buffers.map(|buffer| record.buffers[buffer].len));
    let shape = format!(
        "{lengths:?} {}, sizes {:?}, {} x {}, source {:016x}",
        record.dtype(custom.outputs[0]),
        custom.sizes,
        custom.default.blocks,
        custom.default.threads,
        xxh3_64(custom.kernel.cuda.as_bytes())
    );
    let others = custom.tactics.iter().copied().map(Tactic::Custom);
    TuningCandidate::new(custom.kernel.name, shape, others)
}
