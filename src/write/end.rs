//! Ending an episode after its last step was committed.

use super::base::{BaseWriter, ChosenEnvs};
use crate::Result;
use crate::error::ensure;
use crate::lane::Flags;

impl BaseWriter {
    /// Ends the open episode of each of `envs`, or of none if one has no step.
    pub fn end(&mut self, envs: &ChosenEnvs<'_>, terminated: bool) -> Result<()> {
        self.ensure_episodes()?;
        let (lanes, writers) = (&*self.claim.lanes, &mut self.claim.writers);
        for &(env, _) in envs.pairs {
            ensure!(
                writers[env].has_open_step(),
                Episode,
                "there is no step to end in lane {}; `end` needs an episode that is open and has a \
                 step, and `reset` starts the next one without it",
                writers[env].appender.lane
            );
        }
        let flag = if terminated { Flags::TERMINATED } else { Flags::TRUNCATED };
        envs.pairs.iter().for_each(|&(env, _)| writers[env].end(lanes, flag));
        Ok(())
    }
}
