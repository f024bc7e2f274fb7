//! Joining a segment, and first repairing one that comes from another boot or the first release.

use std::sync::atomic::Ordering::Relaxed;

use super::protocol::Version;
use super::{Inheritance, Lane, Lanes, Lineage, Provenance};
use crate::error::ensure;
use crate::segment::{FOREVER, Token, Wait, os};
use crate::{Error, Result, host};

/// In place of a boot id: memory cannot outlive its boot, so it needs none.
const IN_MEMORY: u64 = 0;
/// In place of a boot id that could not be read. It matches none, not even itself.
const UNKNOWN_BOOT: u64 = 1;

impl Lanes {
    /// Makes a new segment usable.
    pub fn begin(&self) -> Result<()> {
        self.control().boot.store(self.current_boot(), Relaxed);
        self.segment.try_hold(&Token::InUse, true)?;
        self.flushes_when_dropped.store(true, Relaxed);
        Ok(())
    }

    /// Makes a segment that was opened usable. One that is only observed is never flushed by us.
    pub fn join(&self, is_observer: bool) -> Result<()> {
        let (location, mut wait) = (self.location(), Wait::new(FOREVER));
        loop {
            let is_sound = self.segment.version() > 1 && !self.is_from_another_boot();
            if !is_sound && self.segment.try_hold(&Token::InUse, false)? {
                self.migrate()?;
                self.recover()?;
                self.segment.try_hold(&Token::InUse, true)?;
                break;
            }
            // Locks end with a boot. So if others share this one, they have repaired the file, or
            // there was no reboot and they are in a container with a boot id of its own.
            let is_shared = || {
                Ok::<_, Error>(
                    self.segment.is_held(&Token::InUse)?
                        && !self.segment.is_held_alone(&Token::InUse)?,
                )
            };
            if (is_sound || is_shared()?) && self.segment.try_hold(&Token::InUse, true)? {
                ensure!(
                    !(self.segment.is_on_network()
                        && self.is_from_another_boot()
                        && os::boot().is_some()),
                    Format,
                    "{location} is in use under another boot id, so probably on another machine, \
                     which would not see what this one writes; close it there first"
                );
                break;
            }
            wait.pause(|| Error::Timeout(format!("another process is repairing {location}")))?;
        }
        self.segment.attach()?;
        self.flushes_when_dropped.store(!is_observer, Relaxed);
        Ok(())
    }

    fn current_boot(&self) -> u64 {
        if self.segment.is_durable() { os::boot().unwrap_or(UNKNOWN_BOOT) } else { IN_MEMORY }
    }

    fn is_from_another_boot(&self) -> bool {
        let boot = self.control().boot.load(Relaxed);
        boot == UNKNOWN_BOOT || boot != self.current_boot()
    }

    /// Makes format version 1 the current one. Until its last step, the first release reads the file.
    fn migrate(&self) -> Result<()> {
        let (control, location) = (self.control(), self.location());
        if self.segment.version() > 1 {
            return Ok(());
        }
        ensure!(
            !self.segment.is_held(&Token::Attached)?,
            Format,
            "{location} is open in a process of the first release of stepring; upgrade that side, \
             or close it there first"
        );
        let boot = control.boot.load(Relaxed);
        let is_same_boot = os::boot() == Some(boot);
        ensure!(
            is_same_boot || control.updates_flushed.load(Relaxed) == 1,
            Format,
            "{location} cannot be trusted: the first release of stepring last used it under \
             another boot id, and did not flush it after its last update; restore a snapshot"
        );
        let origin = Some(control.first_origin.load(Relaxed)).filter(|&origin| origin != 0);
        let resumed = self.iter().map(|lane| lane.head.resumed[1].load(Relaxed)).collect();
        let incarnation = Some(self.segment.header.identity ^ boot);
        let lineage = Lineage::of_version_1(
            origin.unwrap_or(self.segment.header.identity),
            incarnation,
            resumed,
        );
        self.set_provenance(&Provenance { lineage, source: None, metadata: None })?;
        if is_same_boot {
            self.flush(FOREVER)?;
        }
        for period in [&control.update_period, &control.synced_period] {
            period.fetch_max(1, Relaxed);
        }
        self.segment.sync()?;
        self.segment.set_current_version()?;
        if is_same_boot {
            control.boot.store(self.current_boot(), Relaxed);
        }
        Ok(())
    }

    /// Puts a file that was last used in another boot back to its last flush.
    fn recover(&self) -> Result<()> {
        let control = self.control();
        let mut lost = 0;
        if control.boot.load(Relaxed) == IN_MEMORY {
            // A copy out of shared memory is as whole as any file that was copied.
            self.flush(FOREVER)?;
        } else if self.is_from_another_boot() {
            lost = self.iter().map(Lane::roll_back).sum();
            self.queue().map_or(Ok(()), |queue| queue.recover())?;
            let synced = control.synced_period.load(Relaxed);
            self.versions.iter().for_each(|word| Version(word).undo_from(synced as u32));
            control.update_period.store(synced, Relaxed);
            // Rows that never reached the disk may be in a recording, so this is a new branch even
            // if the counters show no loss.
            let Provenance { lineage, source, metadata } = self.provenance()?;
            let rows = Inheritance::SameIds(self.iter().map(|lane| lane.held().end).collect());
            let lineage = lineage.branched(self.steps_by_lane(), rows);
            self.set_provenance(&Provenance { lineage, source, metadata })?;
        }
        control.boot.store(self.current_boot(), Relaxed);
        if lost == 0 {
            return Ok(());
        }
        host::warn(&format!(
            "{} was not closed in order, and its boot id has changed or cannot be read; its newest \
             {lost} rows may not have reached the disk, and are dropped",
            self.location()
        ))
    }
}

impl Lane<'_> {
    /// Drops the rows that were not flushed, and counts them.
    fn roll_back(self) -> u64 {
        let head = self.head;
        let end = head.flushed.load(Relaxed).max(head.reclaimed.load(Relaxed));
        let lost = self.held().end.saturating_sub(end);
        head.committed.store(end, Relaxed);
        head.cut_at.store(end, Relaxed);
        head.floor.fetch_min(end, Relaxed);
        head.cleared_steps.fetch_min(head.earlier_steps.load(Relaxed), Relaxed);
        lost
    }
}
