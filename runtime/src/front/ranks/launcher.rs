//! What torchrun, mpirun and srun tell a process through its environment.

use std::env;

use crate::core::mapping::Mapping;
use crate::core::{Error, Result};

/// Where rank 0 listens, as `host:port`. It overrides what a launcher suggests.
pub(super) const ADDRESS: &str = "SHARDWRIGHT_ADDRESS";
/// Set for the ranks that this library starts, which no launcher's variables are meant for.
pub(super) const CHILD: &str = "SHARDWRIGHT_RANK";

/// The variables for the number of processes, this one's rank, its rank on this machine, and the
/// number on this machine. The innermost launcher comes first: srun may start torchrun or mpirun.
const VARIABLES: [[&str; 4]; 4] = [
    ["WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    [
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ],
    ["PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    // Unlike SLURM_NTASKS, this is not set in a batch script that runs the command by itself.
    [
        "SLURM_STEP_NUM_TASKS",
        "SLURM_PROCID",
        "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE",
    ],
];
/// PyTorch's usual port, for when MASTER_PORT is not set.
const USUAL_PORT: usize = 29500;

#[derive(Debug, PartialEq)]
pub(super) struct Launcher {
    pub world: usize,
    pub rank: usize,
    /// The rank among this machine's.
    pub local: usize,
    pub address: String,
    /// The same for the processes of one job. It is no secret.
    pub job: String,
}

impl Launcher {
    /// `None` unless a launcher started several processes.
    pub fn from_env() -> Result<Option<Self>> {
        Self::read(|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let parse = |text: String| {
                let refuse = |_| Error::Request(format!("{name} is {text:?}, not a number"));
                text.trim()
                    .parse::<u32>()
                    .map(|number| number as usize)
                    .map_err(refuse)
            };
            variable(name).map(parse).transpose()
        };
        let is_set = |names: &&[&str; 4]| names[..2].iter().all(|name| variable(name).is_some());
        let names = VARIABLES
            .iter()
            .find(is_set)
            .filter(|_| variable(CHILD).is_none());
        let Some([world_name, rank_name, local_name, local_world_name]) = names else {
            return Ok(None);
        };
        let (Some(world @ 2..), Some(rank)) = (number(world_name)?, number(rank_name)?) else {
            return Ok(None);
        };
        if rank >= world {
            return Err(Error::Request(format!(
                "{rank_name} is {rank}, but {world_name} is only {world}"
            )));
        }

        let step = number("SLURM_JOB_ID")?.zip(number("SLURM_STEP_ID")?);
        // The launcher's own service has MASTER_PORT. Jobs that share a Slurm node need their own.
        let port = match (number("MASTER_PORT")?, step) {
            (Some(port), _) => port + 1,
            (None, Some((job, step))) => 20_000 + (job * 16 + step) % 9_000,
            (None, None) => USUAL_PORT + 1,
        };
        let nodes = variable("SLURM_STEP_NODELIST").or_else(|| variable("SLURM_JOB_NODELIST"));
        let host = variable("MASTER_ADDR").or_else(|| nodes.as_deref().map(first_node));
        let local = number(local_name)?
            .or(number("SLURM_LOCALID")?)
            .unwrap_or(rank);
        let are_local = variable(local_world_name) == Some(world.to_string());
        let address = match (variable(ADDRESS), host) {
            (Some(address), _) => address,
            (None, _) if are_local => format!("127.0.0.1:{port}"),
            (None, Some(host)) if host.contains(':') => format!("[{host}]:{port}"),
            (None, Some(host)) => format!("{host}:{port}"),
            (None, None) if local == rank => format!("127.0.0.1:{port}"),
            (None, None) => {
                return Err(Error::Request(format!(
                    "the ranks are on several machines: set MASTER_ADDR to the name of rank 0's, \
                     or {ADDRESS} to host:port"
                )));
            }
        };
        let job = ["TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID"].map(&variable);
        let job = job.into_iter().flatten().next().unwrap_or_default();
        Ok(Some(Self {
            world,
            rank,
            local,
            address,
            job,
        }))
    }

    pub fn check(&self, mapping: &Mapping) -> Result<()> {
        let (ranks, degrees, world) = (mapping.world(), mapping.degrees(), self.world);
        if ranks != world {
            return Err(Error::Request(format!(
                "the launcher started {world} processes, but the mapping {degrees} is for {ranks}"
            )));
        }
        Ok(())
    }
}

/// Refuses a mapping that has not one rank for each of a launcher's processes.
pub fn check_launcher(mapping: &Mapping) -> Result<()> {
    Launcher::from_env()?.map_or(Ok(()), |launcher| launcher.check(mapping))
}

/// This process's rank, if a launcher has started several.
pub fn launched_rank() -> Result<Option<usize>> {
    Ok(Launcher::from_env()?.map(|launcher| launcher.rank))
}

/// The first name in a Slurm list such as `gpu[03-05,09],login1`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    while let Some((before, inside)) = rest.split_once('[').filter(|(text, _)| !text.contains(','))
    {
        let (numbers, after) = inside.split_once(']').unwrap_or((inside, ""));
        name.extend([before].into_iter().chain(numbers.split(['-', ',']).next()));
        rest = after;
    }
    name.extend(rest.split(',').next());
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<(usize, usize, usize, String)>> {
        let pairs = variables
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='));
        let variable = |name: &str| Some(pairs.clone().find(|pair| pair.0 == name)?.1.to_owned());
        Ok(Launcher::read(variable)?.map(|it| (it.world, it.rank, it.local, it.address)))
    }

    #[test]
    fn each_launcher_is_understood() {
        let srun = "SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_JOB_ID=2 \
                    SLURM_STEP_ID=1 SLURM_STEP_NODELIST=rack[2-3]-gpu[07,09],other";
        let torchrun = "WORLD_SIZE=4 RANK=3 LOCAL_RANK=1 MASTER_ADDR=::1 MASTER_PORT=1234";
        let mpirun = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_RANK=1";
        let mpich = "PMI_SIZE=2 PMI_RANK=1 MPI_LOCALRANKID=0 SHARDWRIGHT_ADDRESS=a:1";
        for (variables, world, rank, local, address) in [
            (srun, 8, 5, 1, "rack2-gpu07:20033"),
            (&format!("{srun} {torchrun}"), 4, 3, 1, "[::1]:1235"),
            (mpirun, 2, 1, 1, "127.0.0.1:29501"),
            (mpich, 2, 1, 0, "a:1"),
            (
                &format!("{torchrun} LOCAL_WORLD_SIZE=2"),
                4,
                3,
                1,
                "[::1]:1235",
            ),
            (
                &format!("{torchrun} LOCAL_WORLD_SIZE=4"),
                4,
                3,
                1,
                "127.0.0.1:1235",
            ),
            (
                &format!("{srun} SLURM_STEP_TASKS_PER_NODE=4(x2)"),
                8,
                5,
                1,
                "rack2-gpu07:20033",
            ),
            (
                &format!("{srun} SLURM_STEP_TASKS_PER_NODE=8"),
                8,
                5,
                1,
                "127.0.0.1:20033",
            ),
        ] {
            assert_eq!(
                read(variables).unwrap(),
                Some((world, rank, local, address.into()))
            );
        }
        assert_eq!(first_node("a,b[1-2]"), "a");
    }

    #[test]
    fn a_process_by_itself_has_no_launcher() {
        for variables in [
            "",
            "WORLD_SIZE=1 RANK=0",
            "WORLD_SIZE=8",
            "SLURM_NTASKS=8 SLURM_PROCID=0",
        ] {
            assert_eq!(read(variables).unwrap(), None);
        }
    }

    #[test]
    fn variables_that_make_no_sense_are_named() {
        for (variables, cause) in [
            ("WORLD_SIZE=two RANK=0", "WORLD_SIZE is \"two\""),
            ("WORLD_SIZE=2 RANK=2", "RANK is 2"),
            ("PMI_SIZE=4 PMI_RANK=2 MPI_LOCALRANKID=0", "MASTER_ADDR"),
        ] {
            let error = read(variables).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
