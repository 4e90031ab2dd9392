//! A pipeline's models. Each is loaded when it is first needed, and stays until another needs its memory.

use super::Denoiser;
use crate::checkpoint::Checkpoint;
use crate::core::{Error, Options, Result};
use crate::front::dense::Runner;
use crate::front::engine::Engine;
use crate::graph::Architecture;

pub(super) enum Loaded {
    Dense(Box<Runner>),
    Diffusion(Box<Denoiser>),
    Language(Box<Engine>),
}

/// What a part is loaded from.
pub(super) struct Source {
    pub checkpoint: Checkpoint,
    pub architecture: Architecture,
    pub options: Options,
}

impl Source {
    pub fn load(&self) -> Result<Loaded> {
        let (checkpoint, architectures, options) =
            (&self.checkpoint, &[&self.architecture], &self.options);
        Ok(match self.architecture.kind {
            "causal_lm" => {
                Loaded::Language(Engine::load(checkpoint, architectures, options)?.into())
            }
            "diffusion" => {
                Loaded::Diffusion(Denoiser::load(checkpoint, architectures, options)?.into())
            }
            _ => Loaded::Dense(Runner::load(checkpoint, architectures, options)?.into()),
        })
    }
}

/// Those of the parts that are in memory.
pub(super) struct Residents<T> {
    pub loaded: Vec<Option<T>>,
    /// One that cannot be loaded a second time.
    pub pinned: Option<usize>,
}

impl<T> Residents<T> {
    pub fn new(parts: usize) -> Self {
        Self {
            loaded: (0..parts).map(|_| None).collect(),
            pinned: None,
        }
    }

    /// If the device fails, as it does when memory runs out, the others make room for a second try.
    pub fn run<R>(
        &mut self,
        part: usize,
        load: impl Fn() -> Result<T>,
        mut work: impl FnMut(&mut T) -> Result<R>,
    ) -> Result<R> {
        let is_movable = self.pinned != Some(part);
        let mut attempt = |place: &mut Option<T>| {
            let outcome = match place {
                Some(model) => work(model),
                None => work(place.insert(load()?)),
            };
            // Ranks that have failed a step run no other.
            place.take_if(|_| is_movable && matches!(outcome, Err(Error::Device(_))));
            outcome
        };
        let outcome = attempt(&mut self.loaded[part]);
        let Err(Error::Device(cause)) = &outcome else {
            return outcome;
        };
        let others = self
            .loaded
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| Some(*index) != self.pinned);
        if others.filter_map(|(_, place)| place.take()).count() == 0 {
            return outcome;
        }
        tracing::info!("the pipeline's parts take turns, since {cause}");
        attempt(&mut self.loaded[part])
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;

    /// Runs parts on a device with room for so many, and counts the loads.
    fn loads(room: usize, pinned: Option<usize>, order: &[usize]) -> Result<usize> {
        let (device, count) = (Rc::new(()), Cell::new(0));
        let load = || match Rc::strong_count(&device) <= room {
            true => Ok((device.clone(), count.set(count.get() + 1))),
            false => Err(Error::Device("out of memory".into())),
        };
        let mut residents = Residents {
            pinned,
            ..Residents::new(3)
        };
        order
            .iter()
            .try_for_each(|&part| residents.run(part, load, |_| Ok(())))?;
        Ok(count.get())
    }

    #[test]
    fn parts_take_turns_only_where_they_must() {
        let twice = [0, 1, 2, 0, 1, 2];
        assert_eq!(loads(3, None, &twice).unwrap(), 3);
        assert_eq!(loads(1, None, &twice).unwrap(), 6);
        assert_eq!(loads(2, Some(0), &twice).unwrap(), 5);
        assert!(loads(1, Some(0), &twice).is_err());
        assert!(loads(0, None, &twice).is_err());
    }
}
