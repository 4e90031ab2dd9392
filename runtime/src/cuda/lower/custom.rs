//! A user's function, inside a kernel of ours. So NVRTC checks its parameters against the call.

use super::Lowering;
use super::launch::KernelLaunch;
use super::source::Source;
use super::tactics::Tactic;
use crate::core::Result;
use crate::graph::ops::Custom;

impl Lowering<'_> {
    pub(super) fn custom(&self, custom: &Custom) -> Result<KernelLaunch> {
        let tactic = match self.tactic {
            Tactic::Custom(tactic) => tactic,
            _ => custom.default,
        };
        tactic.check()?;
        let inputs = custom
            .inputs
            .iter()
            .map(|&input| ("const T*", self.storage(input).0));
        let (types, arguments): (Vec<_>, Vec<_>) = inputs
            .chain(custom.outputs.iter().map(|&out| ("T*", self.address(out))))
            .chain(custom.sizes.iter().map(|&size| ("i64", size as u64)))
            .chain(
                custom
                    .scalars
                    .iter()
                    .map(|scalar| ("float", scalar.to_bits().into())),
            )
            .unzip();
        let names = Vec::from_iter((0..types.len()).map(|index| format!("argument_{index}")));
        let parameters = Vec::from_iter(
            types
                .iter()
                .zip(&names)
                .map(|(ty, name)| format!("{ty} {name}")),
        );
        let source = Source::new("custom", &[])
            .dtype("T", self.record.dtype(custom.outputs[0]))
            // Our own names stay out of the way of the user's, and errors count from their first line.
            .line(format_args!(
                "namespace user {{\n#line 1 \"cuda\"\n{}\n}}",
                custom.kernel.cuda
            ))
            .line(format_args!(
                "extern \"C\" __global__ void __launch_bounds__({threads}) custom({}) {{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    user::{}({});
}}",
                parameters.join(", "),
                tactic.function,
                names.join(", "),
                threads = tactic.threads,
            ));
        Ok(KernelLaunch::new(
            source,
            tactic.blocks,
            tactic.threads,
            &arguments,
        ))
    }
}
