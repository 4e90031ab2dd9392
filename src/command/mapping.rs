//! The flags that divide a model among ranks.

use std::num::NonZero;

use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use shardwright::{Boundary, Mapping};

/// The mapping that the flags describe. Flags that disagree are bad usage, so parsing refuses them.
pub struct MappingFlags(pub Mapping);

#[derive(Args)]
#[command(next_help_heading = "Mapping")]
struct Flags {
    /// Ranks that share each layer [default: 1, or one for each share]
    #[arg(long, value_name = "N")]
    tp: Option<NonZero<usize>>,
    /// Pipeline stages [default: 1, or one for each of --pp-layers]
    #[arg(long, value_name = "N")]
    pp: Option<NonZero<usize>>,
    /// Divide a diffusion model's tokens N ways (Ulysses), each with --tp ranks
    #[arg(long, value_name = "N", default_value = "1")]
    sp: NonZero<usize>,
    /// Divide each list of experts N ways. N divides --tp, and the rest of it splits each expert
    #[arg(long, value_name = "N", default_value = "1")]
    ep: NonZero<usize>,
    /// The ranks of a stage form N groups, one each by default, that serve their own sequences
    #[arg(long, value_name = "N", require_equals = true)]
    attention_dp: Option<Option<NonZero<usize>>>,
    /// A weight for each rank of a stage, for GPUs of unequal size, as in 2,1,1
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = clap::ArgAction::Set)]
    shares: Vec<NonZero<usize>>,
    /// The number of layers in each stage, as in 3,2
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = clap::ArgAction::Set)]
    pp_layers: Vec<NonZero<usize>>,
    /// How values cross between stages: whole, or reduce-scatter for a piece from each rank
    #[arg(long, value_name = "KIND", default_value_t)]
    pp_boundary: Boundary,
    /// Hold this axis whole on every rank, despite its hint. May be repeated
    #[arg(long, value_name = "AXIS")]
    replicate: Vec<String>,
}

impl FromArgMatches for MappingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let flags = Flags::from_arg_matches(matches)?;
        let mut mapping = Mapping::default();
        (mapping.tp, mapping.shares) = degree(("--tp", flags.tp), ("--shares", &flags.shares))?;
        (mapping.pp, mapping.pp_layers) =
            degree(("--pp", flags.pp), ("--pp-layers", &flags.pp_layers))?;
        (mapping.sp, mapping.ep) = (flags.sp.get(), flags.ep.get());
        if let Some(groups) = flags.attention_dp {
            mapping.attention_dp = groups.map_or(mapping.tp, NonZero::get);
        }
        (mapping.pp_boundary, mapping.replicate) = (flags.pp_boundary, flags.replicate);
        Ok(Self(mapping))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Args for MappingFlags {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}

/// A degree, and the list whose length implies it.
fn degree(
    (flag, stated): (&str, Option<NonZero<usize>>),
    (list_flag, list): (&str, &[NonZero<usize>]),
) -> Result<(usize, Vec<usize>), clap::Error> {
    let degree = stated.map_or(list.len().max(1), NonZero::get);
    if ![0, degree].contains(&list.len()) {
        let cause = format!(
            "{flag} is {degree}, so {list_flag} must list as many numbers, not {}",
            list.len()
        );
        return Err(clap::Error::raw(ErrorKind::ArgumentConflict, cause));
    }
    Ok((degree, list.iter().map(|number| number.get()).collect()))
}
