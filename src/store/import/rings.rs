//! A source whose lanes are stretches of one table.

use std::ops::Range;

use super::table::Table;
use crate::store::hdf5::Group;
use crate::store::source::{Chunk, Source, Summary};
use crate::{Field, Pad, Result};

/// Flags read at once when counting episodes.
const FLAGS_AT_ONCE: usize = 1 << 18;

/// A lane that fills `slots`, with its oldest step `oldest` rows into them.
pub(super) struct Ring {
    pub slots: Range<usize>,
    pub oldest: usize,
}

impl Ring {
    /// A lane that has not wrapped.
    pub fn straight(slots: Range<usize>) -> Self {
        Self { slots, oldest: 0 }
    }

    fn slot(&self, step: usize) -> usize {
        self.slots.start + (self.oldest + step) % self.slots.len()
    }

    /// The adjacent slots of as many of `steps` as have them, and the slot of the step after.
    fn locate(&self, steps: Range<usize>) -> (Range<usize>, Option<usize>) {
        let first = self.slot(steps.start);
        let count = steps.len().min(self.slots.end - first);
        let after = Some(steps.start + count).filter(|&after| after < self.slots.len());
        (first..first + count, after.map(|after| self.slot(after)))
    }
}

pub(super) struct Rings {
    summary: Summary,
    table: Table,
    lanes: Vec<Ring>,
}

impl Rings {
    /// `stack` is how many of the table's observations make up what a learner sees.
    pub fn open(
        format: &'static str,
        origin: &Group,
        mut table: Table,
        lanes: Vec<Ring>,
        stack: usize,
    ) -> Result<Box<dyn Source>> {
        if !table.marks_episodes() {
            let note = "episode ends (nothing marks them, so all steps form one; see keys=)";
            table.left_out.push(note.into());
        }
        let fields = table.fields().map(|(key, field)| {
            let stack = if crate::schema::is_under(key, "obs") { stack } else { 1 };
            (key, Field::stacked(field.clone(), stack, Pad::Repeat))
        });
        let schema = super::schema(origin, fields)?;
        let steps = lanes.iter().map(|lane| lane.slots.len()).collect();
        let left_out = std::mem::take(&mut table.left_out);
        Ok(Box::new(Self { summary: Summary { format, schema, steps, left_out }, table, lanes }))
    }
}

impl Source for Rings {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn read(&self, lane: usize, steps: Range<usize>) -> Result<Chunk> {
        let (slots, following) = self.lanes[lane].locate(steps);
        Ok(Chunk { steps: self.table.read(slots, following)?, cut: following.is_none() })
    }

    fn marked_episodes(&self, lane: usize) -> Result<usize> {
        let (mut step, mut episodes) = (0, 0);
        let steps = self.summary.steps[lane];
        while step < steps {
            crate::host::check()?;
            let (slots, following) = self.lanes[lane].locate(step..steps.min(step + FLAGS_AT_ONCE));
            step += slots.len();
            episodes += self.table.ends(slots, following)?.into_iter().filter(|&end| end).count();
        }
        Ok(episodes)
    }
}
