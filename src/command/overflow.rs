use anyhow::{Result, bail};
use shardwright::{Dtype, Event, Finish};

pub fn refuse_overflow(event: &Event, dtype: Dtype) -> Result<()> {
    match (event.finish, dtype) {
        (Some(Finish::Overflow), Dtype::F16) => {
            bail!("the logits are not finite: f16 overflows above 65504, so try --dtype bf16")
        }
        (Some(Finish::Overflow), _) => {
            bail!("the logits are not finite: the weights or the config are damaged")
        }
        _ => Ok(()),
    }
}
